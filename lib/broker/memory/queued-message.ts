import type { Delivery } from '../port.js';
import type { FieldTable } from '../../message/message.js';
import { LONGEST_TTL } from '../../util/limits.js';
import { copyTable, encodeMessage, typeName, type EncodedMessage, type EncodedProperties } from './encoding.js';
import { preconditionFailed } from './refusals.js';

const NONE: readonly never[] = [];

/** A message inside the broker. Queues share it, so it never changes. */
export interface QueuedMessage {
  readonly exchange: string;
  /** The routing key, then those from `CC` and `BCC`. */
  readonly routingKeys: readonly [string, ...string[]];
  readonly blindKeys: readonly string[];
  readonly content: Buffer;
  readonly properties: EncodedProperties;
  readonly propertyBytes: number;
  /** Infinity without an `expiration`. */
  readonly ttl: number;
  /** The `x-death` entries that the broker itself wrote, newest first. */
  readonly deaths: readonly FieldTable[];
  /** The number of failed deliveries in the queues that it was dead-lettered from. */
  readonly failures: number;
}

export function keysInHeader(headers: FieldTable | undefined, name: 'CC' | 'BCC'): readonly string[] {
  const keys = headers?.[name];
  if (keys === undefined) return NONE;
  if (Array.isArray(keys)) return keys.filter((key) => typeof key === 'string');
  throw preconditionFailed(`invalid message: {unacceptable_type_in_header,"${name}",${typeName(keys)}}`);
}

function parseExpiration(expiration: string | undefined): number {
  if (expiration === undefined) return Infinity;
  const [, digits, rest] = /^([+-]?\d+)(.*)$/s.exec(expiration) ?? [];
  const ttl = Number(digits);
  let problem: string;
  if (digits === undefined) problem = 'no_integer';
  else if (rest) problem = `{leftover_string,"${rest}"}`;
  else if (ttl < 0) problem = `{value_negative,${BigInt(digits)}}`;
  else if (ttl > LONGEST_TTL) problem = `{value_too_large,${BigInt(digits)}}`;
  else return ttl;
  throw preconditionFailed(`invalid expiration '${expiration}': ${problem}`);
}

export function withoutHeader(headers: FieldTable | undefined, name: string): FieldTable {
  return Object.fromEntries(Object.entries(headers ?? {}).filter(([key]) => key !== name));
}

export function toQueuedMessage(published: EncodedMessage, replyTo: string | undefined): QueuedMessage {
  let { properties, propertyBytes } = published;
  const ttl = parseExpiration(properties.expiration);
  const copyKeys = keysInHeader(properties.headers, 'CC');
  const blindKeys = keysInHeader(properties.headers, 'BCC');
  if (blindKeys !== NONE) {
    const visible = { ...properties, headers: withoutHeader(properties.headers, 'BCC') };
    ({ properties, propertyBytes } = encodeMessage({ ...published, properties: visible }));
  }
  if (replyTo !== properties.replyTo) properties = { ...properties, replyTo };
  const { exchange, routingKey, content } = published;
  const routingKeys: QueuedMessage['routingKeys'] =
    copyKeys === NONE && blindKeys === NONE ? [routingKey] : [routingKey, ...copyKeys, ...blindKeys];
  return { exchange, routingKeys, blindKeys, content, properties, propertyBytes, ttl, deaths: NONE, failures: 0 };
}

type DeliveryWithHeaders = Delivery & { properties: { headers: FieldTable } };

/** A client's own copy, which it is free to change. */
export function toDelivery(message: QueuedMessage, tag: number, redelivered: boolean): DeliveryWithHeaders {
  const properties = { ...message.properties, headers: copyTable(message.properties.headers) };
  const { exchange, routingKeys, content } = message;
  return { tag, redelivered, exchange, routingKey: routingKeys[0], content: Buffer.from(content), properties };
}
