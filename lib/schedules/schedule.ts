import { StateLock, type LockServices } from '../consuming/lock/state-lock.js';
import type { Committer } from '../publishing/commit.js';
import { detached } from '../util/async-context.js';
import { CONSUMING, SCHEDULES } from '../util/defaults.js';
import { messageOf, printable, PublishError, quote, UnroutableError } from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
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
  /** The ticks of transactions that failed, and may have committed their state alone. */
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
      acquired: (state) => void detached(() => this.run(this.nextTerm(), isScheduleState(state) ? state : undefined)),
      lost: () => this.nextTerm(),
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
    return (this.released ??= this.lock.close());
  }

  async close(): Promise<void> {
    this.isClosed = true;
    for (const cleanUp of this.cleanUps) cleanUp();
    if (this.inDoubt.size > 0) this.reportUnsent([...this.inDoubt]);
    await this.stop();
  }

  private nextTerm(): number {
    this.term++;
    this.changes.changed();
    return this.term;
  }

  private async run(term: number, stored: ScheduleState | undefined): Promise<void> {
    const { connector } = this.services;
    const { clock } = connector;
    const isOver = (): boolean => this.term !== term;
    // A transaction that an alarm holds up would be in doubt if this instance then left.
    const maySend = (): boolean => connector.status === 'connected' && this.inDoubt.size === 0;
    for (let state = stored; !isOver();) {
      const isUnchanged = state?.cron === this.rule.timetable.cron && state.timeZone === this.rule.timetable.timeZone;
      const wait = state && isUnchanged ? this.rule.timetable.after(state.through) - clock.now() : 0;
      if (wait > 0) {
        await this.changes.until(isOver, Math.min(wait, SCHEDULES.longestSleep), clock);
      } else if (!maySend()) {
        await this.changes.until(() => isOver() || maySend());
      } else if ((await this.lock.whenMayWork()) && !isOver() && maySend()) {
        const due = dueTicks(this.rule, state, clock.now());
        if (due) this.send(due);
        state = due?.state ?? state;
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
    if (ticks.length === 0) return void lock.commit(state);
    const staged = ticks.map((tick) => ({ message: tickMessage(queue, tick), terms: { mandatory: true } }));
    lock.commitWith(state, staged, services.committer).catch((error: unknown) => {
      if (!(error instanceof PublishError && error.outcome === 'not-sent')) void this.resend(ticks);
    });
  }

  /** RabbitMQ's transactions are not atomic when a node fails or a queue refuses. The consumer drops a second copy. */
  private async resend(ticks: number[]): Promise<void> {
    const { queue, services } = this;
    if (this.isClosed) return this.reportUnsent(ticks);
    for (const tick of ticks) this.inDoubt.add(tick);
    for (const tick of ticks) {
      for (let failures = 0; this.inDoubt.has(tick) && !this.isClosed; failures++) {
        try {
          await services.publisher.send(tickMessage(queue, tick, true), { mandatory: true });
          this.inDoubt.delete(tick);
          this.resendFailure = undefined;
        } catch (cause) {
          if (this.isClosed) return;
          const problem = `Cannot send a tick to ${quote(queue)}, and will try again. ${printable(messageOf(cause))}`;
          this.resendFailure = new Error(problem, { cause });
          this.warnings.report(problem);
          if (cause instanceof UnroutableError) await services.topology.repair(queue);
          await this.changes.until(() => this.isClosed, backoff(failures, CONSUMING.longestCopyBackoff));
        }
      }
    }
    this.changes.changed();
  }

  private reportUnsent(ticks: number[]): void {
    this.services.logger.error(
      `The application closed before RabbitMQ had confirmed these ticks of ${quote(this.queue)}. Check whether they ran: ${ticks.map(iso).join(', ')}`,
    );
  }
}
