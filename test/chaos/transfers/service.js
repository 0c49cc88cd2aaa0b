// Two services, each with a database of its own. The bank debits and orders a credit; the payee credits and sends a receipt.
// No table has a unique key, so that an effect which happens twice shows as two rows.
import { answer, controller, logger, moduleOf, settings } from '../../faults/process/app.js';
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { NestFactory } from '@nestjs/core';
import { DeadLetter, QueueConsumer, RabbitClient, RabbitModule, rabbitTransport } from 'nestjs-warren';
import { fromPg, Inbox } from 'nestjs-warren/postgres';
import pg from 'pg';
import { seededRandom } from '../workload.js';

const WRITERS = 4;
const ACCOUNTS = 200;
const EXCHANGE = 'transfers';
const RETRY = { retries: 50, delay: 200, factor: 2, maxDelay: 2000 };

const random = seededRandom(settings.seed);
const pool = new pg.Pool({ connectionString: settings.databaseUrl, max: 10 });
let owed = 0;

class Handlers {
  async credit({ id, isFlaky }, context) {
    // The mistake that the audit exists to catch: a write beside the transaction.
    await (settings.leaks ? pool : context.transaction).query('insert into credits values ($1)', [id]);
    await context.publish('receipts', { id }, { exchange: EXCHANGE });
    if (isFlaky && context.attempt === 1) throw new Error('planned failure');
  }

  async receipt({ id }, context) {
    await context.transaction.query('insert into receipts values ($1)', [id]);
  }
}

async function transfer() {
  const id = randomUUID();
  const share = random();
  const outbox = await pool.connect();
  try {
    await outbox.query('begin');
    await outbox.query('insert into debits values ($1)', [id]);
    const options = { outbox, exchange: EXCHANGE, messageId: id, delay: share < 0.05 ? 700 : undefined };
    const partitionKey = random() < 0.5 ? String(random.below(ACCOUNTS)) : undefined;
    await client.publish('credits', { id, isFlaky: random() < 0.02 }, { ...options, partitionKey });
    await outbox.query(share < 0.9 ? 'commit' : 'rollback');
    if (share >= 0.9) await outbox.query('insert into rollbacks values ($1)', [id]);
    outbox.release();
    return share < 0.9;
  } catch (error) {
    outbox.release(true);
    throw error;
  }
}

/** Whether a commit that failed took effect is for the database to say. */
async function write() {
  for (;;) {
    if (owed <= 0) await sleep(20);
    else if (await transfer().catch(() => sleep(100))) owed--;
  }
}

const [method, queue] = settings.role === 'bank' ? ['receipt', 'receipts'] : ['credit', 'credits'];
const consumer = QueueConsumer({ queue, exchange: EXCHANGE, routingKey: queue });
const module = moduleOf({
  imports: [RabbitModule.forRoot({ url: settings.urls, heartbeat: '2s', database: fromPg(pool) })],
  controllers: [controller(Handlers, { [method]: [consumer, DeadLetter({ retry: RETRY }), Inbox()] })],
});
const app = await NestFactory.createMicroservice(module, { ...rabbitTransport(), logger });
const client = app.get(RabbitClient);
await app.listen();
if (settings.role === 'bank') for (let writer = 0; writer < WRITERS; writer++) void write();
answer({ ready() {}, add: (count) => void (owed += count), owed: () => owed });
