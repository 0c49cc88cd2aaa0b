import { types } from 'node:util';
import { refuse } from '../util/checks.js';
import { DEEPEST_HEADER } from '../util/limits.js';
import { quote } from '../util/errors.js';
import type { FieldTable, FieldValue } from './message.js';

const kindOf = (value: unknown): string => Object.prototype.toString.call(value).slice(8, -1);

function toField(value: unknown, name: string, depth: number): FieldValue {
  if (value === null || typeof value === 'string' || typeof value === 'boolean') return value;
  if (typeof value === 'number' && Number.isFinite(value)) return value;
  // Sending these as text loses nothing, whereas an AMQP timestamp has no milliseconds and amqplib rounds 64-bit
  // integers.
  if (typeof value === 'bigint') return value.toString();
  if (types.isDate(value) && !Number.isNaN(value.getTime())) return value.toISOString();
  if (types.isUint8Array(value)) return Buffer.from(value);

  if (depth > DEEPEST_HEADER) refuse(`Header ${quote(name)} is nested more than ${DEEPEST_HEADER} levels deep.`);
  if (Array.isArray(value)) return Array.from(value, (item) => toField(item ?? null, name, depth + 1));
  if (kindOf(value) === 'Object') return toFieldTable(value as object, name, depth + 1);
  return refuse(
    `Header ${quote(name)} holds a value that AMQP cannot carry (${typeof value === 'number' ? value : kindOf(value)}). ` +
      'Use a string, finite number, boolean, null, Buffer, valid Date, BigInt, array or plain object.',
  );
}

/** A copy of the user's headers that encodes as it is; amqplib would send a Date or a Map as `{}`. */
export function toFieldTable(values: object, header?: string, depth = 1): FieldTable {
  if (kindOf(values) !== 'Object') refuse(`Headers must be a plain object; got a ${kindOf(values)}.`);
  const entries = Object.entries(values).filter(([, value]) => value !== undefined);
  return Object.fromEntries(
    entries.map(([name, value]) => {
      if (Buffer.byteLength(name) > 255) refuse(`The header name ${quote(name.slice(0, 40))}… is over 255 bytes.`);
      return [name, toField(value, header ?? name, depth)];
    }),
  );
}

/** Bytes on the wire, counting every number at its widest; `Infinity` when nested too deep. */
export function encodedSize(value: FieldValue | undefined, depth = 0): number {
  if (typeof value === 'string') return 5 + Buffer.byteLength(value);
  if (typeof value !== 'object' || value === null) return 9;
  if (Buffer.isBuffer(value)) return 5 + value.length;
  if (depth > DEEPEST_HEADER) return Infinity;
  let size = 5;
  if (Array.isArray(value)) for (const item of value) size += encodedSize(item, depth + 1);
  else
    for (const name in value) size += 1 + Buffer.byteLength(name) + encodedSize((value as FieldTable)[name], depth + 1);
  return size;
}

export function omitHeaders(headers: FieldTable | undefined, unwanted: (name: string) => boolean): FieldTable {
  let kept: FieldTable = {};
  for (const name in headers) {
    if (unwanted(name)) continue;
    // Assigning to this name would set the prototype.
    if (name === '__proto__') kept = { ...kept, [name]: headers[name] };
    else kept[name] = headers[name];
  }
  return kept;
}

/** Shares no table, array or bytes with the original, unless they are nested too deep for any handler. */
export const copyTable = (table: FieldTable, depth = 0): FieldTable =>
  Object.fromEntries(Object.entries(table).map(([name, value]) => [name, value && copyValue(value, depth)]));

function copyValue(value: FieldValue, depth: number): FieldValue {
  if (typeof value !== 'object' || value === null || depth > DEEPEST_HEADER) return value;
  if (Buffer.isBuffer(value)) return Buffer.from(value);
  if (Array.isArray(value)) return value.map((item) => copyValue(item, depth + 1));
  return copyTable(value as FieldTable, depth + 1);
}

/** Headers come from anyone, so a value of the wrong type reads as absent. */
export const asText = (value: unknown): string | undefined => (typeof value === 'string' ? value : undefined);

export const asCount = (value: unknown): number | undefined =>
  typeof value === 'number' && Number.isSafeInteger(value) && value >= 0 ? value : undefined;

export const asTexts = (value: unknown): string[] | undefined =>
  Array.isArray(value) ? value.filter((item) => typeof item === 'string') : undefined;
