import { types } from 'node:util';
import {
  aBoolean,
  aDuration,
  aName,
  anInteger,
  anything,
  aPositiveDuration,
  aRecord,
  aShortString,
  aSignal,
  aTime,
  aTtl,
  layered,
  listOf,
  options,
  refuse,
  when,
  satisfies,
  type Checks,
} from '../util/checks.js';
import type { Clock } from '../util/clock.js';
import { defaultContentType, NO_PAYLOAD, type Codecs } from './codecs.js';
import { DEFAULTS } from '../util/defaults.js';
import type { Limits } from '../util/limits.js';
import { toMilliseconds, type Duration } from '../util/duration.js';
import { messageOf, PublishError, quote } from '../util/errors.js';
import { encodedSize, toFieldTable } from './headers.js';
import { PERSISTENT, TRANSIENT, type FieldTable, type WireMessage } from './message.js';
import { MessageIds } from './message-ids.js';
import { partitionHeaders } from './partition-key.js';
import { isOwnHeader } from './stored-format.js';

/** What a publish and a request have in common. */
export interface MessageOptions {
  /** With no exchange, the routing key is a queue's name. */
  exchange?: string;
  /** A `Date` travels as ISO text and a `BigInt` as decimal text. Names that start with `warren-` are the library's. */
  headers?: Record<string, unknown>;
  /** 0 to 255, for queues with `maxPriority`. */
  priority?: number;
  /** Generated for a publish; the same on every resend. */
  messageId?: string;
  /** A `Date`, or seconds since 1970. Now, for a publish. */
  timestamp?: Date | number;
  /** `application/json` by default; `application/octet-stream` for a `Buffer`. */
  contentType?: string;
  /** `gzip`, `deflate` or `br` compresses the payload, unless it is a `Buffer`. */
  contentEncoding?: string;
  /** The AMQP `correlation_id` property. Generated for a request. */
  correlationId?: string;
  /** The AMQP `type` property. */
  type?: string;
  /** The module's `appId` by default. */
  appId?: string;
  /** The broker refuses any but the login's own name. */
  userId?: string;
  /** How long the call may take: 30 s for a publish, 10 s for a request. */
  timeout?: Duration;
  /** Gives up the call. */
  signal?: AbortSignal;
}

/** The options of `RabbitClient.publish`. */
export interface PublishOptions extends MessageOptions {
  /** Waits in the broker this long before it is routed. */
  delay?: Duration;
  /** Waits in the broker until this `Date`, or these milliseconds since 1970. A past time means now. */
  deliverAt?: Date | number;
  /** For a delayed outbox message. At most one waits under each key: a later one replaces it. */
  delayKey?: string;
  /** Expires if it waits in its queue this long. Starts after any delay. */
  ttl?: Duration;
  /** True by default: survives a broker restart. */
  persistent?: boolean;
  /** True by default: the call rejects if no queue takes the message. */
  mandatory?: boolean;
  /** Messages of one key reach the same partition of each queue with `partitions`, and run in order. A number counts as its text. */
  partitionKey?: string | number;
  /** The AMQP `reply_to` property. */
  replyTo?: string;
  /**
   * A database transaction: the message is sent if and only if it commits. `true` writes it to the outbox in a
   * transaction of its own, and `false` sends it straight to the broker.
   */
  outbox?: object | boolean;
}

export const MESSAGE_CHECKS: Checks<MessageOptions> = {
  exchange: aShortString,
  headers: aRecord,
  priority: anInteger(0, 255),
  messageId: aShortString,
  timestamp: aTime,
  contentType: aShortString,
  contentEncoding: aShortString,
  correlationId: aShortString,
  type: aShortString,
  appId: aShortString,
  userId: aShortString,
  timeout: aPositiveDuration,
  signal: aSignal,
};

export const PUBLISH_CHECKS: Checks<PublishOptions> = {
  ...MESSAGE_CHECKS,
  delay: aDuration,
  deliverAt: aTime,
  delayKey: aName,
  ttl: aTtl,
  persistent: aBoolean,
  mandatory: aBoolean,
  partitionKey: when(Number.isFinite, anything, aShortString),
  replyTo: aShortString,
  outbox: satisfies(
    'a database transaction, true or false',
    (value) => typeof value === 'boolean' || Object(value) === value,
  ),
};

const checkPublishOptions = options(PUBLISH_CHECKS);
const checkRequestOptions = options(MESSAGE_CHECKS);
const checkRoutingKeys = listOf(aShortString);

/** A publish or request whose options have been checked and whose payload has been encoded. */
export interface Composed extends WireMessage {
  mandatory: boolean;
  delay: number;
  delayKey?: string;
  timeout: number;
  signal: AbortSignal | undefined;
}

export type MessageKind = 'event' | 'request';

export interface ComposerSettings {
  clock: Clock;
  codecs: Codecs;
  limits: Limits;
  appId?: string;
  publish?: PublishOptions;
  request?: MessageOptions;
  /** Stands in for a producer that knows nothing of this library's headers. */
  isOutsider?: boolean;
}

export function destinationOf({ exchange, routingKey }: Pick<WireMessage, 'exchange' | 'routingKey'>): string {
  return exchange === '' ? `queue ${quote(routingKey)}` : `exchange ${quote(exchange)} with key ${quote(routingKey)}`;
}

function withDefaults(defaults: PublishOptions | undefined, given: PublishOptions): PublishOptions {
  if (!defaults) return given;
  const headers = defaults.headers && given.headers && { ...defaults.headers, ...given.headers };
  const chosen = layered<PublishOptions>(defaults, given, { headers });
  // These two say the same thing, so either one in the call replaces both defaults.
  if (given.delay === undefined && given.deliverAt === undefined) return chosen;
  return { ...chosen, delay: given.delay, deliverAt: given.deliverAt };
}

function delayOf({ delay, deliverAt, delayKey }: PublishOptions, now: number): number {
  if (delayKey !== undefined && (delay ?? deliverAt) === undefined) refuse('delayKey needs delay or deliverAt.');
  if (deliverAt === undefined) return delay === undefined ? 0 : toMilliseconds(delay, 'delay');
  if (delay !== undefined) refuse('Give delay or deliverAt, not both.');
  if (typeof deliverAt === 'number' && deliverAt >= 1e9 && deliverAt < 1e11)
    refuse('deliverAt looks like seconds. Give a Date, or milliseconds since 1970.');
  return Math.max(0, Math.ceil(Number(deliverAt) - now));
}

/** Turns a call's arguments into a message. Whatever is wrong with them is a `PublishError` that sent nothing. */
export class Composer {
  private readonly ids = new MessageIds();

  constructor(private readonly settings: ComposerSettings) {}

  /** The call's options, checked, over the module's defaults. */
  options(kind: MessageKind, routingKey: string, given: PublishOptions = {}): PublishOptions {
    try {
      (kind === 'event' ? checkPublishOptions : checkRequestOptions)(given, '');
      aShortString(routingKey, 'The routing key');
      return withDefaults(kind === 'event' ? this.settings.publish : this.settings.request, given);
    } catch (error) {
      throw notSent(routingKey, error);
    }
  }

  /** A deep copy, so that a change reaches neither the defaults nor the caller's object. */
  copyHeaders(routingKey: string, headers?: object): FieldTable {
    try {
      return headers ? toFieldTable(headers) : {};
    } catch (error) {
      throw notSent(routingKey, error);
    }
  }

  encode(kind: MessageKind, routingKey: string, payload: unknown, chosen: PublishOptions): Composed {
    try {
      if (kind === 'request') return this.composeRequest(routingKey, payload, chosen);
      const message = this.compose(routingKey, payload, chosen, DEFAULTS.publishTimeout);
      const { properties } = message;
      const now = this.settings.clock.now();
      properties.deliveryMode = chosen.persistent === false ? TRANSIENT : PERSISTENT;
      properties.messageId ??= this.ids.next();
      properties.timestamp ??= Math.floor(now / 1000);
      if (chosen.ttl !== undefined) properties.expiration = String(toMilliseconds(chosen.ttl, 'ttl'));
      if (chosen.partitionKey !== undefined)
        properties.headers = Object.assign(partitionHeaders(String(chosen.partitionKey)), properties.headers);
      message.mandatory = chosen.mandatory ?? true;
      message.delay = delayOf(chosen, now);
      if (chosen.delayKey !== undefined) message.delayKey = chosen.delayKey;
      return message;
    } catch (error) {
      throw notSent(routingKey, error);
    }
  }

  private composeRequest(routingKey: string, payload: unknown, chosen: PublishOptions): Composed {
    if (payload !== undefined || (chosen.contentType ?? 'application/json') !== 'application/json')
      return this.compose(routingKey, payload, chosen, DEFAULTS.requestTimeout);
    const described = { ...chosen, contentType: NO_PAYLOAD.contentType, contentEncoding: undefined };
    return this.compose(routingKey, NO_PAYLOAD.content, described, DEFAULTS.requestTimeout);
  }

  private compose(routingKey: string, payload: unknown, chosen: PublishOptions, defaultTimeout: number): Composed {
    const { timestamp } = chosen;
    const properties = {
      contentType: chosen.contentType ?? defaultContentType(payload),
      contentEncoding: chosen.contentEncoding,
      headers: chosen.headers && this.headersFrom(chosen.headers),
      deliveryMode: undefined,
      priority: chosen.priority,
      correlationId: chosen.correlationId,
      replyTo: chosen.replyTo,
      expiration: undefined,
      messageId: chosen.messageId,
      timestamp:
        timestamp === undefined
          ? undefined
          : Math.floor(types.isDate(timestamp) ? Number(timestamp) / 1000 : timestamp),
      type: chosen.type,
      userId: chosen.userId,
      appId: chosen.appId ?? this.settings.appId,
    };
    return {
      exchange: chosen.exchange ?? '',
      routingKey,
      content: this.settings.codecs.encode(payload, properties),
      properties,
      mandatory: true,
      delay: 0,
      timeout: chosen.timeout === undefined ? defaultTimeout : toMilliseconds(chosen.timeout, 'timeout'),
      signal: chosen.signal,
    };
  }

  private headersFrom(given: object): FieldTable {
    const headers = toFieldTable(given);
    for (const name in headers) {
      if (isOwnHeader(name) && !this.settings.isOutsider)
        refuse(`The header name ${quote(name)} is reserved for the library.`);
      if (name === 'CC' || name === 'BCC') checkRoutingKeys(headers[name], `The ${name} header`);
    }
    const { headerSize } = this.settings.limits;
    if (encodedSize(headers) > headerSize) refuse(`The headers are over limits.headerSize (${headerSize} bytes).`);
    return headers;
  }
}

export function notSent(routingKey: unknown, cause: unknown): PublishError {
  const key = typeof routingKey === 'string' ? ` for ${quote(routingKey.slice(0, 255))}` : '';
  return new PublishError(`The message${key} was not sent. ${messageOf(cause)}`, 'not-sent', { cause });
}
