import { isAtLeast } from '../../broker/version.js';
import type { Committer, Staged } from '../../publishing/commit.js';
import type { ConsumerChannel } from '../../receiving/consumer-channel.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { ConsumerCancelled, Subscription } from '../../receiving/subscription.js';
import { generatedQueue } from '../../topology/plan/topology.js';
import { systemClock, type Timer } from '../../util/clock.js';
import { DEFAULTS } from '../../util/defaults.js';
import { formatDuration } from '../../util/duration.js';
import { messageOf, printable, quote } from '../../util/errors.js';
import { ThrottledLog } from '../../util/logger.js';
import { realNow } from '../../util/real-time.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import { STATE_LOCK } from '../../util/tuning/state-lock.js';
import { backoff, Condition } from '../../util/waiting.js';
import { AckTimeout } from '../source/ack-timeout.js';
import { messageFor, PROBE } from './state-queues.js';
import { lockLost, Tenure, type LockServices } from './tenure.js';

export type { LockServices };

/** Neither method may throw. */
export interface StateHolder {
  /** `state` is the JSON that any holder last committed, if one has. */
  acquired(state: unknown): void;
  /** Another instance may hold the lock by now. This one lines up again by itself. */
  lost(): void;
}

/**
 * Chooses one instance to do a job, and keeps a little state for the next one. Its queues come from `planStateLock`.
 *
 * The lock is a queue with a single active consumer. AMQP does not say who that is, so each instance that joins publishes
 * a probe. The instance that receives anything is active, and begins a `Tenure`.
 */
export class StateLock<State> {
  private readonly queue: string;
  private readonly subscription: Subscription;
  private readonly ackTimeout: AckTimeout;
  private readonly warnings: ThrottledLog;
  private readonly stopTracking: () => void;
  private tenure?: Tenure;
  /** What it had when it lost the lock. It publishes that in place of a probe, in case the queue was deleted. */
  private lostRecord = PROBE;
  private wasCancelledInLine = false;
  private hasTimedOut = false;
  private timer?: Timer;
  private rejoining?: Timer;
  private failure?: Error;
  private failures = 0;
  private isWanted = false;

  constructor(
    private readonly services: LockServices,
    private readonly name: string,
    private readonly holder: StateHolder,
  ) {
    const { connector, topology, logger } = services;
    const queue = (this.queue = topology.names.state(name));
    this.ackTimeout = new AckTimeout(() => generatedQueue(queue));
    this.warnings = new ThrottledLog(logger);
    this.subscription = new Subscription(services, {
      queue,
      prefetch: DEFAULTS.prefetch,
      isInternal: true,
      // After a deletion, the last holder's record must come first.
      started: () => (this.wasCancelledInLine ? this.renewIn(DEFAULTS.closeGrace) : this.renew()),
      receive: (message) => this.receive(message),
      lost: (cause) => {
        if (this.tenure) this.ackTimeout.suspect(cause, connector.clock.now() - this.tenure.heldSince);
        this.wasCancelledInLine = !this.tenure && cause instanceof ConsumerCancelled;
        this.lose();
      },
    });
    this.stopTracking = connector.track(() =>
      this.rejoining ? [{ description: `lining up again. ${this.failure?.message}`, kind: 'recovering' }] : [],
    );
  }

  get isHeld(): boolean {
    return this.tenure?.isHeld === true;
  }

  /** Whether it holds the lock or waits for it. */
  get isInLine(): boolean {
    return this.subscription.isConsuming;
  }

  get problem(): Error | undefined {
    return this.subscription.problem ?? this.failure ?? (this.tenure?.isStalled ? this.stall() : undefined);
  }

  /** Whether it holds the lock within its lease. Asking renews a lease that is half spent, so an idle holder pays nothing. */
  get mayWork(): boolean {
    return this.tenure?.mayWork === true;
  }

  /** Resolves to true once `mayWork` is, and to false if the lock is lost first. */
  whenMayWork(): Promise<boolean> {
    return this.tenure?.whenMayWork() ?? Promise.resolve(false);
  }

  /** Resolves when it stands in line, or has tried to. Further attempts follow by themselves. */
  join(): Promise<void> {
    this.isWanted = true;
    return this.subscription.start();
  }

  /** Resolves to whether this state, or a later one, is known to be durable. Of those that wait, only the latest is sent. */
  commit(state: State): Promise<boolean> {
    return this.tenure?.isHeld ? this.tenure.commit(state) : Promise.resolve(false);
  }

  /** Like `commit`, but it does not wait for a young queue to be saved, as each commit on a new connection would. */
  async save(state: State): Promise<boolean> {
    const { tenure } = this;
    void this.commit(state);
    await tenure?.flushed();
    return tenure?.isHeld === true;
  }

  /** Commits in one AMQP transaction with `messages`. If that fails, it rejects and the lock is lost. */
  commitWith(state: State, messages: Staged[], committer: Committer): Promise<void> {
    return this.tenure?.isHeld ? this.tenure.commitWith(state, messages, committer) : Promise.reject(lockLost());
  }

  /** Resolves when the commits so far have come back, or the lock is lost. They may still be waiting for a young queue. */
  async flushed(): Promise<void> {
    await this.tenure?.flushed();
  }

  /** Waits for the commits so far, though only briefly for a broker that is blocked or gone, and then leaves the line. */
  async release(): Promise<void> {
    this.isWanted = false;
    this.rejoining?.cancel();
    this.rejoining = this.failure = undefined;
    if (this.tenure?.isHeld) await this.flush(this.tenure);
    if (this.isWanted) return this.lineUpAgain(0);
    this.endTenure();
    this.lostRecord = PROBE;
    await this.subscription.leave();
  }

  async close(): Promise<void> {
    await this.release();
    this.stopTracking();
    await this.subscription.close();
  }

  private flush(tenure: Tenure): Promise<void> {
    const progress = new Condition();
    let isFlushed = false;
    void tenure.copied().then(() => {
      isFlushed = true;
      progress.changed();
    });
    return this.services.connector.flush(progress, () => isFlushed, STATE_LOCK.lastCommitTimeout);
  }

  private receive(message: ReceivedMessage<ConsumerChannel>): void {
    if (this.ackTimeout.isConfirmedBy(message)) {
      this.hasTimedOut = true;
      this.renewIn(this.renewEvery);
    }
    if (this.tenure) return this.tenure.receive(message);
    const tenure = (this.tenure = new Tenure(
      this.services,
      this.name,
      message.channel,
      (cause) => this.fail(cause),
      () => this.warnings.report(this.stall().message),
    ));
    tenure.receive(message);
    void tenure.acquire().then(() => {
      if (!tenure.isHeld || !this.isWanted) return;
      this.failure = undefined;
      this.holder.acquired(tenure.newest.state);
    });
  }

  private stall(): Error {
    return new Error(
      `The holder of ${quote(this.queue)} starts no work, because each round trip through that queue takes over ${formatDuration(STATE_LOCK.lease)}. Check the load on RabbitMQ, the network and this process.`,
    );
  }

  /** RabbitMQ 4.3 goes by the queue's own ack timeout, unless a policy lowers it. */
  private get renewEvery(): number {
    const version = this.services.connector.pair?.consuming.version ?? '';
    const usesOwnTimeout = isAtLeast(version, '4.3') && !this.hasTimedOut;
    return usesOwnTimeout ? STATE_LOCK.ackTimeout / 2 : this.ackTimeout.longestWait;
  }

  /** An instance that waits in line probes again, in case the queue was purged while nobody held it. */
  private renew(): void {
    this.wasCancelledInLine = false;
    this.renewIn(this.renewEvery);
    if (this.isHeld) return this.tenure?.refresh();
    const { channel } = this.subscription;
    const isWanted = (): boolean => channel === this.subscription.channel;
    const record = this.lostRecord;
    this.services.publisher
      .send(messageFor(this.queue, record), { mandatory: true, isExpendable: true, isWanted })
      .then(
        () => {
          if (this.lostRecord === record) this.lostRecord = PROBE;
          this.failure = undefined;
        },
        (error: unknown) => isWanted() && this.fail(error),
      );
  }

  private renewIn(delay: number): void {
    this.timer?.cancel();
    this.timer = this.services.connector.clock.setTimer(delay, () => this.renew());
  }

  /** After a write that failed, only reading the queue again tells what the state is. */
  private fail(cause: unknown): void {
    if (!this.isWanted) return this.endTenure();
    const problem = `Gave up the lock ${quote(this.queue)} and lined up again. ${printable(messageOf(cause))}`;
    this.failure = new Error(problem, { cause });
    if (this.services.connector.pair) this.warnings.report(problem);
    if (this.tenure && realNow() - this.tenure.startedAt >= CONSUMING.stableAfter) this.failures = 0;
    this.lineUpAgain(backoff(this.failures++, CONSUMING.maxCopyBackoff));
  }

  private lineUpAgain(pause: number): void {
    void this.subscription.leave();
    this.rejoining?.cancel();
    this.rejoining = systemClock.setTimer(pause, () => {
      this.rejoining = undefined;
      void this.subscription.start();
    });
    this.lose();
  }

  private lose(): void {
    const { isHeld, tenure } = this;
    if (tenure && tenure.newest.epoch > 0) this.lostRecord = tenure.newest;
    this.endTenure();
    if (isHeld && this.isWanted) this.holder.lost();
  }

  private endTenure(): void {
    this.timer?.cancel();
    this.tenure?.end();
    this.tenure = undefined;
  }
}
