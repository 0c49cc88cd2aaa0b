import type { BrokerChannel } from '../broker/port.js';
import { ConsumerChannel } from '../receiving/consumer-channel.js';
import { ReceivedMessage } from '../receiving/received-message.js';
import { systemClock, type Clock } from '../util/clock.js';
import { DEAD_LETTERS } from '../util/defaults.js';
import { realNow } from '../util/real-time.js';
import { Condition, ignore } from '../util/waiting.js';

/** Takes up to so many further messages, whenever they came. They are requeued unless they are settled. */
export type TakeMore = (most: number) => Promise<ReceivedMessage[]>;

async function takePage(channel: ConsumerChannel, queue: string, size: number): Promise<ReceivedMessage[]> {
  const { port } = channel;
  const page: ReceivedMessage[] = [];
  const arrivals = new Condition();
  await channel.setPrefetch(size);
  const consumerTag = await port.consume(queue, {}, (delivery) => {
    channel.received(delivery);
    page.push(new ReceivedMessage(queue, delivery, channel));
    arrivals.changed();
  });
  for (
    let silences = 0, before = 0;
    !(await arrivals.until(() => page.length >= size, DEAD_LETTERS.silence));
    before = page.length
  ) {
    silences = page.length > before ? 0 : silences + 1;
    if (silences > 0 && (await port.checkQueue(queue)).messages === 0) break;
    if (silences >= DEAD_LETTERS.mostSilences)
      throw new Error(`The queue holds messages but delivers none; another consumer may be its single active one`);
  }
  await port.cancel(consumerTag);
  return page;
}

/** Resolves when the queue shows them again: a quorum queue takes messages back a moment after the nack. */
async function requeue(channel: ConsumerChannel, queue: string, pages: number[][]): Promise<void> {
  const count = async (): Promise<number> => (await channel.port.checkQueue(queue)).messages;
  // Another consumer may take them, so the wait ends when the count stops rising.
  const reaches = async (expected: number): Promise<boolean> => {
    for (let highest = 0, since = realNow(), now; (now = await count()) < expected;) {
      if (now > highest) [highest, since] = [now, realNow()];
      if (realNow() - since >= DEAD_LETTERS.returnWait) return false;
      await new Promise<void>((resolve) => systemClock.defer(resolve, 2));
    }
    return true;
  };
  let expected = await count();
  let isShowing = true;
  let nacks = 0;
  // Page by page, and a few at a time: a quorum queue takes back in any order what comes in one nack or in a flood.
  for (const tags of pages) {
    const requeued = channel.requeue(tags);
    expected += requeued;
    if (requeued > 0 && ++nacks % DEAD_LETTERS.nacksAtOnce === 0) isShowing &&= await reaches(expected);
  }
  if (isShowing) await reaches(expected);
}

/**
 * Goes once through the messages that a queue holds now, a page at a time; later arrivals are left alone.
 * What `visit` does not settle stays unacked, so it is not met twice, and goes back in order at the end.
 * `wanted` gives the most messages that could still be of use, and `visit` how many of them it has seen so far.
 * `finish` runs after the last page.
 */
export async function scan(
  port: BrokerChannel,
  clock: Clock,
  queue: string,
  wanted: () => number,
  visit: (page: ReceivedMessage[], total: number) => Promise<number>,
  finish?: (takeMore: TakeMore) => Promise<void>,
): Promise<void> {
  const channel = new ConsumerChannel(port, 1, clock);
  const { messages: total } = await port.checkQueue(queue);
  const pages: number[][] = [];
  let seen = 0;
  let size: number = DEAD_LETTERS.firstPage;
  let last: ReceivedMessage | undefined;
  const nextPage = async (most: number): Promise<ReceivedMessage[]> => {
    const page = await takePage(channel, queue, Math.min(size, most));
    const bytes = page.reduce((sum, { delivery }) => sum + delivery.content.length, 1);
    size = Math.max(
      1,
      Math.min(DEAD_LETTERS.largestPage, size * 4, Math.floor((DEAD_LETTERS.pageBytes * page.length) / bytes)),
    );
    seen = page.length === 0 ? total : seen + page.length;
    last = page.at(-1);
    pages.push(page.map(({ delivery }) => delivery.tag));
    return page;
  };

  try {
    while (seen < total && wanted() > 0) {
      const page = await nextPage(Math.min(total - seen, wanted()));
      const visited = await visit(page, total);
      if (page.length > 0) seen = visited;
      await channel.confirmSettlements();
    }
    // A quorum queue puts a returned message behind those returned before, so these must go round too.
    const isReturned = (): boolean => last?.delivery.redelivered === true && last.outcome === undefined;
    while (seen < Math.min(total, DEAD_LETTERS.mostKeptInOrder) && isReturned()) await nextPage(total - seen);
    await finish?.(async (most) => {
      const { messages } = await port.checkQueue(queue);
      const count = Math.min(most, messages, size);
      const taken: ReceivedMessage[] = [];
      while (taken.length < count) {
        const page = await nextPage(Math.min(count - taken.length, DEAD_LETTERS.largestOrderedNack));
        if (page.length === 0) break;
        taken.push(...page);
      }
      return taken;
    });
  } finally {
    await requeue(channel, queue, pages).catch(ignore);
  }
}
