import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from 'amqplib';
import { startChild } from '../../faults/process/child.js';
import { startPostgres } from '../../support/postgres/server.js';
import { startCluster } from '../../support/rabbit/cluster.js';
import { amqpUrl } from '../../support/rabbit/management.js';
import { startProxy } from '../../support/rabbit/proxy.js';
import { tally } from '../ledger.js';
import { seededRandom } from '../workload.js';
import { ask, audit, countOf, TABLES } from './audit.js';
import { FAILOVER, FAULTS } from './faults.js';

const WORK_QUEUES = ['credits', 'receipts'];
const PARKING_QUEUES = ['credits.dlq', 'receipts.dlq', 'warren.parked'];
const CHECK_INTERVAL = 500;

const DEFAULT_OPTIONS = {
  seed: 1,
  transfers: 100_000,
  faults: 100,
  nodes: 3,
  kinds: Object.keys(FAULTS),
  /** Failovers in addition to their share of the faults. */
  failovers: 0,
  /** Makes the payee write beside its transaction. */
  leaks: false,
  /** How long the last effects may stay away. RabbitMQ repeats a failed dead-lettering only after three minutes. */
  patience: 900_000,
  /** The text of the nodes' advanced.config. */
  advancedConfig: undefined,
  progress: (_line) => {},
};

/** A place for one instance of a service, which successive processes fill. */
async function createMember(role, number, { cluster, databases, databaseProxy, postgres, folder, random, ...rest }) {
  const proxies = await Promise.all(cluster.nodes.map(({ port }) => startProxy(port)));
  const urls = proxies.map((_, index) => amqpUrl(proxies[(index + number) % proxies.length].port));
  const databaseUrl = postgres.urlOf(databases[role], { through: databaseProxy.port });
  let isExpectedToEnd = false;
  let generation = 0;
  return {
    role,
    proxies,
    start() {
      const name = `${role}${number}.${++generation}`;
      const journal = join(folder, `${name}.jsonl`);
      const settings = { role, journal, urls, databaseUrl, leaks: rest.leaks, seed: random.below(2 ** 30) };
      isExpectedToEnd = false;
      this.child = startChild(new URL('service.js', import.meta.url), settings);
      this.child.exited.then((end) => isExpectedToEnd || rest.crashed(new Error(`${name}: ${JSON.stringify(end)}`)));
      return this.child.ask('ready');
    },
    end(signal) {
      isExpectedToEnd = true;
      return this.child?.signal(signal);
    },
  };
}

/** Runs transfers between two services under faults, and resolves to the figures and the broken promises. */
export async function runTransfers(given) {
  const options = { ...DEFAULT_OPTIONS, ...given };
  const { version, nodes: size, advancedConfig, seed, leaks } = options;
  const folder = await mkdtemp(join(tmpdir(), 'warren-transfers-'));
  options.progress(`The logs are in ${folder}. They are kept if the run fails.`);
  const forgotten = { debits: new Set(), credits: new Set(), receipts: new Set() };
  const scene = { folder, leaks, members: [], databases: {}, forgotten, random: seededRandom(seed) };
  const crash = new Promise((_, reject) => (scene.crashed = reject));
  try {
    scene.cluster = await startCluster({ version, size, advancedConfig });
    scene.postgres = await startPostgres({ durable: true });
    scene.databaseProxy = await startProxy(scene.postgres.port);
    for (const [role, tables] of Object.entries(TABLES)) {
      scene.databases[role] = await scene.postgres.createDatabase();
      for (const table of tables) await ask(scene, role, `create table ${table} (id text)`);
      for (const number of [1, 2]) scene.members.push(await createMember(role, number, scene));
    }
    const report = await Promise.race([play(scene, options), crash]);
    if (report.violations.length === 0 || leaks) await rm(folder, { recursive: true });
    return report;
  } finally {
    await Promise.all(scene.members.map((member) => member.end('SIGKILL')));
    await Promise.all(scene.members.flatMap(({ proxies }) => proxies).map((proxy) => proxy.close()));
    await Promise.all([scene.databaseProxy?.close(), scene.postgres?.dispose(), scene.cluster?.dispose()]);
  }
}

async function play(scene, { seed, transfers, faults, kinds, failovers, patience, progress }) {
  const { members, random, cluster } = scene;
  const startedAt = Date.now();
  const banks = members.filter(({ role }) => role === 'bank');
  const order = (count) => Promise.all(banks.map(({ child }) => child.ask('add', Math.ceil(count / banks.length))));
  await Promise.all(members.map((member) => member.start()));

  const chosen = Array.from({ length: faults }, (_, index) => kinds[index % kinds.length]);
  const deck = [...chosen, ...Array(failovers).fill(FAILOVER)].map((kind) => ({ kind, place: random() }));
  for (const [index, { kind }] of deck.sort((a, b) => a.place - b.place).entries()) {
    await order(transfers / deck.length);
    await sleep(100 + random.below(400));
    await FAULTS[kind](scene, order);
    progress(`${index + 1}/${deck.length} ${kind}`);
    await sleep(random.below(1500));
  }

  progress('Waiting for the last transfers.');
  let parked;
  for (const deadline = Date.now() + patience; ; await sleep(CHECK_INTERVAL)) {
    parked = await messagesIn(cluster, PARKING_QUEUES);
    if (Date.now() > deadline) break;
    if ((await Promise.all(banks.map(({ child }) => child.ask('owed')))).some((owed) => owed > 0)) continue;
    // A bank that was killed has taken its share of the load with it.
    const debits = await countOf(scene, 'bank', 'debits');
    if (debits < transfers) await order(transfers - debits);
    else if ((await isQuiet(scene)) && (await audit(scene)).unfinished <= parked && (await isQuiet(scene))) break;
  }

  const { violations, unfinished: _unfinished, ...figures } = await audit(scene);
  return {
    version: cluster.nodes[0].fullVersion,
    seed,
    seconds: Math.round((Date.now() - startedAt) / 1000),
    faults: tally(deck.map(({ kind }) => kind)),
    ...figures,
    violations: parked > 0 ? [...violations, { what: 'parked', count: parked }] : violations,
  };
}

async function messagesIn({ nodes }, queues) {
  const connection = (await connect(nodes[0].url)).on('error', () => {});
  let total = 0;
  for (const queue of queues) {
    const channel = (await connection.createChannel()).on('error', () => {});
    const unlessAbsent = (error) => (error.code === 404 && /no queue/.test(error.message) ? {} : Promise.reject(error));
    total += (await channel.checkQueue(queue).catch(unlessAbsent)).messageCount ?? 0;
  }
  await connection.close();
  return total;
}

/** A copy that is still on its way could yet have a second effect. */
async function isQuiet(scene) {
  for (const role of Object.keys(TABLES))
    for (const table of ['warren.warren_outbox', 'warren.warren_outbox_delayed'])
      if ((await countOf(scene, role, table)) > 0) return false;
  return (await messagesIn(scene.cluster, WORK_QUEUES)) === 0;
}
