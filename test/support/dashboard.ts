// An HTTP application with a dashboard, and a client that asks as the page does.
import { request as httpRequest } from 'node:http';
import { text } from 'node:stream/consumers';
import { Controller } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { QueueConsumer, RabbitClient, rabbitTransport, RabbitServer } from 'nestjs-warren';
import { RabbitDashboardModule, type RabbitDashboardOptions } from 'nestjs-warren/dashboard';
import type { AppDefinition, World } from './world.js';

export const PLATFORMS = { Express: () => new ExpressAdapter(), Fastify: () => new FastifyAdapter() };

/** Fails with the payload's `error` until it is mended. */
@Controller()
export class Payments {
  isMended = false;
  readonly handled: { payload; key?: string }[] = [];

  @QueueConsumer({ queue: 'payments', exchange: 'shop', routingKey: 'payment.*' })
  charge(@Payload() payload, @Ctx() context) {
    if (Buffer.isBuffer(payload) || (payload.error && !this.isMended)) throw new Error(payload.error ?? 'bytes');
    this.handled.push({ payload, key: context.routingKey });
  }
}

/** `fetch` does not let its caller set Host or Origin. */
export function http(url: string, { method = 'GET', headers = {}, body = undefined as string | undefined } = {}) {
  return new Promise<{ status: number; headers; text: string }>((resolve, reject) => {
    httpRequest(url, { method, headers, agent: false }, async (response) =>
      resolve({ status: response.statusCode!, headers: response.headers, text: await text(response) }),
    )
      .on('error', reject)
      .end(body);
  });
}

/** With a `body` it is a POST. It resolves to the status and the last line. */
export const clientOf =
  (url: string) =>
  async (api: string, params = {}, body?: object, headers = {}) => {
    const answer = await http(`${url}?${new URLSearchParams({ api, queue: 'payments', ...params })}`, {
      ...(body && { method: 'POST', body: JSON.stringify(body) }),
      headers: { 'x-warren-dashboard': '1', ...(body && { 'content-type': 'text/plain;charset=UTF-8' }), ...headers },
    });
    return { status: answer.status, ...JSON.parse(answer.text.trim().split('\n').at(-1)!) };
  };

interface Setting extends AppDefinition {
  platform?: keyof typeof PLATFORMS;
  dashboard?: Partial<RabbitDashboardOptions<any>>;
  /** Replaces the module that `dashboard` would give. */
  module?;
  path?: string;
}

export async function startDashboard(world: World, setting: Setting = {}) {
  const { platform = 'Express', dashboard, path = '/queues', imports = [], configure, ...definition } = setting;
  const authorize = () => ({ user: 'support', canWrite: true });
  const module = setting.module ?? RabbitDashboardModule.register({ path: 'queues', authorize, ...dashboard });
  const compiled = await world.compile({ controllers: [Payments], ...definition, imports: [module, ...imports] });
  const app = compiled.createNestApplication(PLATFORMS[platform](), {
    logger: world.logger,
    forceCloseConnections: true,
  });
  world.onClose(() => app.close());
  app.connectMicroservice(rabbitTransport());
  configure?.(app);
  await app.startAllMicroservices();
  await app.listen(0, '127.0.0.1');

  const url = (await app.getUrl()) + path;
  const client = app.get(RabbitClient);
  /** Dead-letters these payloads, in order. */
  const fail = async (payloads: unknown[], options = {}) => {
    const before = await world.depth('payments.dlq');
    for (const payload of payloads)
      await client.publish('payment.requested', payload, { exchange: 'shop', ...options });
    await world.expectDepth('payments.dlq', before + payloads.length);
  };
  return { url, client, fail, call: clientOf(url), payments: app.get(Payments), server: app.get(RabbitServer) };
}
