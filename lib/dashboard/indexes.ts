import { randomUUID } from 'node:crypto';
import { DeadLetterIndex, type Redact } from '../admin/dead-letters/letter-index.js';
import type { Runtime } from '../runtime/runtime.js';
import { clearTimeout, realNow, setTimeout } from '../util/real-time.js';
import { DASHBOARD } from '../util/tuning/admin.js';
import { ignore } from '../util/waiting.js';
import type { LastChange, LetterSource, Progress } from './api.js';

/** One request's view of the work that it waits for. */
export interface Tracker {
  progress?: Progress;
}

export interface Scan {
  startedAt: number;
  index: DeadLetterIndex;
  /** One for the scan, and one for each action that the index has been kept up to date with. */
  marks: string[];
}

interface Entry {
  pending: Promise<Scan>;
  done?: Scan;
  progress: Progress;
  expiry?: ReturnType<typeof setTimeout>;
}

/** Whether a scan shows the queue as it has been since that change. */
export function isCurrentSince(change: LastChange | undefined): (scan: Scan) => boolean {
  const changedAt = realNow() - (change?.ago ?? Infinity);
  return ({ startedAt, marks }) =>
    startedAt >= changedAt || Boolean(change?.marks?.some((mark) => marks.includes(mark)));
}

/** Keeps the indexes of the queues that were browsed last. Requests that need the same scan share it. */
export class Indexes {
  /** The one that was used longest ago comes first. */
  private readonly entries = new Map<string, Entry>();
  private readonly reading: string[] = [];

  constructor(
    private readonly runtime: Runtime,
    private readonly redact?: Redact,
  ) {}

  isBeingRead(holder: string): boolean {
    return this.reading.includes(holder);
  }

  /** Marks the queue as being read while `work` runs. */
  async whileReading<T>({ holder }: LetterSource, work: () => Promise<T>): Promise<T> {
    this.reading.push(holder);
    try {
      return await work();
    } finally {
      this.reading.splice(this.reading.indexOf(holder), 1);
    }
  }

  /** Returns the cached scan if `isUsable` accepts it. Otherwise it returns one that started after this call. */
  async get(source: LetterSource, isUsable: (scan: Scan) => boolean, tracker: Tracker): Promise<Scan> {
    const earlier = this.entries.get(source.name);
    if (earlier) {
      this.entries.delete(source.name);
      this.entries.set(source.name, earlier);
      tracker.progress = earlier.progress;
      const scan = await earlier.pending;
      if (isUsable(scan)) return scan;
    }
    const newest = this.entries.get(source.name);
    const entry = newest && newest !== earlier ? newest : this.start(source);
    tracker.progress = entry.progress;
    return entry.pending;
  }

  /** For an index that can no longer be trusted. */
  drop(name: string): void {
    clearTimeout(this.entries.get(name)?.expiry);
    this.entries.delete(name);
  }

  /** A scan that ran beside an action may have seen the letters that the action removed. */
  dropUnless(name: string, scan: Scan): void {
    if (this.entries.get(name)?.done !== scan) this.drop(name);
  }

  close(): void {
    for (const name of this.entries.keys()) this.drop(name);
  }

  private start(source: LetterSource): Entry {
    const { name, holder } = source;
    this.drop(name);
    this.makeRoom(source.count ?? 0);
    const startedAt = realNow();
    const progress: Progress = { phase: 'scanning', seen: 0, total: 0, chosen: 0 };
    // A dead-letter queue whose source is gone is listed under its own name.
    const letters = this.runtime.deadLetters(name === holder ? name.replace(/\.dlq$/, '') : name, holder);
    const options = { redact: this.redact, onProgress: (now: object) => void Object.assign(progress, now) };
    const pending = this.whileReading(source, () => DeadLetterIndex.build(letters, options)).then(
      (index) => (entry.done = { startedAt, index, marks: [randomUUID()] }),
    );
    const forget = (): void => void (this.entries.get(name) === entry && this.drop(name));
    const entry: Entry = { pending, progress, expiry: setTimeout(forget, DASHBOARD.indexTtl).unref() };
    pending.then(ignore, forget);
    this.entries.set(name, entry);
    return entry;
  }

  private makeRoom(needed: number): void {
    const sizeOf = ({ done, progress }: Entry): number => done?.index.status.indexed ?? progress.total;
    let held = [...this.entries.values()].reduce((sum, entry) => sum + sizeOf(entry), needed);
    for (const [name, entry] of this.entries) {
      if (held <= DASHBOARD.maxIndexedLetters && this.entries.size < DASHBOARD.maxIndexes) return;
      held -= sizeOf(entry);
      this.drop(name);
    }
  }
}
