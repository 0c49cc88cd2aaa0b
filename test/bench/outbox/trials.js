// Runs one trial, checks that its work was really done, and prints its figure.
import { setTimeout as sleep } from 'node:timers/promises';
import { bareDrain, peerDrain } from './rivals.js';
import * as stage from './stage.js';

const { BODY, channel, countOf, createApp, expectCount, inTransaction, job, payloadOf, pool } = stage;
const { QUEUE, queued, rateOf, until, WRITERS } = stage;
const { QueueConsumer } = await stage.load();
const postgres = await stage.load('postgres');
const { MemoryBroker } = await stage.load('testing');
const OUTBOX = 'warren.warren_outbox';
const DELAYED = 'warren.warren_outbox_delayed';
const WARM_UP = 2000;
const WAVE = 10_000;

/** Writes rows and relays none. */
async function startWriter() {
  const broker = new MemoryBroker();
  broker.stop();
  const app = await createApp({ broker, startup: { wait: false } });
  await app.listen();
  return app;
}

/** Resolves to a function that makes many copies of a real row, each with its own id, body and key. */
async function rowMaker() {
  const writer = await startWriter();
  const options = { messageId: '<id>', partitionKey: job.keys && '<key>' };
  await inTransaction((outbox) => writer.client.publish(QUEUE, 0, { ...options, outbox }));
  await writer.close();
  const [{ envelope }] = (await pool.query(`delete from ${OUTBOX} returning envelope`)).rows;
  const key = job.keys ? `(n % ${job.keys})::text` : 'null';
  return (table, count, dueAt) =>
    pool.query(
      `insert into ${table} (connection, due_at, partition_key, envelope, body ${table === DELAYED ? ', message_id' : ''})
      select '', $1, ${key}, replace(replace($2, '<id>', n::text), '<key>', coalesce(${key}, '')), (${BODY})::bytea
        ${table === DELAYED ? ', n' : ''} from generate_series(1, ${count}) as n`,
      [dueAt, envelope],
    );
}

/** The time includes the application's start: connecting, and checking the tables. */
async function drain() {
  const makeRows = await rowMaker();
  const table = job.isDelayed ? DELAYED : OUTBOX;
  await makeRows(DELAYED, job.waiting, Date.now() + 86_400_000);
  await makeRows(table, job.count, Date.now());
  await pool.query(`vacuum analyze ${OUTBOX}, ${DELAYED}`);
  // By default, confirms are held for the first seconds of a connection, which would hide the rate behind a fixed wait.
  const app = await createApp(job.waitsForNewQueues ? {} : { topology: 'none' });
  const rate = await rateOf(() => app.listen().then(() => until(async () => (await queued()) >= job.count)));
  await app.close();
  expectCount('rows', await countOf(OUTBOX), 0);
  expectCount('messages', await queued(), job.count);
  return rate;
}

async function size() {
  const makeRows = await rowMaker();
  await (await createApp()).listen();
  for (let sent = 0; sent < job.count; sent += WAVE) {
    await makeRows(OUTBOX, WAVE, Date.now());
    await until(async () => (await queued()) >= WAVE);
    await channel.purgeQueue(QUEUE);
  }
  const tables = "select oid from pg_class where relnamespace = 'warren'::regnamespace and relkind = 'r'";
  return (await pool.query(`select sum(pg_total_relation_size(oid)) from (${tables}) as tables`)).rows[0].sum / 2 ** 20;
}

async function commit() {
  const { client } = await startWriter();
  await pool.query(`create table if not exists orders (id int, cents int);
    create table if not exists by_hand (id bigserial primary key, queue text, properties text, body bytea);
    truncate orders, by_hand, ${OUTBOX}`);
  const write = job.isByHand
    ? (outbox, id) =>
        outbox.query('insert into by_hand (queue, properties, body) values ($1, $2, $3)', [
          QUEUE,
          JSON.stringify({ messageId: crypto.randomUUID(), contentType: 'application/json', timestamp: Date.now() }),
          Buffer.from(JSON.stringify(payloadOf(id))),
        ])
    : (outbox, id) => client.publish(QUEUE, payloadOf(id), { outbox, partitionKey: job.keys && `${id % job.keys}` });
  const commitMany = (count) => {
    const order = (id) => (tx) => tx.query('insert into orders values ($1, 100)', [id]).then(() => write(tx, id));
    const writer = async () => {
      while (count > 0) await inTransaction(order(count--));
    };
    return Promise.all(Array.from({ length: WRITERS }, writer));
  };
  await commitMany(WARM_UP);
  const rate = await rateOf(() => commitMany(job.count));
  expectCount('rows', await countOf(job.isByHand ? 'by_hand' : OUTBOX), WARM_UP + job.count);
  return rate;
}

async function inbox() {
  await (await startWriter()).close();
  await pool.query('create table if not exists effects (id int); truncate effects, warren.warren_inbox');
  let handled = 0;
  const effect = (tx, { id }) => tx.query('insert into effects values ($1)', [id]).then(() => handled++);
  const byHand = (payload, { properties }) =>
    inTransaction(async (tx) => {
      const { rowCount } = await tx.query(
        'insert into warren.warren_inbox (queue, message_id, expires_at) values ($1, $2, $3) on conflict do nothing',
        [QUEUE, properties.messageId, Date.now() + 86_400_000],
      );
      if (rowCount > 0) await effect(tx, payload);
    });
  const consumer = QueueConsumer({ queue: QUEUE, prefetch: 100, concurrency: WRITERS });
  const app = await (job.isByHand
    ? createApp({ database: undefined }, [consumer], byHand)
    : createApp({}, [consumer, postgres.Inbox()], (payload, context) => effect(context.transaction, payload)));
  const total = WARM_UP + job.count;
  for (let id = 0; id < total; id++)
    channel.sendToQueue(QUEUE, Buffer.from(JSON.stringify(payloadOf(id))), { messageId: `m${id}`, persistent: true });
  await channel.waitForConfirms();
  await app.listen();
  await until(() => handled >= WARM_UP);
  const [began, before] = [performance.now(), handled];
  await until(() => handled >= total);
  const rate = ((total - before) * 1000) / (performance.now() - began);
  await app.close();
  expectCount('effects', await countOf('effects'), total);
  return rate;
}

/** The median. Two instances relay, and the pauses outlast the lease of either. */
async function latency() {
  let arrived;
  const app = await createApp({}, [QueueConsumer(QUEUE)], () => arrived(performance.now()));
  const apps = [await createApp(), app];
  for (const each of apps) await each.listen();
  const times = [];
  for (let id = 0; id < job.count; id++) {
    await sleep(150);
    const arrival = new Promise((resolve) => (arrived = resolve));
    await inTransaction((outbox) => apps[id % 2].client.publish(QUEUE, payloadOf(id), { outbox }));
    const committed = performance.now();
    times.push((await arrival) - committed);
  }
  return times.sort((a, b) => a - b)[times.length >> 1];
}

const figure = await { drain, bareDrain, peerDrain, size, commit, inbox, latency }[job.trial]();
process.stdout.write(String(figure), () => process.exit());
