import { CONSUMING } from '../../util/tuning/consuming.js';

export interface PrefetchRange {
  /** Just enough to fill every slot. */
  least: number;
  most: number;
}

/** How many messages to ask a queue for. It starts with what the handlers can run at once, and follows their speed. */
export class Prefetch {
  private paced: number;
  private averageTime = 0;
  private samples = 0;
  private lookAhead = 0;
  private cap = Infinity;
  private capUntil = 0;

  constructor(readonly range: PrefetchRange) {
    this.paced = range.least;
  }

  get size(): number {
    return Math.min(Math.max(this.paced, this.lookAhead), this.cap);
  }

  /** Whether the handlers' speed could still raise it. */
  get mayGrow(): boolean {
    return this.paced < this.range.most;
  }

  /** Whether a wait for a slot could still lower it. */
  get mayShrink(): boolean {
    return this.paced > this.range.least;
  }

  /** Records how long a handler took. */
  handled(time: number): void {
    const { least, most } = this.range;
    this.averageTime += (time - this.averageTime) / Math.min(++this.samples, CONSUMING.durationSamples);
    if (this.samples < Math.max(CONSUMING.durationSamples, least)) return;
    const isFast = this.averageTime <= CONSUMING.fastHandler;
    const wanted = Math.min(most, Math.floor(least * (1 + CONSUMING.workAhead / this.averageTime)));
    // Each change replaces the consumer, so small ones are not worth it.
    if (wanted === most || wanted >= 2 * this.paced) this.paced = wanted;
    if (isFast) this.paced = Math.max(this.paced, Math.min(most, CONSUMING.fastPrefetch));
  }

  /** Resets the prefetch to its minimum, because messages have been waiting for a slot. */
  slowDown(): void {
    this.paced = this.range.least;
    this.samples = 0;
  }

  /** Goes past the range, to reach messages that lie behind those that cannot run. */
  lookFurther(): void {
    this.lookAhead = Math.min(CONSUMING.maxBreakerLookAhead, Math.max(CONSUMING.fastPrefetch, this.size * 4));
  }

  /** 0 ends the look-ahead. */
  lookAheadTo(size: number): void {
    this.lookAhead = size;
  }

  /** Caps the prefetch at `most`, even if the user set it. The cap lasts until `expire` is called after `until`. */
  limit(most: number, until: number): void {
    this.cap = Math.max(1, Math.min(this.cap, Math.floor(most)));
    this.capUntil = until;
  }

  /** Returns whether a limit has ended. */
  expire(now: number): boolean {
    if (this.cap === Infinity || now < this.capUntil) return false;
    this.cap = Infinity;
    return true;
  }
}
