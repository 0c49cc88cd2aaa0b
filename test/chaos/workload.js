// The load, as its publishers, its consumers and the ledger all know it.
export const EXCHANGE = 'chaos';
export const QUEUE = 'work';
/** Each is bound to the exchange by its name. `side` takes only delays, and is the one that faults fill and unbind. */
export const QUEUES = {
  work: QUEUE,
  side: 'side',
  slow: 'slow',
  keyed: 'keyed',
  tenants: 'tenants',
  streamed: 'streamed',
};
/** `streamed` is a group that reads this stream. */
export const STREAM = 'history';
export const PARKING_QUEUES = [...Object.values(QUEUES).map((queue) => `${queue}.dlq`), 'warren.parked'];
/** The kinds of message that must be parked. Any other is healthy. */
export const DOOMED_KINDS = ['doomed', 'stray'];
/** The key that a version of the consumer is the first to have a method for. */
export const featureKey = (version) => `feature.${version}`;
export const RPC_QUEUES = { classic: 'double.classic', quorum: 'double.quorum' };
export const RETRIES = [200, 1000];
/** The last is long enough for faults to strike while a key waits for it. */
export const TENANT_RETRIES = [...RETRIES, 15_000];
/** The `perKey` limits of a tenant whose key begins with `limited`. Other keys have none. */
export const TENANT_LIMITS = { concurrency: 3, rateLimit: { max: 10, per: 1000 } };
export const isLimited = (partitionKey) => partitionKey?.startsWith('limited') ?? false;
export const PLANNED_FAILURE = 'planned failure';

const DELAYS = [300, 1000, 2500];
/** The default deadline outlasts most faults, so without a shorter one no publish would end as `not-sent`. */
const HASTY_TIMEOUT = 1000;
const DEFAULT_TIMEOUTS = { publish: 30_000, request: 10_000 };

/** A repeatable sequence in [0, 1): the minimal standard generator. */
export function seededRandom(seed) {
  const modulus = 2 ** 31 - 1;
  let state = (seed % (modulus - 1)) + 1;
  const next = () => (state = (state * 48_271) % modulus) / modulus;
  // The first values of a small seed are small.
  next();
  next();
  return Object.assign(next, {
    below: (limit) => Math.floor(next() * limit),
    pick: (items) => items[Math.floor(next() * items.length)],
  });
}

/** `work` is how long the handler takes, and `failures` how many of its attempts throw. */
export function nextMessage(random) {
  const share = random();
  if (share < 0.08) return { kind: 'rpc', queue: random.pick(Object.values(RPC_QUEUES)), value: random.below(1e9) };
  const pace = random();
  const work = pace < 0.001 ? 3000 : pace < 0.02 ? 500 : random.below(20);
  const event = { work, timeout: random() < 0.1 ? HASTY_TIMEOUT : undefined };
  if (share < 0.18) return { ...event, kind: 'delay', delay: random.pick(DELAYS) };
  if (share < 0.26) return { ...event, kind: 'retry', failures: 1 + random.below(RETRIES.length) };
  if (share < 0.27) return { ...event, kind: 'doomed', failures: RETRIES.length + 1 };
  return { ...event, kind: 'event' };
}

/** Some fail once, and are retried in their place. `kind` is `keyed` or `streamed`. */
export function nextKeyedMessage(random, kind) {
  return { kind, key: QUEUES[kind], work: random.below(20), failures: random() < 0.05 ? 1 : 0 };
}

export function timeoutOf({ kind, timeout }) {
  return timeout ?? DEFAULT_TIMEOUTS[kind === 'rpc' ? 'request' : 'publish'];
}
