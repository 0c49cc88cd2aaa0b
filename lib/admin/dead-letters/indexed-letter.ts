// One dead letter in an index: redacted, turned into text, and packed so that 100,000 of them fit in memory.
import { isUtf8 } from 'node:buffer';
import { inspect, isDeepStrictEqual } from 'node:util';
import type { MessageProperties } from '../../message/message.js';
import type { DeadLetterInfo } from '../../receiving/death-record.js';
import { isRecord } from '../../util/checks.js';
import type { DeadLetterData, DeadLetterMessage } from './dead-letter-message.js';
import { causeOf, errorOf, type Cause } from './groups.js';
import type { Identity } from './identity.js';

/** Returns what may be shown and searched of a dead letter. */
export type Redact = (letter: DeadLetterData) => DeadLetterData;

/** A dead letter in a list. */
export interface LetterRow {
  id: string;
  group: string;
  time?: Date;
  error: string;
  routingKey: string;
  partitionKey?: string;
  messageId?: string;
  attempts?: number;
  /** The bytes of its stored body. */
  size: number;
  /** The start of its body. */
  preview: string;
  /** Whether `redact` changed it. */
  isRedacted: boolean;
}

/** All that is shown of one dead letter. */
export interface IndexedLetter extends LetterRow {
  exchange: string;
  headers: Record<string, string>;
  properties: MessageProperties;
  deadLetter?: DeadLetterInfo;
  /** A binary body's text is hexadecimal. */
  body: { format: 'json' | 'text' | 'binary'; text: string; isTruncated: boolean };
  isEditable: boolean;
}

export interface Entry extends Identity {
  cause: Cause;
  diedAt: number | undefined;
  error: string;
  routingKey: string;
  partitionKey: string | undefined;
  messageId: string | undefined;
  /** A line of `name=value` for each. */
  headers: string;
  body: string;
  isTruncated: boolean;
  size: number;
  /** The JSON of `Common` and `Own`. Entries with the same `common` share one string. */
  common: string;
  own: string;
}

interface Common {
  exchange: string;
  format: IndexedLetter['body']['format'];
  isRedacted: boolean;
  properties: MessageProperties;
  death?: Omit<DeadLetterInfo, 'time' | 'error' | 'routingKey'>;
  name?: string;
  /** The parts of the stack around the error's message, which differs from one dead letter to the next. */
  stack?: string[];
}

type Own = [timestamp: number | null, correlationId: string | null, details: string | null, cause: string | null];

const PREVIEW = 120;
/** What the objects of an entry take, beside its strings. */
const ENTRY_BYTES = 400;

/** A string that is cut from or joined of others keeps them in memory. This one does not. */
const detached = (text: string): string => Buffer.from(text).toString();
const bytesOf = (text = ''): number => (Buffer.byteLength(text) === text.length ? text.length : text.length * 2);

function textOf(value: unknown): string {
  if (typeof value === 'string') return value;
  if (Buffer.isBuffer(value)) return value.toString(isUtf8(value) ? 'utf8' : 'hex');
  try {
    return JSON.stringify(value) ?? '';
  } catch {
    return inspect(value);
  }
}

/** A `redact` that fails must not let anything through. */
function redacted(letter: DeadLetterMessage, pristine: DeadLetterData, redact: Redact): DeadLetterData {
  try {
    const shown = redact(letter.toJSON());
    if (isRecord(shown.headers) && isRecord(shown.properties) && typeof shown.routingKey === 'string') return shown;
  } catch {
    // Its error may quote what it was meant to hide.
  }
  const { id, queue, deadLetter } = pristine;
  const address = { exchange: '', routingKey: '' };
  const error = { name: 'Hidden', message: 'redact threw, or did not return the letter' };
  const death = deadLetter && { ...deadLetter, ...address, error };
  return { id, queue, ...address, headers: {}, properties: {}, payload: error.message, deadLetter: death };
}

/** `stored` is given if the payload is still its own. Its bytes are shown where they can be, since JSON rounds long numbers. */
function bodyOf(payload: unknown, stored: Buffer | undefined, most: number): IndexedLetter['body'] {
  const isBytes = Buffer.isBuffer(payload);
  if (isBytes && !isUtf8(payload))
    return { format: 'binary', text: payload.toString('hex', 0, most >> 1), isTruncated: payload.length > most >> 1 };
  const format = isBytes || typeof payload === 'string' ? 'text' : 'json';
  const isOwnJson =
    format === 'json' &&
    stored &&
    /^\s*[[{\d-]/.test(stored.toString('latin1', 0, 64)) &&
    isUtf8(stored) &&
    !stored.includes(0);
  const bytes = isBytes ? payload : isOwnJson ? stored : Buffer.from(textOf(payload));
  return { format, text: bytes.toString('utf8', 0, most), isTruncated: bytes.length > most };
}

/** A stack begins with the whole message, of which only the start is stored. So a redacted message keeps just the frames. */
function stackOf(error?: { name: string; message: string; stack?: string }, storedMessage = ''): Common['stack'] {
  if (error?.stack === undefined) return undefined;
  if (error.message === storedMessage) return storedMessage ? error.stack.split(storedMessage) : [error.stack];
  const frames = error.stack.split('\n').filter((line) => /^ {4}at /.test(line));
  return [`${error.name}: `, ['', ...frames].join('\n')];
}

/** Makes entries, and keeps once what they have in common. */
export class EntryPacker {
  /** What the shared values take. */
  sharedBytes = 0;
  private readonly strings = new Map<string, string>();
  private readonly causes = new Map<string, Cause>();

  constructor(private readonly redact?: Redact) {}

  pack(letter: DeadLetterMessage, identity: Identity, bodyBytes: number): Entry {
    const pristine = letter.toJSON();
    const storedMessage = pristine.deadLetter?.error?.message;
    const shown = this.redact ? redacted(letter.reread(), pristine, this.redact) : pristine;
    const fields = Object.keys(pristine) as (keyof DeadLetterData)[];
    const isRedacted = shown !== pristine && fields.some((name) => !isDeepStrictEqual(shown[name], pristine[name]));
    const body = bodyOf(shown.payload, isRedacted ? undefined : letter.content, bodyBytes);
    const { messageId, timestamp, correlationId, ...properties } = shown.properties;
    const death = shown.deadLetter;
    const error = errorOf(death);
    const common: Common = {
      exchange: shown.exchange,
      format: body.format,
      isRedacted,
      properties,
      death: death && { reason: death.reason, queue: death.queue, exchange: shown.exchange, attempts: death.attempts },
      name: death?.error?.name,
      stack: stackOf(death?.error, storedMessage),
    };
    const own = [timestamp, correlationId, death?.error?.details, death?.error?.cause];
    const headers = Object.entries(shown.headers).map(
      ([name, value]) => `${escapeName(name)}=${escapeValue(textOf(value))}`,
    );
    return {
      id: identity.id,
      time: identity.time,
      order: identity.order,
      firstRead: identity.firstRead,
      reads: identity.reads,
      cause: this.sharedCause(causeOf(death)),
      diedAt: death && new Date(death.time).getTime(),
      error: detached(error),
      routingKey: shown.routingKey,
      partitionKey: shown.partitionKey,
      messageId,
      headers: detached(headers.join('\n')),
      body: body.text,
      isTruncated: body.isTruncated,
      size: letter.content.length,
      common: this.shared(JSON.stringify(common)),
      own: detached(JSON.stringify(own)),
    };
  }

  private shared(text: string): string {
    const known = this.strings.get(text);
    if (known !== undefined) return known;
    this.strings.set(text, text);
    this.sharedBytes += bytesOf(text) + 64;
    return text;
  }

  private sharedCause(cause: Cause): Cause {
    const known = this.causes.get(cause.id);
    if (known) return known;
    this.causes.set(cause.id, cause);
    this.sharedBytes += bytesOf(cause.pattern) + 128;
    return cause;
  }
}

// Each header is one line, and its name ends at the first equals sign.
const escapeValue = (text: string): string => text.replace(/[\n\0]/g, (found) => (found === '\n' ? '\0n' : '\0z'));
const escapeName = (text: string): string => escapeValue(text).replaceAll('=', '\0e');
const unescaped = (text: string): string =>
  text.replace(/\0([nze])/g, (_all, code) => (code === 'n' ? '\n' : code === 'e' ? '=' : '\0'));

export const weightOfEntry = ({ error, routingKey, partitionKey, messageId, headers, body, own }: Entry): number =>
  [error, routingKey, partitionKey, messageId, headers, body, own].reduce(
    (sum: number, text) => sum + bytesOf(text),
    ENTRY_BYTES,
  );

export function rowOf(entry: Entry, common = JSON.parse(entry.common) as Common): LetterRow {
  const { id, error, routingKey, partitionKey, messageId, size, diedAt } = entry;
  return {
    id,
    group: entry.cause.id,
    time: diedAt === undefined ? undefined : new Date(diedAt),
    error,
    routingKey,
    partitionKey,
    messageId,
    attempts: common.death?.attempts,
    size,
    preview: entry.body.slice(0, PREVIEW),
    isRedacted: common.isRedacted,
  };
}

export function letterOf(entry: Entry): IndexedLetter {
  const common = JSON.parse(entry.common) as Common;
  const { exchange, format, death, name, stack } = common;
  const [timestamp, correlationId, details, cause] = JSON.parse(entry.own) as Own;
  const { routingKey, messageId, isTruncated } = entry;
  const headers = (entry.headers ? entry.headers.split('\n') : []).map((line): [string, string] => {
    const equals = line.indexOf('=');
    return [unescaped(line.slice(0, equals)), unescaped(line.slice(equals + 1))];
  });
  const error =
    name === undefined
      ? undefined
      : {
          name,
          message: entry.error.slice(name.length + 2),
          stack: stack?.join(entry.error.slice(name.length + 2)),
          details: details ?? undefined,
          cause: cause ?? undefined,
        };
  return {
    ...rowOf(entry, common),
    exchange,
    headers: Object.fromEntries(headers),
    properties: {
      ...common.properties,
      messageId,
      timestamp: timestamp ?? undefined,
      correlationId: correlationId ?? undefined,
    },
    deadLetter: death && { ...death, routingKey, time: new Date(entry.diedAt ?? 0), error },
    body: { format, text: entry.body, isTruncated },
    isEditable: !common.isRedacted && format !== 'binary' && !isTruncated,
  };
}
