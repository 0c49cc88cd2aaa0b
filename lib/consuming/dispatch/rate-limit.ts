import type { Clock, Timer } from '../../util/clock.js';
import { RATE_LIMIT } from '../../util/tuning/dispatch.js';
import type { Gate } from './dispatcher.js';

export interface RateRule {
  max: number;
  per: number;
}

/** Where starts are counted over all instances. */
export interface StartCounter {
  /** Counts one start for the next `lifetime` milliseconds. Resolves to false if `max` are counted already. */
  add(lifetime: number): Promise<boolean>;
  /** Why nothing can be counted. */
  readonly problem?: string;
}

/** Permission to call a handler's method, until a time on the broker's clock. */
export interface Permit {
  givenAt: number;
  validUntil: number;
}

/** The smaller of the last two measurements, so that one slow moment does not slow down what follows. */
class Latency {
  value = 0;
  private last = Infinity;

  measured(time: number): void {
    this.value = Math.min(time, this.last);
    this.last = time;
  }
}

/**
 * A rate limit over all instances, which need not know of each other.
 *
 * A start is counted before it happens, so it stays counted for the window plus a margin. The permit is valid only
 * within that margin. A job whose permit has lapsed by the time that it reaches its method waits there for another.
 */
export class RateLimit implements Gate<{ permit?: Permit }> {
  private permits = 0;
  private granted = 0;
  private validUntil = 0;
  /** The most permits to ask for at once, and when that last changed. */
  private roundSize = Infinity;
  private resizedAt = 0;
  private isAsking = false;
  private wasRefused = false;
  private readonly roundTrip = new Latency();
  /** From the start of a job to its method: middleware, guards and the transaction of `@Inbox`. */
  private readonly leadTime = new Latency();
  /** Jobs whose permit expired before they reached their method. They get permits before jobs that have not started. */
  private readonly renewals = new Set<(permit: Permit) => void>();
  private timer?: Timer;
  private isClosed = false;

  constructor(
    private readonly rule: RateRule,
    private readonly counter: StartCounter,
    private readonly clock: Clock,
    private readonly wake: () => void,
  ) {}

  admits(_job: unknown, startable: number): boolean {
    if (this.hasPermit) return true;
    this.ask(startable);
    return false;
  }

  started(job: { permit?: Permit }): void {
    job.permit = this.takePermit();
  }

  /** Call it just before the method is entered. */
  isValid({ givenAt, validUntil }: Permit): boolean {
    const now = this.clock.now();
    this.leadTime.measured(Math.min(now - givenAt, this.rule.per));
    return now <= validUntil;
  }

  /** Calls `granted` with a new permit, unless the returned function is called first. */
  renew(granted: (permit: Permit) => void): () => void {
    this.renewals.add(granted);
    this.serve();
    return () => this.renewals.delete(granted);
  }

  close(): void {
    this.isClosed = true;
    this.timer?.cancel();
  }

  private get hasPermit(): boolean {
    return this.permits > 0 && this.clock.now() <= this.validUntil;
  }

  private takePermit(): Permit {
    this.permits--;
    return { givenAt: this.clock.now(), validUntil: this.validUntil };
  }

  private serve(): void {
    for (const granted of this.renewals) {
      if (!this.hasPermit) return this.ask(this.renewals.size);
      this.renewals.delete(granted);
      granted(this.takePermit());
    }
    this.wake();
  }

  private ask(wanted: number): void {
    if (!this.isAsking && !this.isClosed) void this.askFor(Math.min(wanted, this.nextRoundSize()));
  }

  /** A permit that lapses is lost for a whole window, so few are asked for at once, and fewer if starts are slow. */
  private nextRoundSize(): number {
    const now = this.clock.now();
    const used = this.granted - this.permits;
    if (this.permits > 0 && used > 0) [this.roundSize, this.resizedAt] = [Math.max(used, this.granted >> 1), now];
    else if (now - this.resizedAt >= this.rule.per)
      [this.roundSize, this.resizedAt] = [Math.ceil(this.roundSize * RATE_LIMIT.regrowth), now];
    return this.wasRefused ? 1 : Math.min(this.roundSize, Math.ceil(this.rule.max / RATE_LIMIT.rounds));
  }

  private async askFor(count: number): Promise<void> {
    const { clock, counter } = this;
    const { per } = this.rule;
    const { margin: share, minMargin, usualMargin, usableMargin, poll, maxPollInterval, errorPause } = RATE_LIMIT;
    this.isAsking = true;
    this.permits = 0;
    const latency = this.roundTrip.value + (this.renewals.size > 0 ? 0 : this.leadTime.value);
    const margin = Math.ceil(Math.max(minMargin, Math.min(usualMargin, per * share), 2 * latency));
    const sentAt = clock.now();
    const answers = await Promise.all(Array.from({ length: count }, () => counter.add(per + margin)));
    this.roundTrip.measured(Math.min(clock.now() - sentAt, RATE_LIMIT.maxRoundTrip));
    this.validUntil = sentAt + margin * usableMargin;
    this.permits = this.granted = answers.filter(Boolean).length;
    this.isAsking = this.wasRefused = this.permits < count;
    if (this.isClosed) return;
    // The wait is random, so that no instance always comes first.
    const wait = counter.problem ? errorPause : Math.ceil(Math.min(maxPollInterval, per * poll) * Math.random());
    if (this.wasRefused) this.timer = clock.setTimer(wait, this.resume);
    this.serve();
  }

  private readonly resume = (): void => {
    this.isAsking = false;
    this.serve();
  };
}
