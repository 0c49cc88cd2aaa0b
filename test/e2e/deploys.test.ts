import { expect, jest, test } from '@jest/globals';
import { QueueConsumer, RpcHandler, UnroutableError } from 'nestjs-warren';
import { Consumer } from '../../lib/consuming/consumer.js';
import { UNCLAIMED } from '../../lib/util/tuning/consuming.js';
import { controllerOf, range, recorder } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('two versions on one queue', (world) => {
  const version = (decorator, handlers, options = {}) =>
    world.start({
      options,
      controllers: [
        controllerOf(
          Object.fromEntries(
            Object.entries(handlers).map(([routingKey, handle]) => [
              routingKey,
              [decorator({ queue: 'q', exchange: 'e', routingKey }), handle],
            ]),
          ) as never,
        ),
      ],
    });
  const sorted = (numbers: number[]) => numbers.sort((a, b) => a - b);

  test('each event of a new binding reaches the version that has its method, as it was published', async () => {
    const added = recorder();
    await version(QueueConsumer, { old: recorder() });
    const { client } = await version(QueueConsumer, { old: recorder(), added });

    await Promise.all(range(20).map((index) => client.publish('added', index, { exchange: 'e', headers: { index } })));

    await world.until(() => expect(sorted(added.payloads())).toEqual(range(20)));
    for (const { payload, context } of added.calls)
      expect(context).toMatchObject({ exchange: 'e', routingKey: 'added', attempt: 1, headers: { index: payload } });
    expect(await world.depth('q.dlq')).toBe(0);
  });

  test.each([{ singleActiveConsumer: true }, { partitions: 4 }])(
    'with %j, an instance that lacks a method makes way for one that has it',
    async (options) => {
      const decorator = (own) => QueueConsumer({ ...own, queue: { name: 'q', ...options } });
      const handle = recorder();
      await version(decorator, { old: handle });
      await version(decorator, { old: handle });
      const { client } = await version(decorator, { old: handle, added: handle });

      for (const index of range(24))
        await client.publish(index % 3 === 1 ? 'added' : 'old', index, { exchange: 'e', partitionKey: index % 8 });

      await world.until(() => expect(sorted(handle.payloads())).toEqual(range(24)));
      for (const key of range(8)) {
        const isOfKey = (index: number) => index % 8 === key;
        expect(handle.payloads().filter(isOfKey)).toEqual(range(24).filter(isOfKey));
      }
    },
  );

  test('an instance makes way again at once, when its last time has helped', async () => {
    const decorator = (own) => QueueConsumer({ ...own, queue: { name: 'q', partitions: 1 } });
    const handle = recorder();
    const { client } = await version(decorator, { old: handle });

    for (const index of range(2)) {
      const newer = await version(decorator, { old: handle, added: handle });
      await client.publish('added', index, { exchange: 'e', partitionKey: 'k' });
      await world.until(() => expect(handle.payloads()).toEqual(range(index + 1)));
      await newer.close();
    }
  });

  test('a partition makes way for an instance that starts while it holds such an event', async () => {
    const decorator = (own) => QueueConsumer({ ...own, queue: { name: 'q', partitions: 2 } });
    const handle = recorder();
    if (!world.memory) {
      const replaced = jest.replaceProperty(UNCLAIMED, 'handoverInterval', 1500 as never);
      world.onClose(() => replaced.restore());
    }
    await (await version(decorator, { added: handle })).close();
    const { client } = await version(decorator, { old: handle });
    await client.publish('added', 1, { exchange: 'e', partitionKey: 'k' });
    await client.publish('old', 2, { exchange: 'e', partitionKey: 'k' });
    await world.until(() => expect(world.logger.problems).toEqual([expect.stringContaining('No method')]));

    await version(decorator, { old: handle, added: handle });
    await world.pass(world.memory ? 30_000 : 0);

    await world.until(() => expect(handle.payloads()).toEqual([1, 2]));
  });

  if (!world.node) {
    test('an instance whose event comes back makes way again soon, and then ever more rarely', async () => {
      const decorator = (own) => QueueConsumer({ ...own, queue: { name: 'q', partitions: 1 } });
      const handOver = jest.spyOn(Consumer.prototype, 'handOver');
      world.onClose(() => handOver.mockRestore());
      const handle = recorder();
      await (await version(decorator, { added: handle })).close();
      const { client } = await version(decorator, { old: handle });
      await client.publish('added', 1, { exchange: 'e', partitionKey: 'k' });

      // At once, and after 1, 3, 7, 15, 31, 61 and 91 seconds.
      await world.pass(20_000);
      expect(handOver.mock.calls.length).toBeGreaterThanOrEqual(5);
      await world.pass(75_000);
      expect(handOver).toHaveBeenCalledTimes(8);
    });
  }

  test('a partition that nobody claims an event of parks it alone, and goes on', async () => {
    const decorator = (own) => QueueConsumer({ ...own, queue: { name: 'q', partitions: 2, deliveryLimit: 4 } });
    const handle = recorder();
    await (await version(decorator, { removed: handle })).close();
    const { client } = await version(decorator, { kept: handle }, world.memory ? {} : { unclaimedTimeout: 300 });
    for (const [index, key] of ['removed', 'kept'].entries())
      await client.publish(key, index, { exchange: 'e', partitionKey: 'k' });

    await world.pass(world.memory ? 310_000 : 0);

    await world.until(() => expect(handle.payloads()).toEqual([1]));
    expect(await client.deadLetters('q').peek()).toMatchObject([{ payload: 0, deadLetter: { reason: 'rejected' } }]);
  });

  test('an event waits for a version that is not there yet', async () => {
    const added = recorder();
    const { client } = await version(QueueConsumer, { old: recorder() });
    await (await version(QueueConsumer, { added })).close();
    await client.publish('added', 1, { exchange: 'e' });
    await world.pass(world.memory ? 200_000 : 200);

    await version(QueueConsumer, { added });
    await world.pass(world.memory ? 100_000 : 0);
    await world.until(() => expect(added.payloads()).toEqual([1]));
  });

  test('the time in which nobody ran does not count against an event that is not yet claimed', async () => {
    const options = world.memory ? {} : { unclaimedTimeout: 2500 };
    const added = recorder();
    await (await version(QueueConsumer, { added })).close();
    const old = await version(QueueConsumer, { old: recorder() }, options);
    await old.client.publish('added', 1, { exchange: 'e' });
    await world.until(() => expect(world.logger.problems).toEqual([expect.stringContaining('No method')]));
    await world.pass(60);
    await old.close();
    await world.pass(world.memory ? 600_000 : 2600);

    await version(QueueConsumer, { old: recorder() }, options);
    await world.pass(100);
    await version(QueueConsumer, { added }, options);
    await world.pass(world.memory ? 60_000 : 0);
    await world.until(() => expect(added.payloads()).toEqual([1]));
  });

  test('an event that nobody claims is parked in the end, with the reason', async () => {
    await (await version(QueueConsumer, { removed: recorder() })).close();
    const { client } = await version(
      QueueConsumer,
      { kept: recorder() },
      world.memory ? {} : { unclaimedTimeout: 300 },
    );
    await client.publish('removed', 1, { exchange: 'e' });
    if (world.memory) {
      await world.pass(295_000);
      expect(await world.depth('q.dlq')).toBe(0);
      await world.pass(10_000);
    }

    await world.expectDepth('q.dlq', 1);
    const [{ deadLetter }] = await client.deadLetters('q').peek();
    expect(deadLetter).toMatchObject({
      routingKey: 'removed',
      error: { message: expect.stringContaining('No method') },
    });
  });

  test('no call fails that one of them serves, and streams stay streams', async () => {
    await version(RpcHandler, { old: recorder() });
    const { client } = await version(RpcHandler, {
      added: (number) => -number - 1,
      listed: async function* () {
        yield* [1, 2];
      },
    });

    const replies = await Promise.all(range(20).map((index) => client.request('added', index, { exchange: 'e' })));
    expect(replies).toEqual(range(20).map((index) => -index - 1));
    for (let round = 0; round < 4; round++) {
      const items: unknown[] = [];
      for await (const item of client.stream('listed', 1, { exchange: 'e' })) items.push(item);
      expect(items).toEqual([1, 2]);
    }
  });

  test('a call that neither serves fails as unserved, before its deadline', async () => {
    await (await version(RpcHandler, { removed: recorder() })).close();
    await version(RpcHandler, { kept: recorder() });
    const { client } = await version(RpcHandler, { kept: recorder() });

    await expect(client.request('removed', 1, { exchange: 'e', timeout: 800 })).rejects.toThrow(UnroutableError);
  });

  test("a lone method with an exchange also takes what its queue's own bindings bring", async () => {
    const handle = recorder();
    const queue = { name: 'q', bindings: [{ exchange: 'other' }, { exchange: 'e', routingKey: 'extra' }] };
    const { client } = await world.start({
      controllers: [controllerOf({ only: [QueueConsumer({ queue, exchange: 'e', routingKey: 'own' }), handle] })],
    });
    await client.publish('any', 1, { exchange: 'other' });
    await client.publish('extra', 2, { exchange: 'e' });

    await world.until(() => expect(sorted(handle.payloads())).toEqual([1, 2]));
  });
});
