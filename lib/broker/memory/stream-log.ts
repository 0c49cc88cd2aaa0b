import type { Clock } from '../../util/clock.js';
import type { QueueSettings, StreamStart } from './arguments.js';
import type { Entry } from './ready-list.js';

/** About what RabbitMQ writes to disk around each message. */
const RECORD_OVERHEAD = 100;

/** An entry whose `sequence` is its offset. */
type Written = Entry & { readonly time: number };

/** Retention deletes whole segments, and never the newest. */
interface Segment {
  count: number;
  bytes: number;
  /** When its newest message was written. */
  time: number;
}

/** The messages that a stream retains. Unless a segment size is given, each message is a segment of its own. */
export class StreamLog {
  private written: Written[] = [];
  private segments: Segment[] = [];
  /** How many at the front of each array are deleted. They are cut off in bulk. */
  private deleted = { messages: 0, segments: 0 };
  private bytes = 0;
  private nextOffset = 0;

  constructor(
    private readonly clock: Clock,
    private readonly limits: Pick<QueueSettings, 'maxAge' | 'maxBytes' | 'segmentBytes'>,
  ) {}

  /** The number of offsets from the first to the last, holes included. */
  get span(): number {
    return this.nextOffset - this.seek('first');
  }

  append(entry: Entry): void {
    const { segmentBytes } = this.limits;
    const time = this.clock.now();
    let segment = this.segments.at(-1);
    if (!segment || segment.bytes >= (segmentBytes ?? 0)) {
      // RabbitMQ begins each further segment with a record of its own, which takes an offset.
      if (segment && segmentBytes !== undefined) this.nextOffset++;
      this.segments.push((segment = { count: 0, bytes: 0, time }));
    }
    segment.count++;
    segment.bytes += entry.bytes + RECORD_OVERHEAD;
    segment.time = time;
    this.bytes += entry.bytes + RECORD_OVERHEAD;
    this.written.push({ ...entry, sequence: this.nextOffset++, time });
    this.applyRetention();
  }

  /** The offset at which a new consumer begins. */
  seek(start: StreamStart): number {
    if (typeof start === 'number') return start;
    if (start === 'next') return this.nextOffset;
    if (start === 'last') return Math.max(0, this.nextOffset - 1);
    const since = start === 'first' ? -Infinity : 'time' in start ? start.time : this.clock.now() - start.age;
    return this.find(({ time }) => time >= since)?.sequence ?? this.nextOffset;
  }

  firstFrom(offset: number): Entry | undefined {
    return this.find(({ sequence }) => sequence >= offset);
  }

  entries(): Entry[] {
    this.applyRetention();
    return this.written.slice(this.deleted.messages);
  }

  /** A binary search: what holds for one message must hold for all later ones. */
  private find(holds: (message: Written) => boolean): Written | undefined {
    this.applyRetention();
    let low = this.deleted.messages;
    for (let high = this.written.length; low < high;) {
      const middle = (low + high) >>> 1;
      if (holds(this.written[middle]!)) high = middle;
      else low = middle + 1;
    }
    return this.written[low];
  }

  private applyRetention(): void {
    const { deleted, limits } = this;
    while (deleted.segments < this.segments.length - 1) {
      const oldest = this.segments[deleted.segments]!;
      if (this.bytes <= limits.maxBytes && oldest.time + limits.maxAge > this.clock.now()) break;
      this.bytes -= oldest.bytes;
      deleted.messages += oldest.count;
      deleted.segments++;
    }
    if (deleted.messages * 2 <= this.written.length) return;
    this.written = this.written.slice(deleted.messages);
    this.segments = this.segments.slice(deleted.segments);
    this.deleted = { messages: 0, segments: 0 };
  }
}
