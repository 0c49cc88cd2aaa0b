import type { ConsumeOptions } from '../../broker/port.js';
import type { ForwardingServices } from '../../forwarding/forwarder.js';
import type { MessageChannel, ReceivedMessage } from '../../receiving/received-message.js';
import { Subscription } from '../../receiving/subscription.js';
import type { Telemetry } from '../../telemetry/telemetry.js';
import type { Timer } from '../../util/clock.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import { Condition } from '../../util/waiting.js';
import type { CrashGuard } from '../crashes/crash-guard.js';
import { isSuspect } from '../crashes/crash-score.js';
import type { Reader } from '../pipeline/reader.js';
import { AckTimeout } from './ack-timeout.js';
import { DeliveryLimit } from './delivery-limit.js';
import { Prefetch, type PrefetchRange } from './prefetch.js';

export interface SourceServices extends ForwardingServices {
  crashGuard: CrashGuard;
  telemetry: Telemetry;
}

export interface SourceSettings {
  /** The queue on the broker. */
  name: string;
  /** The name that users know. For a partition, that is the name of the whole queue. */
  queue: string;
  /** The stream on the broker, for a source that reads one. `name` is then only a name. */
  stream?: string;
  prefetch: PrefetchRange;
  options: ConsumeOptions;
  /** Whether a handler may end, and leave its message to be settled later. */
  isManual: boolean;
}

/** A key whose waiting messages fill a queue's look-ahead. */
export interface BlockingKey {
  /** The `partitionKey`, or what `orderBy` gave. */
  key: string;
  /** How many of its messages this instance holds. */
  messages: number;
}

/** The part of a `Workload` that sources use. */
export interface HeldMessages {
  readonly reader: Pick<Reader, 'hasRoomFor' | 'budget' | 'share' | 'isFullFor'>;
  readonly isBusy: boolean;
  waitingOf(source: Source): ReceivedMessage[];
  runnableKeys(source: Source): number;
  awaitsManualAck(source: Source): boolean;
  blockingKeys(source: Source): BlockingKey[];
  withdraw(source: Source): ReceivedMessage[];
}

/** What a source needs of the consumer that it feeds. */
export interface SourceHost {
  readonly sources: ReadonlyMap<string, Source>;
  readonly workload: HeldMessages;
  readonly savedWaits?: { flushed(): Promise<unknown> };
  readonly offlineStartAt?: number;
  receive(message: ReceivedMessage): void;
  /** Tells the consumer that jobs which the source held back may start now. */
  wake(): void;
  /** Called when the channel is lost, so that the broker has requeued all of the source's messages. */
  lost(source: Source, cause: Error): void;
  /** The source's messages stay here, but for the broker's ack timeout they count as received at that time. */
  renewed(source: Source, time: number): void;
}

/**
 * Takes one queue's messages in, and gives back those that should not wait here. Only a source touches its channel.
 *
 *     stopped → consuming → finishing → releasing → stopped
 *
 * It is `finishing` while it takes no new message but lets those that it has run, and `releasing` while it gives back
 * those that have not started. A source that is still wanted then consumes again.
 */
export abstract class Source {
  readonly name: string;
  readonly ackTimeout: AckTimeout;
  readonly deliveryLimit: DeliveryLimit;
  /** Until when another instance may have been starting this queue's messages. */
  takenOverAt = -Infinity;
  protected readonly subscription: Subscription;
  protected readonly prefetch: Prefetch;
  protected state: 'stopped' | 'consuming' | 'finishing' | 'releasing' = 'stopped';
  protected isWanted = false;
  /** The prefetch that the current AMQP consumer was started with. */
  protected prefetchSize: number;
  protected readonly progress = new Condition();
  /** The number of running jobs whose messages came on the current channel. */
  protected runningJobs = 0;
  private released = Promise.resolve();
  private timer?: Timer;
  private nextWaitCheckAt = Infinity;
  /** True from the loss of a channel until the next fresh message. */
  private followsChannelLoss = false;
  private readonly lostChannels = new WeakSet<MessageChannel>();
  private isClosed = false;

  constructor(
    protected readonly services: SourceServices,
    protected readonly host: SourceHost,
    protected readonly settings: SourceSettings,
  ) {
    const { name, queue, stream } = settings;
    this.name = name;
    this.prefetch = new Prefetch(settings.prefetch);
    this.prefetchSize = this.prefetch.size;
    this.ackTimeout = new AckTimeout(() => services.topology.queue(name));
    this.deliveryLimit = new DeliveryLimit(services, name, queue);
    this.subscription = new Subscription(services, {
      queue: stream ?? name,
      readsStream: stream !== undefined,
      name: queue,
      prefetch: this.prefetchSize,
      options: () => this.consumeOptions(),
      receive: (message) => this.arrived(message),
      lost: (cause, channel) => this.lost(cause, channel),
      refused: (error) => this.refused(error),
    });
  }

  get isConsuming(): boolean {
    return this.subscription.isConsumingOrAboutTo;
  }

  /** Whether the queue is known to deliver here. Nothing else shows which consumer is the single active one. */
  get isActive(): boolean {
    return this.state === 'consuming' && this.subscription.isConsuming && this.subscription.hasDelivered;
  }

  /** The error with which the broker refuses this consumer, if any. */
  get problem(): Error | undefined {
    return this.subscription.problem;
  }

  get unsettledCount(): number {
    return this.subscription.channel?.unsettledCount ?? 0;
  }

  /** Whether the broker sends no more until a message is settled. */
  get isPrefetchExhausted(): boolean {
    return this.unsettledCount >= this.prefetchSize;
  }

  /**
   * Whether the message may still start: the source is not stopping, and the message's channel is still the current
   * one.
   */
  holds({ channel }: ReceivedMessage): boolean {
    return (this.state === 'consuming' || this.state === 'finishing') && channel === this.subscription.channel;
  }

  get hasRunningJobs(): boolean {
    return this.runningJobs > 0;
  }

  /** Whether its jobs may start now. If it returns false, it calls the host's `wake` later, when they may. */
  admitsJobs(): boolean {
    return true;
  }

  /** Resolves after one attempt to consume. Further attempts follow by themselves. */
  async start(): Promise<void> {
    this.isWanted = true;
    if (this.state !== 'stopped') return;
    this.state = 'consuming';
    this.subscription.setPrefetch((this.prefetchSize = this.prefetch.size));
    await this.subscription.start();
  }

  /** Resolves when the messages that have not started are back in the queue. */
  stop(): Promise<void> {
    this.stopAccepting();
    return this.restart();
  }

  /** Like `stop`, but the messages that it has may still start while any of them runs. */
  async stopWhenIdle(): Promise<void> {
    this.stopAccepting();
    await this.untilNoJobRuns();
    await this.restart();
  }

  /** Lets the next instance in line have the queue. */
  handOver(): void {
    void this.restart();
  }

  /** Requeues the messages that have not started, and consumes again. */
  restart(): Promise<void> {
    if (this.state === 'releasing' || this.state === 'stopped') return this.released;
    this.state = 'releasing';
    this.requeue(this.host.workload.withdraw(this));
    return (this.released = this.completeRequeue().then(() => {
      this.state = 'stopped';
      if (this.isWanted) void this.start();
    }));
  }

  /**
   * Called when shutdown stops waiting for handlers. Resolves when the source has stored what the next instance needs.
   */
  async drained(): Promise<void> {}

  /** A handler that ignores its signal and hangs must not keep the source from stopping, or from starting again. */
  abandonJobs(channel: MessageChannel | undefined = this.subscription.channel): void {
    if (channel) this.lostChannels.add(channel);
    this.runningJobs = 0;
    this.progress.changed();
  }

  async close(): Promise<void> {
    this.isWanted = false;
    this.isClosed = true;
    this.timer?.cancel();
    await this.subscription.close();
  }

  jobStarted(): void {
    this.runningJobs++;
  }

  /** Called when a job frees the slot that it has held since `startedAt`. */
  jobEnded(startedAt: number, channel: MessageChannel): void {
    if (!this.lostChannels.has(channel)) this.runningJobs--;
    this.progress.changed();
    if (!this.prefetch.mayGrow || this.state !== 'consuming') return;
    this.prefetch.handled(this.services.connector.clock.now() - startedAt);
    if (this.prefetch.size !== this.prefetchSize) this.resize();
  }

  /** Schedules a check that a message which arrived at `receivedAt` does not wait here for too long. */
  watch(receivedAt: number): void {
    const { longestWait } = this.ackTimeout;
    if (this.isClosed || receivedAt + longestWait >= this.nextWaitCheckAt) return;
    const { least, most } = this.prefetch.range;
    const left = receivedAt + longestWait - this.services.connector.clock.now();
    this.scheduleWaitCheck(Math.max(0, Math.min(least < most ? CONSUMING.slotWait : Infinity, left)));
  }

  /** Call it with the key of each message that has just been read. */
  sawKey(_key: string): void {}

  /** Whether `lookFurther` does anything. */
  get canLookFurther(): boolean {
    return false;
  }

  /** Whether the look-ahead is at its maximum, and is filled by the messages of waiting keys. */
  get isLookAheadFull(): boolean {
    return false;
  }

  /** The memory that its look-ahead may take. */
  get lookAheadBytes(): number {
    return 0;
  }

  /** Tries to reach the messages that lie behind those that it holds. */
  lookFurther(): void {}

  endLookAhead(): void {
    this.prefetch.lookAheadTo(0);
    this.resize();
  }

  /** Requeues unsettled messages, either now or in `completeRequeue`. */
  abstract requeue(messages: readonly ReceivedMessage[]): void;

  /** Tells the crash guard that whatever happens to the process from now on is not the messages' fault. */
  async endSession(): Promise<void> {
    const { channel } = this.subscription;
    if (channel) await this.services.crashGuard.endSession(channel, this.isWanted ? 'restarted' : 'stopped');
  }

  protected consumeOptions(): ConsumeOptions {
    return this.settings.options;
  }

  /** Takes no new message. */
  protected stopAccepting(): void {
    this.isWanted = this.subscription.isAnnounced = false;
    if (this.state === 'consuming') this.state = 'finishing';
  }

  /** Resolves when every message that was passed to `requeue` is back in the queue, and deliveries have stopped. */
  protected abstract completeRequeue(): Promise<void>;

  /** Applies a change of the prefetch. */
  protected abstract resize(): void;

  /** Whether there is room for the message. If not, the source makes sure that it comes again. */
  protected abstract accepts(message: ReceivedMessage): boolean;

  /** Has the broker deliver the waiting messages again, because they have waited too long. */
  protected renew(): Promise<void> {
    return this.restart();
  }

  /** Called when the broker turns its consumer down. The subscription tries again by itself. */
  protected refused(_error: unknown): void {}

  /** Called for the first delivery on each channel. */
  protected firstArrived(time: number): void {
    this.takenOverAt = time;
  }

  /** The arrival time of the oldest message that has not started. */
  protected waitingSince(): number {
    return this.host.workload.waitingOf(this).reduce((first, { receivedAt }) => Math.min(first, receivedAt), Infinity);
  }

  /** How long a message may wait for a slot before the prefetch shrinks. */
  protected get slotWait(): number {
    return CONSUMING.slotWait;
  }

  /** The broker deletes such a queue when its consumer is replaced. */
  protected get endsWithConsumer(): boolean {
    return this.services.topology.queue(this.name)?.autoDelete === true;
  }

  protected async untilNoJobRuns(): Promise<void> {
    while (this.runningJobs > 0) await this.progress.until(() => this.runningJobs === 0);
  }

  protected lost(cause: Error, channel: MessageChannel): void {
    this.followsChannelLoss = true;
    this.abandonJobs(channel);
    this.host.lost(this, cause);
    void this.services.crashGuard.endSession(channel, 'lost');
  }

  protected arrived(message: ReceivedMessage): void {
    message.queue = this.settings.queue;
    message.receivedAt = this.services.connector.clock.now();
    if (message.delivery.tag === 1) this.firstArrived(message.receivedAt);
    this.followsChannelLoss &&= message.delivery.redelivered;
    message.isSuspect = isSuspect(message, this.followsChannelLoss);
    if (this.ackTimeout.isConfirmedBy(message)) this.scheduleWaitCheck(this.ackTimeout.longestWait);
    this.watch(message.receivedAt);
    if (this.state === 'consuming' && this.accepts(message)) this.host.receive(message);
    else this.requeue([message]);
  }

  private scheduleWaitCheck(delay: number): void {
    this.timer?.cancel();
    const { clock } = this.services.connector;
    this.nextWaitCheckAt = clock.now() + delay;
    this.timer = clock.setTimer(Math.ceil(delay), () => this.checkWaiting());
  }

  /** RabbitMQ ends a consumer that exceeds its ack timeout, so a message that has waited half that time is requeued. */
  private checkWaiting(): void {
    this.nextWaitCheckAt = Infinity;
    const { prefetch, slotWait } = this;
    const { longestWait } = this.ackTimeout;
    const waited = this.services.connector.clock.now() - this.waitingSince();
    if (waited < 0 || this.endsWithConsumer) return;
    const isSlow = waited >= slotWait && prefetch.mayShrink && this.host.workload.isBusy;
    if (isSlow) prefetch.slowDown();
    if (isSlow || waited >= longestWait) return void this.renew();
    const nextCheck = prefetch.mayShrink ? Math.max(slotWait - waited, waited / 2) : Infinity;
    this.scheduleWaitCheck(Math.min(nextCheck, longestWait - waited));
  }
}
