import { forwarded } from '../../forwarding/forwarder.js';
import type { MessageChannel, ReceivedMessage } from '../../receiving/received-message.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import { Source } from './source.js';

/** A queue that promises no order. Its consumer can be replaced at any time, and messages go back with a nack. */
export class QueueSource extends Source {
  /**
   * Deliveries to nack once the consumer is cancelled. If they were nacked earlier, the broker would send them straight
   * back.
   */
  private readonly pendingNacks = new Map<MessageChannel, number[]>();

  protected override stopAccepting(): void {
    super.stopAccepting();
    void this.subscription.stop().then(() => this.sendPendingNacks());
  }

  override get canLookFurther(): boolean {
    return !this.endsWithConsumer;
  }

  override lookFurther(): void {
    if (!this.isPrefetchExhausted) return;
    this.prefetch.lookFurther();
    this.resize();
  }

  requeue(messages: readonly ReceivedMessage[]): void {
    const { republisher, publisher } = this.services;
    for (const message of messages) {
      const { channel, delivery } = message;
      if (message.isAckedEarly || !message.claim('handed-back')) continue;
      // A copy starts with a delivery count of 0.
      if (this.deliveryLimit.isNearFor(message))
        void republisher.move(message, (terms) => publisher.send(forwarded(republisher, message, this.name), terms));
      else if (this.pendingNacks.has(channel)) this.pendingNacks.get(channel)?.push(delivery.tag);
      else this.pendingNacks.set(channel, [delivery.tag]);
    }
    if (this.state === 'consuming' || !this.subscription.isConsuming) this.sendPendingNacks();
  }

  override async close(): Promise<void> {
    this.sendPendingNacks();
    await super.close();
  }

  protected async completeRequeue(): Promise<void> {
    await this.subscription.stop();
    this.sendPendingNacks();
  }

  protected resize(): void {
    const { size } = this.prefetch;
    if (size !== this.prefetchSize && this.state === 'consuming' && !this.endsWithConsumer)
      this.subscription.setPrefetch((this.prefetchSize = size));
  }

  /** AMQP bounds a prefetch by count alone, so large bodies have to make it smaller. */
  protected accepts(message: ReceivedMessage): boolean {
    const { size, receivedAt, delivery } = message;
    if (!delivery.redelivered && this.prefetch.expire(receivedAt)) this.resize();
    if (this.host.workload.reader.hasRoomFor(message) || this.prefetchSize === 1 || this.endsWithConsumer) return true;
    const waiting = this.host.workload.waitingOf(this);
    const averageSize = waiting.reduce((bytes, each) => bytes + each.size, size) / (waiting.length + 1);
    this.prefetch.limit(
      Math.min(this.host.workload.reader.share / averageSize, this.prefetchSize - 1),
      receivedAt + CONSUMING.byteLimitTtl,
    );
    void this.restart();
    return false;
  }

  private sendPendingNacks(): void {
    for (const [channel, tags] of this.pendingNacks) channel.requeue(tags);
    this.pendingNacks.clear();
  }
}
