// npm run bench:outbox -- [workload...] [--scale 1] [--repetitions 3]. The method is in docs/postgres.md.
import { execFile, execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, writeFileSync } from 'node:fs';
import { availableParallelism, cpus } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs, promisify } from 'node:util';
import { query, startPostgres } from '../../support/postgres/server.js';
import { startNode } from '../../support/rabbit/node.js';
import { tiedToThisProcess } from '../../support/rabbit/owned.js';
import { buildReleased } from '../../support/released.js';
import { CACHE } from '../workspace.js';

const PEER = { 'pg-transactional-outbox': '0.5.7' };
const TRIAL_TIMEOUT = 300_000;
const RELEASE = '0.2.0';

/** The present code and the release take turns at one job. */
const besideRelease = (job, least) => ({
  jobs: { warren: job, [RELEASE]: { ...job, release: RELEASE } },
  targets: least ? [['warren', RELEASE, least]] : [],
});

/** Each contender's job, and the targets as [contender, baseline, least ratio]. Without `unit`, a figure is a rate. */
const WORKLOADS = {
  drain: {
    jobs: {
      warren: { trial: 'drain', count: 60_000 },
      'warren, 1,000 keys': { trial: 'drain', count: 60_000, keys: 1000 },
      'bare relay': { trial: 'bareDrain', count: 60_000 },
      'peer, batches of 100': { trial: 'peerDrain', count: 2000, batch: 100 },
      'peer, batches of 500': { trial: 'peerDrain', count: 2000, batch: 500 },
    },
    targets: [
      ['warren', 'peer, batches of 100', 20],
      ['warren', 'peer, batches of 500', 20],
      ['warren', 'bare relay', 0.6],
      ['warren, 1,000 keys', 'bare relay', 0.4],
    ],
  },
  commit: {
    jobs: {
      warren: { trial: 'commit', count: 8000 },
      'warren, with a key': { trial: 'commit', count: 8000, keys: 1000 },
      'by hand': { trial: 'commit', count: 8000, isByHand: true },
    },
    targets: [
      ['warren', 'by hand', 0.9],
      ['warren, with a key', 'by hand', 0.9],
    ],
  },
  inbox: {
    jobs: { warren: { trial: 'inbox', count: 8000 }, 'by hand': { trial: 'inbox', count: 8000, isByHand: true } },
    targets: [['warren', 'by hand', 0.85]],
  },
  'release-drain': besideRelease({ trial: 'drain', count: 60_000 }, 0.95),
  'release-drain-keys': besideRelease({ trial: 'drain', count: 60_000, keys: 1000 }, 0.95),
  'release-drain-after-connect': besideRelease({ trial: 'drain', count: 60_000, waitsForNewQueues: true }),
  'release-inbox': besideRelease({ trial: 'inbox', count: 8000 }, 0.95),
  'release-commit': besideRelease({ trial: 'commit', count: 8000 }),
  'release-commit-keys': besideRelease({ trial: 'commit', count: 8000, keys: 1000 }),
  latency: { unit: 'ms', repetitions: 1, jobs: { 'commit to handler': { trial: 'latency', count: 60 } } },
  waiting: {
    jobs: {
      alone: { trial: 'drain', count: 40_000, isDelayed: true },
      'beside a million': { trial: 'drain', count: 40_000, isDelayed: true, waiting: 1_000_000 },
    },
    targets: [['beside a million', 'alone', 0.95]],
  },
  size: { unit: 'MiB', repetitions: 1, jobs: { 'after a million messages': { trial: 'size', count: 1_000_000 } } },
};

function installPeer() {
  const folder = join(CACHE, `outbox-${Object.values(PEER)}`);
  if (existsSync(join(folder, 'package-lock.json'))) return folder;
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, 'package.json'), JSON.stringify({ private: true, dependencies: PEER }));
  execFileSync('npm', ['install', '--ignore-scripts', '--no-audit', '--no-fund'], { cwd: folder, stdio: 'inherit' });
  return folder;
}

/** In a process of its own, so that no contender inherits another's heap or async hooks. */
async function runTrial(job) {
  const script = fileURLToPath(new URL('trials.js', import.meta.url));
  const [file, ...args] = tiedToThisProcess([process.execPath, script, JSON.stringify(job)]);
  return Number((await promisify(execFile)(file, args, { timeout: TRIAL_TIMEOUT })).stdout);
}

const median = (figures) => figures.toSorted((a, b) => a - b)[figures.length >> 1];
const shown = (figure) => figure.toLocaleString('en', { maximumSignificantDigits: 3 });

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { scale: { type: 'string', default: '1' }, repetitions: { type: 'string', default: '3' } },
});
const [scale, rounds] = [Number(values.scale), Number(values.repetitions)];
if (!(scale > 0 && rounds >= 1)) throw new Error('--scale must be above 0, and --repetitions at least 1.');
const unknown = positionals.find((name) => !Object.hasOwn(WORKLOADS, name));
if (unknown) throw new Error(`There is no workload "${unknown}". There are: ${Object.keys(WORKLOADS).join(', ')}.`);

const chosen = positionals.length > 0 ? positionals : Object.keys(WORKLOADS);
const allJobs = chosen.flatMap((name) => Object.values(WORKLOADS[name].jobs));
const peerFolder = allJobs.some(({ trial }) => trial === 'peerDrain') ? installPeer() : undefined;
if (allJobs.some(({ release }) => release)) buildReleased(RELEASE);
const [node, postgres] = await Promise.all([startNode(), startPostgres({ durable: true })]);
try {
  const [{ server_version }] = await query(postgres.url, 'show server_version');
  console.log(`${availableParallelism()} cores of ${cpus()[0].model.trim()}, Node ${process.versions.node}`);
  console.log(`RabbitMQ ${node.fullVersion}, PostgreSQL ${server_version}`);
  for (const name of chosen) {
    const { jobs, targets = [], unit = 'a second', repetitions = rounds } = WORKLOADS[name];
    const figures = {};
    const databases = {};
    // Contenders take turns, so that a drift of the machine meets them all.
    for (let round = 0; round < repetitions; round++) {
      for (const [contender, { count, waiting = 0, ...job }] of Object.entries(jobs)) {
        const databaseUrl = (databases[contender] ??= postgres.urlOf(await postgres.createDatabase()));
        const sizes = { count: Math.ceil(count * scale), waiting: round === 0 ? Math.ceil(waiting * scale) : 0 };
        (figures[contender] ??= []).push(await runTrial({ ...job, ...sizes, url: node.url, databaseUrl, peerFolder }));
      }
    }
    console.log(`\n${name}`);
    for (const [contender, all] of Object.entries(figures))
      console.log(`  ${contender}: ${shown(median(all))} ${unit} (${all.map(shown).join('; ')})`);
    for (const [contender, baseline, least] of targets) {
      const ratio = median(figures[contender]) / median(figures[baseline]);
      console.log(`  ${contender} / ${baseline}: ${shown(ratio)}, ${ratio >= least ? 'meets' : 'MISSES'} ${least}`);
    }
  }
} finally {
  await Promise.all([node.dispose(), postgres.dispose()]);
}
