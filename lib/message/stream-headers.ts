// Streams drop arrays and tables, turn bytes into text, and use some names themselves. A publisher cannot know that
// an exchange feeds a stream, so a message with such headers also carries them as JSON in one text header.
import { asCount, asText, asTexts, encodedSize, omitHeaders } from './headers.js';
import type { FieldTable, FieldValue, MessageProperties, TypedField, WireMessage } from './message.js';
import { restoreTable, storeTable, type StoredTable } from './stored-fields.js';
import { Header, isBrokerHeader, isOwnHeader } from './stored-format.js';

/** RabbitMQ 4 stores a message's address and properties under these names. */
const RESERVED_NAME = /^x-(exchange$|routing-key$|cc$|basic-)/;

const isCarrier = (name: string): boolean => name === Header.streamHeaders;

function isAtRisk(name: string, value: FieldValue | undefined): boolean {
  if (typeof value !== 'object' || value === null) return value !== undefined && RESERVED_NAME.test(name);
  // The broker removes `BCC` before delivery. A timestamp or a typed number is an object, but not a table.
  const type = (value as Partial<TypedField>)['!'] ?? 'table';
  return type === 'table' && name !== 'BCC' && !isOwnHeader(name) && !isBrokerHeader(name);
}

export function needsCarrier({ exchange, properties: { headers } }: WireMessage): boolean {
  if (!headers) return false;
  // These are on their way to a dead-letter queue, which is never a stream.
  if (exchange === '' && (headers[Header.deadReason] ?? headers[Header.scan]) !== undefined) return false;
  for (const name in headers) if (isAtRisk(name, headers[name]) || isCarrier(name)) return true;
  return false;
}

/**
 * If the values would make the headers larger than `room` bytes, only their names are sent, so that a reader knows
 * which are missing.
 */
export function withCarrier(message: WireMessage, room: number): WireMessage {
  const own = omitHeaders(message.properties.headers, isCarrier);
  const atRisk = omitHeaders(own, (name) => !isAtRisk(name, own[name]));
  const names = Object.keys(atRisk);
  const choices = names.length > 0 && encodedSize(own) <= room ? [storeTable(atRisk), names, names.slice(0, 1)] : [];
  const headers = choices
    .map((carried) => ({ ...own, [Header.streamHeaders]: JSON.stringify(carried) }))
    .find((choice) => encodedSize(choice) <= room);
  return { ...message, properties: { ...message.properties, headers: headers ?? own } };
}

function readCarrier(carrier: string): { values: FieldTable; lost: string[] } {
  try {
    const carried: unknown = JSON.parse(carrier);
    if (Array.isArray(carried)) return { values: {}, lost: asTexts(carried) ?? [] };
    const values = restoreTable(carried as StoredTable);
    return { values: omitHeaders(values, (name) => !isAtRisk(name, values[name])), lost: [] };
  } catch {
    // Headers come from anyone, so one that cannot be read counts as absent.
    return { values: {}, lost: [] };
  }
}

/**
 * Gives a message from a stream the headers that it was published with, in place. `lostHeaders` names those that were
 * too large to carry, and may be missing or changed.
 */
export function readStreamDelivery({ properties }: { properties: MessageProperties }): {
  offset: number;
  lostHeaders: string[];
} {
  const offset = asCount(properties.headers?.['x-stream-offset']) ?? 0;
  const carrier = asText(properties.headers?.[Header.streamHeaders]);
  if (carrier === undefined) return { offset, lostHeaders: [] };
  const { values, lost } = readCarrier(carrier);
  properties.headers = { ...omitHeaders(properties.headers, isCarrier), ...values };
  return { offset, lostHeaders: lost };
}

/** RabbitMQ cannot write a decimal to a stream, and closes the publisher's connection. */
export function holdsDecimal(value: FieldValue | undefined): boolean {
  if (typeof value !== 'object' || value === null || Buffer.isBuffer(value)) return false;
  const fields = value as FieldTable;
  for (const name in fields) if (name === '!' ? fields[name] === 'decimal' : holdsDecimal(fields[name])) return true;
  return false;
}
