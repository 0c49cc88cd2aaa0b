// A delayed message as it is stored while it waits.
import type { StoredMessage } from '../receiving/stored-message.js';
import { asCount, asText, asTexts, omitHeaders } from '../message/headers.js';
import type { FieldTable, WireMessage } from '../message/message.js';
import { Header, isBrokerHeader, isDelayHeader } from '../message/stored-format.js';
import { LONGEST_TTL } from '../util/limits.js';

export interface Delayed {
  /** As it is published when it is due. */
  message: WireMessage;
  /** Milliseconds since 1970. */
  dueAt: number;
  mandatory: boolean;
}

/** The broker's own headers would mislead its cycle detection. */
const isWaitHeader = (name: string): boolean => isDelayHeader(name) || isBrokerHeader(name);
const isLeftOut = (name: string): boolean => name === 'CC' || name === 'BCC' || isWaitHeader(name);

/** Whatever would route it, end its wait early or let it overtake another travels in headers. */
export function wrap({ message, dueAt, mandatory }: Delayed, queue: string, added?: FieldTable): WireMessage {
  const { exchange, routingKey, content, properties } = message;
  const { CC, BCC } = properties.headers ?? {};
  const headers = omitHeaders(properties.headers, isLeftOut);
  headers[Header.delayDue] = dueAt;
  headers[Header.delayTo] = exchange;
  headers[Header.delayKey] = routingKey;
  if (!mandatory) headers[Header.delayOptional] = true;
  if (properties.expiration !== undefined) headers[Header.delayTtl] = properties.expiration;
  if (properties.priority !== undefined) headers[Header.delayPriority] = properties.priority;
  if (CC !== undefined) headers[Header.delayCc] = CC;
  if (BCC !== undefined) headers[Header.delayBcc] = BCC;
  return {
    exchange: '',
    routingKey: queue,
    content,
    properties: { ...properties, expiration: undefined, priority: undefined, headers: Object.assign(headers, added) },
  };
}

function unwrapFor(exchange: string, routingKey: string, dueAt: number, stored: StoredMessage): Delayed {
  const { wireHeaders, delivery } = stored;
  const headers = omitHeaders(wireHeaders, isWaitHeader);
  const [cc, bcc] = [asTexts(wireHeaders[Header.delayCc]), asTexts(wireHeaders[Header.delayBcc])];
  if (cc) headers.CC = cc;
  if (bcc) headers.BCC = bcc;
  const priority = asCount(wireHeaders[Header.delayPriority]);
  const properties = {
    ...delivery.properties,
    expiration: asTtl(wireHeaders[Header.delayTtl]),
    priority: priority !== undefined && priority <= 255 ? priority : delivery.properties.priority,
    headers,
  };
  const mandatory = wireHeaders[Header.delayOptional] !== true;
  return { message: { exchange, routingKey, content: delivery.content, properties }, dueAt, mandatory };
}

export function asTtl(value: unknown): string | undefined {
  const ttl = asText(value);
  return ttl !== undefined && /^\d+$/.test(ttl) && Number(ttl) <= LONGEST_TTL ? ttl : undefined;
}

/** Returns `undefined` if it is not a delayed message. */
export function unwrap(stored: StoredMessage): Delayed | undefined {
  const { wireHeaders } = stored;
  const exchange = asText(wireHeaders[Header.delayTo]);
  const routingKey = asText(wireHeaders[Header.delayKey]);
  const dueAt = asCount(wireHeaders[Header.delayDue]);
  if (exchange === undefined || routingKey === undefined || dueAt === undefined) return undefined;
  return unwrapFor(exchange, routingKey, dueAt, stored);
}

/** What comes through a binding of `warren migrate` has waited its whole time, under its own routing key. */
export function unwrapMigrated(stored: StoredMessage, now: number): Delayed | undefined {
  const { wireHeaders, delivery } = stored;
  const exchange = asText(wireHeaders[Header.delayTo]);
  if (exchange === undefined || delivery.exchange === '') return undefined;
  return unwrapFor(exchange, delivery.routingKey, now, stored);
}
