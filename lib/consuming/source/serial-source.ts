import type { ReceivedMessage } from '../../receiving/received-message.js';
import { CONSUMING } from '../../util/defaults.js';
import { ignore } from '../../util/waiting.js';
import { OrderedSource } from './ordered-source.js';

/**
 * A queue that several instances share, and that each handles in order, one message at a time. Unlike other ordered
 * sources its prefetch follows the handler's speed, so that a slow handler leaves the backlog to other instances.
 */
export class SerialSource extends OrderedSource {
  private isResizing = false;
  /** Whether it gives back a message that was requeued before. More of those may then lie in the queue. */
  private wasRedelivered = false;

  override requeue(messages: readonly ReceivedMessage[]): void {
    this.wasRedelivered ||= messages.some(({ delivery }) => delivery.redelivered);
    super.requeue(messages);
  }

  /** With no single active consumer a cancel is safe, and it keeps the next message in the queue. */
  protected override finish(): void {
    super.finish();
    void this.subscription.stop();
  }

  override async close(): Promise<void> {
    await this.closeChannel();
    await super.close();
  }

  protected override async release(): Promise<void> {
    await this.subscription.stop();
    await super.release();
  }

  /** It first takes the remaining requeued messages on another channel, so that they stay behind its own. */
  protected override async closeChannel(): Promise<void> {
    const { connector } = this.services;
    const rest = this.prefetch.range.most - this.unsettledCount;
    const { wasRedelivered } = this;
    this.wasRedelivered = false;
    if (!wasRedelivered || this.unsettledCount === 0 || rest <= 0 || !connector.pair) return super.closeChannel();
    await connector
      .withChannel('requeue messages in order', async (channel) => {
        await channel.setPrefetch(rest);
        await channel.cancel(await channel.consume(this.name, {}, ignore));
        await super.closeChannel();
      })
      .catch(() => super.closeChannel());
  }

  protected override resize(): void {
    if (!this.isResizing && !this.endsWithConsumer) void this.replaceConsumer();
  }

  protected override get slotWait(): number {
    return Math.min(CONSUMING.serialSlotWait, this.ackTimeout.longestWait / 2);
  }

  /** The new consumer waits until the old one holds nothing, because the broker requeues each consumer's messages apart. */
  private async replaceConsumer(): Promise<void> {
    const { subscription } = this;
    this.isResizing = true;
    await subscription.stop();
    const { channel } = subscription;
    await channel?.settled.until(() => channel.unsettledCount === 0);
    this.isResizing = false;
    if (this.state !== 'consuming' || subscription.isWanted) return;
    subscription.setPrefetch((this.size = this.prefetch.size));
    await subscription.start();
  }
}
