// Browses a long dead-letter queue on a private RabbitMQ 4.3 node, and prints each figure. It checks every result.
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { NestFactory } from '@nestjs/core';
import { connect } from 'amqplib';
import { RabbitClient, RabbitModule } from 'nestjs-warren';
import { DeadLetterIndex } from '../../dist/modules/admin/dead-letters/letter-index.js';
import { RabbitDashboardModule } from 'nestjs-warren/dashboard';
import { startNode } from '../support/rabbit/node.js';
import { measureDashboard } from './dashboard.js';

const FRAMES = Array.from({ length: 8 }, (_, depth) => `\n    at Shop.step${depth} (/app/dist/shop.js:${depth}:1)`);
const IS_MILLION = process.argv.includes('--million');
const SOURCES = { short: [1000, 250], long: [IS_MILLION ? 1e6 : 100_000, 250], large: [300, 1e6] };

function deadLetter(queue, number, size) {
  const message = number % 10 ? `GET https://shop.test/orders/${number} failed` : `card ${number} was declined`;
  const headers = {
    tenant: `tenant-${number % 50}`,
    'warren-dead-reason': 'rejected',
    'warren-dead-queue': queue,
    'warren-dead-routing-key': 'order.paid',
    'warren-dead-attempts': 3,
    'warren-dead-time': new Date(1.7e12 + number).toISOString(),
    'warren-dead-error-name': 'Error',
    'warren-dead-error-message': message,
    'warren-dead-error-stack': `Error: ${message}${FRAMES.join('')}`,
  };
  const body = Buffer.from(JSON.stringify({ number, note: 'x'.repeat(size - 25) }));
  return [body, { persistent: true, contentType: 'application/json', messageId: randomUUID(), headers }];
}

async function fill(url) {
  const connection = await connect(url);
  const channel = await connection.createConfirmChannel();
  for (const [queue, [count, size]] of Object.entries(SOURCES)) {
    for (let number = 0; number < count; number++) {
      channel.sendToQueue(`${queue}.dlq`, ...deadLetter(queue, number, size));
      if (number % (size > 1000 ? 20 : 2000) === 0) await channel.waitForConfirms();
    }
  }
  await channel.waitForConfirms();
  await connection.close();
}

async function timed(name, work) {
  const start = performance.now();
  const result = await work();
  console.log(`${name}: ${Math.round(performance.now() - start)} ms`);
  return result;
}

function megabytesInUse() {
  // V8 frees dead buffers in the background, and the second collection waits for that.
  globalThis.gc();
  globalThis.gc();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return Math.round((heapUsed + arrayBuffers) / 1e6);
}

async function measure(client) {
  const [short, long, large] = Object.keys(SOURCES).map((queue) => client.deadLetters(queue));
  // The first call pays for compiling the code.
  await short.peek(1);
  assert.equal((await timed('peek(10) on 1,000', () => short.peek(10)))[9].payload.number, 9);
  assert.equal((await timed('peek(10) on 100,000', () => long.peek(10)))[9].payload.number, 9);

  const before = megabytesInUse();
  const index = await timed('first scan of 100,000', () => DeadLetterIndex.build(long));
  console.log(`index: ${megabytesInUse() - before} MB`);
  assert.equal(index.status.indexed, 100_000);
  const groups = await timed('groups', () => index.groups());
  assert.equal((await timed('search of every field', () => index.search({ text: 'orders/99999' }))).total, 1);
  const last = index.ids().at(-1);
  assert.match((await timed("one letter's page", () => index.letter(last))).body.text, /99999/);

  const ids = index.ids({ group: groups[1].id });
  assert.equal(await timed('replay of a group of 10,000', () => index.replay(ids)), 10_000);
  assert.equal(await timed('replay of the other 90,000', () => long.replay()), 90_000);

  const idle = megabytesInUse();
  let most = 0;
  const onProgress = () => (most = Math.max(most, megabytesInUse() - idle));
  assert.equal(await large.replay({ onProgress }), 300);
  console.log(`most memory in a replay of 300 of 1 MB: ${most} MB`);
}

/** Ten times as many as the dashboard indexes. */
async function measureMillion(client) {
  const long = client.deadLetters('long');
  await client.deadLetters('short').peek(1);
  assert.equal((await timed('peek(10) on 1,000,000', () => long.peek(10)))[9].payload.number, 9);

  const before = megabytesInUse();
  const index = await timed('first scan of 1,000,000', () => DeadLetterIndex.build(long));
  console.log(`index: ${megabytesInUse() - before} MB`);
  assert.equal(index.status.indexed, 100_000);
  assert.equal((await timed('summary of 1,000,000', () => long.summary())).count, 1e6);
  assert.equal(await timed('replay of 1,000,000', () => long.replay()), 1e6);
  console.log(`peak resident memory: ${Math.round(process.resourceUsage().maxRSS / 1000)} MB`);
}

const node = await startNode({ version: '4.3' });
try {
  const rabbit = RabbitModule.forRoot({ url: node.url, queues: Object.keys(SOURCES) });
  const dashboard = RabbitDashboardModule.register({
    path: 'queues',
    authorize: () => ({ user: 'bench', canWrite: true }),
  });
  const app = await NestFactory.create({ module: class {}, imports: [rabbit, dashboard] }, { logger: false });
  await app.listen(0, '127.0.0.1');
  try {
    await fill(node.url);
    if (process.argv.includes('--dashboard'))
      await measureDashboard(`${await app.getUrl()}/queues`, { timed, megabytesInUse });
    else await (IS_MILLION ? measureMillion : measure)(app.get(RabbitClient));
  } finally {
    await app.close();
  }
} finally {
  await node.dispose();
}
