import { join, resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { installedVersions } from '../support/rabbit/installations.js';
import { CONTENDERS, GROUPS, WORKLOADS } from './workloads.js';
import { CACHE, NEST_VERSIONS, ROOT } from './workspace.js';

export const HELP = `npm run bench -- [flags]     Lists are separated by commas.

  -w, --workloads LIST    workloads or groups; all by default
  -c, --contenders LIST   all by default
  -b, --broker LIST       RabbitMQ versions; the newest by default
  -n, --nest LIST         Nest versions; the newest by default
  -r, --repetitions N     5 by default, and fewer for the long rows that have no rival
      --full              every workload on every broker and Nest version
      --scale X           multiplies counts and durations; below 1, nothing is saved unless --results is given
      --profile           writes a V8 CPU profile of each measured phase; one repetition by default, nothing saved
      --no-build          uses dist/ as it is
      --results FOLDER    .cache/bench/results by default
      --report            runs nothing: prints the targets of the saved rows, and writes performance.md and its chart
      --docs FOLDER       where performance.md is; docs by default

With none of -w, -b, -n and --full, the core group also runs on the older broker and on the older Nest.

Contenders: ${Object.keys(CONTENDERS).join(', ')}
Groups: ${Object.keys(GROUPS).join(', ')}
Workloads:
${Object.values(WORKLOADS)
  .map(({ name, title }) => `  ${name.padEnd(22)}${title}`)
  .join('\n')}`;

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
  const { values: flags } = parseArgs({
    options: {
      workloads: text('w'),
      contenders: text('c'),
      broker: text('b'),
      nest: text('n'),
      repetitions: text('r'),
      scale: text(),
      results: text(),
      docs: text(),
      full: flag,
      profile: flag,
      'no-build': flag,
      report: flag,
      help: flag,
    },
  });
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
    docs: resolve(flags.docs ?? join(ROOT, 'docs')),
  };
}
