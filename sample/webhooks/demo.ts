// Sends webhooks to a server on loopback, with the backoff cut from days to seconds, and reports what happens.
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { NestFactory } from '@nestjs/core';
import { rabbitTransport } from 'nestjs-warren';
import { openDatabase } from './database.js';
import { Mailer } from './digests.js';
import { Webhooks } from './webhooks.js';
import { WebhooksModule } from './webhooks.module.js';

const PATIENCE = 30_000;
const { DATABASE_URL, AMQP_URL } = process.env;

/** For each tenant, the status with which its endpoint answers its nth request. */
const ANSWERS: Record<string, (request: number) => number> = {
  bigshop: () => 200,
  bakery: () => 200,
  florist: (request) => (request === 1 ? 429 : 200),
  garage: () => 503,
};
const requests: { tenant: string; status: number }[] = [];
const requestsTo = (tenant: string) => requests.filter((request) => request.tenant === tenant);
const deliveredTo = (tenant: string) => requestsTo(tenant).filter(({ status }) => status === 200).length;

const receiver = createServer((request, response) => {
  const tenant = request.url?.slice(1) ?? '';
  const status = ANSWERS[tenant]?.(requestsTo(tenant).length + 1) ?? 404;
  requests.push({ tenant, status });
  response.writeHead(status, status === 429 ? { 'retry-after': '2' } : {}).end();
}).listen(0, '127.0.0.1');
await once(receiver, 'listening');
const { port } = receiver.address() as AddressInfo;

const database = await openDatabase(DATABASE_URL);
const module = WebhooksModule.on(database.db, AMQP_URL || undefined, { backoff: ['1s', '2s'], digestAfter: '3s' });
const app = await NestFactory.createMicroservice(module, { ...rabbitTransport(), logger: ['fatal', 'error', 'warn'] });
await app.listen();
const [webhooks, mailer] = [app.get(Webhooks), app.get(Mailer)];

async function emit(tenant: string, count: number) {
  await webhooks.addEndpoint(tenant, `http://127.0.0.1:${port}/${tenant}`);
  for (let order = 1; order <= count; order++) await webhooks.emit(tenant, `order.${order}`);
}

async function until(what: string, isDone: () => boolean) {
  for (const deadline = Date.now() + PATIENCE; !isDone(); await sleep(20))
    if (Date.now() > deadline) throw new Error(`Waited ${PATIENCE / 1000} s in vain for ${what}.`);
}

console.log(
  `The service runs on ${DATABASE_URL ? 'PostgreSQL' : 'PGlite'} and ${AMQP_URL ? 'RabbitMQ' : 'the memory broker'}.`,
);
try {
  console.log('\nThe garage is down and the big shop has a backlog. The bakery waits for neither.');
  await emit('garage', 3);
  await emit('bigshop', 300);
  await emit('bakery', 1);
  await until("the bakery's webhook", () => deliveredTo('bakery') === 1);
  console.log(`bakery     got its webhook while the big shop had ${300 - deliveredTo('bigshop')} to go`);

  console.log('\nThe florist answers 429 with "Retry-After: 2".');
  const start = Date.now();
  await emit('florist', 1);
  await until("the florist's webhook", () => deliveredTo('florist') === 1);
  console.log(`florist    got its webhook after ${Date.now() - start} ms`);

  console.log("\nThe garage's endpoint is given up, and the garage gets one mail about all its webhooks.");
  await until('the digest', () => mailer.sent.length > 0);
  for (const { tenant, failedEvents } of mailer.sent)
    console.log(`${tenant.padEnd(10)} was told about ${failedEvents.join(', ')}`);

  await until("the big shop's backlog", () => deliveredTo('bigshop') === 300);
  console.log('bigshop    got all 300 webhooks');
} finally {
  await app.close();
  await database.close();
  receiver.close();
}
