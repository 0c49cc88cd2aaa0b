// What is measured. `scenario` names a function of child/*scenarios.js; the other fields are its settings.

export const CONTENDERS = {
  warren: { label: 'nestjs-warren', module: 'warren' },
  middleware: { label: 'nestjs-warren with middleware', module: 'warren', hasMiddleware: true },
  provider: { label: 'nestjs-warren on a provider', module: 'warren', isOnProvider: true },
  defaults: { label: 'nestjs-warren with no stated prefetch', module: 'warren', hasDefaults: true },
  schema: { label: 'nestjs-warren with checks by hand', module: 'checked' },
  contract: { label: 'nestjs-warren with a contract', module: 'checked', hasContract: true },
  released: { label: 'nestjs-warren 0.2.0', module: 'warren', isReleased: true },
  nest: { label: "Nest's transport", module: 'nest' },
  'nest-tuned': { label: "Nest's transport, tuned", module: 'nest', noDelay: true },
  golevelup: { label: 'golevelup', module: 'golevelup' },
  'golevelup-tuned': { label: 'golevelup, tuned', module: 'golevelup', noDelay: true },
  amqplib: { label: 'bare amqplib', module: 'amqplib' },
};

const RIVALS = Object.keys(CONTENDERS).filter((name) => !['warren', 'checked'].includes(CONTENDERS[name].module));
const without = (...modules) => [
  'warren',
  'released',
  ...RIVALS.filter((name) => !modules.includes(CONTENDERS[name].module)),
];
/** A core row is also run with middleware, and with its handler on a provider. */
const core = (settings) => ({
  ...settings,
  core: true,
  contenders: [
    ...(settings.contenders ?? without()),
    'middleware',
    ...(settings.scenario === 'publish' ? [] : ['provider']),
  ],
});
const ours = { contenders: ['warren', 'released'] };
const checked = { contenders: ['schema', 'contract'] };
const once = { ...ours, repetitions: 1 };
const inMemory = { contenders: ['warren'], inMemory: true };

// `count` and `limit` are for each of the `turns`. A phase ends after `limit` milliseconds, even if its count is not reached.
const consume = { scenario: 'consume', warmUp: 20_000, count: 12_000, turns: 5 };
const wide = { ...consume, prefetch: 1000 };
const atOneGo = { ...consume, count: 30_000, turns: undefined };
const publish = { scenario: 'publish', inFlight: 500, warmUp: 20_000, count: 100_000, limit: 300, turns: 5 };
const rpc = { scenario: 'rpc', warmUp: 20_000, count: 100_000, limit: 400, turns: 5 };
const medium = { bytes: 10_000, warmUp: 4000, count: 2500 };
const large = { bytes: 1_000_000, warmUp: 20, count: 40, prefetch: 10 };
const enhanced = { enhancers: true, contenders: without('amqplib') };
const looped = { ...ours, scenario: 'throughput', inFlight: 500, warmUp: 8000, count: 20_000, repetitions: 3 };
const delays = {
  ...ours,
  repetitions: 3,
  scenario: 'lateness',
  count: 10_000,
  perSecond: 1000,
  shortest: 10,
  longest: 10_000,
};
const keyed = { ...ours, scenario: 'keyed', repetitions: 3, partitionKeys: 2400, warmUp: 10_000, count: 30_000 };
const keyedLoop = { ...looped, partitionKeys: 2400 };
// Each partition gets one key, and so runs one handler at a time.
const oneAtATime = { ...keyed, wait: 5, partitionKeys: 24 };
// One partition, so that all keys share one consumer, and no stated prefetch.
const fair = { isFair: true, contenders: ['warren'], repetitions: 3, hasDefaults: true, queue: { partitions: 1 } };
const withDeadKey = { ...fair, inFlight: 500, backoff: { retries: 1000, delay: '1s', factor: 1 } };
const manyKeys = { ...keyed, ...fair, count: 100_000 };
const limited = { ...keyed, ...fair, warmUp: 5000, count: 20_000 };
// No key reaches this limit, so the row shows what the counting costs.
const limitedPer = (per) => ({ ...limited, perKey: { rateLimit: { max: 1000, per } } });
const queued = { ...inMemory, scenario: 'queued', repetitions: 1, warmUp: 20_000 };
const shallow = { ...queued, depth: 10_000, count: 200_000 };
const deep = { ...queued, depth: 1_000_000, count: 1_000_000 };
const routed = { ...inMemory, scenario: 'throughput', inFlight: 500, warmUp: 20_000, count: 50_000, repetitions: 3 };

const TABLE = {
  consume: ['consume', core(consume)],
  publish: ['confirmed publish', core(publish)],
  'rpc-1': ['RPC, one at a time', core({ ...rpc, inFlight: 1 })],
  'rpc-64': ['RPC, 64 at a time', core({ ...rpc, inFlight: 64 })],
  enhancers: ['consume with a guard, a pipe and an interceptor', core({ ...consume, ...enhanced })],
  'consume-1000': ['consume with a prefetch of 1,000', { ...wide, contenders: ['warren', 'released', 'amqplib'] }],
  'consume-default': ['consume with default options', { ...wide, contenders: ['warren', 'defaults'] }],
  'contract-consume': ['consume by a contract', { ...consume, ...checked }],
  'contract-publish': ['confirmed publish by a contract', { ...publish, ...checked }],
  'contract-rpc': ['RPC by a contract, 64 at a time', { ...rpc, ...checked, inFlight: 64 }],
  'rpc-1000': ['RPC, 1,000 at a time', { ...rpc, inFlight: 1000 }],
  latency: ['latency at 2,000 a second', { scenario: 'latency', warmUp: 8000, count: 2000, perSecond: 2000 }],
  'slow-handler': ['consume, handler waits 5 ms', { ...atOneGo, count: 20_000, wait: 5 }],
  'proxy-emit': ['confirmed publish through ClientProxy', { ...publish, viaProxy: true }],
  'proxy-send': ['RPC through ClientProxy, 64 at a time', { ...rpc, inFlight: 64, viaProxy: true }],
  'proxy-enhancers': [
    'RPC through ClientProxy, with the three enhancers',
    { ...rpc, ...enhanced, inFlight: 64, viaProxy: true },
  ],
  batch: ['consume in batches of 50', { ...atOneGo, batch: 50, contenders: without('nest') }],
  'handlers-200': ['consume, 200 handlers on one queue', { ...consume, handlers: 200 }],
  'consume-10kb': ['consume 10 kB', { ...consume, ...medium }],
  'publish-10kb': ['confirmed publish of 10 kB', { ...publish, ...medium }],
  'rpc-10kb': ['RPC of 10 kB, 64 at a time', { ...rpc, ...medium, inFlight: 64 }],
  'consume-1mb': ['consume 1 MB', { ...consume, ...large }],
  'publish-1mb': ['confirmed publish of 1 MB', { ...publish, ...large, inFlight: 10 }],
  'rpc-1mb': ['RPC of 1 MB, 10 at a time', { ...rpc, ...large, inFlight: 10 }],
  'boot-1': ['boot to first message, 1 queue', { scenario: 'boot', queues: 1, contenders: without('amqplib') }],
  'order-by': ['consume with orderBy, 64 keys', { ...atOneGo, ...ours, keys: 64 }],
  plain: ['publish, and consume', looped],
  delay: ['publish with a 10 ms delay, and consume', { ...looped, delay: 10 }],
  'delay-500ms': ['publish with a 500 ms delay, and consume', { ...looped, delay: 500, count: 50_000 }],
  retry: ['publish, fail, and retry after 10 ms', { ...looped, retry: 10 }],

  backlog: ['draining a backlog', { ...once, scenario: 'backlog', count: 1_000_000 }],
  outrun: ['publishing without waiting for confirms', { ...once, scenario: 'outrun', count: 1_000_000 }],
  // These leave dozens of queues in the broker, so they come last.
  'keyed-plain': ['consume keyed messages from a plain queue', { ...keyed, queue: {} }],
  'keyed-partitions': ['consume keyed messages from 24 partitions', { ...keyed, queue: { partitions: 24 } }],
  'keyed-loop-plain': ['publish keyed messages to a plain queue, and consume', { ...keyedLoop, queue: {} }],
  'keyed-loop-partitions': [
    'publish keyed messages to 24 partitions, and consume',
    { ...keyedLoop, queue: { partitions: 24 } },
  ],
  'ordered-single': [
    'handler waits 5 ms, a single active consumer',
    { ...oneAtATime, queue: { singleActiveConsumer: true }, concurrency: 1, warmUp: 20, count: 300 },
  ],
  'ordered-partitions': [
    'handler waits 5 ms, three instances on 24 partitions',
    { ...oneAtATime, queue: { partitions: 24 }, instances: 3, warmUp: 2400, count: 9600 },
  ],
  'fair-latency': [
    'other keys behind a dead key and 50,000 messages of a busy key',
    { ...withDeadKey, scenario: 'behindBacklog', depth: 50_000, wait: 50, count: 1000, perSecond: 250 },
  ],
  'fair-keys-100': ['consume 100 keys from one partition', { ...manyKeys, partitionKeys: 100 }],
  'fair-keys-100k': ['consume 100,000 keys from one partition', { ...manyKeys, partitionKeys: 100_000 }],
  'fair-handover': ['handover with 60,000 messages held', { ...withDeadKey, scenario: 'handover', depth: 60_000 }],
  'fair-limit-none': ['consume 2,400 keys with no rate limit', limited],
  'fair-limit-1s': ['consume 2,400 keys with a limit for each second', limitedPer('1s')],
  'fair-limit-1m': ['consume 2,400 keys with a limit for each minute', limitedPer('1m')],
  'fair-1mb': [
    '2,000 bodies of 1 MB behind a waiting key',
    {
      ...withDeadKey,
      scenario: 'heldBacklog',
      repetitions: 1,
      bytes: 1_000_000,
      count: 2000,
      inFlight: 10,
      hold: 4000,
    },
  ],
  'boot-100': [
    'boot to first message, 100 queues',
    { scenario: 'boot', queues: 100, contenders: without('amqplib', 'nest') },
  ],
  'delays-first-use': ['mixed delays, queues declared on first use', delays],
  'delays-warm': ['mixed delays, queues already declared', { ...delays, isWarm: true }],
  'delays-burst': [
    'delayed messages that fall due in one second',
    { ...once, scenario: 'burst', count: 100_000, longest: 20_000 },
  ],
  'delays-waiting': [
    'leaving delayed messages waiting',
    { ...once, scenario: 'waiting', count: 100_000, delay: 90_000_000, waitsIn: 'warren.v2.delay.90000000ms' },
  ],

  'memory-throughput': ['publish through a Nest handler', { ...routed, count: 100_000, repetitions: 5 }],
  'memory-order-flow': [
    "boot, run and close the sample's order flow",
    { ...inMemory, scenario: 'orderFlow', warmUp: 30, count: 50, repetitions: 1 },
  ],
  'memory-queued-10k': ['10,000 queued', shallow],
  'memory-queued-1m': ['1,000,000 queued', deep],
  'memory-ranked-10k': ['10,000 queued, with priorities and TTLs', { ...shallow, isRanked: true }],
  'memory-ranked-1m': ['1,000,000 queued, with priorities and TTLs', { ...deep, isRanked: true }],
  'memory-bindings-10': ['10 bindings', { ...routed, bindings: 10 }],
  'memory-bindings-10k': ['10,000 bindings', { ...routed, bindings: 10_000 }],
};

const DEFAULTS = { contenders: without(), repetitions: 5, bytes: 100, prefetch: 200, warmUp: 0 };

export const WORKLOADS = Object.fromEntries(
  Object.entries(TABLE).map(([name, [title, settings]]) => [name, { name, title, ...DEFAULTS, ...settings }]),
);

const named = (test) => Object.keys(WORKLOADS).filter((name) => test(WORKLOADS[name]));

export const GROUPS = {
  contracts: named(({ contenders }) => contenders.includes('contract')),
  providers: named(({ contenders }) => contenders.includes('provider')),
  released: named(({ contenders, repetitions }) => contenders.includes('released') && repetitions > 1),
  core: named(({ core }) => core),
  compared: named(({ contenders }) => contenders.includes('golevelup')),
  manual: [
    ...['rpc-1000', 'rpc-64', 'proxy-send', 'rpc-1', 'consume', 'enhancers', 'publish'],
    ...named(({ bytes, isFair }) => bytes > DEFAULTS.bytes && !isFair),
    ...named(({ scenario }) => scenario === 'boot'),
  ],
  heap: ['backlog', 'outrun', 'delays-burst', 'delays-waiting'],
  'short-delays': ['plain', 'delay', 'delay-500ms', 'retry'],
  partitions: named(({ partitionKeys, isFair }) => partitionKeys && !isFair),
  'fair-keys': named(({ isFair }) => isFair),
  delays: ['delays-first-use', 'delays-warm'],
  memory: named(({ inMemory }) => inMemory),
};

export function scaled(workload, scale) {
  const sizes = ['warmUp', 'count', 'depth', 'limit', 'longest'].filter((field) => workload[field]);
  return { ...workload, ...Object.fromEntries(sizes.map((field) => [field, Math.ceil(workload[field] * scale)])) };
}
