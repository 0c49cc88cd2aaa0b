import { Fifo } from './fifo.js';
import { Heap } from './heap.js';
import type { StoredMessage } from './stored-message.js';

/** A message's stay in one queue. */
export interface Entry {
  readonly message: StoredMessage;
  /** The order of arrival. */
  readonly sequence: number;
  readonly priority: number;
  /** What counts against `x-max-length-bytes`. */
  readonly bytes: number;
  readonly expiresAt: number;
  /** How often consumers have given it back, and how often that counted as a failure. */
  returns: number;
  failures: number;
  heapIndex: number;
}

/** The messages of one priority. */
export class Lane {
  /** Whatever was delivered once is older than everything in `waiting`. */
  readonly restored = new Heap<Entry>((a, b) => a.sequence - b.sequence);
  readonly waiting = new Fifo<Entry>();

  constructor(readonly priority: number) {}

  get first(): Entry | undefined {
    return this.restored.first ?? this.waiting.first;
  }
}

/** The messages that wait for a consumer, in delivery order. */
export class ReadyList {
  length = 0;
  bytes = 0;
  /** The highest priority first. */
  lanes: Lane[] = [];

  /** The lane that holds the next message. */
  get front(): Lane | undefined {
    for (const lane of this.lanes) if (lane.first) return lane;
    return undefined;
  }

  append(entry: Entry, priority = entry.priority): void {
    this.admit(entry, priority).waiting.push(entry);
  }

  /** Puts a delivered message back where it was. */
  restore(entry: Entry): void {
    this.admit(entry, entry.priority).restored.add(entry);
  }

  take(lane = this.front): Entry | undefined {
    const entry = lane?.first;
    if (!lane || !entry) return undefined;
    if (entry.heapIndex >= 0) lane.restored.remove(entry);
    else lane.waiting.shift();
    this.length--;
    this.bytes -= entry.bytes;
    return entry;
  }

  clear(): void {
    this.lanes = [];
    this.length = this.bytes = 0;
  }

  toArray(): Entry[] {
    return this.lanes.flatMap((lane) => lane.restored.sorted().concat(lane.waiting.toArray()));
  }

  private admit(entry: Entry, priority: number): Lane {
    this.length++;
    this.bytes += entry.bytes;
    let index = 0;
    while (index < this.lanes.length && this.lanes[index]!.priority > priority) index++;
    if (this.lanes[index]?.priority !== priority) this.lanes.splice(index, 0, new Lane(priority));
    return this.lanes[index]!;
  }
}
