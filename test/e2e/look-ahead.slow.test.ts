// A consumer that holds a large backlog keeps every key's order when it gives that backlog up.
import { crc32 } from 'node:zlib';
import { expect, test } from '@jest/globals';
import { range } from '../support/handlers.js';
import { sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';
import { describeKeyedQueues, KeyedQueue, type Job } from './keyed-queue.js';

const PATIENCE = 60_000;
const TIMEOUT = 180_000;

/** Messages may come again after a crash or a deferral, but the first runs are in order. */
const firstRuns = (numbers: number[]) => [...new Set(numbers)];

describeKeyedQueues('a large look-ahead', (world, open) => {
  test(
    'passes 60,000 messages of one key, and names that key once it has more than 65,535',
    async () => {
      const queue = open();
      let isDown = true;
      const { health } = await queue.start(({ key }, context) => key === 'tenant-7' && isDown && context.defer(500));
      await queue.publish('tenant-7', 60_000);
      await queue.expectOthersToRun(PATIENCE);
      expect(health().blockingKeys).toBeUndefined();

      await queue.publish('tenant-7', 6000);
      await queue.publish('behind');
      await world.until(
        () => expect(health()).toMatchObject({ status: 'up', blockingKeys: { q: [{ key: 'tenant-7' }] } }),
        PATIENCE,
      );
      expect(health().blockingKeys.q[0].messages).toBeGreaterThanOrEqual(60_000);
      expect(world.logger.problems).toContainEqual(expect.stringContaining('tenant-7'));

      isDown = false;
      await world.until(() => queue.numbersOf('tenant-7').includes(65_999), PATIENCE);
      await queue.untilCalled('behind', 1);
      expect(firstRuns(queue.numbersOf('tenant-7')).findIndex((n, index) => n !== index)).toBe(-1);
    },
    TIMEOUT,
  );

  test.each(['crash', 'deploy'])(
    'keeps the order through a %s, and through more of them that come before the next owner has looked ahead',
    async (ending) => {
      const queue = open();
      let limit = 10;
      const handle = ({ key, n }: Job, context) => key.startsWith('hot') && n >= limit && context.defer(200);
      const end = (instance) => (ending === 'crash' ? queue.crash(instance) : instance.close());
      const first = await queue.start(handle);
      for (let round = 0; round < 10; round++)
        for (const key of ['hot a', 'quick', 'hot b']) await queue.publish(key, 200);
      await queue.expectOthersToRun(PATIENCE);
      await end(first);

      for (let round = 0; round < 3; round++) {
        limit += 10;
        const next = await queue.start(handle);
        await world.until(() => queue.numbersOf('hot a').includes(limit), PATIENCE);
        await end(next);
      }
      limit = Infinity;
      await queue.start(handle);

      for (const key of ['hot a', 'hot b', 'quick']) {
        await world.until(() => firstRuns(queue.numbersOf(key)).length === 2000, PATIENCE);
        expect(firstRuns(queue.numbersOf(key))).toEqual(range(2000));
      }
      expect(await world.depth('q.dlq')).toBe(0);
    },
    TIMEOUT,
  );
});

describeOnBrokers('a large look-ahead', (world) => {
  test(
    'is handed to another instance in order, and nothing runs twice',
    async () => {
      const keys = range(2).map((partition) => String(range(20).find((key) => crc32(String(key)) % 2 === partition)));
      const queue = new KeyedQueue(world, { queue: { name: 'q', partitions: 2 } });
      let isSlow = true;
      const handle = () => isSlow && sleep(50);
      await queue.start(handle);
      for (const key of keys) await queue.publish(key, 5000);
      for (const index of range(2)) await world.expectDepth(`q.v1.part.${index}-of-2`, 0);

      await queue.start(handle);
      await world.until(() => queue.calls.some(({ instance }) => instance === 2), PATIENCE);
      isSlow = false;

      for (const key of keys) {
        await queue.untilCalled(key, 5000, PATIENCE);
        expect(queue.numbersOf(key)).toEqual(range(5000));
      }
    },
    TIMEOUT,
  );
});
