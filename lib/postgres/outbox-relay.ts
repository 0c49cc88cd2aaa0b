import { randomUUID } from 'node:crypto';
import type { Activity } from '../broker/port.js';
import type { Services } from '../runtime/services.js';
import { systemClock, type Timer } from '../util/clock.js';
import { OUTBOX } from '../util/defaults.js';
import { ThrottledLog } from '../util/logger.js';
import { realNow } from '../util/real-time.js';
import { Condition, ignore, settlesWithin } from '../util/waiting.js';
import { describeFailure } from './driver.js';
import type { Housekeeper } from './housekeeper.js';
import type { OutboxLease } from './outbox-lease.js';
import type { OutboxStore, RowIdentity } from './outbox-store.js';
import { Refusals } from './refusals.js';
import { Repeater } from './repeater.js';
import { Shipment, type Fate } from './shipment.js';

/**
 * Moves committed rows to the broker. An instance holds the lease only while there is work, so on a quiet system the one
 * that wrote a row also sends it. Nothing announces a commit: the relay looks often after a write, and ever less often.
 */
export class OutboxRelay {
  private readonly holder = randomUUID();
  private readonly repeater: Repeater;
  private readonly refusals: Refusals;
  private readonly warnings: ThrottledLog;
  private readonly progress = new Condition();
  /** Rows whose fate the table does not know yet. They outlast the lease and any outage of the database. */
  private readonly fates: Record<Fate, RowIdentity[]> = { done: [], stuck: [] };
  /** Present while this instance holds the lease. */
  private shipment?: Shipment;
  private leaseEnd?: Timer;
  private due?: { at: number; timer: Timer };
  private surveyedAt = -Infinity;
  /** When a row was last written or read here. */
  private activeAt = -Infinity;
  private readAt = -Infinity;
  private shortestPause: number = OUTBOX.quietPause;
  /** The last survey found rows that are due, here or with another relay. */
  private hasWork = false;
  /** The last read may have left rows behind. */
  private hasMore = false;
  /** Calls of `catchUp`, and how many of them a finished look has followed. */
  private asked = 0;
  private answered = 0;
  private stopWatching?: () => void;

  constructor(
    private readonly services: Services,
    private readonly store: OutboxStore,
    private readonly lease: OutboxLease,
    private readonly housekeeper: Housekeeper,
    private readonly pollInterval: number,
  ) {
    this.refusals = new Refusals(services.connector.clock);
    this.warnings = new ThrottledLog(services.logger);
    this.repeater = new Repeater(
      () => this.step().finally(() => this.progress.changed()),
      () => this.warnings.report(this.problem!),
    );
  }

  get problem(): string | undefined {
    const { failure } = this.repeater;
    return failure && `The outbox relay cannot use the database, and keeps trying: ${describeFailure(failure.error)}`;
  }

  start(): void {
    const { connector } = this.services;
    connector.events.on('disconnect', () => this.shipment?.abandon());
    connector.events.on('connect', () => {
      this.refusals.reconnected();
      this.catchUp();
    });
    this.stopWatching = connector.broker.watch(
      () => this.activities(),
      () => this.catchUp(),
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
    if (!this.isOn) return;
    const { connector } = this.services;
    // One look more sends what was just committed. A longer backlog is left to the next relay.
    this.catchUp();
    const isFlushed = (): boolean => this.answered === this.asked && !this.shipment?.inHand.size;
    await this.progress.until(() => isFlushed() || this.problem !== undefined, OUTBOX.lastLook);
    const stopped = this.repeater.stop();
    const isSettled = (): boolean => !this.shipment || this.shipment.isAbandoned || this.shipment.bytes === 0;
    if (connector.status === 'connected') await this.progress.until(isSettled, OUTBOX.lastLook);
    this.stopWatching?.();
    this.stopWatching = undefined;
    this.due?.timer.cancel();
    this.shipment?.abandon();
    this.leaseEnd?.cancel();
    await settlesWithin(OUTBOX.lastLook, stopped.then(() => this.resign()).catch(ignore));
  }

  private get isOn(): boolean {
    return this.stopWatching !== undefined;
  }

  private catchUp(): void {
    this.asked++;
    this.repeater.runWithin(0);
  }

  private activities(): Activity[] {
    const isBusy = this.answered < this.asked || this.fates.done.length + this.fates.stuck.length > 0;
    if (isBusy) return [{ description: this.problem ?? 'the outbox relay', kind: 'running' }];
    return this.shipment?.resting ? [{ description: 'an outbox message that was refused', kind: 'waiting' }] : [];
  }

  /** Resolves to the pause before the next step. */
  private async step(): Promise<number> {
    const { asked } = this;
    if (this.shipment?.isAbandoned) await this.resign();
    await this.record();
    const mustSurvey = !this.shipment || asked > this.answered || realNow() - this.surveyedAt > OUTBOX.renewal;
    const released = mustSurvey ? await this.survey() : 0;
    const { shipment } = this;
    const hasRead = shipment !== undefined && (await this.fill(shipment));
    if (released > 0) this.catchUp();
    if (hasRead && this.hasMore) return 0;
    this.answered = asked;
    if (shipment?.inHand.size === 0 && realNow() - this.readAt > OUTBOX.linger) await this.resign();
    return this.nextPause();
  }

  /** The transaction of the last write may still be open, so the pause grows with the time since then. */
  private nextPause(): number {
    const quietFor = realNow() - this.activeAt;
    // Beyond the default interval it doubles, so that a serverless database can soon suspend.
    const pause = quietFor / 8 < OUTBOX.poll ? quietFor / 8 : quietFor;
    // A relay with work has a lease to renew, or may have to take one over.
    const longest = this.shipment || this.hasWork ? OUTBOX.poll : Infinity;
    return Math.min(this.pollInterval, longest, Math.max(this.shortestPause, pause));
  }

  /** Takes or renews the lease, and resolves to how many delayed messages have fallen due. */
  private async survey(): Promise<number> {
    const { connector } = this.services;
    const began = realNow();
    const { pair } = connector;
    const { isHolder, hasRows, nextDue } = await this.lease.survey(pair && this.isOn ? this.holder : null);
    this.surveyedAt = began;
    this.housekeeper.runSoon();
    this.leaseEnd?.cancel();
    if (isHolder) {
      const shipment = (this.shipment ??= new Shipment(this.services, this.refusals, this.warnings, this.settled));
      // Counted from before the statement, so that it ends here no later than in the database.
      this.leaseEnd = systemClock.setTimer(Math.max(0, began + OUTBOX.lease - realNow()), () => shipment.abandon());
      if (connector.pair !== pair || !this.isOn) shipment.abandon();
    } else {
      this.shipment?.abandon();
      this.shipment = undefined;
      this.shortestPause = !pair ? OUTBOX.poll : hasRows ? OUTBOX.standbyPause : OUTBOX.quietPause;
    }
    const now = connector.clock.now();
    this.hasWork = hasRows || (nextDue ?? Infinity) <= now;
    if (nextDue === undefined) return 0;
    if (nextDue <= now) return this.store.releaseDue(now);
    this.wakeAt(nextDue);
    return 0;
  }

  /** False if there is no room for more rows. */
  private async fill(shipment: Shipment): Promise<boolean> {
    const room = OUTBOX.windowBytes - shipment.bytes;
    if (shipment.isAbandoned) this.catchUp();
    if (shipment.isAbandoned || room <= 0 || shipment.inHand.size + OUTBOX.batch > OUTBOX.window) return false;
    const rows = await this.store.read(this.holder, [...shipment.inHand], room);
    shipment.add(rows);
    this.hasMore = rows.length === OUTBOX.batch || shipment.bytes >= OUTBOX.windowBytes;
    // Under load, a longer pause makes larger batches, and leaves the database to the writers.
    this.shortestPause = rows.length > 1 ? OUTBOX.busyPause : OUTBOX.quietPause;
    if (rows.length > 0) this.activeAt = this.readAt = realNow();
    return true;
  }

  private readonly settled = (row: RowIdentity, fate: Fate): void => {
    const count = this.fates[fate].push(row);
    if (count === 1) this.repeater.runWithin(OUTBOX.busyPause);
    if (this.hasMore && (count === OUTBOX.batch || this.shipment?.bytes === 0)) this.repeater.runWithin(0);
    this.progress.changed();
  };

  private async record(): Promise<void> {
    for (const fate of ['done', 'stuck'] as const) {
      const rows = [...this.fates[fate]];
      if (rows.length === 0) continue;
      if (fate === 'done') await this.store.remove(rows);
      else await this.store.postpone(rows, this.services.connector.clock.now() + OUTBOX.stuckRetry);
      this.fates[fate].splice(0, rows.length);
      if (this.fates[fate].length > 0) this.repeater.runWithin(this.hasMore ? 0 : OUTBOX.busyPause);
      for (const { token } of rows) this.shipment?.inHand.delete(token);
      this.housekeeper.noteRemoved(rows.length);
    }
  }

  /** What was confirmed is recorded first, or the next holder would send it again. */
  private async resign(): Promise<void> {
    await this.record();
    if (!this.shipment) return;
    this.leaseEnd?.cancel();
    this.shipment = undefined;
    await this.lease.resign(this.holder);
  }

  /** On the broker's clock, so that a test's `advance` stops there. */
  private wakeAt(at: number): void {
    if (!this.isOn || (this.due && this.due.at <= at)) return;
    const { clock } = this.services.connector;
    this.due?.timer.cancel();
    const timer = clock.setTimer(Math.max(0, at - clock.now()), () => {
      this.due = undefined;
      this.catchUp();
    });
    this.due = { at, timer };
  }
}
