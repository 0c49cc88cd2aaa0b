import {
  aBoolean,
  aName,
  anInteger,
  aPositiveDuration,
  aRecord,
  aShortString,
  aTtl,
  isRecord,
  listOf,
  oneOf,
  options,
  when,
  type Check,
  type Checks,
} from '../../util/checks.js';
import type { Duration } from '../../util/duration.js';

/** Which of an exchange's messages to take. */
export interface BindingOptions {
  /** A name, or the options to declare it with. */
  exchange: string | ExchangeOptions;
  /** One key or a list; `*` and `#` on topic exchanges. Every key by default; on a direct exchange, the queue's name. */
  routingKey?: string | readonly string[];
  /** For headers exchanges. `null` asks only that the header be present. */
  headers?: Record<string, string | number | boolean | null>;
  /** Whether `all` of the headers must match, the default, or `any`. */
  match?: 'all' | 'any';
}

/** An exchange. Options that are stated must match what exists. */
export interface ExchangeOptions {
  /** Its name on the broker. */
  name: string;
  /** `topic` by default; `direct`, `fanout`, `headers`, or a plugin's type. */
  type?: 'topic' | 'direct' | 'fanout' | 'headers' | (string & {});
  /** True by default. */
  durable?: boolean;
  /** Deleted when its last binding goes. */
  autoDelete?: boolean;
  /** Takes messages from other exchanges only. */
  internal?: boolean;
  /** Gets the messages that no binding matches. */
  alternateExchange?: string;
  /** Further AMQP arguments. */
  arguments?: Record<string, unknown>;
  /** The exchanges that feed this one. */
  bindings?: readonly BindingOptions[];
}

/** A queue. Options that are stated must match what exists. */
export interface QueueOptions {
  /** Leave it out, with `exclusive: true`, for a queue per instance. */
  name?: string;
  /** `quorum` by default; `classic` when an option needs it. A `stream` keeps its messages after they are read. */
  type?: 'quorum' | 'classic' | 'stream';
  /** True by default, unless the queue is exclusive. */
  durable?: boolean;
  /** Belongs to this instance, and is deleted with its connection. */
  exclusive?: boolean;
  /** Deleted when its last consumer goes. */
  autoDelete?: boolean;
  /** Messages that wait longer are dead-lettered. */
  messageTtl?: Duration;
  /** Deleted, with its messages, when unused this long. */
  expires?: Duration;
  /** The most messages that may wait. */
  maxLength?: number;
  /** For a stream: messages older than this may be deleted, read or not. No limit by default. */
  maxAge?: Duration;
  /** The most body bytes that may wait. A stream that grows past this size deletes its oldest messages, read or not. */
  maxLengthBytes?: number;
  /** What a full queue does; `reject-publish` by default, which tells the publisher. */
  overflow?: 'reject-publish' | 'drop-head' | 'reject-publish-dlx';
  /** Turns on priorities up to this one; a higher priority counts as this. */
  maxPriority?: number;
  /** Only one instance consumes at a time. */
  singleActiveConsumer?: boolean;
  /** That many queues behind this name, each consumed by one instance at a time. A `partitionKey` keeps to one. */
  partitions?: number;
  /** The queue that this one takes over from, with its bindings, messages and dead letters. */
  replaces?: string;
  /** How often a message may come back unsettled before it is dead-lettered; 20 by default. Quorum queues only. */
  deliveryLimit?: number;
  /** Where dead letters go in place of `<name>.dlq`; `false` lets the broker drop what expires or overflows. */
  deadLetterExchange?: string | false;
  /** The key for `deadLetterExchange`; the message's own by default. */
  deadLetterRoutingKey?: string;
  /** Further AMQP arguments. */
  arguments?: Record<string, unknown>;
  /** The exchanges that feed this queue. */
  bindings?: readonly BindingOptions[];
}

const LARGEST_INT32 = 2 ** 31 - 1;
export const MOST_PARTITIONS = 256;

export const anExchange: Check = (value, what) => (isRecord(value) ? checkExchange : aName)(value, what);

export const BINDING_CHECKS: Checks<BindingOptions> = {
  exchange: anExchange,
  routingKey: when(Array.isArray, listOf(aShortString), aShortString),
  headers: aRecord,
  match: oneOf('all', 'any'),
};

const bindings = listOf(options(BINDING_CHECKS, 'exchange'));

const checkExchange = options<ExchangeOptions>(
  {
    name: aName,
    type: aName,
    durable: aBoolean,
    autoDelete: aBoolean,
    internal: aBoolean,
    alternateExchange: aName,
    arguments: aRecord,
    bindings,
  },
  'name',
);

const checkQueue = options<QueueOptions>({
  name: aName,
  type: oneOf('quorum', 'classic', 'stream'),
  durable: aBoolean,
  exclusive: aBoolean,
  autoDelete: aBoolean,
  messageTtl: aTtl,
  expires: (value, what) => [aPositiveDuration, aTtl].forEach((check) => check(value, what)),
  maxLength: anInteger(0),
  maxAge: aPositiveDuration,
  maxLengthBytes: anInteger(0),
  overflow: oneOf('reject-publish', 'drop-head', 'reject-publish-dlx'),
  maxPriority: anInteger(1, 255),
  singleActiveConsumer: aBoolean,
  partitions: anInteger(1, MOST_PARTITIONS),
  replaces: aName,
  deliveryLimit: anInteger(0, LARGEST_INT32),
  deadLetterExchange: when((value) => typeof value === 'string', aShortString, oneOf(false)),
  deadLetterRoutingKey: aShortString,
  arguments: aRecord,
  bindings,
});

export const aQueue = when(isRecord, checkQueue, aName);

export const optionsOf = <T extends { name?: string }>(reference: string | T): T =>
  typeof reference === 'string' ? ({ name: reference } as T) : reference;
