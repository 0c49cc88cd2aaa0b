import type { BrokerChannel } from '../../broker/port.js';
import type { MessageChannel, ReceivedMessage } from '../../receiving/received-message.js';
import { hasSingleActiveConsumer } from '../../topology/plan/topology.js';
import type { Timer } from '../../util/clock.js';
import { DEFAULTS } from '../../util/defaults.js';
import { LARGEST_PREFETCH } from '../../util/limits.js';
import { messageOf, printable, quote } from '../../util/errors.js';
import { ThrottledLog } from '../../util/logger.js';
import { LOOK_AHEAD } from '../../util/tuning/dispatch.js';
import { OrderedSource } from './ordered-source.js';
import { SourceLock } from './source-lock.js';
import type { SourceHost, SourceServices, SourceSettings } from './source.js';

/**
 * A source for a queue with ordering keys and a single active consumer. When the messages of waiting keys fill its
 * prefetch, it consumes again with a larger one, to reach the keys behind them.
 *
 * The next consumer needs a prefetch of at least the number of requeued messages, or they would be reordered. But AMQP
 * fixes a consumer's prefetch when it subscribes. Standby instances therefore wait on a `SourceLock` instead of the
 * queue, and the lock tells the new holder which prefetch to use.
 */
export class LookAheadSource extends OrderedSource {
  /** Absent where the prefetch must stay as it is. */
  private lock?: SourceLock;
  private readonly warnings: ThrottledLog;
  private checkTimer?: Timer;
  private shrinkTimer?: Timer;
  private arrivals = 0;
  /**
   * The value of `isCrowded` when the prefetch first filled up since the last check. With a fast key, it is full only
   * briefly.
   */
  private wasCrowded?: boolean;
  /** The keys of the latest messages, oldest first. They are kept only while the prefetch is small. */
  private readonly latestKeys: string[] = [];
  private isLookingForWork = false;
  private averageSize = 0;
  private isResizing = false;
  private isFull = false;
  private isHandingOver = false;

  constructor(services: SourceServices, host: SourceHost, settings: SourceSettings) {
    super(services, host, settings);
    this.warnings = new ThrottledLog(services.logger);
    // Each change of the prefetch requeues every message, which a queue with a delivery limit would count.
    if (this.deliveryLimit.value < Infinity || this.endsWithConsumer || services.topology.queue(this.name)?.exclusive)
      return;
    this.lock = new SourceLock(services, { source: this.name, queue: settings.queue }, this.prefetchSize, {
      acquired: (prefetch, wasHeld) => {
        this.prefetch.lookAheadTo(prefetch);
        this.takenOverAt = wasHeld ? services.connector.clock.now() : -Infinity;
        if (this.isWanted) void this.start();
      },
      lost: () => void this.restart(),
      refused: (reason) => this.goOnWithoutLock(reason),
    });
  }

  override get isConsuming(): boolean {
    const { lock } = this;
    return lock && this.state === 'stopped' ? lock.subscription.isConsumingOrAboutTo : super.isConsuming;
  }

  override get problem(): Error | undefined {
    return (this.state === 'stopped' ? this.lock?.subscription : this.subscription)?.problem;
  }

  override get canLookFurther(): boolean {
    return this.lock !== undefined;
  }

  override get isLookAheadFull(): boolean {
    return this.isFull && this.isNearlyExhausted;
  }

  override get lookAheadBytes(): number {
    const { size, range } = this.prefetch;
    return size > range.most && this.state !== 'stopped' ? size * this.bytesForEach : 0;
  }

  override async start(): Promise<void> {
    this.isWanted = true;
    await this.lock?.join();
    if (!this.isWanted || this.lock?.isHeld === false) return;
    // The `consume` event was already emitted when this instance began to wait for the lock.
    if (this.lock) this.subscription.isAnnounced = true;
    await super.start();
  }

  override async restart(): Promise<void> {
    await super.restart();
    if (this.isWanted || !this.lock) return;
    this.lock.subscription.isAnnounced = false;
    await this.lock.leave();
  }

  override handOver(): void {
    this.isHandingOver = true;
    super.handOver();
  }

  override async close(): Promise<void> {
    this.checkTimer?.cancel();
    this.shrinkTimer?.cancel();
    await super.close();
    await this.lock?.close();
  }

  override watch(receivedAt: number): void {
    super.watch(receivedAt);
    this.checkLater();
  }

  override sawKey(key: string): void {
    if (this.isPrefetchSmall && this.latestKeys.push(key) > DEFAULTS.prefetch) this.latestKeys.shift();
  }

  override jobEnded(startedAt: number, channel: MessageChannel): void {
    super.jobEnded(startedAt, channel);
    this.growIfStuck();
  }

  override lookFurther(): void {
    if (this.isNearlyExhausted) void this.grow();
  }

  /** It shrinks by itself once the backlog is gone. */
  override endLookAhead(): void {}

  protected override async completeRequeue(): Promise<void> {
    await super.completeRequeue();
    if (this.isHandingOver) await this.lock?.leave();
    this.isHandingOver = false;
  }

  /** A renewal would keep a message that awaits a manual ack for ever, so in that case the source restarts instead. */
  protected override async renew(): Promise<void> {
    const isAckOwed = this.settings.isManual && this.host.workload.awaitsManualAck(this);
    if (isAckOwed || !(await this.reconsume())) await this.restart();
  }

  protected override arrived(message: ReceivedMessage): void {
    this.arrivals++;
    this.averageSize += (message.size - this.averageSize) / Math.min(message.delivery.tag, LOOK_AHEAD.sizeSamples);
    super.arrived(message);
    if (this.wasCrowded === undefined && this.isNearlyExhausted) this.wasCrowded = this.isCrowded;
    this.growIfStuck();
  }

  protected override firstArrived(time: number): void {
    if (!this.lock) super.firstArrived(time);
    this.shrinkLater();
  }

  protected override lost(cause: Error, channel: MessageChannel): void {
    super.lost(cause, channel);
    if (this.lock?.isHeld === false) void this.restart();
  }

  private get bytesForEach(): number {
    return this.averageSize + LOOK_AHEAD.overheadBytes;
  }

  private get isNearlyExhausted(): boolean {
    return (
      this.unsettledCount >= this.prefetchSize * LOOK_AHEAD.nearlyFull || this.host.workload.reader.isFullFor(this.name)
    );
  }

  private get isPrefetchSmall(): boolean {
    return this.prefetchSize < DEFAULTS.prefetch;
  }

  /**
   * Whether most of what it holds waits behind a few keys. A small prefetch may hold just one message of each backlog, so
   * there it is enough that the same keys keep coming. A prefetch of 1 always counts as crowded.
   */
  private get isCrowded(): boolean {
    const { latestKeys, prefetchSize } = this;
    if (this.host.workload.runnableKeys(this) * 2 <= this.unsettledCount || prefetchSize === 1) return true;
    return this.isPrefetchSmall && latestKeys.length - new Set(latestKeys).size >= prefetchSize;
  }

  /** With nothing left to run there is no need to wait for the next check. */
  private growIfStuck(): void {
    const { workload } = this.host;
    if (this.runningJobs > 0 || this.isResizing || this.isFull || !this.isPrefetchExhausted) return;
    if (this.isLookingForWork || workload.isBusy) return;
    this.isLookingForWork = true;
    this.services.connector.clock.defer(() => {
      this.isLookingForWork = false;
      if (this.isPrefetchExhausted && workload.runnableKeys(this) === 0) void this.grow();
    });
  }

  private checkLater(): void {
    if (this.state !== 'consuming') return;
    this.checkTimer ??= this.services.connector.clock.setTimer(LOOK_AHEAD.checkEvery, () => void this.check());
  }

  /**
   * Grows the prefetch only for a backlog that lasts. One that is gone by the next check does not delay other keys for
   * long.
   */
  private async check(): Promise<void> {
    const { arrivals, wasCrowded, isNearlyExhausted } = this;
    this.arrivals = 0;
    this.checkTimer = this.wasCrowded = undefined;
    if (arrivals > 0) this.checkLater();
    if (wasCrowded === undefined && !isNearlyExhausted) this.isFull = false;
    if (!(isNearlyExhausted ? this.isCrowded : wasCrowded)) return;
    const isSlow = isNearlyExhausted && arrivals < this.prefetchSize;
    if (isSlow || (!this.isFull && ((await this.subscription.status())?.messages ?? 0) > arrivals)) await this.grow();
  }

  private async grow(): Promise<void> {
    if (this.isResizing || this.state !== 'consuming') return;
    const { lock, host, prefetchSize } = this;
    const others = [...host.sources.values()].reduce(
      (bytes, source) => bytes + source.lookAheadBytes,
      -this.lookAheadBytes,
    );
    const bytes = Math.max(
      this.host.workload.reader.share * LOOK_AHEAD.ownShare,
      host.workload.reader.budget * LOOK_AHEAD.commonShare - others,
    );
    const most = Math.min(LARGEST_PREFETCH, Math.floor(bytes / this.bytesForEach));
    const isWorthIt = most > prefetchSize && (most === LARGEST_PREFETCH || most >= prefetchSize * LOOK_AHEAD.minGrowth);
    // Nothing is known of the delivery limit of a queue that is being replaced.
    const isPlanned = this.services.topology.queue(this.name) !== undefined;
    if (!lock || !isPlanned || !isWorthIt || host.workload.reader.isFullFor(this.name)) return this.reportFull();
    this.isResizing = true;
    const backlog = prefetchSize + ((await this.subscription.status())?.messages ?? 0);
    const size = Math.min(most, Math.ceil(Math.max(prefetchSize * LOOK_AHEAD.growth, backlog * LOOK_AHEAD.minGrowth)));
    if (await lock.record(size)) {
      this.prefetch.lookAheadTo(size);
      if (!(await this.reconsume())) await this.restart();
    }
    this.isResizing = false;
  }

  private async reportFull(): Promise<void> {
    if (this.isFull) return;
    const hasNoRoom = this.isPrefetchExhausted || this.host.workload.reader.isFullFor(this.name);
    // A look-ahead that is only nearly full blocks nothing, unless messages are waiting in the queue.
    if (!hasNoRoom && !(await this.subscription.status())?.messages) return;
    if (this.isFull || this.unsettledCount === 0) return;
    this.isFull = true;
    const keys = this.host.workload
      .blockingKeys(this)
      .map(({ key, messages }) => `${quote(key.slice(0, 100))} (${messages})`);
    if (keys.length === 0) return;
    const advice = this.lock
      ? 'Fix or speed up those keys, or raise limits.consumerBytes if the bodies are large.'
      : 'Raise prefetch, or replace the queue by one that can look ahead.';
    this.warnings.report(
      `The look-ahead of ${quote(this.name)} is full, so other keys may be waiting behind it. Most of its messages belong to ${keys.join(', ')}. ${advice}`,
    );
  }

  /** Consumes again while every job runs on or keeps its place. Resolves to false if only a restart will do. */
  private async reconsume(beforeConsuming?: (port: BrokerChannel) => Promise<void>): Promise<boolean> {
    const { subscription, host } = this;
    const { channel } = subscription;
    const isSingle = hasSingleActiveConsumer(this.services.topology.queue(this.name));
    // A consumer that does not use the lock would take over the queue. Only a classic queue counts such standby
    // consumers.
    const isAlone = isSingle && (await subscription.status())?.consumers === 1 && this.lock?.isHeld === true;
    if (!channel || channel !== subscription.channel || this.state !== 'consuming') return true;
    if (!isAlone) return false;
    return subscription.renew(async (port) => {
      const now = this.services.connector.clock.now();
      this.overflows.delete(channel);
      host.renewed(this, now);
      this.watch(now);
      await beforeConsuming?.(port);
      this.shrinkLater();
      return (this.prefetchSize = this.prefetch.size);
    });
  }

  private shrinkLater(wait: number = LOOK_AHEAD.shrinkAfter): void {
    const { most } = this.prefetch.range;
    this.shrinkTimer?.cancel();
    if (this.prefetch.size <= most || !this.isWanted) return;
    this.shrinkTimer = this.services.connector.clock.setTimer(wait, () => {
      if (this.state !== 'consuming') return;
      this.shrinkLater(Math.min(2 * wait, this.ackTimeout.longestWait));
      if (!this.isResizing && this.unsettledCount * 2 <= most) void this.shrink();
    });
  }

  /** Shrinking is safe only if the usual prefetch covers all the requeued messages. A burst may just have arrived. */
  private async shrink(): Promise<void> {
    const { most } = this.prefetch.range;
    this.isResizing = true;
    const hasRenewed = await this.reconsume(async (port) => {
      const { messages, consumers } = await port.checkQueue(this.name);
      if (consumers > 0 || messages > most) return;
      this.prefetch.lookAheadTo(0);
      void this.lock?.record(most);
    });
    if (!hasRenewed) await this.restart();
    this.isResizing = false;
  }

  private goOnWithoutLock(reason: unknown): void {
    void this.lock?.close();
    this.lock = undefined;
    this.warnings.report(
      `${quote(this.settings.queue)} cannot look past its prefetch, so a key that waits can hold up others. ${printable(messageOf(reason))}`,
    );
    if (this.isWanted) void super.start();
  }
}
