import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { startCluster } from '../support/rabbit/cluster.js';
import { FAULTS, schedule } from './faults.js';
import { createFleet } from './fleet.js';
import { Ledger, spread, tally } from './ledger.js';
import { collectParked } from './observer.js';
import { seededRandom } from './workload.js';

const MiB = 2 ** 20;
/** Compiled code is not counted, because it keeps growing as recovery paths warm up. This is room for V8's other records. */
const HEAP_ALLOWANCE = 3 * MiB;
/** Room for channels that open on demand. One closed connection that is kept has over 50 listeners. */
const CHANNEL_ALLOWANCE = 2;
const LISTENER_ALLOWANCE = 40;
/** Enough to use every delay, retry and queue once. */
const CALM_LOAD = 600;
const LARGEST_BURST = 5000;
const SECONDS_PER_FAULT = 5;
const FAULT_TIMEOUT = 180_000;

const DEFAULT_OPTIONS = {
  seed: 1,
  messages: 200_000,
  faults: 100,
  nodes: 3,
  kinds: Object.keys(FAULTS),
  /** Makes the handler ack before it does its work. */
  ackFirst: false,
  /** Makes the publishers leave out each `partitionKey`. */
  ignoreKeys: false,
  /** Sends nothing to the stream. A RabbitMQ 3.10 cluster can itself lose what it has confirmed for one. */
  noStream: false,
  /** How long a confirmed message may stay away. RabbitMQ repeats a failed dead-lettering only after three minutes. */
  patience: 900_000,
  /** The text of the nodes' advanced.config. */
  advancedConfig: undefined,
  progress: (_line) => {},
};

/** Runs the load and the faults, and resolves to the figures and the broken promises. */
export async function runChaos(given) {
  const options = { ...DEFAULT_OPTIONS, ...given };
  const { version, nodes: size, advancedConfig, seed, ackFirst, ignoreKeys, noStream } = options;
  const folder = await mkdtemp(join(tmpdir(), 'warren-chaos-'));
  options.progress(`The journals are in ${folder}. They are kept if the run fails.`);
  const cluster = await startCluster({ version, size, advancedConfig });
  const scene = { cluster, ledger: new Ledger(), random: seededRandom(seed) };
  let crashed;
  const crash = new Promise((_, reject) => (crashed = reject));
  try {
    scene.fleet = await createFleet(cluster.nodes, {
      ...scene,
      folder,
      switches: { ackFirst, ignoreKeys, noStream },
      crashed,
    });
    const report = await Promise.race([play(scene, options), crash]);
    if (report.violations.length === 0 || ackFirst || ignoreKeys) await rm(folder, { recursive: true });
    return report;
  } finally {
    await scene.fleet?.dispose();
    await cluster.dispose();
  }
}

async function play(scene, options) {
  const { cluster, fleet, ledger } = scene;
  const startedAt = Date.now();
  await Promise.all(fleet.members.map((member) => member.start()));
  const before = await calmVitals(scene, options);
  await fleet.consumers[1].start();
  const faults = await strikeAll(scene, options);

  options.progress('Waiting for the last messages.');
  const isComplete = await settle(scene, options);
  for (let confirmed = -1; isComplete && ledger.confirmed > confirmed && ledger.confirmed < options.messages;) {
    confirmed = ledger.confirmed;
    await burst(fleet, Math.min(LARGEST_BURST, options.messages - confirmed + CALM_LOAD));
    await settle(scene, options);
  }
  const after = await calmVitals(scene, isComplete ? options : { patience: 0 });

  const vitals = fleet.veterans.map(({ name }, index) => ({
    name,
    reconnects: ledger.disconnects[name] ?? 0,
    heap: [before[index].heapWithoutCode, after[index].heapWithoutCode],
    channels: [before[index].channels, after[index].channels],
    listeners: [before[index].listeners, after[index].listeners],
  }));
  const recoveries = faults.filter(({ recovery }) => recovery !== undefined);
  const recoveryOf = (kind) => spread(recoveries.filter((f) => f.kind === kind).map(({ recovery }) => recovery));
  return {
    version: cluster.nodes[0].fullVersion,
    seed: options.seed,
    seconds: Math.round((Date.now() - startedAt) / 1000),
    faults: tally(faults.map(({ kind }) => kind)),
    ...ledger.figures(),
    recoveryMs: Object.fromEntries(recoveries.map(({ kind }) => [kind, recoveryOf(kind)])),
    vitals,
    // A run that has lost messages never comes to rest, so its second reading cannot be compared with the first.
    violations: [...ledger.violations(), ...healthViolations(isComplete ? vitals : [], ledger.warnings)],
  };
}

/** Half of the load is steady. The other half comes in bursts, so that each fault meets messages on their way. */
async function strikeAll(scene, { messages, faults: count, kinds, progress }) {
  const { fleet, random } = scene;
  const burstSize = messages / count / 2;
  const setRate = (rate) => Promise.all(fleet.publishers.map((each) => each.setRate(rate / fleet.publishers.length)));
  const faults = [];
  await setRate(burstSize / SECONDS_PER_FAULT);
  for (const kind of schedule(count, kinds, random)) {
    await burst(fleet, burstSize);
    await sleep(random.below(400));
    const startedAt = Date.now();
    const recovery = await withinTime(FAULTS[kind].strike(scene), `No recovery from "${kind}"`);
    faults.push({ kind, recovery });
    const outcome = recovery === undefined ? '' : `, consuming again after ${recovery} ms`;
    progress(`${faults.length}/${count} ${kind}: ${Date.now() - startedAt} ms${outcome}`);
    await sleep(random.below(1000));
  }
  await setRate(0);
  return faults;
}

function burst({ publishers }, size) {
  return Promise.all(publishers.map(({ child }) => child.ask('burst', Math.ceil(size / publishers.length))));
}

/** False if messages or calls were still outstanding when patience ran out. */
async function settle({ cluster, ledger }, { patience }) {
  for (const deadline = Date.now() + patience; ; await sleep(500)) {
    await collectParked(cluster.nodes[0], ledger);
    ledger.catchUp();
    if (ledger.outstanding === 0) return true;
    if (Date.now() > deadline) return false;
  }
}

/**
 * The same load precedes both readings, so that the channels in use are open. The other consumer is stopped, so that the
 * one that is read holds the same partitions, stream group and schedule each time.
 */
async function calmVitals(scene, options) {
  const { fleet } = scene;
  await fleet.consumers[1].end('SIGTERM');
  if (options.patience > 0) await burst(fleet, CALM_LOAD);
  await settle(scene, options);
  return Promise.all(fleet.veterans.map(({ child }) => child.ask('vitals')));
}

function healthViolations(vitals, warnings) {
  const growth = ([before, after]) => after - before;
  return Object.entries({
    'heap grew': vitals.filter(({ heap: [before, after] }) => after > before + HEAP_ALLOWANCE),
    'channels grew': vitals.filter(({ channels }) => growth(channels) > CHANNEL_ALLOWANCE),
    'listeners grew': vitals.filter(({ listeners }) => growth(listeners) > LISTENER_ALLOWANCE),
    'process warning': warnings,
  })
    .filter(([, examples]) => examples.length > 0)
    .map(([what, examples]) => ({ what, count: examples.length, examples }));
}

function withinTime(promise, complaint) {
  const late = sleep(FAULT_TIMEOUT, undefined, { ref: false }).then(() => {
    throw new Error(`${complaint} within ${FAULT_TIMEOUT} ms.`);
  });
  return Promise.race([promise, late]);
}
