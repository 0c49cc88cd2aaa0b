import type { RabbitContext } from '../consuming/context.js';
import type { AckMode } from '../consuming/pipeline/event-job.js';
import {
  aBoolean,
  aDuration,
  aFunction,
  aName,
  anInteger,
  aPositiveDuration,
  aShortString,
  oneOf,
  options,
  refuse,
  when,
  type Check,
  type Checks,
} from '../util/checks.js';
import { PUBLISH_CHECKS, type PublishOptions } from '../message/compose.js';
import { LARGEST_PREFETCH } from '../util/limits.js';
import { toMilliseconds, type Duration } from '../util/duration.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import { RATE_LIMIT } from '../util/tuning/dispatch.js';
import { DEAD_LETTER_CHECKS, type DeadLetterOptions } from '../consuming/outcome/options.js';
import { aQueue, BINDING_CHECKS, type BindingOptions, type QueueOptions } from '../topology/plan/options.js';
import { aPerKey, type PerKeyOptions, type RateLimitOptions } from './per-key.js';

/** How much a queue's consumer takes on at once. Methods that share a queue share these. */
export interface FlowOptions {
  /** The most unacked messages that the broker sends, for each partition. By default up to 1,000, as the handlers' speed allows. */
  prefetch?: number;
  /** The most handlers that run at once; 100 by default, or what a stated `prefetch` allows. 1 keeps delivery order. */
  concurrency?: number;
  /** At most `max` handlers start in any window of `per`, over all instances. */
  rateLimit?: RateLimitOptions;
  /** What the broker's management pages call the consumer. */
  consumerTag?: string;
  /** The broker prefers consumers of higher priority while they have room; 0 by default. */
  consumerPriority?: number;
}

/** How a consumer's handler is run. */
export interface HandlingOptions<Payload = unknown> extends FlowOptions {
  /** `on-success`, the default, is at least once; with `manual` the handler settles; `on-delivery` is at most once. */
  ack?: AckMode;
  /** Messages with the same key run in order; different keys run side by side. */
  orderBy?(payload: Payload, context: RabbitContext): unknown;
  /** Limits for each key, over all instances. It needs `partitions`, or `singleActiveConsumer` with `orderBy`. */
  perKey?: PerKeyOptions;
  /** The payload is an array of up to `size` messages, gathered for at most `wait`, that have the same key `by`. */
  batch?: { size: number; wait: Duration; by?(payload: Payload, context: RabbitContext): unknown };
  /** After that many retryable failures in a row it stops, and tries one message after each `coolDown`. */
  breaker?: { failures: number; coolDown: Duration };
  /** The payload is the `Buffer` as it came. */
  raw?: boolean;
  /** Aborts `context.signal` and counts as a failure. */
  timeout?: Duration;
}

/** Picks one of several `RabbitModule` connections. */
export interface ConnectionChoice {
  /** The `name` of the connection; the unnamed one by default. */
  connection?: string;
}

/** The options of `@QueueConsumer`. */
export interface QueueConsumerOptions<Payload = unknown>
  extends HandlingOptions<Payload>, Partial<BindingOptions>, ConnectionChoice {
  /** A name, or the options to declare it with. */
  queue: string | QueueOptions;
}

/** The options of `@DeadLetterConsumer`. */
export interface DeadLetterConsumerOptions<Payload = unknown> extends HandlingOptions<Payload>, ConnectionChoice {
  /** The source queue, whose dead letters it handles. */
  queue: string;
}

/** The options of `@RpcHandler`. */
export interface RpcHandlerOptions
  extends FlowOptions, Partial<Pick<BindingOptions, 'exchange' | 'routingKey'>>, ConnectionChoice {
  /** A name, or the options to declare it with; `routingKey` by default. */
  queue?: string | QueueOptions;
  /** The payload is the `Buffer` as it came. */
  raw?: boolean;
}

/** Written as a method, so that a function which annotates its parameter fits. */
export type FromResult<Result, Value> = { from(result: Result): Value }['from'];

/** The options of `@DelayedPublish`. */
export interface DelayedPublishOptions<Result = unknown>
  extends Omit<PublishOptions, 'delay' | 'deliverAt'>, ConnectionChoice {
  /** The key, or a function of the method's result. With no `exchange`, a queue's name. */
  routingKey: string | FromResult<Result, string>;
  /** The delay, or a function of the method's result. */
  delay: Duration | FromResult<Result, Duration>;
}

/** The options of `RabbitServer.subscribe`. */
export interface SubscribeOptions<Payload = unknown> extends Omit<QueueConsumerOptions<Payload>, 'connection'> {
  /** As for `@DeadLetter`. */
  deadLetter?: DeadLetterOptions;
}

const aPause: Check = (value, what) => {
  aPositiveDuration(value, what);
  if (toMilliseconds(value, what) > CONSUMING.maxGateWait) refuse(`${what} must be at most an hour.`);
};

export const FLOW_CHECKS: Checks<FlowOptions> = {
  prefetch: anInteger(1, LARGEST_PREFETCH),
  concurrency: anInteger(1),
  rateLimit: options({ max: anInteger(1, RATE_LIMIT.largestMax), per: aPause }, 'max', 'per'),
  consumerTag: aName,
  consumerPriority: anInteger(-(2 ** 31), 2 ** 31 - 1),
};

export const HANDLING_CHECKS: Checks<HandlingOptions> = {
  ...FLOW_CHECKS,
  ack: oneOf('on-success', 'manual', 'on-delivery'),
  orderBy: aFunction,
  perKey: aPerKey,
  batch: options({ size: anInteger(1, LARGEST_PREFETCH), wait: aDuration, by: aFunction }, 'size', 'wait'),
  breaker: options({ failures: anInteger(1), coolDown: aPause }, 'failures', 'coolDown'),
  raw: aBoolean,
  timeout: aPositiveDuration,
};

const CONSUMER_CHECKS = { queue: aQueue, ...BINDING_CHECKS, ...HANDLING_CHECKS };
const isFunction = (value: unknown): boolean => typeof value === 'function';
const { deliverAt: _deliverAt, ...DELAYABLE_CHECKS } = PUBLISH_CHECKS;

export const checkDeadLetter = options(DEAD_LETTER_CHECKS);
export const checkQueueConsumer = options<QueueConsumerOptions>({ ...CONSUMER_CHECKS, connection: aName }, 'queue');
export const checkSubscribe = options<SubscribeOptions>({ ...CONSUMER_CHECKS, deadLetter: checkDeadLetter }, 'queue');
export const checkDeadLetterConsumer = options<DeadLetterConsumerOptions>(
  { queue: aName, ...HANDLING_CHECKS, connection: aName },
  'queue',
);

export const checkRpcHandler = options<RpcHandlerOptions>({
  queue: aQueue,
  exchange: BINDING_CHECKS.exchange,
  routingKey: BINDING_CHECKS.routingKey,
  ...FLOW_CHECKS,
  raw: aBoolean,
  connection: aName,
});

export const checkDelayedPublish = options<DelayedPublishOptions>(
  {
    ...DELAYABLE_CHECKS,
    routingKey: when(isFunction, aFunction, aShortString),
    delay: when(isFunction, aFunction, aDuration),
    connection: aName,
  },
  'routingKey',
  'delay',
);
