import { CONSUMING } from '../../util/defaults.js';

export interface PrefetchRange {
  /** Just enough to fill every slot. */
  least: number;
  most: number;
  /** No size between the two, so that a consumer that grows holds all that another has returned. */
  isEitherEnd?: boolean;
}

/**
 * How many messages to ask one queue for. It starts with what the handlers can run at once, grows when they prove fast,
 * and shrinks when messages wait. As a rule it does not grow on returned messages, since each return counts against them.
 */
export class Prefetch {
  /** Whether the last message had been returned before. */
  isReturning = false;
  private paced: number;
  private averageTime = 0;
  private samples = 0;
  private cap = Infinity;
  private capUntil = 0;
  /** While messages that keep coming back are taken one at a time: when the last of them came. */
  private quarantinedAt?: number;

  constructor(
    readonly range: PrefetchRange,
    /** Whether it looks out for messages that keep coming back. */
    private readonly quarantines: () => boolean,
  ) {
    this.paced = range.least;
  }

  get size(): number {
    return this.isQuarantined ? 1 : Math.min(this.paced, this.cap);
  }

  /** Whether the handlers' speed could still raise it. */
  get mayGrow(): boolean {
    return this.paced < this.range.most;
  }

  get isQuarantined(): boolean {
    return this.quarantinedAt !== undefined;
  }

  /**
   * A message that kills its process uses up the deliveries of all that were prefetched with it, and would take them to
   * the dead-letter queue. So from a number of `returns` on, messages come one at a time.
   */
  received(isRedelivered: boolean, returns: number, now: number): void {
    this.isReturning = isRedelivered;
    if (!isRedelivered && now >= this.capUntil) this.cap = Infinity;
    if (this.quarantinedAt === undefined) {
      const { from, until } = CONSUMING.quarantine;
      if (returns >= from && returns < until && this.quarantines()) this.quarantinedAt = now;
    } else if (returns > 0) this.quarantinedAt = now;
    else if (now - this.quarantinedAt >= CONSUMING.quarantine.quiet) this.endQuarantine();
  }

  endQuarantine(): void {
    this.quarantinedAt = undefined;
  }

  /** A handler took this long. */
  handled(time: number): void {
    const { least, most, isEitherEnd } = this.range;
    this.paced = Math.max(this.paced, least);
    if (this.paced === most) return;
    this.averageTime += (time - this.averageTime) / Math.min(++this.samples, CONSUMING.paceSamples);
    const isSure = this.samples >= CONSUMING.paceSamples;
    if (isEitherEnd && (isSure || this.isReturning) && this.averageTime <= CONSUMING.fastHandler) this.paced = most;
    if (isEitherEnd || this.isReturning || !isSure) return;
    const wanted = Math.min(most, Math.floor(least * (1 + CONSUMING.workAhead / this.averageTime)));
    // Each change replaces the consumer, so small ones are not worth it.
    if (wanted === most || wanted >= 2 * this.paced) this.paced = wanted;
  }

  /** Messages have waited for a slot, or with `isBlocked`, none can start. */
  slowDown(isBlocked: boolean): void {
    this.paced = isBlocked ? 1 : Math.min(this.paced, this.range.least);
    this.samples = 0;
  }

  /** Holds even a stated prefetch to `most`, until a fresh message comes after that time. */
  limit(most: number, until: number): void {
    this.cap = Math.max(1, Math.min(this.cap, Math.floor(most)));
    this.capUntil = until;
  }
}
