// Ways in which one key could still hold up or disturb another.
import { expect, test } from '@jest/globals';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

function appsOn(world) {
  return {
    start: ({ partitions = 1, ...consumer }, handle, retry: string[] = [], options = {}) =>
      world.start({
        options,
        controllers: [
          controllerWith(
            [QueueConsumer({ queue: { name: 'q', partitions }, exchange: 'e', ...consumer }), DeadLetter({ retry })],
            handle,
          ),
        ],
      }),
    publish: (client, partitionKey, payloads: unknown[], options = {}) =>
      Promise.all(payloads.map((payload) => client.publish('k', payload, { exchange: 'e', partitionKey, ...options }))),
  };
}

describeOnBrokers('the look-ahead', (world) => {
  const { start, publish } = appsOn(world);

  test('reaches a small key behind a big one that runs many messages at once', async () => {
    let isReached = false;
    const handle = recorder((payload) => (payload === 'small' ? (isReached = true) : isReached || sleep(300)));
    const { client, server } = await start({ perKey: { concurrency: 50 } }, handle);
    await server.pause('q');
    await publish(client, 'big', range(1500));
    await publish(client, 'small', ['small']);
    await server.resume('q');

    await world.until(() => isReached);
    expect(handle.payloads().indexOf('small')).toBeLessThan(1000);
  });

  test('keeps the order of a key when its lock is deleted', async () => {
    let isDown = true;
    const handled: number[] = [];
    const handle = recorder((number, context) =>
      number === 'behind' ? undefined : isDown ? context.defer(200) : handled.push(number),
    );
    const { client } = await start({}, handle);
    await publish(client, 'a', range(300));
    await publish(client, 'b', ['behind']);
    await world.until(() => expect(handle.payloads()).toContain('behind'));

    await world.raw((channel) => channel.deleteQueue('warren.v2.lock.q.v1.part.0-of-1'));
    await world.until(() => expect(world.logger.text).toContain('ended the consumer'));
    await publish(client, 'b', ['behind']);
    await world.until(() => handle.payloads().filter((payload) => payload === 'behind').length === 2);
    isDown = false;

    await world.until(() => expect(handled).toEqual(range(300)));
  });
});

describeOnBrokers(
  'a key that waits',
  (world) => {
    const { start, publish } = appsOn(world);
    const attempts = (handle, key) =>
      handle.calls.filter(({ context }) => context.partitionKey === key).map(({ context }) => context.attempt);

    test('does not stop other partitions with its large bodies', async () => {
      const handle = recorder((payload) => payload !== 'small' && fail());
      const { client } = await start({ partitions: 2 }, handle, ['1h'], { limits: { consumerBytes: 100_000 } });
      await publish(client, 'k0', Array(20).fill('x'.repeat(9998)));
      await publish(client, 'k4', ['small']);
      await world.pass(1000);

      expect(attempts(handle, 'k4')).toEqual([1]);
    });

    test("does not pass its retry to another key's message of the same id", async () => {
      const handle = recorder((_payload, { partitionKey }) => partitionKey === 'dead' && fail());
      const { client, server } = await start({ perKey: { rateLimit: { max: 1, per: '1m' } } }, handle, ['12h']);
      await publish(client, 'healthy', [0, 1]);
      await publish(client, 'healthy', ['event'], { messageId: 'same' });
      await publish(client, 'dead', ['event'], { messageId: 'same' });
      await world.pass(1000);
      await server.pause('q');
      await server.resume('q');
      await world.pass(180_000);

      expect([attempts(handle, 'healthy'), attempts(handle, 'dead')]).toEqual([[1, 1, 1], [1]]);
    });

    test('loses no start of its rate limit when the prefetch grows', async () => {
      const handle = recorder();
      const { client, server } = await start({ perKey: { rateLimit: { max: 3, per: '1h' } } }, handle);
      await server.pause('q');
      await publish(client, 'a', range(1000));
      await server.resume('q');
      await world.pass(60_000);

      expect(handle.payloads()).toEqual([0, 1, 2]);
    });

    test('is requeued before the ack timeout, even if it was running when the time was checked', async () => {
      const work = () => new Promise<void>((resolve) => world.memory!.clock.setTimer(120_000, resolve));
      const handle = recorder((_payload, { attempt }) => (attempt === 2 ? work().then(fail) : fail()));
      const { client } = await start({ timeout: '10m' }, handle, ['14m', '1d']);
      await publish(client, 'a', [0]);
      await world.pass(3_600_000);

      expect(attempts(handle, 'a')).toEqual([1, 2]);
      expect(world.logger.text).not.toContain('ended the consumer');
    });

    test('keeps its retry through a deploy, although the record of it was deleted', async () => {
      const handle = recorder(() => fail());
      const first = await start({}, handle, ['1h']);
      await publish(first.client, 'a', [0]);
      await world.pass(1000);
      world.memory!.deleteQueue('warren.v2.waits.q');
      await first.close();
      await start({}, handle, ['1h']);
      await world.pass(3_500_000);
      expect(attempts(handle, 'a')).toEqual([1]);

      await world.pass(200_000);
      expect(attempts(handle, 'a')).toEqual([1, 2]);
    });
  },
  { only: (world) => !world.node },
);
