// Measures how late a tick reaches its method, and the takeover after a kill, on a private RabbitMQ 4.3 node.
import assert from 'node:assert/strict';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { spread } from '../chaos/ledger.js';
import { startChild } from '../faults/process/child.js';
import { journalReader } from '../faults/process/journal.js';
import { startNode } from '../support/rabbit/node.js';

const SECONDS = Number(process.argv[2] ?? 100);
const KILLS = 5;
/** A tick is not late for it, but its transaction ends only when RabbitMQ has saved the new queues. */
const WARM_UP = 4000;

const node = await startNode({ version: '4.3' });
const folder = await mkdtemp(join(tmpdir(), 'warren-bench-'));
const journal = join(folder, 'journal.jsonl');
const read = journalReader(journal);
const instances = [];
const runs = [];
const readRuns = () => runs.push(...read().filter(({ event }) => event === 'tick'));

async function addInstance() {
  const child = startChild(new URL('child/schedule.js', import.meta.url), { url: node.url, journal });
  instances.push(child);
  await child.ask('ready');
}

/** The kill comes just before a tick, so that the tick has to wait for the whole takeover. */
async function takeover() {
  await sleep(1990 - (Date.now() % 1000));
  const killedAt = Date.now();
  await instances.shift().signal('SIGKILL');
  const next = () => runs.find(({ time }) => time > killedAt);
  for (; !next(); readRuns()) {
    assert.ok(Date.now() - killedAt < 30_000, 'No instance took over.');
    await sleep(100);
  }
  await addInstance();
  return next().at - killedAt;
}

try {
  await addInstance();
  await addInstance();
  await sleep(WARM_UP);
  const from = Date.now();
  await sleep(SECONDS * 1000);
  readRuns();
  const lateness = spread(runs.filter(({ time }) => time > from).map(({ at, time }) => at - time));
  console.log(`lateness in ms: ${JSON.stringify(lateness)}; under 50 at p99: ${lateness.p99 < 50}`);

  const takeovers = [];
  while (takeovers.length < KILLS) takeovers.push(await takeover());
  console.log(
    `from a kill to the next run in ms: ${takeovers.join(', ')}; under 2000: ${Math.max(...takeovers) < 2000}`,
  );
  const times = runs.filter(({ redelivered }) => !redelivered).map(({ time }) => time);
  assert.equal(new Set(times).size, times.length, 'A tick was doubled.');
  assert.equal(new Set(runs.map(({ time }) => time)).size, (runs.at(-1).time - runs[0].time) / 1000 + 1);
} finally {
  await Promise.all(instances.map((child) => child.signal('SIGKILL')));
  await rm(folder, { recursive: true });
  await node.dispose();
}
