// How dead letters are chosen and shown.
import { isUtf8 } from 'node:buffer';
import { destinationOf } from '../message/compose.js';
import { toMilliseconds } from '../util/duration.js';
import { omitHeaders } from '../message/headers.js';
import { isBrokerHeader } from '../message/stored-format.js';
import type { DeadLetterMessage } from '../admin/dead-letters/dead-letter-message.js';
import { causeOf, errorOf, type DeadLetterGroup } from '../admin/dead-letters/groups.js';
import { misuse, parseHeader, type Flags, type Values } from './command.js';
import { counted, table } from './terminal.js';
import { CLI } from '../util/tuning/admin.js';

export const FILTER_FLAGS = {
  error: { value: 'text', help: 'only those whose error, as "list" prints it, contains this' },
  body: { value: 'text', help: 'only those whose body contains this' },
  key: { value: 'key', help: 'only those that were published with this routing key' },
  id: { value: 'id', help: 'only those with this message id, or this id from "show"' },
  header: { short: 'H', value: 'name=text', multiple: true, help: 'only those with this header; may be repeated' },
  'newer-than': { value: 'duration', help: 'only those dead-lettered within this time' },
  'older-than': { value: 'duration', help: 'only those dead-lettered before that' },
} satisfies Flags;

type Filter = (letter: DeadLetterMessage) => boolean;

/** Shows UTF-8 bodies unchanged, because parsing JSON would round long numbers. */
function bodyOf(letter: DeadLetterMessage): string {
  if (isUtf8(letter.content)) return letter.content.toString();
  const { payload } = letter;
  if (Buffer.isBuffer(payload)) return `base64:${payload.toString('base64')}`;
  return typeof payload === 'string' ? payload : (JSON.stringify(payload) ?? '');
}

function byAge(flag: string, duration: string, isNewer: boolean): Filter {
  const moment = Date.now() - toMilliseconds(duration, `--${flag}`);
  return ({ deadLetter }) => deadLetter !== undefined && Number(deadLetter.time) >= moment === isNewer;
}

/** A number or a boolean matches as it is written, and bytes as their text. */
function byHeader(given: string): Filter {
  const [name, text] = parseHeader(given);
  return ({ headers }) => {
    const value = headers[name];
    const isPlain = typeof value === 'string' || typeof value === 'number' || typeof value === 'boolean';
    return (isPlain || Buffer.isBuffer(value)) && value.toString() === text;
  };
}

/** Absent when no filter is given. */
export function filterFrom(flags: Values<typeof FILTER_FLAGS>): Filter | undefined {
  const makers: Record<keyof typeof FILTER_FLAGS, (text: string) => Filter> = {
    error:
      (text) =>
      ({ deadLetter }) =>
        errorOf(deadLetter).includes(text) || causeOf(deadLetter).pattern.includes(text),
    body: (text) => (letter) => bodyOf(letter).includes(text),
    key: (text) => (letter) => letter.routingKey === text,
    id: (text) => (letter) => letter.id === text || letter.properties.messageId === text,
    header: byHeader,
    'newer-than': (text) => byAge('newer-than', text, true),
    'older-than': (text) => byAge('older-than', text, false),
  };
  const filters = Object.entries(makers).flatMap(([flag, make]) => {
    const texts = [flags[flag as keyof typeof makers] ?? []].flat();
    // An unset shell variable must not select every dead letter.
    if (texts.includes('') && flag !== 'key') misuse(`--${flag} is empty.`);
    return texts.map(make);
  });
  return filters.length === 0 ? undefined : (letter) => filters.every((filter) => filter(letter));
}

export function groupLines(groups: DeadLetterGroup[]): string[] {
  const when = (time?: Date): string => time?.toISOString().replace(/\.\d+Z$/, 'Z') ?? '-';
  const rows = groups
    .slice(0, CLI.maxGroups)
    .map(({ id, count, oldest, newest, error }) => [`${count}`, when(oldest), when(newest), id, error]);
  const hidden = groups.length - rows.length;
  return [
    ...(rows.length > 0 ? table([['COUNT', 'OLDEST', 'NEWEST', 'GROUP', 'ERROR'], ...rows]) : []),
    ...(hidden > 0 ? [`${counted(hidden, 'smaller group')} not shown. Give --json to get all.`] : []),
  ];
}

export function letterJson(letter: DeadLetterMessage): object {
  const { id, exchange, routingKey, properties, deadLetter, payload, content } = letter;
  const decoded = Buffer.isBuffer(payload) ? undefined : payload;
  return { id, exchange, routingKey, properties, deadLetter, payload: decoded, base64: content.toString('base64') };
}

export function letterLines(letter: DeadLetterMessage): string[] {
  const { deadLetter: death, properties } = letter;
  const headers = omitHeaders(letter.headers, isBrokerHeader);
  const frames = death?.error?.stack?.split('\n').filter((line) => /^\s+at /.test(line)) ?? [];
  const rows = [
    ['id', properties.messageId ?? '-'],
    ['letter', letter.id],
    ['sent to', destinationOf(letter)],
    ...(death
      ? [['left', `${death.queue} at ${death.time.toISOString()}, ${death.reason}, attempts: ${death.attempts}`]]
      : []),
    ['error', errorOf(death)],
    ...(death?.error?.details === undefined ? [] : [['details', death.error.details]]),
    ...(death?.error?.cause?.split('\n').map((cause) => ['cause', cause]) ?? []),
    ...frames.map((frame) => ['', `  ${frame.trim()}`]),
    ...(Object.keys(headers).length > 0 ? [['headers', JSON.stringify(headers)]] : []),
    ['body', bodyOf(letter)],
  ];
  return [...table(rows), ''];
}
