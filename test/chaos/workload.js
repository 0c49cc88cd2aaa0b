// The load, as its publishers, its consumers and the ledger all know it.
export const EXCHANGE = 'chaos';
export const QUEUE = 'work';
export const PARKING_QUEUES = [`${QUEUE}.dlq`, 'warren.parked'];
export const RPC_QUEUES = { classic: 'double.classic', quorum: 'double.quorum' };
export const RETRIES = [200, 1000];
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
  const event = { work: random() < 0.02 ? 500 : random.below(20), timeout: random() < 0.1 ? HASTY_TIMEOUT : undefined };
  if (share < 0.18) return { ...event, kind: 'delay', delay: random.pick(DELAYS) };
  if (share < 0.26) return { ...event, kind: 'retry', failures: 1 + random.below(RETRIES.length) };
  if (share < 0.27) return { ...event, kind: 'doomed', failures: RETRIES.length + 1 };
  return { ...event, kind: 'event' };
}

export function timeoutOf({ kind, timeout }) {
  return timeout ?? DEFAULT_TIMEOUTS[kind === 'rpc' ? 'request' : 'publish'];
}
