// What every trial has: its job, a pool, a fresh queue, and ways to fill and to check them.
import 'reflect-metadata';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Controller, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Ctx, Payload } from '@nestjs/microservices';
import { connect } from 'amqplib';
import pg from 'pg';
import { buildReleased } from '../../support/released.js';

export const QUEUE = 'outbox';
export const WRITERS = 16;
export const job = JSON.parse(process.argv[2]);

/** An entry point of the present code, or of the release that the job names. */
export const load = (entry = '') =>
  import(job.release ? join(buildReleased(job.release), 'dist/esm', entry, 'index.js') : join('nestjs-warren', entry));
const { RabbitClient, RabbitModule, rabbitTransport } = await load();
const { fromPg } = await load('postgres');

export const pool = new pg.Pool({ connectionString: job.databaseUrl, max: WRITERS + 1 });
export const payloadOf = (id) => ({ id, text: 'x'.repeat(230) });

/** The same body, as SQL over a series `n`. */
export const BODY = `'{"id":' || n || ',"text":"' || repeat('x', 230) || '"}'`;

export const channel = await (await connect(job.url, { noDelay: true })).createConfirmChannel();
// Classic, so that the relay is the limit and not the queue.
await channel.deleteQueue(QUEUE);
await channel.assertQueue(QUEUE, { arguments: { 'x-queue-type': 'classic' } });

export const countOf = async (table) => Number((await pool.query(`select count(*) from ${table}`)).rows[0].count);
export const queued = async () => (await channel.checkQueue(QUEUE)).messageCount;

export function expectCount(what, actual, expected) {
  if (actual !== expected) throw new Error(`There are ${actual} ${what}, not ${expected}.`);
}

export async function until(holds) {
  while (!(await holds())) await sleep(10);
}

/** Per second, for `job.count` units. The log is flushed first, so that no trial pays for its preparation. */
export async function rateOf(work) {
  await pool.query('checkpoint');
  const began = performance.now();
  await work();
  return (job.count * 1000) / (performance.now() - began);
}

export async function inTransaction(work) {
  const client = await pool.connect();
  await client.query('begin');
  await work(client);
  await client.query('commit');
  client.release();
}

/** An application that has not started. `handle`, with its decorators, is its one handler. */
export async function createApp(options, decorators, handle) {
  class Handlers {
    handle(payload, context) {
      return handle(payload, context);
    }
  }
  const { prototype } = Handlers;
  Payload()(prototype, 'handle', 0);
  Ctx()(prototype, 'handle', 1);
  Reflect.decorate(decorators ?? [], prototype, 'handle', Object.getOwnPropertyDescriptor(prototype, 'handle'));
  const metadata = {
    imports: [RabbitModule.forRoot({ url: job.url, database: fromPg(pool), ...options })],
    controllers: [Reflect.decorate([Controller()], Handlers)],
  };
  const module = Reflect.decorate([Module(metadata)], class AppModule {});
  const app = await NestFactory.createMicroservice(module, { ...rabbitTransport(), logger: false });
  return { client: app.get(RabbitClient), listen: () => app.listen(), close: () => app.close() };
}
