// Draws scenarios. Every list begins with its simplest value, which is where shrinking leads.
import fc from 'fast-check';
import {
  hasKeys,
  isFair,
  isStream,
  looksLikeOutage,
  ms,
  ordersWholeQueue,
  retriesInPlace,
  retryDelays,
  sum,
} from './scenario.js';
import { CRONS } from './schedules.js';

/** Unlike `fc.constantFrom`, it shrinks through the values in between. */
const oneOf = (...values) => fc.nat(values.length - 1).map((index) => values[index]);

/** Absent, except in `percent` of the draws. */
const sometimes = (percent, arbitrary) =>
  fc.oneof(
    { withCrossShrink: true },
    { weight: 100 - percent, arbitrary: fc.constant(undefined) },
    { weight: percent, arbitrary },
  );

const record = (fields) => fc.record(fields, { noNullPrototype: true });

const queue = oneOf(
  {},
  { type: 'classic' },
  { singleActiveConsumer: true },
  { type: 'classic', singleActiveConsumer: true },
  { partitions: 1 },
  { partitions: 2 },
  { partitions: 4 },
  { type: 'classic', partitions: 2 },
  { type: 'stream' },
  { type: 'stream' },
  {},
);

const rateLimit = record({ max: oneOf(1, 3, 10), per: oneOf('200ms', '200ms', '1s', '1s', '1m', '1m', '1h') });

/** One value for all keys, or a list of values that the keys take in turn. */
const byKey = (value, inList = value) => fc.oneof(value, fc.array(inList, { minLength: 2, maxLength: 3 }));

const perKey = record({
  concurrency: sometimes(50, byKey(oneOf(1, 2, 5))),
  rateLimit: sometimes(70, byKey(rateLimit, sometimes(70, rateLimit))),
});

const consumer = record({
  prefetch: sometimes(25, oneOf(1, 3, 10, 50)),
  concurrency: sometimes(45, oneOf(1, 1, 2, 5)),
  orderBy: sometimes(35, fc.constant(true)),
  batch: sometimes(20, record({ size: oneOf(2, 3, 10), wait: oneOf('10ms', '1s', '20s') })),
  rateLimit: sometimes(25, rateLimit),
  perKey: sometimes(50, perKey),
  breaker: sometimes(35, record({ failures: oneOf(1, 3, 5), coolDown: oneOf('1s', '30s', '10m') })),
  timeout: sometimes(20, oneOf('1s', '10s', '2m')),
  ack: sometimes(25, oneOf('manual', 'manual', 'on-delivery')),
});

const shortDelays = ['100ms', '1s', '30s', '4m'];
const retryDelay = oneOf(...shortDelays, ...shortDelays, '40m', '3h', '1d');

const deadLetter = record({
  retry: sometimes(65, fc.array(retryDelay, { minLength: 1, maxLength: 3 })),
  keepOrder: sometimes(30, oneOf(true, true, false)),
});

const handler = record({
  takes: oneOf('2ms', '20ms', '300ms', '1s', '5s', '40s'),
  inOutage: sometimes(45, oneOf('defers', 'defers', 'hangs')),
  defersFor: oneOf('1s', '30s', '20m'),
});

const schedule = record({
  cron: oneOf(...CRONS),
  changesTo: sometimes(40, oneOf(...CRONS)),
  missed: sometimes(65, oneOf('all', 'skip')),
  type: sometimes(20, fc.constant('classic')),
  ack: sometimes(20, fc.constant('manual')),
  takes: oneOf('2ms', '300ms', '7s'),
  failsEvery: sometimes(40, oneOf(2, 7)),
  retry: sometimes(60, fc.constant(['30s'])),
  keepOrder: sometimes(30, fc.constant(true)),
});

const operator = record({
  browsesEvery: sometimes(60, oneOf('300ms', '20s')),
  replays: oneOf('all', 'ids', 'group', 'filter', 'limit'),
  transform: sometimes(60, fc.constant(true)),
  killsAfter: sometimes(40, oneOf('1ms', '60ms', '120ms')),
});

const instance = oneOf(0, 1, 2);
const keys = oneOf(1, 2, 5, 20);
const repeats = { times: oneOf(1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 6), every: oneOf('100ms', '2s', '30s') };
const brief = ['1s', '10s', '1m'];

function event(weight, name, fields) {
  const after = sometimes(70, oneOf('1ms', '10ms', '300ms', '1s', '5s', '1m'));
  return { weight, arbitrary: record({ after, do: fc.constant(name), ...fields }) };
}

const backlog = event(6, 'publish', { count: oneOf(1, 3, 8, 15, 30), keys });

const anyEvent = fc.oneof(
  backlog,
  // A hot key, with more than the default prefetch.
  event(1, 'publish', { count: oneOf(12, 60, 120) }),
  event(4, 'publish', {
    count: oneOf(1, 1, 2, 5, 25),
    keys,
    fault: oneOf('throws', 'throws', 'failsOnce', 'isRefused', 'hangs'),
  }),
  event(1, 'publish', { count: oneOf(1, 1, 1, 2), keys, fault: oneOf('crashes', 'crashesAtOnce') }),
  event(3, 'deploy', { ...repeats, stopsFirst: sometimes(30, fc.constant(true)) }),
  event(2, 'scale', { to: oneOf(1, 2, 3, 4) }),
  event(2, 'pause', { instance: sometimes(50, instance), for: oneOf(...brief, '1s', '40m', '7h') }),
  event(2, 'kill', { instance, ...repeats }),
  event(2, 'disconnect', { instance, ...repeats, times: oneOf(1, 1, 1, 2, 3, 6, 24) }),
  event(1, 'stopBroker', { for: oneOf('10s', '1m') }),
  event(1, 'memoryAlarm', { for: oneOf(...brief, '40m') }),
  event(2, 'slowConfirms', { by: oneOf('50ms', '700ms', '5s'), for: oneOf(...brief, '10m', '10m') }),
  event(5, 'outage', { for: oneOf(...brief, ...brief, '10m', '1h', '7h', '2d') }),
);

/** One key's handler runs for minutes. More of its messages queue up behind it, and then other keys' messages come. */
const longJob = fc.tuple(
  event(1, 'publish', { takes: oneOf('3m', '10m') }).arbitrary,
  event(1, 'publish', { count: oneOf(1, 12, 120) }).arbitrary,
  event(1, 'publish', { count: oneOf(2, 15), keys: oneOf(2, 20) }).arbitrary,
);

const atLeast = (duration, least) => (ms(duration) >= least ? duration : `${Math.ceil(least / 1000)}s`);
const atMost = (duration, most) => (ms(duration) <= ms(most) ? duration : most);

/** Each rule changes what start-up would refuse, what nothing could handle, or what would take too long to simulate. */
const RULES = [
  function streamsHaveFewerOptions(scenario) {
    if (!isStream(scenario)) return;
    for (const option of ['prefetch', 'rateLimit', 'breaker', 'ack']) delete scenario.consumer[option];
  },
  function batchesHaveNoOrderBy({ consumer }) {
    if (consumer.batch) delete consumer.orderBy;
  },
  function partitionsBringTheirOwnKey({ queue, consumer }) {
    if (queue.partitions) delete consumer.orderBy;
  },
  function prefetchIsLargeEnough({ consumer }) {
    if (consumer.prefetch)
      consumer.prefetch = Math.max(consumer.prefetch, consumer.concurrency ?? 1, consumer.batch?.size ?? 1);
  },
  function perKeyNeedsOneOwner(scenario) {
    if (!isFair(scenario)) delete scenario.consumer.perKey;
  },
  function longJobsHaveKeysAndTime(scenario) {
    if (!isFair(scenario) || scenario.consumer.timeout) for (const event of scenario.events) delete event.takes;
  },
  function keepOrderHasAnOrderToKeep(scenario) {
    const { consumer, deadLetter } = scenario;
    if (isStream(scenario)) return;
    if (!hasKeys(scenario) && (consumer.concurrency !== 1 || !deadLetter.keepOrder)) delete deadLetter.keepOrder;
  },
  function onDeliveryAllowsOneAttempt({ consumer, deadLetter, handler }) {
    if (consumer.ack !== 'on-delivery') return;
    delete consumer.breaker;
    delete deadLetter.retry;
    if (handler.inOutage === 'defers') delete handler.inOutage;
  },
  function longRetriesAreFewAndInPlace(scenario) {
    const { deadLetter, events } = scenario;
    if (!retriesInPlace(scenario)) deadLetter.retry &&= deadLetter.retry.map((delay) => atMost(delay, '4m'));
    if (sum(retryDelays(scenario)) < ms('3h')) return;
    for (const event of events) if (event.fault) event.count = Math.min(event.count, event.keys, 5);
  },
  function healthyHandlersEndInTime({ consumer, handler }) {
    if (consumer.timeout) consumer.timeout = atLeast(consumer.timeout, 2 * ms(handler.takes));
  },
  function onlyATimeoutEndsAHang({ consumer, handler, events }) {
    if (consumer.timeout) return;
    if (handler.inOutage === 'hangs') delete handler.inOutage;
    for (const event of events) if (event.fault === 'hangs') event.fault = 'throws';
  },
  // Where no other message may run first, a message that always fails is the same as an outage.
  function aBreakerHasOtherMessagesToTry(scenario) {
    const { breaker, prefetch, batch, rateLimit } = scenario.consumer;
    const fillsPrefetch = prefetch || rateLimit || sum(scenario.events.map(({ count = 0 }) => count)) > 90;
    const keysBlock = hasKeys(scenario) && !isFair(scenario) && (batch || fillsPrefetch);
    const isBlocking = ordersWholeQueue(scenario) || keysBlock || scenario.limits;
    if (breaker && isBlocking) for (const event of scenario.events.filter(looksLikeOutage)) event.fault = 'isRefused';
  },
  function longTroubleHasLongWaits(scenario) {
    const { consumer, handler, events } = scenario;
    const span = sum(events.map((event) => ms(event.after) + ms(event.for))) + sum(retryDelays(scenario));
    const { breaker } = consumer;
    if (breaker) breaker.coolDown = atLeast(breaker.coolDown, Math.min(span / 50, ms('1h')));
    if (handler.inOutage === 'defers') handler.defersFor = atLeast(handler.defersFor, span / 20);
    else delete handler.defersFor;
  },
  function singleEventsDoNotRepeat({ events }) {
    for (const event of events.filter(({ times }) => times === 1)) event.times = event.every = undefined;
  },
];

function applyRules(drawn) {
  const scenario = structuredClone(drawn);
  for (const rule of RULES) rule(scenario);
  const isEmpty = (value) => JSON.stringify(value) === '{}';
  return JSON.parse(JSON.stringify(scenario, (_name, value) => (isEmpty(value) ? undefined : value)));
}

export const scenarios = record({
  events: fc.array(anyEvent, { maxLength: 7, size: 'max' }),
  backlog: sometimes(90, backlog.arbitrary),
  place: fc.nat(2),
  broker: oneOf('4.3', '4.0', '3.10'),
  instances: oneOf(1, 1, 2, 2, 3),
  queue,
  consumer,
  deadLetter,
  handler,
  // A body has about 25 bytes.
  limits: sometimes(10, record({ consumerBytes: oneOf(2000, 300, 60) })),
  longJob: sometimes(15, longJob),
  schedule: sometimes(20, schedule),
  operator: sometimes(35, operator),
}).map(({ events, backlog, longJob = [], place, ...options }) =>
  applyRules({ ...options, events: events.toSpliced(place, 0, ...longJob, ...(backlog ? [backlog] : [])) }),
);
