// A scenario is plain JSON, which docs/simulation.md describes. This file says what follows from its options.
import { toMilliseconds } from '../../lib/util/duration.js';

export const QUEUE = 'jobs';
export const EXCHANGE = 'work';

/** How long the supervisor takes to replace an instance that has died. */
export const RESTART_DELAY = 1000;

export const ms = (duration = 0) => toMilliseconds(duration, 'A duration of the scenario');
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const isStream = ({ queue }) => queue?.type === 'stream';

export const hasKeys = ({ queue, consumer }) => Boolean(queue?.partitions || consumer?.orderBy);

/** Whether all messages are ordered as if they had one key. */
export const ordersWholeQueue = (scenario) =>
  !hasKeys(scenario) && (isStream(scenario) ? slotCount(scenario) === 1 : scenario.deadLetter?.keepOrder === true);

/** Whether only one instance at a time gets a key's messages. */
export const keysHaveOneOwner = ({ queue }) =>
  Boolean(queue?.partitions || queue?.singleActiveConsumer || isStream({ queue }));

/** Whether keys take turns, and the consumer looks past those that wait. Only such a queue may have `perKey`. */
export const isFair = (scenario) =>
  hasKeys(scenario) && keysHaveOneOwner(scenario) && !scenario.consumer?.batch && !isStream(scenario);

export const retriesInPlace = (scenario) => scenario.deadLetter?.keepOrder ?? (hasKeys(scenario) || isStream(scenario));

/** A list in `perKey` stands for a function, which gives the keys its values in turn. `null` is no limit. */
export function limitOfKey({ consumer }, option, key) {
  const limits = [consumer?.perKey?.[option]].flat();
  return limits[Number(key.replace(/\D/g, '')) % limits.length] ?? undefined;
}

export const keyConcurrency = (scenario, key) => limitOfKey(scenario, 'concurrency', key) ?? 1;

export const keyRateLimits = ({ consumer }) => [consumer?.perKey?.rateLimit].flat().filter(Boolean);

/** The longest that a rate limit, of the queue or of a key, can keep one message waiting. */
export const longestWindow = (scenario) =>
  ms(scenario.consumer?.rateLimit?.per) + Math.max(0, ...keyRateLimits(scenario).map(({ per }) => ms(per)));

/** How long the scenario's long job runs, if it has one. */
export const longJobTime = ({ events }) => Math.max(0, ...events.map(({ takes }) => ms(takes)));

/** How many handlers one instance may run at once. An ack on delivery frees the prefetch, but no slot. */
export function slotCount({ consumer, queue }) {
  if (isStream({ queue })) return consumer?.concurrency ?? 1;
  return consumer?.concurrency ?? (consumer?.prefetch ? consumer.prefetch * (queue?.partitions ?? 1) : 100);
}

/** The key whose limits and order apply to the message, if there is one. */
export function orderingKey(scenario, message) {
  if (ordersWholeQueue(scenario)) return 'the whole queue';
  return hasKeys(scenario) ? message.key : undefined;
}

export const retryDelays = ({ deadLetter }) => (deadLetter?.retry ?? []).map((delay) => ms(delay));

/** Whether it fails every time with an error that a breaker cannot tell from an outage's. */
export const looksLikeOutage = ({ fault }) => fault === 'throws' || fault === 'hangs';
