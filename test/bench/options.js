import { join, resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { installedVersions } from '../support/rabbit/installations.js';
import { CONTENDERS, GROUPS, WORKLOADS } from './workloads.js';
import { CACHE, NEST_VERSIONS } from './workspace.js';

/** Flags that go together. One that is given beside a preset wins. */
const PRESETS = {
  manual: { workloads: 'manual', contenders: 'warren,nest-tuned,golevelup-tuned,amqplib', docs: true },
  released: { workloads: 'core', contenders: 'warren,released', repetitions: '12' },
  middleware: { workloads: 'consume,publish,rpc-64', contenders: 'warren,middleware', repetitions: '8' },
  providers: { workloads: 'providers', contenders: 'warren,provider', repetitions: '8' },
  boot: { workloads: 'boot-1,boot-100', contenders: 'warren,released', repetitions: '12' },
  contracts: { workloads: 'contracts', repetitions: '8' },
};

export const HELP = `npm run bench -- [flags]     Lists are separated by commas.

  -p, --preset NAME       manual: the rows of docs/performance.md, which it rewrites
                          released: the core rows against the last release
                          middleware: the cost of middleware that only passes messages on
                          providers: a handler on a provider against one on a controller
                          boot: boot against the last release
                          contracts: the cost of a contract beyond its schema's own checks
  -w, --workloads LIST    workloads or groups; all by default
  -c, --contenders LIST   all by default
  -b, --broker LIST       RabbitMQ versions; the newest by default
  -n, --nest LIST         Nest versions; the newest by default
  -r, --repetitions N     5 by default, and fewer for the long rows that have no rival
      --full              every workload on every broker and Nest version
      --scale X           multiplies counts and durations; below 1, nothing is saved unless --results is given
      --profile           writes a V8 CPU profile of each trial, or of its last turn; one repetition by default, nothing saved
      --no-build          uses dist/ as it is
      --results FOLDER    .cache/bench/results by default
      --report            runs nothing: prints the tables and targets of the saved rows
      --docs              rewrites the table and chart of docs/performance.md from the saved rows

With none of -p, -w, -b, -n and --full, the core group also runs on the older broker and on the older Nest.

Contenders: ${Object.keys(CONTENDERS).join(', ')}
Groups: ${Object.keys(GROUPS).join(', ')}
Workloads:
${Object.values(WORKLOADS)
  .map(({ name, title }) => `  ${name.padEnd(22)}${title}`)
  .join('\n')}

Figures:
  p50, p99    from a call to its confirm or reply; where one process publishes and consumes, to the handler, less any delay
  CPU µs      the process's user and system time for each message
  Live MB     the heap and its buffers after a full collection, sampled ten times
  Opening ms  from when a consumer resumes until it starts a message of another key that is behind the whole backlog
  Handover ms the same for the next instance, from when the first instance begins to shut down
  ms late     of delays spread evenly from 10 ms to 10 s, sent at 1,000 a second. It depends on the broker's disk.

golevelup cannot route among subscribers on one queue, so in handlers-200 it has one, which takes every key.`;

function listOf(flag, text, known) {
  const names = text?.split(',');
  const unknown = names?.find((name) => !known.includes(name));
  if (unknown !== undefined) throw new Error(`--${flag} has no "${unknown}". Choose from: ${known.join(', ')}.`);
  return names;
}

function positive(flag, text, isValid = Number.isFinite) {
  if (text === undefined) return undefined;
  if (!(isValid(Number(text)) && Number(text) > 0)) throw new Error(`--${flag} cannot be "${text}". See --help.`);
  return Number(text);
}

/** The rows to run, as `{ workload, broker, nest }`. */
function planOf(flags, contenders) {
  const [allBrokers, allNests] = [installedVersions().reverse(), Object.keys(NEST_VERSIONS).reverse()];
  const names = listOf('workloads', flags.workloads, [...Object.keys(GROUPS), ...Object.keys(WORKLOADS)]);
  const chosen = names?.flatMap((name) => GROUPS[name] ?? name);
  const isDefault = !flags.workloads && !flags.broker && !flags.nest && !flags.full;
  const spread = (all) => (flags.full || isDefault ? all : all.slice(0, 1));
  const brokers = listOf('broker', flags.broker, allBrokers) ?? spread(allBrokers);
  const nests = listOf('nest', flags.nest, allNests) ?? spread(allNests);

  const plan = Object.values(WORKLOADS)
    .filter((workload) => chosen?.includes(workload.name) ?? true)
    .filter((workload) => workload.contenders.some((name) => contenders.includes(name)))
    .flatMap((workload) => {
      if (!workload.inMemory && brokers.length === 0) throw new Error(`${workload.name} needs RabbitMQ installed.`);
      return (workload.inMemory ? ['memory'] : brokers).flatMap((broker, olderBroker) =>
        nests
          .filter((_, olderNest) => !isDefault || olderBroker + olderNest <= (workload.core ? 1 : 0))
          .map((nest) => ({ workload, broker, nest })),
      );
    });
  if (plan.length === 0) throw new Error('None of these contenders runs any of these workloads.');
  return plan;
}

export function readOptions() {
  const text = (short) => ({ type: 'string', ...(short && { short }) });
  const flag = { type: 'boolean' };
  const { values: given } = parseArgs({
    options: {
      preset: text('p'),
      workloads: text('w'),
      contenders: text('c'),
      broker: text('b'),
      nest: text('n'),
      repetitions: text('r'),
      scale: text(),
      results: text(),
      docs: flag,
      full: flag,
      profile: flag,
      'no-build': flag,
      report: flag,
      help: flag,
    },
  });
  const presets = listOf('preset', given.preset, Object.keys(PRESETS)) ?? [];
  const flags = Object.assign({}, ...presets.map((name) => PRESETS[name]), given);
  const contenders = listOf('contenders', flags.contenders, Object.keys(CONTENDERS)) ?? Object.keys(CONTENDERS);
  const scale = positive('scale', flags.scale) ?? 1;
  return {
    ...flags,
    contenders,
    scale,
    plan: flags.report || flags.help ? [] : planOf(flags, contenders),
    repetitions: positive('repetitions', flags.repetitions, Number.isInteger) ?? (flags.profile ? 1 : undefined),
    isSaved: !flags.profile && (scale >= 1 || flags.results !== undefined),
    results: resolve(flags.results ?? join(CACHE, 'results')),
  };
}
