import type { Clock, Timer } from '../../util/clock.js';
import { PER_KEY } from '../../util/tuning/dispatch.js';
import type { Gate } from './dispatcher.js';
import type { RateRule } from './rate-limit.js';
import { StartLog, type StartGroup } from './start-log.js';

/** Each function may throw, which fails the message that it was asked for. */
export interface KeyRules {
  concurrency?(key: string): number;
  rateLimit?(key: string): RateRule | undefined;
}

export interface StartStore {
  /** Whether it can save nothing for now. */
  readonly isBlocked: boolean;
  saveStarts(source: string, key: string, groups: readonly StartGroup[], per: number): Promise<unknown>;
}

/** A job's place in its key's rate limit. */
export interface KeyPermit {
  rule?: RateRule;
  /** Set from the job's start until it enters its method. */
  log?: StartLog;
  /**
   * Resolves when the start is saved for the key's next owner. The record is valid if the method is entered by
   * `savedFor`.
   */
  saved?: Promise<unknown>;
  savedFor?: number;
}

/** What the limits need of a job. */
export interface KeyedJob {
  readonly key?: string;
  readonly source: { readonly name: string; readonly takenOverAt: number };
  keyConcurrency: number;
  keyPermit?: KeyPermit;
  /** The job fails with this when it starts. */
  failWith(error: unknown): void;
}

/**
 * The limits of `perKey`. One instance at a time has a key, so it counts the key's starts itself. After a takeover, a
 * short window is simply waited out. The starts of a long window are saved in the broker before they happen.
 */
export class KeyLimits implements Gate<KeyedJob> {
  private readonly logs = new Map<string, StartLog>();
  private readonly heldUntil = new Map<string, number>();
  private sweep?: Timer;
  private isClosed = false;

  constructor(
    private readonly rules: KeyRules,
    private readonly clock: Clock,
    private readonly store?: StartStore,
  ) {}

  get hasRateLimit(): boolean {
    return this.rules.rateLimit !== undefined;
  }

  /** How many keys it remembers. */
  get size(): number {
    return this.logs.size + this.heldUntil.size;
  }

  /** Call it before the job is dispatched. */
  setConcurrency(job: KeyedJob): void {
    try {
      if (job.key !== undefined) job.keyConcurrency = this.rules.concurrency?.(job.key) ?? 1;
    } catch (error) {
      job.failWith(error);
    }
  }

  /** No job of the key starts before that time. */
  hold(key: string, until: number): void {
    this.heldUntil.set(key, Math.max(until, this.heldUntil.get(key) ?? 0));
    this.sweepLater();
  }

  /** How long the job must wait, at least, for its key. */
  delayOf(job: KeyedJob): number {
    const { key } = job;
    if (key === undefined) return 0;
    const now = this.clock.now();
    const held = (this.heldUntil.get(key) ?? now) - now;
    if (held > 0) return held;
    const { rule } = (job.keyPermit ??= this.permitFor(job, key));
    if (!rule) return 0;
    if (rule.per > PER_KEY.shortWindow && this.store?.isBlocked) return PER_KEY.blockedWait;
    const unknown = rule.per > PER_KEY.shortWindow ? 0 : job.source.takenOverAt + rule.per + 1 - now;
    const log = this.logs.get(key);
    if (log) log.per = rule.per;
    return Math.max(unknown, log?.delay(rule.max, now) ?? 0);
  }

  admits(): boolean {
    return true;
  }

  started(job: KeyedJob): void {
    const { key, keyPermit: permit } = job;
    if (key === undefined || !permit?.rule) return;
    permit.log = this.logs.get(key) ?? new StartLog(permit.rule.per);
    permit.log.pending++;
    this.logs.set(key, permit.log);
    this.sweepLater();
    permit.savedFor = this.clock.now() + PER_KEY.savedAhead;
    permit.saved = this.save(job, permit.log, permit.savedFor);
  }

  /** Whether the job's start had to be saved, and may not have been. */
  isUnsaved(job: KeyedJob): boolean {
    return job.keyPermit?.saved !== undefined && this.store?.isBlocked === true;
  }

  /** Saves the job's start again, if it has been held up past the time that was saved. */
  saveAgainIfLate(job: KeyedJob): Promise<unknown> | undefined {
    const permit = job.keyPermit;
    const now = this.clock.now();
    if (!permit?.log || !permit.saved || now <= (permit.savedFor ?? 0)) return undefined;
    permit.savedFor = now + PER_KEY.savedAhead;
    return this.save(job, permit.log, permit.savedFor);
  }

  /** A job that ends without having entered its method gives its place back. */
  ended(job: KeyedJob): void {
    const log = job.keyPermit?.log;
    if (!log) return;
    job.keyPermit = {};
    log.pending--;
    void this.save(job, log, this.clock.now() + PER_KEY.savedAhead);
  }

  /**
   * Calls the job's method, and counts the first such call. The time is read afterwards, because the process may be held
   * up between any earlier reading and the method's first line.
   */
  enter(job: KeyedJob, method: () => unknown): unknown {
    const { log, savedFor = 0 } = job.keyPermit ?? {};
    if (!log) return method();
    job.keyPermit = {};
    try {
      return method();
    } finally {
      const now = this.clock.now();
      log.pending--;
      log.add(now);
      if (now > savedFor) void this.save(job, log, now + PER_KEY.savedAhead);
    }
  }

  /** Takes over the starts that another instance has counted. */
  restore(key: string, groups: StartGroup[], per: number): void {
    this.logs.set(key, new StartLog(per, groups));
    this.sweepLater();
  }

  close(): void {
    this.isClosed = true;
    this.sweep?.cancel();
  }

  private permitFor(job: KeyedJob, key: string): KeyPermit {
    try {
      return { rule: this.rules.rateLimit?.(key) };
    } catch (error) {
      job.failWith(error);
      return {};
    }
  }

  private save({ source, key = '' }: KeyedJob, log: StartLog, pendingAt: number): Promise<unknown> | undefined {
    if (log.per <= PER_KEY.shortWindow) return undefined;
    const groups = log.pending > 0 ? [...log.groups, { time: pendingAt, count: log.pending }] : log.groups;
    return this.store?.saveStarts(source.name, key, groups, log.per);
  }

  /** Each sweep that leaves keys waits twice as long, so that long windows cost few sweeps. */
  private sweepLater(wait: number = PER_KEY.sweepInterval): void {
    if (this.sweep || this.isClosed) return;
    this.sweep = this.clock.setTimer(wait, () => {
      const now = this.clock.now();
      const before = this.size;
      for (const [key, log] of this.logs) if (log.isEmpty(now)) this.logs.delete(key);
      for (const [key, until] of this.heldUntil) if (until <= now) this.heldUntil.delete(key);
      this.sweep = undefined;
      if (this.size > 0) this.sweepLater(this.size < before ? undefined : Math.min(2 * wait, PER_KEY.maxSweepInterval));
    });
  }
}
