import type { BrokerChannel } from '../broker/port.js';
import { ConsumerChannel } from '../consuming/consumer-channel.js';
import { ReceivedMessage } from '../consuming/received-message.js';
import type { Clock } from '../core/clock.js';
import { Condition, ignore } from '../core/waiting.js';

const FIRST_PAGE = 8;
const LARGEST_PAGE = 1000;
/** Pages grow until they hold about this many bytes. */
const PAGE_BYTES = 8 * 1024 * 1024;
/** After this silence, the scan asks whether another consumer has emptied the queue. */
const SILENCE = 100;
const MOST_SILENCES = 50;

async function takePage(channel: ConsumerChannel, queue: string, size: number): Promise<ReceivedMessage[]> {
  const { port } = channel;
  const page: ReceivedMessage[] = [];
  const arrivals = new Condition();
  await port.setPrefetch(size);
  const consumerTag = await port.consume(queue, {}, (delivery) => {
    channel.received(delivery.tag);
    page.push(new ReceivedMessage(queue, delivery, channel));
    arrivals.changed();
  });
  for (
    let silences = 0, before = 0;
    !(await arrivals.until(() => page.length >= size, SILENCE));
    before = page.length
  ) {
    silences = page.length > before ? 0 : silences + 1;
    if (silences > 0 && (await port.checkQueue(queue)).messages === 0) break;
    if (silences >= MOST_SILENCES)
      throw new Error(`The queue holds messages but delivers none; another consumer may be its single active one`);
  }
  await port.cancel(consumerTag);
  return page;
}

/**
 * Goes once through the messages that a queue holds now, a page at a time; later arrivals are left alone.
 * What `visit` does not settle stays unacked, so it is not met twice, and goes back in order at the end.
 * `wanted` gives the most messages that could still be of use.
 */
export async function scan(
  port: BrokerChannel,
  clock: Clock,
  queue: string,
  wanted: () => number,
  visit: (page: ReceivedMessage[], total: number) => Promise<void>,
): Promise<void> {
  const channel = new ConsumerChannel(port, 1, clock);
  const { messages: total } = await port.checkQueue(queue);
  const pageEnds: number[] = [];
  try {
    for (let seen = 0, size = FIRST_PAGE; seen < total && wanted() > 0;) {
      const page = await takePage(channel, queue, Math.min(size, total - seen, wanted()));
      if (page.length === 0) break;
      seen += page.length;
      pageEnds.push(page.at(-1)!.delivery.tag);
      await visit(page, total);
      await channel.confirmSettlements();
      const bytes = page.reduce((sum, { delivery }) => sum + delivery.content.length, 1);
      size = Math.max(1, Math.min(LARGEST_PAGE, size * 4, Math.floor((PAGE_BYTES * page.length) / bytes)));
    }
  } finally {
    // Page by page: in one nack, a quorum queue would take its consumers' messages back in any order.
    for (const tag of [...pageEnds, Infinity]) channel.handBackThrough(tag);
    await channel.confirmSettlements().catch(ignore);
  }
}
