// The project's speed and memory targets, and how a set of rows fares against them.
import { median, pairedRatio, valuesOf } from './results.js';
import { GROUPS, WORKLOADS } from './workloads.js';

const DEFAULT_PEERS = ['nest', 'golevelup'];
export const TUNED_PEERS = ['nest-tuned', 'golevelup-tuned'];
const AHEAD_OF_TUNED = { 'rpc-1000': 2, 'rpc-64': 1.6, 'proxy-send': 1.6, consume: 1.4, 'rpc-1': 1.15 };

const RATIOS = [
  ...GROUPS.compared.map((name) => ({
    workloads: [name],
    against: 'the faster peer, tuned',
    rivals: TUNED_PEERS,
    least: AHEAD_OF_TUNED[name] ?? 1,
  })),
  { workloads: ['rpc-1'], against: 'the faster peer, default options', rivals: DEFAULT_PEERS, least: 100 },
  { workloads: ['rpc-64'], against: 'the faster peer, default options', rivals: DEFAULT_PEERS, least: 2 },
  { workloads: ['publish'], against: "Nest's transport, tuned", rivals: ['nest-tuned'], least: 1.3 },
  { workloads: ['publish'], against: 'bare amqplib', rivals: ['amqplib'], least: 0.97 },
  {
    workloads: ['consume', 'rpc-1', 'rpc-64', 'rpc-1000', 'proxy-send'],
    against: 'bare amqplib',
    rivals: ['amqplib'],
    least: 0.9,
  },
];
const CPU_SHARES = { consume: 0.75, 'rpc-1': 0.75, 'rpc-64': 0.5, 'rpc-1000': 0.5, 'proxy-send': 0.5 };

/** These margins are smaller than the noise of one trial, so they are judged by a confidence interval. */
const CLOSE_PAIRS = [
  { what: 'speed against the last release', pair: ['warren', 'released'], least: 0.97, group: 'released' },
  { what: 'speed against bare amqplib', pair: ['warren', 'amqplib'], least: 0.95, group: 'consume-1000' },
  { what: 'speed against a stated prefetch', pair: ['defaults', 'warren'], least: 0.85, group: 'consume-default' },
  { what: 'speed with middleware against without', pair: ['middleware', 'warren'], least: 0.9 },
  { what: 'speed on a provider against a controller', pair: ['provider', 'warren'], least: 0.97, group: 'providers' },
  {
    what: 'speed with a contract against checks by hand',
    pair: ['contract', 'schema'],
    least: 0.95,
    group: 'contracts',
  },
];

const PARTITION_PAIRS = [
  { workload: 'keyed-partitions', base: 'keyed-plain', least: 0.7 },
  { workload: 'keyed-loop-partitions', base: 'keyed-loop-plain', least: 0.7 },
  { workload: 'ordered-partitions', base: 'ordered-single', least: 15 },
  { workload: 'fair-keys-100k', base: 'fair-keys-100', least: 0.8 },
];

const MB_PER_MIB = 2 ** 20 / 1e6;

/** What counts as flat: the second half's peak against the first's, and the cost when large against when small. */
const FLAT_HEAP = 1.1;
const FLAT_COST = 1.5;
const SIZE_PAIRS = {
  'memory-queued-1m': 'memory-queued-10k',
  'memory-ranked-1m': 'memory-ranked-10k',
  'memory-bindings-10k': 'memory-bindings-10',
};

/** At a steady rate, speed is the inverse of the median latency. */
function speedOf(row, contender) {
  return WORKLOADS[row.workload].scenario === 'latency'
    ? 1 / median(row, contender, 'p50')
    : median(row, contender, 'rate');
}

const able = (row, rivals) => rivals.filter((rival) => WORKLOADS[row.workload].contenders.includes(rival));

/** NaN unless the contender, and every rival that can run the workload, has figures. */
export function speedRatio(row, rivals, contender = 'warren') {
  return speedOf(row, contender) / Math.max(...able(row, rivals).map((rival) => speedOf(row, rival)));
}

function isProvisional(row, rivals) {
  const outcomes = able(row, ['warren', ...rivals]).map((name) => row.outcomes[name]);
  return outcomes.some((outcome) => outcome?.run !== outcomes[0]?.run || outcome?.samples.length < 5);
}

/** Each is `{ row, what, value, interval?, unit, least | most, isProvisional? }`. A value that was not measured is NaN. */
export function checksOf(rows) {
  const named = (names) => rows.filter((row) => names.includes(row.workload));
  const ours = (row, field) => median(row, 'warren', field) ?? NaN;
  const each = (names, check) => named(names).map((row) => ({ row, ...check(row) }));
  const against = (rivals, row) => ({ unit: '×', isProvisional: isProvisional(row, rivals) });
  const plainOf = ({ broker, nest }, base = 'plain') =>
    named([base]).find((row) => row.broker === broker && row.nest === nest);
  const smallOf = ({ workload, nest }) => named([SIZE_PAIRS[workload]]).find((row) => row.nest === nest);

  return [
    ...RATIOS.flatMap(({ workloads, against: whom, rivals, least }) =>
      each(workloads, (row) => ({
        what: `speed against ${whom}`,
        value: speedRatio(row, rivals),
        least,
        ...against(rivals, row),
      })),
    ),
    ...each(Object.keys(CPU_SHARES), (row) => {
      const rivals = [...TUNED_PEERS, ...DEFAULT_PEERS.filter((name) => row.outcomes[name])];
      return {
        what: 'CPU against the leaner peer',
        value: ours(row, 'cpu') / Math.min(...rivals.map((rival) => median(row, rival, 'cpu'))),
        most: CPU_SHARES[row.workload],
        ...against(rivals, row),
      };
    }),
    ...CLOSE_PAIRS.flatMap(({ pair, group = 'core', ...target }) =>
      each(GROUPS[group] ?? [group], (row) => ({ ...target, ...pairedRatio(row, ...pair), ...against(pair, row) })),
    ),
    ...each(GROUPS.heap, (row) => ({
      what: 'live memory, second half against first',
      value: ours(row, 'secondHalf') / ours(row, 'firstHalf'),
      unit: '×',
      most: FLAT_HEAP,
    })),
    ...each(GROUPS.delays, (row) => ({ what: 'p99 lateness', value: ours(row, 'p99'), unit: ' ms', most: 20 })),
    ...each(GROUPS.delays, (row) => ({
      what: 'messages that came early',
      value: valuesOf(row, 'warren', 'early').at(-1) ?? NaN,
      unit: '',
      most: 0,
    })),
    ...each(['delay', 'delay-500ms', 'retry'], (row) => ({
      what: 'rate against plain publish-to-handler',
      value: ours(row, 'rate') / ours(plainOf(row), 'rate'),
      unit: '×',
      least: 0.5,
    })),
    ...PARTITION_PAIRS.flatMap(({ workload, base, least }) =>
      each([workload], (row) => ({
        what: `rate against ${WORKLOADS[base].title}`,
        value: ours(row, 'rate') / ours(plainOf(row, base), 'rate'),
        unit: '×',
        least,
      })),
    ),
    ...each(['fair-latency'], (row) => ({ what: 'p99 time to start', value: ours(row, 'p99'), unit: ' ms', most: 50 })),
    ...each(['fair-handover'], (row) => ({
      what: 'time until other keys go on',
      value: ours(row, 'handover') / 1000,
      unit: ' s',
      most: 3,
    })),
    ...each(['fair-1mb'], (row) => ({
      what: 'peak resident memory',
      value: ours(row, 'peak') / MB_PER_MIB,
      unit: ' MiB',
      most: 512,
    })),
    ...each(['delays-burst'], (row) => ({
      what: 'time until the last arrives',
      value: ours(row, 'count') / ours(row, 'rate'),
      unit: ' s',
      most: 15,
    })),
    ...each(['memory-throughput'], (row) => ({ what: 'rate', value: ours(row, 'rate'), unit: '/s', least: 100_000 })),
    ...each(['memory-order-flow'], (row) => ({ what: 'median time', value: ours(row, 'p50'), unit: ' ms', most: 50 })),
    ...each(Object.keys(SIZE_PAIRS), (row) => ({
      what: `time per message against ${WORKLOADS[SIZE_PAIRS[row.workload]].title}`,
      value: ours(smallOf(row), 'rate') / ours(row, 'rate'),
      unit: '×',
      most: FLAT_COST,
    })),
  ];
}

export function verdictOf({ value, interval: [low, high] = [value, value], least = -Infinity, most = Infinity }) {
  if (Number.isNaN(value)) return 'not measured';
  if (high < least || low > most) return 'missed';
  return low >= least && high <= most ? 'met' : 'unclear';
}
