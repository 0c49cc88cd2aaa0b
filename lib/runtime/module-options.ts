import type { ConnectionOptions as TlsOptions } from 'node:tls';
import type { Broker } from '../broker/port.js';
import {
  aDuration,
  aFunction,
  aName,
  anInteger,
  aRecord,
  aShortString,
  isRecord,
  listOf,
  oneOf,
  options,
  refuse,
  satisfies,
  when,
  type Check,
} from '../util/checks.js';
import { aContract, type Contract } from '../contracts/contract.js';
import type { CredentialsProvider } from '../connection/credentials.js';
import type { Codec } from '../message/codecs.js';
import { MESSAGE_CHECKS, PUBLISH_CHECKS, type MessageOptions, type PublishOptions } from '../message/compose.js';
import { LARGEST_HEADER_SIZE, type Limits } from '../util/limits.js';
import type { Duration } from '../util/duration.js';
import type { DeadLetterOptions } from '../consuming/outcome/options.js';
import type { TopologyMode } from '../topology/reconcile/declarer.js';
import { anExchange, aQueue, type ExchangeOptions, type QueueOptions } from '../topology/plan/options.js';
import type { AttachedDatabase } from './database.js';
import {
  checkDeadLetter,
  FLOW_CHECKS,
  HANDLING_CHECKS,
  type FlowOptions,
  type HandlingOptions,
} from './handler-options.js';
import type { RabbitMiddleware } from './middleware.js';
import type { Services } from './services.js';

/** An adapter from `nestjs-warren/postgres`, such as `fromPg(pool)`. */
export interface RabbitDatabase {
  /** For the library. It touches no database yet. */
  attach(services: Services, connection: string): AttachedDatabase;
}

/** Serves `@MessagePattern` and `@EventPattern` handlers in the wire format of Nest's own RMQ transport. */
export interface PatternOptions extends FlowOptions {
  /** The queue that Nest's clients send to. It is durable and classic, with no arguments, unless stated. */
  queue: string | QueueOptions;
  /** The queue is bound to it by each pattern, as with Nest's `wildcards`. If a pattern has one, the queue's name by default. */
  exchange?: string | ExchangeOptions;
  /** `on-success` by default. With `manual`, an event stays unacked until its handler settles it. */
  ack?: 'on-success' | 'manual';
}

/** The options of `RabbitModule.forRoot`. */
export interface RabbitModuleOptions {
  /** `amqp://`, `amqps://`, a list of them to fail over through, or `memory://`. */
  url?: string | readonly string[];
  /** The login, in place of the URL's. It is asked at each connect, and again before `expiresAt`. */
  credentials?: CredentialsProvider;
  /** A `MemoryBroker`. It wins over `url`, and several applications may share one. */
  broker?: Broker;
  /** An adapter from `nestjs-warren/postgres`. It turns on the outbox and `@Inbox`. */
  database?: RabbitDatabase;
  /** Names a second connection. */
  name?: string;
  /** Exchanges to declare, beside those that decorators name. */
  exchanges?: readonly (string | ExchangeOptions)[];
  /** Queues to declare, beside those that decorators name. */
  queues?: readonly (string | QueueOptions)[];
  /** The contracts that the application sends by. Their exchanges are declared, and `warren asyncapi` lists them. */
  sends?: readonly Contract[];
  /** `declare`, the default, creates what is missing; `verify` checks and creates nothing; `none` does neither. */
  topology?: TopologyMode;
  /** The prefix of the shared queues and exchanges that the library creates; `warren` by default. */
  namespace?: string;
  /** Values for the options that a decorator or call leaves out. */
  defaults?: {
    consumer?: HandlingOptions;
    deadLetter?: DeadLetterOptions;
    publish?: PublishOptions;
    request?: MessageOptions;
  };
  /** How long start-up waits for the broker; 30 s by default. With `false` it boots at once and attaches later. */
  startup?: { wait?: Duration | false };
  /** How long shutdown waits for running handlers; 25 s by default. */
  drainTimeout?: Duration;
  /** How long an event that no method here takes is offered to other instances before it is parked; 5 minutes by default. */
  unclaimedTimeout?: Duration;
  /** For `amqps://`: `ca`, `cert`, `key` and the other options of `tls.connect`. */
  tls?: TlsOptions;
  /** 15 s by default; 0 turns it off. A number below 1000 is seconds, as in AMQP. */
  heartbeat?: Duration;
  /** What the broker's management pages call the connections; the host name and process id by default. */
  connectionName?: string;
  /** The `appId` of every message. */
  appId?: string;
  /** For further content types. */
  codecs?: readonly Codec[];
  /** Runs around every message, the first outermost: objects, or classes that Nest builds with their dependencies. */
  middleware?: readonly (RabbitMiddleware | (new (...dependencies: never[]) => RabbitMiddleware))[];
  /** Sizes past which a message is refused or parked. */
  limits?: Partial<Limits>;
  /** Serves plain `@MessagePattern` and `@EventPattern` handlers from one queue. */
  patterns?: PatternOptions;
}

/** No URL is shown: it holds the password. */
const aUrl: Check = (value, what) => {
  if (![value].flat().every((url) => typeof url === 'string'))
    refuse(`${what} must be a string, or a list of strings.`);
};

const aCodec: Check = (value, what) => {
  aRecord(value, what);
  const { contentType, encode, decode } = value;
  aName(contentType, `${what}.contentType`);
  aFunction(encode, `${what}.encode`);
  aFunction(decode, `${what}.decode`);
};

export const aMiddlewareObject: Check = (value, what) => {
  const hooks = isRecord(value) ? [value.send, value.receive].filter((hook) => hook !== undefined) : [];
  if (hooks.length === 0 || hooks.some((hook) => typeof hook !== 'function'))
    refuse(`${what} must have a send method, a receive method or both.`);
};

const aMiddleware = when((value) => typeof value === 'function' && 'prototype' in value, aFunction, aMiddlewareObject);

export const checkModuleOptions = options<RabbitModuleOptions>({
  url: aUrl,
  // Like `url` and `tls`, it may hold a secret, so the error does not show the value.
  credentials: (value, what) => typeof value === 'function' || refuse(`${what} must be a function.`),
  broker: satisfies('a MemoryBroker', (value) => isRecord(value) && typeof value.connect === 'function'),
  database: satisfies(
    'an adapter from nestjs-warren/postgres, such as fromPg(pool)',
    (value) => isRecord(value) && typeof value.attach === 'function',
  ),
  name: aName,
  exchanges: listOf(anExchange),
  queues: listOf(aQueue),
  sends: listOf(aContract),
  topology: oneOf('declare', 'verify', 'none'),
  namespace: satisfies(
    '1 to 64 letters, digits or ._:- that do not start with "amq."',
    (value) => typeof value === 'string' && /^(?!amq(\.|$))[\w.:-]{1,64}$/.test(value),
  ),
  defaults: options({
    consumer: options(HANDLING_CHECKS),
    deadLetter: checkDeadLetter,
    publish: options({
      ...PUBLISH_CHECKS,
      delayKey: (_value, what) => refuse(`${what} is not allowed: every message would replace the one before.`),
    }),
    request: options(MESSAGE_CHECKS),
  }),
  startup: options({ wait: when((value) => typeof value === 'boolean', oneOf(false), aDuration) }),
  drainTimeout: aDuration,
  unclaimedTimeout: aDuration,
  tls: (value, what) => isRecord(value) || refuse(`${what} must be an object.`),
  heartbeat: aDuration,
  connectionName: aShortString,
  appId: aShortString,
  codecs: listOf(aCodec),
  middleware: listOf(aMiddleware),
  limits: options<Limits>({
    bodySize: anInteger(1),
    decompressedSize: anInteger(1, 2 ** 31),
    headerSize: anInteger(256, LARGEST_HEADER_SIZE),
    bufferedMessages: anInteger(1),
    bufferedBytes: anInteger(1),
    consumerBytes: anInteger(1),
  }),
  patterns: options<PatternOptions>(
    { queue: aQueue, exchange: anExchange, ...FLOW_CHECKS, ack: oneOf('on-success', 'manual') },
    'queue',
  ),
});
