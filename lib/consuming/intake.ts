import type { ConsumeOptions } from '../broker/port.js';
import { asCount } from '../message/headers.js';
import type { Timer } from '../util/clock.js';
import { CONSUMING, DEFAULTS } from '../util/defaults.js';
import { realNow } from '../util/real-time.js';
import { settlesWithin } from '../util/waiting.js';
import type { ConsumerChannel } from '../receiving/consumer-channel.js';
import type { Prefetch } from './source/prefetch.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { Subscription, type SubscriptionServices } from '../receiving/subscription.js';
import type { Workload } from './workload.js';

export interface IntakeHost {
  /** The name that users know. */
  readonly queue: string;
  /** Whether no message may overtake another on its way back to the queue. */
  readonly isOrdered: boolean;
  readonly workload: Workload;
  receive(message: ReceivedMessage, intake: Intake): void;
  /** Calls `then` at a moment when none of the intake's messages runs, and resolves when none is being moved either. */
  quiet(intake: Intake, then: () => void): Promise<unknown>;
  /** Resolves when a further message would not have to wait. */
  room(): Promise<unknown>;
  lost(intake: Intake, cause: Error): void;
}

/**
 * Takes one queue's messages in, as many as its `Prefetch` says, and returns those that should not wait here.
 *
 * A cancel starts the next single active consumer at once, and a delivery that crosses it goes back first. So where
 * order matters, messages go back by closing the channel once its handlers have ended, which returns them all in one step.
 * A quorum queue puts what is returned behind what was returned before, so there it also avoids returning a part of those.
 */
export class Intake {
  readonly subscription: Subscription;
  private isWanted = false;
  /** What the running consumer was started with. */
  private size: number;
  /** While it returns messages, only their tags are kept. */
  private returning?: { tags: Map<ConsumerChannel, number[]>; done: Promise<void> };
  /** How often it has returned what waited too long, since the last fresh message. That is no sign of a crash. */
  private ownReturns = 0;
  private quarantineTimer?: Timer;
  private reminder?: Timer;

  constructor(
    private readonly services: SubscriptionServices,
    private readonly host: IntakeHost,
    readonly source: string,
    readonly prefetch: Prefetch,
    options: () => ConsumeOptions,
  ) {
    this.size = prefetch.size;
    this.subscription = new Subscription(services, {
      queue: source,
      name: host.queue,
      prefetch: this.size,
      options,
      isOrdered: () => host.isOrdered,
      receive: (message) => this.receive(message),
      lost: (cause) => host.lost(this, cause),
      // A failed message is acked after its job has ended, once its copy is safe.
      spent: () => {
        if (host.workload.runningOf(source).length === 0) this.resize(true);
      },
    });
  }

  /** True also in the moment between two consumers. */
  get isConsuming(): boolean {
    const { isConsuming, isAnnounced, problem } = this.subscription;
    return isConsuming || (isAnnounced && !problem && this.services.connector.pair !== undefined);
  }

  /** Whether the queue is known to deliver here. */
  get isActive(): boolean {
    return this.subscription.isConsuming && this.subscription.hasDelivered && !this.returning;
  }

  /** Whether messages that were returned before may lie in the queue, behind those that it holds. */
  get isPartial(): boolean {
    return this.host.isOrdered && this.size < this.prefetch.range.most;
  }

  /** Whether those that wait can go back with half of their delivery limit left, and a fresh one can go back at all. */
  canReturn(...others: ReceivedMessage[]): boolean {
    const planned = this.services.topology.queue(this.source);
    const limit = asCount(planned?.arguments['x-delivery-limit']) ?? DEFAULTS.deliveryLimit;
    const messages = [...others, ...this.host.workload.waitingOf(this.source)];
    return limit > 0 && messages.every(({ deliveryCount }) => (deliveryCount + 1) * 2 <= limit);
  }

  /** An ack may just have called up the next returned message. If that crossed a close, it would lose its place. */
  catchUp(): Promise<unknown> {
    const { workload } = this.host;
    const deadline = realNow() + DEFAULTS.closeGrace;
    const ask = async (): Promise<void> => {
      const hasMore = await this.subscription.catchUp();
      const isIdle = !workload.isBusy(this.source) && workload.waitingOf(this.source).length === 0;
      if (hasMore && isIdle && this.prefetch.isReturning && realNow() < deadline) await ask();
    };
    return settlesWithin(DEFAULTS.closeGrace, ask());
  }

  async start(): Promise<void> {
    this.isWanted = true;
    if (this.returning) return;
    this.subscription.setPrefetch((this.size = this.prefetch.size));
    await this.subscription.start();
  }

  /** Resolves when the messages that wait are back in the queue. With `finishes`, they may still start until none runs. */
  stop(finishes = false): Promise<void> {
    this.isWanted = this.subscription.isAnnounced = false;
    return this.returnWaiting(finishes);
  }

  async close(): Promise<void> {
    this.isWanted = false;
    this.quarantineTimer?.cancel();
    this.reminder?.cancel();
    if (!this.host.isOrdered && this.services.connector.pair) await this.returning?.done;
    await this.subscription.close();
  }

  /** Follows a change of the `Prefetch`. With `isSpent`, all that the consumer may hold is handled, so none is on its way. */
  resize(isSpent = false): void {
    const { size } = this.prefetch;
    // The cancel overtakes the ack, so that nothing more comes and nothing has to go back.
    if ((!this.isWanted || this.returning) && isSpent) void this.subscription.stop();
    if (size === this.size || !this.isWanted || this.returning || this.endsWithConsumer) return;
    if (size > this.size && this.subscription.catchUps > 0) return;
    if (size > this.size && (isSpent || !this.host.isOrdered)) this.subscription.setPrefetch((this.size = size));
    else if (size < this.size || this.size > 1) void this.returnWaiting();
  }

  /** Returns what has waited too long, and takes no more until there is room. */
  renew(): void {
    if (this.endsWithConsumer || this.returning) return;
    this.ownReturns++;
    void this.returnWaiting(false, () => this.host.room());
  }

  /** Goes to the back of the line of a queue's single active consumers. */
  handOver(): void {
    void this.returnWaiting();
  }

  /** A timer that replaces the last one, and ends with the intake. */
  remind(delay: number, fire: () => void): void {
    this.reminder?.cancel();
    this.reminder = this.services.connector.clock.setTimer(delay, fire);
  }

  /** True if it has taken the message, to return it. */
  turnsBack({ channel, delivery }: ReceivedMessage): boolean {
    const tags = this.returning?.tags;
    if (!tags) return false;
    if (!tags.has(channel)) tags.set(channel, []);
    tags.get(channel)!.push(delivery.tag);
    return true;
  }

  private get endsWithConsumer(): boolean {
    return this.services.topology.queue(this.source)?.autoDelete === true;
  }

  private receive(message: ReceivedMessage): void {
    const { prefetch } = this;
    message.queue = this.host.queue;
    message.receivedAt = this.services.connector.clock.now();
    const { redelivered } = message.delivery;
    if (!redelivered && !this.returning) this.ownReturns = 0;
    prefetch.received(redelivered, message.deliveryCount - this.ownReturns, message.receivedAt);
    if (prefetch.isQuarantined && !this.host.isOrdered) this.boundQuarantine();
    if (prefetch.size < this.size || (prefetch.size > this.size && !this.host.isOrdered)) this.resize();
    if (!this.turnsBack(message)) this.host.receive(message, this);
  }

  /** A handler that hangs must not hold up the whole queue. */
  private boundQuarantine(): void {
    this.quarantineTimer?.cancel();
    this.quarantineTimer = this.services.connector.clock.setTimer(CONSUMING.quarantine.longest, () => {
      this.prefetch.endQuarantine();
      this.resize();
    });
  }

  private returnWaiting(finishes = false, beforeStart?: () => Promise<unknown>): Promise<void> {
    if (this.returning) return this.returning.done;
    const { host, subscription } = this;
    const tags = new Map<ConsumerChannel, number[]>();
    const collect = (): void => host.workload.takeWaiting(this.source).forEach((message) => this.turnsBack(message));
    const returnAll = async (): Promise<void> => {
      const { isOrdered } = host;
      if (!isOrdered) await subscription.stop();
      // A retry that started during the wait for copies would still be running when its message goes back.
      if (isOrdered || finishes) await host.quiet(this, collect);
      collect();
      if (isOrdered) await subscription.leave();
      else for (const [channel, held] of tags) channel.requeue(held);
      this.returning = undefined;
      if (this.isWanted) void Promise.resolve(beforeStart?.()).then(() => (this.isWanted ? this.start() : undefined));
    };
    const returning = (this.returning = { tags, done: Promise.resolve() });
    if (!finishes) collect();
    return (returning.done = returnAll());
  }
}
