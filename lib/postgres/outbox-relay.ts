import { randomUUID } from 'node:crypto';
import type { Activity } from '../broker/port.js';
import type { Services } from '../runtime/services.js';
import { systemClock, type Timer } from '../util/clock.js';
import { ThrottledLog } from '../util/logger.js';
import { realNow } from '../util/real-time.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { Condition, ignore, settlesWithin } from '../util/waiting.js';
import { describeFailure } from './driver.js';
import type { Housekeeper } from './housekeeper.js';
import type { OutboxLease } from './outbox-lease.js';
import type { OutboxStore, RowIdentity } from './outbox-store.js';
import { PublishFailures } from './publish-failures.js';
import { Repeater } from './repeater.js';
import { RowSender, type RowOutcome } from './row-sender.js';

const describeProblem = (error: unknown): string =>
  `The outbox relay cannot use the database, and keeps trying: ${describeFailure(error)}`;

/**
 * Publishes committed outbox rows to the broker. An instance holds the lease only while there is work, so on a quiet
 * system the instance that wrote a row also sends it. The relay is not notified of commits. It polls often just after a
 * write, and less often as time passes.
 */
export class OutboxRelay {
  private readonly holder = randomUUID();
  private readonly repeater: Repeater;
  private readonly publishFailures: PublishFailures;
  private readonly warnings: ThrottledLog;
  private readonly progress = new Condition();
  /** Outcomes that are not yet written to the table. They are kept if the lease ends or the database is down. */
  private readonly unrecorded: Record<RowOutcome, RowIdentity[]> = { done: [], stuck: [] };
  /** Present while this instance holds the lease. */
  private sender?: RowSender;
  private leaseEnd?: Timer;
  private due?: { at: number; timer: Timer };
  private polledAt = -Infinity;
  /** When a row was last written or read here. */
  private activeAt = -Infinity;
  private readAt = -Infinity;
  private shortestPause: number = OUTBOX.pauseAfterWrite;
  /** The last poll found rows that are due, whichever relay holds the lease. */
  private hasWork = false;
  /** The last read may have left rows behind. */
  private hasMore = false;
  /** How often `pollNow` was called. `pollsCompleted` counts the calls that a finished poll has covered. */
  private pollsRequested = 0;
  private pollsCompleted = 0;
  private stopWatching?: () => void;

  constructor(
    private readonly services: Services,
    private readonly store: OutboxStore,
    private readonly lease: OutboxLease,
    private readonly housekeeper: Housekeeper,
    private readonly pollInterval: number,
  ) {
    this.publishFailures = new PublishFailures(services.connector.clock);
    this.warnings = new ThrottledLog(services.logger);
    this.repeater = new Repeater(
      () => this.step().finally(() => this.progress.changed()),
      (error) => this.warnings.report(describeProblem(error)),
    );
  }

  get problem(): string | undefined {
    const { failure } = this.repeater;
    return failure && describeProblem(failure.error);
  }

  start(): void {
    const { connector } = this.services;
    connector.events.on('disconnect', () => this.sender?.abandon());
    connector.events.on('connect', () => {
      this.publishFailures.reconnected();
      this.pollNow();
    });
    this.stopWatching = connector.broker.watch(
      () => this.activities(),
      () => this.pollNow(),
    );
    this.repeater.start();
  }

  /** A row has been written, and its transaction may commit at any moment. */
  expect(dueAt?: number): void {
    this.activeAt = realNow();
    this.repeater.runWithin(this.shortestPause);
    if (dueAt !== undefined) this.wakeAt(dueAt);
  }

  async stop(): Promise<void> {
    if (!this.isRunning) return;
    const { connector } = this.services;
    // Poll once more to send what was just committed. A longer backlog is left to the next relay.
    this.pollNow();
    const isFlushed = (): boolean => this.pollsCompleted === this.pollsRequested && !this.sender?.inFlight.size;
    await this.progress.until(() => isFlushed() || this.problem !== undefined, OUTBOX.closeTimeout);
    const stopped = this.repeater.stop();
    const isSettled = (): boolean => !this.sender || this.sender.isAbandoned || this.sender.bytes === 0;
    if (connector.status === 'connected') await this.progress.until(isSettled, OUTBOX.closeTimeout);
    this.stopWatching?.();
    this.stopWatching = undefined;
    this.due?.timer.cancel();
    this.sender?.abandon();
    this.leaseEnd?.cancel();
    await settlesWithin(OUTBOX.closeTimeout, stopped.then(() => this.releaseLease()).catch(ignore));
  }

  private get isRunning(): boolean {
    return this.stopWatching !== undefined;
  }

  private pollNow(): void {
    this.pollsRequested++;
    this.repeater.runWithin(0);
  }

  private activities(): Activity[] {
    const isBusy =
      this.pollsCompleted < this.pollsRequested || this.unrecorded.done.length + this.unrecorded.stuck.length > 0;
    if (isBusy) return [{ description: this.problem ?? 'the outbox relay', kind: 'running' }];
    return this.sender?.awaitingRetry ? [{ description: 'an outbox message that was refused', kind: 'waiting' }] : [];
  }

  /** Resolves to the pause before the next step. */
  private async step(): Promise<number> {
    const { pollsRequested } = this;
    if (this.sender?.isAbandoned) await this.releaseLease();
    await this.recordOutcomes();
    const mustPoll =
      !this.sender || pollsRequested > this.pollsCompleted || realNow() - this.polledAt > OUTBOX.leaseRenewalInterval;
    const released = mustPoll ? await this.poll() : 0;
    const { sender } = this;
    const hasRead = sender !== undefined && (await this.readBatch(sender));
    if (released > 0) this.pollNow();
    if (hasRead && this.hasMore) return 0;
    this.pollsCompleted = pollsRequested;
    if (sender?.inFlight.size === 0 && realNow() - this.readAt > OUTBOX.idleLeaseTime) await this.releaseLease();
    return this.nextPause();
  }

  /** The transaction of the last write may still be open, so the pause grows with the time since then. */
  private nextPause(): number {
    const quietFor = realNow() - this.activeAt;
    // Beyond the default interval the pause doubles each time, so that a serverless database can soon suspend.
    const pause = quietFor / 8 < OUTBOX.poll ? quietFor / 8 : quietFor;
    // A relay with work has a lease to renew, or may have to take one over.
    const longest = this.sender || this.hasWork ? OUTBOX.poll : Infinity;
    return Math.min(this.pollInterval, longest, Math.max(this.shortestPause, pause));
  }

  /** Takes or renews the lease, and resolves to how many delayed messages have fallen due. */
  private async poll(): Promise<number> {
    const { connector } = this.services;
    const began = realNow();
    const { pair } = connector;
    const { isHolder, hasRows, nextDue } = await this.lease.poll(pair && this.isRunning ? this.holder : null);
    this.polledAt = began;
    this.housekeeper.runSoon();
    this.leaseEnd?.cancel();
    if (isHolder) {
      const sender = (this.sender ??= new RowSender(this.services, this.publishFailures, this.warnings, this.settled));
      // The timer counts from before the statement, so the lease never ends later here than in the database.
      this.leaseEnd = systemClock.setTimer(Math.max(0, began + OUTBOX.lease - realNow()), () => sender.abandon());
      if (connector.pair !== pair || !this.isRunning) sender.abandon();
    } else {
      this.sender?.abandon();
      this.sender = undefined;
      this.shortestPause = !pair ? OUTBOX.poll : hasRows ? OUTBOX.standbyPause : OUTBOX.pauseAfterWrite;
    }
    const now = connector.clock.now();
    this.hasWork = hasRows || (nextDue ?? Infinity) <= now;
    if (nextDue === undefined) return 0;
    if (nextDue <= now) return this.store.releaseDue(now);
    this.wakeAt(nextDue);
    return 0;
  }

  /** False if there is no room for more rows. */
  private async readBatch(sender: RowSender): Promise<boolean> {
    const room = OUTBOX.maxBytesInFlight - sender.bytes;
    if (sender.isAbandoned) this.pollNow();
    if (sender.isAbandoned || room <= 0 || sender.inFlight.size + OUTBOX.batchSize > OUTBOX.maxRowsInFlight)
      return false;
    const rows = await this.store.read(this.holder, [...sender.inFlight], room);
    sender.add(rows);
    this.hasMore = rows.length === OUTBOX.batchSize || sender.bytes >= OUTBOX.maxBytesInFlight;
    // Under load, a longer pause makes larger batches, and leaves the database to the writers.
    this.shortestPause = rows.length > 1 ? OUTBOX.busyPause : OUTBOX.pauseAfterWrite;
    if (rows.length > 0) this.activeAt = this.readAt = realNow();
    return true;
  }

  private readonly settled = (row: RowIdentity, outcome: RowOutcome): void => {
    const count = this.unrecorded[outcome].push(row);
    if (count === 1) this.repeater.runWithin(OUTBOX.busyPause);
    if (this.hasMore && (count === OUTBOX.batchSize || this.sender?.bytes === 0)) this.repeater.runWithin(0);
    this.progress.changed();
  };

  private async recordOutcomes(): Promise<void> {
    for (const outcome of ['done', 'stuck'] as const) {
      const rows = [...this.unrecorded[outcome]];
      if (rows.length === 0) continue;
      if (outcome === 'done') await this.store.remove(rows);
      else await this.store.postpone(rows, this.services.connector.clock.now() + OUTBOX.stuckRetryDelay);
      this.unrecorded[outcome].splice(0, rows.length);
      if (this.unrecorded[outcome].length > 0) this.repeater.runWithin(this.hasMore ? 0 : OUTBOX.busyPause);
      for (const { token } of rows) this.sender?.inFlight.delete(token);
      this.housekeeper.noteRemoved(rows.length);
    }
  }

  /** Records the confirmed rows first. Otherwise the next lease holder would send them again. */
  private async releaseLease(): Promise<void> {
    await this.recordOutcomes();
    if (!this.sender) return;
    this.leaseEnd?.cancel();
    this.sender = undefined;
    await this.lease.release(this.holder);
  }

  /** Schedules a poll. It uses the broker's clock, so that `advance` in a test stops at that time. */
  private wakeAt(at: number): void {
    if (!this.isRunning || (this.due && this.due.at <= at)) return;
    const { clock } = this.services.connector;
    this.due?.timer.cancel();
    const timer = clock.setTimer(Math.max(0, at - clock.now()), () => {
      this.due = undefined;
      this.pollNow();
    });
    this.due = { at, timer };
  }
}
