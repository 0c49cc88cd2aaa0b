// The last resort for a message that cannot be written as it came. Each function returns the names of what it dropped.
import { encodedSize } from '../message/headers.js';
import type { FieldTable, MessageProperties } from '../message/message.js';
import { Header, isOwnHeader } from '../message/stored-format.js';
import { fitsShortString } from '../util/checks.js';

/** More than any header of ours that is not forged. */
const LARGEST_OWN = 2048;

const isOverlong = (text: unknown): boolean => typeof text === 'string' && !fitsShortString(text);

/** amqplib reads bytes that are not UTF-8 as replacement characters, which may outgrow a property or a header's name. */
export function dropOverlong(properties: MessageProperties, headers: FieldTable): string[] {
  const fields = properties as Record<string, unknown>;
  const dropped: string[] = [];
  for (const name in fields) if (isOverlong(fields[name]) && delete fields[name]) dropped.push(name);
  for (const name in headers) if (isOverlong(name) && delete headers[name]) dropped.push(name);
  return dropped;
}

const isExpendable = (name: string): boolean => !isOwnHeader(name) || name === Header.cc || name === Header.deadBefore;

/**
 * Drops the largest headers until the rest fit. The error's stack, details and cause go first, and are not listed in
 * the result.
 */
export function dropLargest(headers: FieldTable, room: number): string[] {
  for (const name of [Header.deadErrorStack, Header.deadErrorDetails, Header.deadErrorCause]) delete headers[name];
  const sizes = Object.entries(headers).map(([name, value]) => ({
    name,
    size: Math.min(encodedSize({ [name]: value }) - 5, room),
  }));
  let excess = sizes.reduce((sum, { size }) => sum + size, 5) - room;
  const dropped: string[] = [];
  for (const { name, size } of sizes.sort((a, b) => b.size - a.size)) {
    if (excess <= 0) break;
    if (!isExpendable(name) && size < LARGEST_OWN) continue;
    delete headers[name];
    dropped.push(name);
    excess -= size;
  }
  return dropped;
}
