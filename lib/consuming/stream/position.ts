// Where a reader stands in a stream. A group stores it as JSON, so all of this is stored format.
import { createHash } from 'node:crypto';
import type { Delivery } from '../../broker/port.js';
import { asCount } from '../../message/headers.js';
import { STREAM_OFFSET } from '../../message/stored-format.js';
import { isRecord } from '../../util/checks.js';
import { counted } from '../../util/counted.js';
import { quote } from '../../util/errors.js';

/** A message that was seen. Another one at its offset shows that the stream was made again. */
export interface Anchor {
  offset: number;
  fingerprint: string;
}

/** Messages that a reader never got. */
export interface StreamGap {
  /** `retention` deleted them, or the stream was `recreated`. */
  reason: 'retention' | 'recreated';
  /** The stream that had them. */
  stream: string;
  /** At most this many. It is unknown for a stream that was made again. */
  messages?: number;
  /** When the reader found out, in ISO 8601. */
  time: string;
}

/** From the first offset up to, but without, the second. */
export type OffsetRange = [number, number];

export interface Position {
  stream: string;
  /** Every message before this offset is finished, except those in `open`. */
  next: number;
  /** In rising order. */
  open: OffsetRange[];
  /** Reading resumes at this message. No unfinished one precedes it. */
  anchor?: Anchor;
  /** Present until the reader stops in good order. No message from this offset on has been started. */
  reach?: number;
  /** Messages before these offsets may have been running when one reader, and when two readers, did not stop in good order. */
  repeatUntil?: number;
  suspectUntil?: number;
  /** Tells the turn that stored it from all others. */
  turn?: string;
  /** The latest one. */
  gap?: StreamGap;
}

export const offsetOf = ({ properties }: Delivery): number | undefined => asCount(properties.headers?.[STREAM_OFFSET]);

export function anchorAt(offset: number, { routingKey, properties, content }: Delivery): Anchor {
  const hash = createHash('sha256').update(JSON.stringify([routingKey, properties.messageId]));
  return { offset, fingerprint: hash.update(content).digest('base64url') };
}

const isRange = (value: unknown): boolean =>
  Array.isArray(value) && value.length === 2 && value.every((offset) => asCount(offset) !== undefined);

export const isPosition = (state: unknown): state is Position =>
  isRecord(state) &&
  typeof state.stream === 'string' &&
  asCount(state.next) !== undefined &&
  Array.isArray(state.open) &&
  state.open.every(isRange);

/** A stream has no redelivered flag, so the position records what a reader that died may have started. */
export function takenOver({ reach, ...position }: Position): Position {
  if (reach === undefined) return position;
  const { repeatUntil = 0, suspectUntil = 0 } = position;
  return {
    ...position,
    repeatUntil: Math.max(repeatUntil, reach),
    suspectUntil: Math.max(suspectUntil, Math.min(repeatUntil, reach)),
  };
}

/** How many messages are unfinished, if the stream ends before the offset `end`. */
export const lagOf = ({ next, open }: Position, end: number): number =>
  open.reduce((lag, [from, to]) => lag + to - from, Math.max(0, end - next));

export function describeGap(reader: string, { reason, stream, messages = 0 }: StreamGap): string {
  return reason === 'retention'
    ? `${reader} has skipped up to ${counted(messages, 'message')}, which the retention of ${quote(stream)} deleted before they were read. ` +
        'Repair what depends on them, and raise maxAge or maxLengthBytes.'
    : `${reader} has lost its place, because ${quote(stream)} was deleted and made again. It reads the new stream from the start. ` +
        'Messages of the old one that it had not read are gone.';
}
