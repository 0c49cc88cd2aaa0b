// AMQP cannot ask where a stream begins or ends, so these read a little of it. That takes nothing from other readers.
import type { Delivery } from '../../broker/port.js';
import type { Connector } from '../../connection/connector.js';
import type { FieldValue } from '../../message/message.js';
import { STREAM_OFFSET } from '../../message/stored-format.js';
import { notAStream } from '../../topology/reconcile/checks.js';
import { LARGEST_PREFETCH } from '../../util/limits.js';
import { quote } from '../../util/errors.js';
import { STREAMS } from '../../util/tuning/streams.js';
import { Condition } from '../../util/waiting.js';
import { anchorAt, offsetOf, type Anchor, type Position } from './position.js';

/** Where a reader without a position begins. `time` is in milliseconds since 1970, and `ago` in milliseconds. */
export type StreamStart = 'first' | 'next' | { offset: number } | { time: number } | { ago: number };

/** The same start, in a form that no longer depends on when it is looked up. */
export function pinnedTo(now: number, start: StreamStart): StreamStart {
  if (start === 'next') return { time: now };
  return typeof start === 'object' && 'ago' in start ? { time: now - start.ago } : start;
}

interface Sighting {
  /** Absent if nothing was delivered. */
  message?: Anchor;
  /** What the stream's leader has counted. It lags by seconds. */
  count: number;
}

/** `last` delivers the last chunk with no end marker, so it is read until a round trip brings nothing more. */
export function probe(connector: Connector, stream: string, from: FieldValue): Promise<Sighting> {
  return connector.withChannel(`look into ${quote(stream)}`, async (channel) => {
    const arrival = new Condition();
    const wantsLast = from === 'last';
    let found: Delivery | undefined;
    await channel.setPrefetch(wantsLast ? LARGEST_PREFETCH : 1);
    await channel.consume(stream, { arguments: { [STREAM_OFFSET]: from } }, (delivery) => {
      if (wantsLast || !found) found = delivery;
      arrival.changed();
    });
    const { messages: count } = await channel.checkQueue(stream);
    if (count > 0 && typeof from === 'string')
      await arrival.until(() => found !== undefined, STREAMS.probeTimeout, connector.clock);
    for (let rounds = 0, before; rounds === 0 || (found !== before && rounds < STREAMS.probeRounds); rounds++) {
      before = found;
      await channel.checkQueue(stream);
    }
    if (!found) return { count };
    const offset = offsetOf(found);
    if (offset === undefined) throw notAStream(stream);
    return { message: anchorAt(offset, found), count };
  });
}

/** The offset that the next message gets. */
export async function endOf(connector: Connector, stream: string): Promise<number> {
  return (await locate(connector, stream, 'next')).next;
}

/** Turns a start into an offset, so that nothing is skipped if the reader goes away before its first message. */
export async function locate(connector: Connector, stream: string, start: StreamStart): Promise<Position> {
  const at = (next: number, anchor?: Anchor): Position => ({ stream, next, open: [], anchor });
  if (typeof start === 'object' && 'offset' in start) return at(start.offset);
  // The end is found first. A message that is published between the two looks then lies after it.
  const { message: last } = await probe(connector, stream, 'last');
  if (!last) return at(0);
  if (start === 'next') return at(last.offset + 1, last);
  const seconds = (time: number): FieldValue => ({ '!': 'timestamp', value: Math.max(0, Math.floor(time / 1000)) });
  const from = start === 'first' ? start : seconds('time' in start ? start.time : connector.clock.now() - start.ago);
  const { message: first } = await probe(connector, stream, from);
  if (first) return at(first.offset, first);
  return start === 'first' ? at(0) : at(last.offset + 1, last);
}

/** Whether the stream ends before `offset`. A replica that is still catching up holds less than its leader counts, and proves nothing. */
export async function endsBefore(connector: Connector, stream: string, offset: number): Promise<boolean> {
  const { message: first } = await probe(connector, stream, 'first');
  const { message: last, count } = await probe(connector, stream, 'last');
  if (!first || !last || last.offset >= offset) return false;
  return count > 0 && count <= last.offset - first.offset + 1;
}
