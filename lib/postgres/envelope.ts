// All of a message but its body, as JSON. Rows hold it, so it is a stored format.
import type { FieldTable, FieldValue, MessageProperties, WireMessage } from '../message/message.js';

export interface OutboxMessage extends WireMessage {
  mandatory: boolean;
}

/** A header's value. JSON has no bytes, so each object says what it is, and no user's table can pass for them. */
type StoredField = string | number | boolean | null | StoredField[] | { bytes: string } | { table: StoredTable };
type StoredTable = Record<string, StoredField>;

interface Envelope extends Pick<OutboxMessage, 'exchange' | 'routingKey' | 'mandatory'> {
  properties: Omit<MessageProperties, 'headers'> & { headers?: StoredTable };
}

function mapValues<From, To>(
  table: Record<string, From | undefined>,
  convert: (value: From) => To,
): Record<string, To> {
  const entries = Object.entries(table).filter((entry): entry is [string, From] => entry[1] !== undefined);
  return Object.fromEntries(entries.map(([name, value]) => [name, convert(value)]));
}

function store(value: FieldValue): StoredField {
  if (typeof value !== 'object' || value === null) return value;
  if (Buffer.isBuffer(value)) return { bytes: value.toString('base64') };
  return Array.isArray(value) ? value.map(store) : { table: mapValues(value as FieldTable, store) };
}

function restore(value: StoredField): FieldValue {
  if (typeof value !== 'object' || value === null) return value;
  if (Array.isArray(value)) return value.map(restore);
  return 'bytes' in value ? Buffer.from(value.bytes, 'base64') : mapValues(value.table, restore);
}

export function toEnvelope({ exchange, routingKey, mandatory, properties }: OutboxMessage): string {
  const stored = properties.headers ? { ...properties, headers: mapValues(properties.headers, store) } : properties;
  return JSON.stringify({ exchange, routingKey, mandatory, properties: stored });
}

export function fromEnvelope(envelope: string, content: Buffer): OutboxMessage {
  const { exchange, routingKey, mandatory, properties } = JSON.parse(envelope) as Envelope;
  const restored = properties as MessageProperties;
  // Most headers are plain values, which JSON holds as they are. Copying them would slow the relay.
  if (properties.headers && Object.values(properties.headers).some((value) => typeof value === 'object'))
    restored.headers = mapValues(properties.headers, restore);
  return { exchange, routingKey, mandatory, properties: restored, content };
}
