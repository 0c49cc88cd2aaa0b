import { Fifo } from '../../util/fifo.js';
import { Heap } from './heap.js';
import type { QueuedMessage } from './queued-message.js';

/** A message in one queue, with the state that this queue keeps for it. */
export interface Entry {
  readonly message: QueuedMessage;
  /** The order of arrival. */
  readonly sequence: number;
  readonly priority: number;
  /** What counts against `x-max-length-bytes`. */
  readonly bytes: number;
  readonly expiresAt: number;
  /** How often it has been requeued, and how many of those times counted as a failed delivery. */
  returns: number;
  failures: number;
  heapIndex: number;
}

/** The messages of one priority. */
export class PriorityLevel {
  /** Requeued messages. Each is older than everything in `waiting`. */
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
  levels: PriorityLevel[] = [];

  /** The level that holds the next message. */
  get front(): PriorityLevel | undefined {
    for (const level of this.levels) if (level.first) return level;
    return undefined;
  }

  append(entry: Entry, priority = entry.priority): void {
    this.admit(entry, priority).waiting.push(entry);
  }

  /** Puts a delivered message back where it was. */
  restore(entry: Entry): void {
    this.admit(entry, entry.priority).restored.add(entry);
  }

  take(level = this.front): Entry | undefined {
    const entry = level?.first;
    if (!level || !entry) return undefined;
    if (entry.heapIndex >= 0) level.restored.remove(entry);
    else level.waiting.shift();
    this.length--;
    this.bytes -= entry.bytes;
    return entry;
  }

  clear(): void {
    this.levels = [];
    this.length = this.bytes = 0;
  }

  toArray(): Entry[] {
    return this.levels.flatMap((level) => level.restored.sorted().concat(level.waiting.toArray()));
  }

  private admit(entry: Entry, priority: number): PriorityLevel {
    this.length++;
    this.bytes += entry.bytes;
    let index = 0;
    let level = this.levels[0];
    while (level && level.priority > priority) level = this.levels[++index];
    if (level?.priority !== priority) this.levels.splice(index, 0, (level = new PriorityLevel(priority)));
    return level;
  }
}
