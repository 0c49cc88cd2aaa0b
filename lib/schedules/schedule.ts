import { StateLock, type LockServices } from '../consuming/lock/state-lock.js';
import type { Committer } from '../publishing/commit.js';
import { detached } from '../util/async-context.js';
import { messageOf, printable, PublishError, quote, UnroutableError } from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
import { RecentMap } from '../util/recent-map.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import { SCHEDULES } from '../util/tuning/delays.js';
import { STATE_LOCK } from '../util/tuning/state-lock.js';
import { backoff, Condition } from '../util/waiting.js';
import { dueTicks, isScheduleState, type DueTicks, type ScheduleRule, type ScheduleState } from './due-ticks.js';
import { tickMessage } from './ticks.js';

export interface ScheduleServices extends LockServices {
  committer: Committer;
}

const iso = (time: number): string => new Date(time).toISOString();

/** Puts a message in a queue for each tick. Every instance has one, and that which holds the lock does the work. */
export class Schedule {
  private readonly lock: StateLock<ScheduleState>;
  private readonly changes = new Condition();
  private readonly warnings: ThrottledLog;
  private readonly cleanUps: (() => unknown)[];
  /** Changes whenever the lock is acquired or lost. */
  private term = 0;
  /** What it has committed last, while it holds the lock. */
  private state?: ScheduleState;
  /** Each commit lists these, since RabbitMQ's transactions are not atomic when a node fails or a queue refuses. */
  private readonly unconfirmed = new Set<number>();
  /** A stored list may be older than what this instance knows. */
  private readonly confirmed = new RecentMap<number, true>(SCHEDULES.tickCacheSize);
  /** Those of the unconfirmed ticks that it is sending again. */
  private readonly inDoubt = new Set<number>();
  private resendFailure?: Error;
  private isClosed = false;
  private released?: Promise<void>;

  constructor(
    private readonly services: ScheduleServices,
    private readonly queue: string,
    readonly rule: ScheduleRule,
  ) {
    const { connector, logger } = services;
    this.warnings = new ThrottledLog(logger);
    this.lock = new StateLock(services, queue, {
      acquired: (state) => detached(() => this.takeOver(isScheduleState(state) ? state : undefined)),
      lost: () => {
        this.state = undefined;
        this.nextTerm();
      },
    });
    this.cleanUps = [
      connector.events.on('status', () => this.changes.changed()),
      connector.track(() =>
        this.inDoubt.size > 0 && connector.status === 'connected'
          ? [{ description: `sending a tick of ${quote(queue)} again`, kind: 'recovering' }]
          : [],
      ),
    ];
  }

  get isRunning(): boolean {
    return this.lock.isInLine && !this.problem;
  }

  get problem(): Error | undefined {
    return this.resendFailure ?? this.lock.problem;
  }

  get nextTick(): number {
    return this.rule.timetable.after(this.services.connector.clock.now());
  }

  async start(): Promise<void> {
    if (!this.released) await this.lock.join();
  }

  announce(): void {
    const { queue, rule, nextTick } = this;
    this.services.logger.log(
      `Scheduled ${quote(queue)} for ${rule.timetable.description}. Its next tick is at ${iso(nextTick)}`,
    );
  }

  /** Leaves the ticks to another instance. */
  stop(): Promise<void> {
    this.nextTerm();
    return (this.released ??= this.release());
  }

  async close(): Promise<void> {
    this.isClosed = true;
    for (const cleanUp of this.cleanUps) cleanUp();
    await this.stop();
  }

  /** A tick that the state still lists as unconfirmed would be sent again by the next holder. */
  private async release(): Promise<void> {
    const isSettled = (): boolean => this.unconfirmed.size === 0 || !this.state;
    if (!isSettled()) await this.services.connector.flush(this.changes, isSettled, STATE_LOCK.lastCommitTimeout);
    await this.lock.close();
  }

  private takeOver(stored: ScheduleState | undefined): void {
    if (this.released) return;
    this.state = stored;
    const left = stored?.unconfirmed ?? [];
    void this.resend(left.filter((tick) => !this.confirmed.get(tick) && !this.unconfirmed.has(tick)));
    if (left.length > 0) this.save();
    void this.run(this.nextTerm());
  }

  private nextTerm(): number {
    this.term++;
    this.changes.changed();
    return this.term;
  }

  private async run(term: number): Promise<void> {
    const { connector } = this.services;
    const { clock } = connector;
    const isOver = (): boolean => this.term !== term;
    // A transaction that an alarm holds up would be in doubt if this instance then left.
    const maySend = (): boolean => connector.status === 'connected' && this.inDoubt.size === 0;
    while (!isOver()) {
      const { state } = this;
      const isUnchanged = state?.cron === this.rule.timetable.cron && state.timeZone === this.rule.timetable.timeZone;
      const wait = state && isUnchanged ? this.rule.timetable.after(state.through) - clock.now() : 0;
      if (wait > 0) {
        await this.changes.until(isOver, Math.min(wait, SCHEDULES.maxSleep), clock);
      } else if (!maySend()) {
        await this.changes.until(() => isOver() || maySend());
      } else if ((await this.lock.whenMayWork()) && !isOver() && maySend()) {
        const due = dueTicks(this.rule, state, clock.now());
        if (due) this.send(due);
        await this.lock.flushed();
      }
    }
  }

  private send({ ticks, state, leftOutFrom }: DueTicks): void {
    const { queue, lock, services } = this;
    if (leftOutFrom !== undefined) {
      const kept = ticks.length > 0 ? 'Only the latest runs' : 'None of them runs';
      services.logger.warn(
        `The schedule ${quote(queue)} missed its ticks from ${iso(leftOutFrom)} to ${iso(state.through)}. ${kept}, because missed is '${this.rule.missed}'.`,
      );
    }
    this.state = state;
    if (ticks.length === 0) return this.save();
    for (const tick of ticks) this.unconfirmed.add(tick);
    const staged = ticks.map((tick) => ({ message: tickMessage(queue, tick), terms: { mandatory: true } }));
    lock.commitWith(this.withUnconfirmed(state), staged, services.committer).then(
      () => this.confirm(ticks),
      (error: unknown) => {
        if (!(error instanceof PublishError && error.outcome === 'not-sent')) return this.resend(ticks);
        for (const tick of ticks) this.unconfirmed.delete(tick);
        return this.changes.changed();
      },
    );
  }

  private withUnconfirmed(state: ScheduleState): ScheduleState {
    return { ...state, unconfirmed: this.unconfirmed.size > 0 ? [...this.unconfirmed] : undefined };
  }

  private save(): void {
    if (this.state) void this.lock.commit(this.withUnconfirmed(this.state));
  }

  private confirm(ticks: number[]): void {
    for (const tick of ticks) {
      this.unconfirmed.delete(tick);
      this.inDoubt.delete(tick);
      this.confirmed.set(tick, true);
    }
    this.save();
    this.changes.changed();
  }

  /** A consumer that has seen the first copy drops the second. */
  private async resend(ticks: number[]): Promise<void> {
    const { queue, services } = this;
    for (const tick of ticks) {
      this.unconfirmed.add(tick);
      this.inDoubt.add(tick);
    }
    for (const tick of ticks) {
      for (let failures = 0; this.inDoubt.has(tick) && !this.isClosed; failures++) {
        try {
          await services.publisher.send(tickMessage(queue, tick, true), { mandatory: true });
          this.resendFailure = undefined;
          this.confirm([tick]);
        } catch (cause) {
          if (this.isClosed) return;
          const problem = `Cannot send a tick to ${quote(queue)}, and will try again. ${printable(messageOf(cause))}`;
          this.resendFailure = new Error(problem, { cause });
          this.warnings.report(problem);
          if (cause instanceof UnroutableError) await services.topology.repair(queue);
          await this.changes.until(() => this.isClosed, backoff(failures, CONSUMING.maxCopyBackoff));
        }
      }
    }
  }
}
