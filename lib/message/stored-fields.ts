// Headers as JSON. Outbox rows and streams hold it, so it is a stored format.
import type { FieldTable, FieldValue } from './message.js';

/**
 * A header's value as JSON. JSON has no type for bytes, so every object is tagged with its type. A user's table can
 * then never be mistaken for bytes.
 */
type StoredField = string | number | boolean | null | StoredField[] | { bytes: string } | { table: StoredTable };
export type StoredTable = Record<string, StoredField>;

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

export const storeTable = (table: FieldTable): StoredTable => mapValues(table, store);
export const restoreTable = (table: StoredTable): FieldTable => mapValues(table, restore);
