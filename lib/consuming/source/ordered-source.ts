import type { ConsumerChannel } from '../../receiving/consumer-channel.js';
import type { MessageChannel, ReceivedMessage } from '../../receiving/received-message.js';
import { DEFAULTS } from '../../util/defaults.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import { settlesWithin } from '../../util/waiting.js';
import { Source } from './source.js';

/**
 * A source whose messages must keep their order when they are requeued.
 *
 * It requeues by closing its channel after its handlers have ended. A nack can reorder messages, and a cancel would
 * start the next single active consumer too early.
 *
 * Its prefetch never changes. A quorum queue puts requeued messages behind those that were requeued earlier, so a
 * consumer must receive all of them before it requeues any.
 */
export class OrderedSource extends Source {
  /**
   * For each channel, when a delivery first exceeded the byte budget. That delivery and all later ones are redelivered
   * on the next channel.
   */
  protected readonly overflows = new WeakMap<MessageChannel, number>();

  /** It does not wait for running handlers, so that one of them may await it. */
  override async stop(): Promise<void> {
    const released = super.stop();
    if (this.runningJobs === 0) await released;
  }

  requeue(messages: readonly ReceivedMessage[]): void {
    const leaving = messages.filter((message) => !message.isAckedEarly && message.claim('handed-back'));
    for (const { channel, delivery } of leaving) channel.abandon(delivery.tag);
    this.deliveryLimit.beforeRequeue(leaving);
  }

  protected async completeRequeue(): Promise<void> {
    await this.untilNoJobRuns();
    await this.services.republisher.finish(CONSUMING.moveWait, this.name);
    const { channel } = this.subscription;
    if (channel && this.settings.isManual) await this.untilOthersAreSettled(channel, CONSUMING.moveWait);
    // The next consumer must be able to read this one's journal entries.
    if (channel)
      await settlesWithin(DEFAULTS.closeGrace, Promise.all([this.endSession(), this.host.savedWaits?.flushed()]));
    await this.closeChannel();
  }

  protected closeChannel(): Promise<void> {
    return this.subscription.leave();
  }

  protected resize(): void {}

  protected accepts(message: ReceivedMessage<ConsumerChannel>): boolean {
    const { size, receivedAt, channel } = message;
    const hasRoom =
      this.host.workload.reader.hasRoomFor(message) ||
      (channel.unsettledCount - 1) * size < this.host.workload.reader.share;
    if (this.overflows.has(channel)) return false;
    if (hasRoom || this.endsWithConsumer) return true;
    this.overflows.set(channel, receivedAt);
    void this.restartAfterOverflow(channel, receivedAt);
    return false;
  }

  protected override waitingSince(): number {
    const { channel } = this.subscription;
    return Math.min(super.waitingSince(), (channel && this.overflows.get(channel)) ?? Infinity);
  }

  /** Restarts once the accepted messages are settled. A renewal also redelivers the overflow, so it ends the wait. */
  private async restartAfterOverflow(channel: ConsumerChannel, since: number): Promise<void> {
    const isRenewed = (): boolean => this.overflows.get(channel) !== since;
    // The message that had no room has yet to be given to `requeue`.
    await Promise.resolve();
    await channel.settled.until(() => channel.isSettled || isRenewed());
    if (channel === this.subscription.channel && !isRenewed()) await this.restart();
  }

  private async untilOthersAreSettled(channel: ConsumerChannel, timeout: number): Promise<void> {
    // The caller may be about to give one more to `requeue`.
    await Promise.resolve();
    await channel.settled.until(() => channel.isSettled, timeout);
  }
}
