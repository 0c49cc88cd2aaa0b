// nestjs-warren with its default safety: only the prefetch is set, to that of the others.
import { crc32 } from 'node:zlib';
import { Controller, Injectable } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Payload } from '@nestjs/microservices';
import {
  DeadLetter,
  QueueConsumer,
  RabbitClient,
  RabbitModule,
  RabbitServer,
  rabbitTransport,
  RpcHandler,
} from 'nestjs-warren';
import { lastValueFrom } from 'rxjs';
import { EXCHANGE, forMethod, QUEUE, queueNames, routingKeys } from '../messages.js';
import { checkEnhancers, classOf, moduleOf, QUIET } from './nest-parts.js';

const BOUND_KEY = 'order.eu.created';

function consumerDecorators(job, queue, routingKey) {
  const { prefetch, batch, keys, retry } = job;
  const consumer = QueueConsumer({
    queue: job.isRanked ? { name: queue, maxPriority: 9 } : queue,
    prefetch: job.hasDefaults ? undefined : prefetch,
    ...(job.queue && { queue: { name: job.name, ...job.queue }, exchange: EXCHANGE, routingKey: job.name }),
    concurrency: job.concurrency,
    ...(job.perKey && { perKey: job.perKey }),
    ...(job.handlers && { exchange: EXCHANGE, routingKey }),
    ...(job.bindings && { exchange: EXCHANGE, routingKey: 'order.*.created' }),
    ...(batch && { batch: { size: batch, wait: 10 } }),
    ...(keys && { orderBy: ({ id }) => id % keys }),
  });
  const backoff = retry ? [retry] : job.backoff;
  return backoff ? [consumer, DeadLetter({ retry: backoff })] : [consumer];
}

/** Bindings that the published key has to be told apart from: exact ones, and both wildcards. */
function otherBindings({ bindings }) {
  const keyOf = (index) => [`order.eu.step${index}`, `order.*.step${index}`, `tenant${index}.#`][index % 3];
  const routingKey = Array.from({ length: bindings - 1 }, (_, index) => keyOf(index));
  return [{ name: 'others', bindings: [{ exchange: EXCHANGE, routingKey }] }];
}

/** Keys that go to each of 24 partitions in turn, by the documented hash. */
function partitionKeys({ partitionKeys: count }) {
  const keys = [];
  for (let candidate = 0; keys.length < count; candidate++) {
    const hash = crc32(String(candidate));
    const partition = (Math.floor(hash / 2) % 3) + 3 * (Math.floor(hash / 120) % 8);
    if (partition === keys.length % 24) keys.push(String(candidate));
  }
  return keys;
}

const passed = { send: 0, receive: 0 };
const passThrough = {
  send: () => void passed.send++,
  receive: (_context, next) => (passed.receive++, next()),
};

/** Middleware that was skipped would look free. */
function checkMiddleware({ hasMiddleware, scenario, warmUp }) {
  const ways = { consume: ['receive'], publish: ['send'], rpc: ['send', 'receive'] }[scenario];
  if (hasMiddleware && ways.some((way) => passed[way] <= warmUp))
    throw new Error(`The middleware did not run on each message: ${JSON.stringify(passed)}`);
}

export async function start(job, { onEvent, onRequest }) {
  const method = (decorators, handle) => ({ decorators, parameters: [Payload()], body: (payload) => handle(payload) });
  const methods = [
    ...(onEvent
      ? queueNames(job).flatMap((queue) =>
          routingKeys(job).map((key, index) =>
            method(consumerDecorators(job, queue, key), forMethod(job, onEvent, index)),
          ),
        )
      : []),
    ...(onRequest ? [method([RpcHandler({ queue: QUEUE, prefetch: job.prefetch })], onRequest)] : []),
  ];
  const module = moduleOf({
    imports: [
      RabbitModule.forRoot({
        url: job.url,
        namespace: job.namespace,
        queues: job.bindings && otherBindings(job),
        ...(job.hasMiddleware && { middleware: [passThrough] }),
      }),
      RabbitModule.registerClient({ name: 'PROXY' }),
    ],
    ...(job.isOnProvider
      ? { providers: [classOf(job, Injectable(), methods)] }
      : { controllers: [classOf(job, Controller(), methods)] }),
  });
  const app = await NestFactory.createMicroservice(module, { ...rabbitTransport(), ...QUIET });
  await app.listen();

  const keys = job.queue && partitionKeys(job);
  const [client, server, proxy] = [RabbitClient, RabbitServer, 'PROXY'].map((token) => app.get(token));
  return {
    publish: (payload, options) => client.publish(QUEUE, payload, options),
    request: (payload) => client.request(QUEUE, payload),
    ...(job.bindings && { publish: (payload) => client.publish(BOUND_KEY, payload, { exchange: EXCHANGE }) }),
    ...(job.queue && {
      publish: (payload, { partitionKey = keys[payload.id % keys.length] } = {}) =>
        client.publish(job.name, payload, { exchange: EXCHANGE, partitionKey }),
    }),
    ...(job.viaProxy && {
      publish: (payload) => lastValueFrom(proxy.emit(QUEUE, payload)),
      request: (payload) => lastValueFrom(proxy.send(QUEUE, payload)),
    }),
    pause: () => server.pause(job.queue ? job.name : QUEUE),
    resume: () => server.resume(job.queue ? job.name : QUEUE),
    async close() {
      await app.close();
      checkEnhancers(job);
      checkMiddleware(job);
    },
  };
}
