// A scenario is plain JSON, which docs/simulation.md describes. This file says what follows from its options.
import { toMilliseconds } from '../../lib/util/duration.js';

export const QUEUE = 'jobs';
export const EXCHANGE = 'work';

export const ms = (duration = 0) => toMilliseconds(duration, 'A duration of the scenario');
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const hasKeys = ({ queue, consumer }) => Boolean(queue?.partitions || consumer?.orderBy);

/** Whether all messages are ordered as if they had one key. */
export const ordersWholeQueue = (scenario) => !hasKeys(scenario) && scenario.deadLetter?.keepOrder === true;

/** Whether only one instance at a time gets a key's messages. */
export const keysHaveOneOwner = ({ queue }) => Boolean(queue?.partitions || queue?.singleActiveConsumer);

/** The key within which messages run one at a time, if there is one. */
export function orderingKey(scenario, message) {
  if (ordersWholeQueue(scenario)) return 'the whole queue';
  return hasKeys(scenario) ? message.key : undefined;
}

export const retryDelays = ({ deadLetter }) => (deadLetter?.retry ?? []).map((delay) => ms(delay));

/** Whether it fails every time with an error that a breaker cannot tell from an outage's. */
export const looksLikeOutage = ({ fault }) => fault === 'throws' || fault === 'hangs';
