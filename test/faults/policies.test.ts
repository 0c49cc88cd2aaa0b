// An operator's policy on every queue, which no client can read or overrule.
import { expect, jest, test } from '@jest/globals';
import { DeadLetter, QueueConsumer, type DeadLetters } from 'nestjs-warren';
import { shieldsOf } from '../../lib/cli/shields.js';
import { GeneratedNames } from '../../lib/message/stored-format.js';
import { BROWSING } from '../../lib/admin/dead-letters/limits.js';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { callManagement, importDefinitions } from '../support/rabbit/node.js';
import { sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';
import { onRabbit } from './support.js';

describeOnBrokers(
  'under a policy',
  (world) => {
    const setPolicy = (definition: object, pattern = '.*') =>
      callManagement(world.node, 'PUT', ['policies', world.vhost.name, 'broad'], {
        pattern,
        definition,
        'apply-to': 'queues',
      });

    async function withDeadLetters(count: number) {
      const app = await world.start({
        controllers: [controllerWith(QueueConsumer({ queue: 'q', concurrency: 1 }), () => fail())],
      });
      for (const number of range(count)) await app.client.publish('q', number);
      return { ...app, letters: app.client.deadLetters<number>('q') };
    }

    test('that cuts waits short and sends dead letters elsewhere, a delay is neither early nor misrouted', async () => {
      await world.declareExchange('elsewhere', 'fanout');
      await world.declareQueue('astray', {}, { exchange: 'elsewhere' });
      await setPolicy(
        { 'message-ttl': 300, 'dead-letter-exchange': 'elsewhere', 'dead-letter-routing-key': 'astray' },
        '^warren',
      );
      const arrivals: number[] = [];
      const handle = recorder(() => arrivals.push(Date.now()));
      const { client } = await world.start({
        controllers: [controllerWith(QueueConsumer({ queue: 'q', exchange: 'e', routingKey: 'k' }), handle)],
      });
      const deliverAt = Date.now() + 2500;
      await client.publish('k', 'a week', { exchange: 'e', delay: '7d' });
      await client.publish('k', 'soon', { exchange: 'e', deliverAt });

      await world.until(() => expect(handle.payloads()).toEqual(['soon']));
      expect(arrivals[0]).toBeGreaterThanOrEqual(deliverAt);
      expect(await world.depth('astray')).toBe(0);
      await world.expectDepth('warren.v2.delay.600000000ms', 1);
    });

    test('that expires the due queue while nobody relays, a delay is parked, and replays without being early', async () => {
      await setPolicy({ 'message-ttl': 500 }, '^warren\\.v2');
      const job = await world.start({ options: { queues: ['q'] } });
      await job.client.publish('q', 'a week', { delay: '7d' });
      await job.close();
      await world.expectDepth('warren.parked', 1);

      const parked = (await world.start()).client.deadLetters('warren.parked');
      expect(await parked.peek()).toMatchObject([{ routingKey: 'q', deadLetter: { reason: 'expired' } }]);
      expect(await parked.replay()).toBe(1);
      await world.expectDepth('warren.v2.delay.600000000ms', 1);
      expect(await world.depth('q')).toBe(0);
    });

    test('of max-length, a full dead-letter queue refuses, and no letter is dropped', async () => {
      await setPolicy({ 'max-length': 10 }, '\\.dlq$');
      const { letters } = await withDeadLetters(30);
      await world.until(() => expect(world.logger.text).toContain('stays in "q" until it can be republished'));

      const seen = new Set<number>();
      await letters.peek(5);
      await world.until(async () => {
        await letters.purge({ filter: ({ payload }) => seen.add(payload).size > 0 });
        return seen.size === 30;
      }, 25_000);
    });

    test('of max-length, retries that their wait has no room for do not queue up for it, and are not early', async () => {
      // It takes one a second, which would be two minutes for all.
      await setPolicy({ 'max-length': 0 }, '\\.delay\\.');
      const failedAt = new Map<number, number>();
      const waits: number[] = [];
      const handle = (number, { attempt }) =>
        attempt === 1 ? (failedAt.set(number, Date.now()), fail()) : waits.push(Date.now() - failedAt.get(number)!);
      const { client } = await world.start({
        controllers: [controllerWith([QueueConsumer('q'), DeadLetter({ retry: ['1s'] })], handle)],
      });
      for (const number of range(120)) await client.publish('q', number);

      await world.until(() => expect(waits).toHaveLength(120), 20_000);
      expect(Math.min(...waits)).toBeGreaterThanOrEqual(1000);
    });

    if (world.version >= '4.3')
      test('of delayed-retry-type, browsing says that it has hidden letters, and later calls miss none', async () => {
        const letters = await withLettersUnder({ 'delayed-retry-type': 'all', 'delayed-retry-min': 3000 }, 12);
        const replaced = jest.replaceProperty(BROWSING, 'requeueWait', 50);
        world.onClose(() => replaced.restore());
        const other = (await world.start()).client.deadLetters('q');
        // A new arrival must not pass for those that are hidden.
        const filter = async ({ payload }) => (payload === 0 && (await world.send('q.dlq', '12')), false);
        await expect(letters.purge({ filter })).rejects.toThrow('delayed-retry-type');
        expect(await Promise.all([letters.count(), other.count()])).toEqual([13, 13]);
      });

    test('of delivery-limit, looking destroys and hides nothing', async () => {
      await setPolicy({ 'delivery-limit': 1 }, '\\.dlq$');
      const { letters } = await withDeadLetters(12);
      await world.expectDepth('q.dlq', 12);

      for (let round = 0; round < 4; round++) {
        expect((await letters.peek(5)).map(({ payload }) => payload)).toEqual(range(5));
        expect(await letters.replay({ dryRun: true, filter: ({ payload }) => payload > 9 })).toBe(2);
        await world.expectDepth('q.dlq', 12);
      }
      expect(await letters.replay()).toBe(12);
    });

    /** Letters that were there before the policy was. */
    async function withLettersUnder(policy: object, count: number) {
      const { client } = await world.start({ options: { queues: ['q'] } });
      await Promise.all(range(count).map((number) => client.publish('q.dlq', number)));
      await setPolicy(policy);
      return client.deadLetters<number>('q');
    }

    async function payloadsOf(letters: DeadLetters<number>) {
      return (await letters.peek(Infinity)).map(({ payload }) => payload);
    }

    test.each([
      [12, { 'max-length': 10 }],
      [1500, { 'max-length': 10 }],
      [1500, { 'max-length': 1000 }],
      [1500, { 'max-length-bytes': 100 }],
    ])('of delivery-limit, looking at %i letters over a %j keeps them all, in order', async (count, limit) => {
      const letters = await withLettersUnder({ ...limit, 'delivery-limit': 1 }, count);
      for (let round = 0; round < 3; round++) {
        expect((await letters.peek(2)).map(({ payload }) => payload)).toEqual([0, 1]);
        expect(await letters.count()).toBe(count);
      }
      expect(await letters.purge({ filter: ({ payload }) => payload === 0 })).toBe(1);
      expect(await payloadsOf(letters)).toEqual(range(count).slice(1));
    });

    test('of delivery-limit and max-length, looking loses nothing while further letters press in', async () => {
      await setPolicy({ 'max-length': 10, 'delivery-limit': 1 }, '\\.dlq$');
      const { letters } = await withDeadLetters(60);
      await world.until(async () => (await letters.peek(3)).length > 0 && (await letters.count()) >= 11);
      for (let round = 0; round < 10; round++) await letters.peek(3);

      const seen: number[] = [];
      await world.until(async () => {
        await letters.purge({ filter: ({ payload }) => seen.push(payload) > 0 });
        return seen.length >= 60;
      }, 25_000);
      expect(seen.sort((a, b) => a - b)).toEqual(range(60));
    });

    test('that drops at the first requeue, a glance at a long queue keeps every letter', async () => {
      const letters = await withLettersUnder({ 'delivery-limit': 0 }, 10_001);
      expect(await letters.peek(1)).toMatchObject([{ payload: 0 }]);
      await world.expectDepth('q.dlq', 10_001);
    }, 60_000);

    // From 4.3, nothing is copied, so nothing waits for room.
    if (world.version < '4.3')
      test('of max-length, a look that would have to hold too much says so, and the letters stay', async () => {
        const letters = await withLettersUnder({ 'max-length': 10, 'delivery-limit': 1 }, 100);
        const replaced = jest.replaceProperty(BROWSING, 'mostHeldBytes', 20_000);
        world.onClose(() => replaced.restore());
        // A queue that fits in memory is emptied first, and so has room for its copies.
        const small = jest.replaceProperty(BROWSING, 'sortBytes', 10_000);
        await expect(letters.peek().finally(() => small.restore())).rejects.toThrow('raise the length limit');
        expect(await letters.count()).toBe(100);
        // Where that return has counted, the next look cannot afford another.
        expect(await payloadsOf(letters)).toEqual(range(100));
      });

    test('of expires and message-ttl, the shields in the definitions keep delays and dead letters', async () => {
      const decorators = [QueueConsumer('q'), DeadLetter({ queue: 'failed (a+b)' })];
      const { client, server, close } = await world.start({ controllers: [controllerWith(decorators, () => fail())] });
      await client.publish('q', 'letter');
      await client.publish('q', 'delay', { delay: '1h' });
      await world.send('warren.parked', '1');
      await world.expectDepth('failed (a+b)', 1);
      const policies = shieldsOf(server.topology(), new GeneratedNames('warren'), new Set(['failed (a+b)']));
      await close();

      await importDefinitions(world.vhost, { policies });
      await setPolicy({ expires: 500, 'message-ttl': 100 });

      await world.until(async () => {
        await sleep(1000);
        return !(await world.exists('q'));
      }, 25_000);
      for (const queue of ['failed (a+b)', 'warren.parked', 'warren.v2.delay.3000000ms'])
        await world.expectDepth(queue, 1);
      expect([await world.exists('q.dlq'), await world.exists('warren.v2.due')]).toEqual([true, true]);
    });
  },
  onRabbit,
);
