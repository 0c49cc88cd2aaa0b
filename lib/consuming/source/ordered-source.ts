import type { ConsumerChannel } from '../../receiving/consumer-channel.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { CONSUMING, DEFAULTS } from '../../util/defaults.js';
import { settlesWithin } from '../../util/waiting.js';
import { Source } from './source.js';

interface Skipped {
  count: number;
  since: number;
}

/**
 * A queue whose messages must not overtake each other on their way back to it.
 *
 * It gives messages back by closing its channel, once its handlers have ended. A nack can scramble them, and a cancel
 * would start the next single active consumer too early. Its prefetch never changes: a quorum queue puts requeued
 * messages behind those that were requeued before, so a consumer must take them all before it gives any back.
 */
export class OrderedSource extends Source {
  /** The deliveries that there was no room for. They stay unacked, and their bodies come again with the next channel. */
  private skipped?: Skipped;

  /** It does not wait for running handlers, so that one of them may await it. */
  override async stop(): Promise<void> {
    const released = super.stop();
    if (this.runningJobs === 0) await released;
  }

  requeue(messages: readonly ReceivedMessage[]): void {
    this.deliveryLimit.beforeRequeue(messages.filter((each) => !each.isAckedEarly && each.claim('handed-back')));
  }

  protected async release(): Promise<void> {
    await this.untilNoJobRuns();
    await this.services.republisher.finish(CONSUMING.moveWait, this.name);
    await settlesWithin(DEFAULTS.closeGrace, this.endSession());
    this.skipped = undefined;
    await this.closeChannel();
  }

  protected closeChannel(): Promise<void> {
    return this.subscription.leave();
  }

  protected resize(): void {}

  protected accepts(message: ReceivedMessage): boolean {
    const { size, receivedAt, channel } = message;
    const hasRoom = this.host.reader.hasRoomFor(message) || (channel.unsettledCount - 1) * size < this.byteShare;
    if (!this.skipped && (hasRoom || this.endsWithConsumer)) return true;
    if (this.skipped) this.skipped.count++;
    else void this.skipUntilDone(channel, (this.skipped = { count: 1, since: receivedAt }));
    return false;
  }

  protected override waitingSince(): number {
    return Math.min(super.waitingSince(), this.skipped?.since ?? Infinity);
  }

  protected override lost(cause: Error, channel: ConsumerChannel): void {
    this.skipped = undefined;
    super.lost(cause, channel);
  }

  private async skipUntilDone(channel: ConsumerChannel, skipped: Skipped): Promise<void> {
    await channel.settled.until(() => channel.unsettledCount <= skipped.count);
    if (this.skipped === skipped) void this.recycle();
  }
}
