import type { BrokerChannel } from '../../broker/port.js';
import type { ConnectionPair } from '../../connection/connection-pair.js';
import { EMPTY_BODY } from '../../message/codecs.js';
import { ConsumerChannel } from '../../receiving/consumer-channel.js';
import { ReceivedMessage } from '../../receiving/received-message.js';
import { systemClock, type Clock } from '../../util/clock.js';
import { quote, TopologyError } from '../../util/errors.js';
import { realNow } from '../../util/real-time.js';
import { Condition } from '../../util/waiting.js';
import { BROWSING } from './limits.js';

const NO_BODY = { content: EMPTY_BODY, properties: {} };

export const pause = (milliseconds: number): Promise<void> =>
  new Promise((resolve) => systemClock.defer(resolve, milliseconds));

/**
 * Reads a queue a page at a time. A message that the caller does not settle stays unacked, so it is not read twice, and
 * `requeue` puts it back. The reader keeps no bodies.
 */
export class QueueReader {
  private readonly channels: ConsumerChannel[] = [];
  private readonly pages: { channel: ConsumerChannel; tags: number[] }[] = [];
  private pageSize = BROWSING.firstPage;

  private constructor(
    private readonly pair: ConnectionPair,
    private readonly clock: Clock,
    private channel: ConsumerChannel,
    readonly queue: string,
    /** How many messages the queue held at the start. */
    readonly total: number,
    private readonly hasConsumers: boolean,
  ) {
    this.channels.push(channel);
  }

  /** `port` stays the caller's to close. */
  static async open(port: BrokerChannel, pair: ConnectionPair, clock: Clock, queue: string): Promise<QueueReader> {
    const { messages, consumers } = await port.checkQueue(queue);
    return new QueueReader(pair, clock, new ConsumerChannel(port, 1, clock), queue, messages, consumers > 0);
  }

  /** How many messages it has read and not settled. */
  get held(): number {
    return this.channels.reduce((sum, channel) => sum + channel.unsettledCount, 0);
  }

  /** How many messages wait in the queue. */
  async ready(): Promise<number> {
    return (await this.channel.port.checkQueue(this.queue)).messages;
  }

  /** The next page. It is empty if the queue is. */
  async take(most: number): Promise<ReceivedMessage[]> {
    await this.openChannelIfFull();
    const page = await this.consume(Math.min(this.pageSize, most));
    const bytes = page.reduce((sum, { delivery }) => sum + delivery.content.length, 1);
    const fitting = Math.floor((BROWSING.pageBytes * page.length) / bytes);
    this.pageSize = Math.max(1, Math.min(BROWSING.largestPage, this.pageSize * 4, fitting));
    this.pages.push({ channel: this.channel, tags: page.map(({ delivery }) => delivery.tag) });
    return page;
  }

  /** Resolves once the broker has every ack so far. */
  async confirmAcks(): Promise<void> {
    await Promise.all(this.channels.map((channel) => channel.confirmSettlements()));
  }

  /**
   * Requeues the unsettled messages, and resolves when they are visible again. A quorum queue shows them a moment after
   * the nack. If most stay invisible although no consumer can have taken them, it resolves to the count that would
   * include them.
   */
  async requeue(): Promise<number | undefined> {
    try {
      await this.confirmAcks();
      if (this.held === 0) return undefined;
      const before = await this.ready();
      let expected = before;
      let areVisible = true;
      let nacks = 0;
      // A quorum queue loses the order of messages that are requeued by many nacks at once, or from several channels.
      for (const [index, { channel, tags }] of this.pages.entries()) {
        const requeued = channel.requeue(tags);
        expected += requeued;
        const isBatchFull = requeued > 0 && ++nacks % BROWSING.nacksAtOnce === 0;
        if (isBatchFull || this.pages[index + 1]?.channel !== channel) areVisible &&= await this.waitForCount(expected);
      }
      await this.confirmAcks();
      // Half is enough, since a few may have expired. A few new arrivals must not be mistaken for the requeued
      // messages.
      const isBack = areVisible || this.hasConsumers || (await this.ready()) >= (before + expected) / 2;
      return isBack ? undefined : expected;
    } finally {
      await Promise.all(this.channels.slice(1).map((channel) => channel.close()));
    }
  }

  /** Messages may expire or be consumed meanwhile, so the wait ends when the count stops rising. */
  private async waitForCount(expected: number): Promise<boolean> {
    const timeout = this.hasConsumers ? BROWSING.contestedRequeueWait : BROWSING.requeueWait;
    for (let highest = 0, since = realNow(), count; (count = await this.ready()) < expected;) {
      if (count > highest) [highest, since] = [count, realNow()];
      if (realNow() - since >= timeout) return false;
      await pause(2);
    }
    return true;
  }

  private async openChannelIfFull(): Promise<void> {
    if (this.channel.unsettledCount < BROWSING.heldPerChannel || this.channels.length >= BROWSING.mostChannels) return;
    // Further channels only add speed, so a connection that has none to spare goes on with this one.
    const port = await this.pair.consuming.openChannel().catch(() => undefined);
    if (port) this.channels.push((this.channel = new ConsumerChannel(port, 1, this.clock)));
  }

  private async consume(size: number): Promise<ReceivedMessage[]> {
    const { channel, queue } = this;
    const page: ReceivedMessage[] = [];
    const arrivals = new Condition();
    await channel.setPrefetch(size);
    const consumerTag = await channel.port.consume(queue, {}, (delivery) => {
      channel.received({ ...delivery, ...NO_BODY });
      if (page.push(new ReceivedMessage(queue, delivery, channel)) >= size) arrivals.changed();
    });
    for (let idleWaits = 0, before = 0; !(await arrivals.until(() => page.length >= size, BROWSING.silence));) {
      idleWaits = page.length > before ? 0 : idleWaits + 1;
      before = page.length;
      // The messages may have left the queue and still be on their way here.
      if (idleWaits > 0 && (await this.ready()) === 0 && page.length === before) break;
      if (idleWaits >= BROWSING.mostSilences)
        throw new TopologyError(
          `${quote(queue)} holds messages but delivers none. Another consumer may be its single active one.`,
        );
    }
    await channel.port.cancel(consumerTag);
    // The channel may keep the callback, which must not keep the bodies.
    return page.splice(0);
  }
}
