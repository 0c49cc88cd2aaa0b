import type { ConsumerChannel } from '../../receiving/consumer-channel.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { DEFAULTS } from '../../util/defaults.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import { ignore, settlesWithin } from '../../util/waiting.js';
import { OrderedSource } from './ordered-source.js';

/**
 * A queue that several instances share, and that each handles in order, one message at a time. Unlike other ordered
 * sources its prefetch follows the handler's speed, so that a slow handler leaves the backlog to other instances.
 */
export class SerialSource extends OrderedSource {
  /** The channels on which the queue has delivered a fresh message. It then holds none that was requeued. */
  private readonly freshOn = new WeakSet<ConsumerChannel>();

  private closing?: Promise<void>;

  override get canLookFurther(): boolean {
    return !this.endsWithConsumer;
  }

  override lookFurther(): void {
    if (!this.isPrefetchExhausted || this.endsWithConsumer) return;
    this.prefetch.lookFurther();
    if (this.prefetch.size > this.prefetchSize) void this.restart();
  }

  override async close(): Promise<void> {
    if (this.state !== 'stopped') await this.closeChannel();
    await super.close();
  }

  protected override closeChannel(): Promise<void> {
    return (this.closing ??= this.closeInOrder().finally(() => (this.closing = undefined)));
  }

  /** It first takes the other requeued messages on a second channel, so that they stay behind the ones that it holds. */
  private async closeInOrder(): Promise<void> {
    const { channel } = this.subscription;
    const room = this.prefetch.range.most - this.prefetchSize;
    const count = channel && !this.freshOn.has(channel) && room > 0 ? await this.countBehind(channel) : 0;
    if (!channel || count === 0 || this.freshOn.has(channel)) return super.closeChannel();
    await this.services.connector
      .withChannel('requeue messages in order', async (second) => {
        await second.setPrefetch(Math.min(room, count));
        await second.consume(this.name, {}, ignore);
        await super.closeChannel();
      })
      .catch(() => super.closeChannel());
  }

  protected override accepts(message: ReceivedMessage<ConsumerChannel>): boolean {
    const { channel } = message;
    const mayGrow = this.prefetch.size > this.prefetchSize && this.subscription.isWanted && !this.endsWithConsumer;
    if (mayGrow && channel.outstandingCount >= this.prefetchSize) void this.replaceConsumer(channel);
    return super.accepts(message);
  }

  protected override arrived(message: ReceivedMessage<ConsumerChannel>): void {
    if (!message.delivery.redelivered) this.freshOn.add(message.channel);
    super.arrived(message);
  }

  protected override get slotWait(): number {
    return Math.min(CONSUMING.serialSlotWait, this.ackTimeout.longestWait / 2);
  }

  /** Counts the messages in the queue, after the broker has delivered those that the latest acks made room for. */
  private async countBehind(channel: ConsumerChannel): Promise<number> {
    let count = 0;
    let isLate = false;
    const ask = async (): Promise<void> => {
      await channel.confirmSettlements();
      for (let isFull = false; !isFull && !isLate;) {
        isFull = channel.unsettledCount >= this.prefetchSize || !this.subscription.isConsuming;
        count = (await channel.port.checkQueue(this.name)).messages;
        isFull ||= count === 0;
      }
    };
    await settlesWithin(DEFAULTS.closeGrace, ask());
    isLate = true;
    return channel.unsettledCount > 0 ? count : 0;
  }

  /**
   * RabbitMQ requeues a delivery that crosses a cancel, so the cancel is sent while the prefetch is used up. The new
   * consumer starts when the old one holds nothing, because the broker requeues each consumer's messages apart.
   */
  private async replaceConsumer(channel: ConsumerChannel): Promise<void> {
    const { subscription } = this;
    await channel.holdAcksUntil(subscription.stop());
    await channel.settled.until(() => channel.unsettledCount === 0);
    if (this.state !== 'consuming' || subscription.isWanted) return;
    subscription.setPrefetch((this.prefetchSize = this.prefetch.size));
    await subscription.start();
  }
}
