// Ways in which one key could still hold up or disturb another.
import { expect, test } from '@jest/globals';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, sleep } from '../support/waiting.js';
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

  test('grows while a handler runs, and neither waits for it nor runs it twice', async () => {
    const gate = deferred();
    const handle = recorder((payload) => payload === 0 && gate.promise);
    const { client, close } = await start({}, handle);
    await publish(client, 'slow', range(700));
    await publish(client, 'other', ['behind']);
    await world.until(() => expect(handle.payloads()).toEqual([0, 'behind']));
    expect(handle.calls[0].context.signal.aborted).toBe(false);

    gate.resolve();

    await world.until(() => expect(handle.payloads()).toEqual([0, 'behind', ...range(700).slice(1)]));
    await close();
    expect(await world.depth('q.v1.part.0-of-1')).toBe(0);
  });

  test('runs a message once although its handler has written into its bytes and headers', async () => {
    const gate = deferred();
    const handle = recorder((payload, { content, headers }) => {
      if (payload !== 'writes') return undefined;
      content.fill(0);
      headers.route.hops.push('here');
      headers.signature.fill(0);
      return gate.promise;
    });
    const { client, close } = await start({}, handle);
    await publish(client, 'a', ['writes'], { headers: { route: { hops: [] }, signature: Buffer.from('abc') } });
    await publish(client, 'a', range(300));
    await publish(client, 'b', ['behind']);
    await world.until(() => expect(handle.payloads()).toContain('behind'));

    gate.resolve();

    await world.until(() => expect(handle.payloads()).toContain(299));
    await close();
    expect(handle.payloads()).toEqual(['writes', 'behind', ...range(300)]);
    expect(await world.depth('q.v1.part.0-of-1')).toBe(0);
  });

  test('grows under a key that keeps settling, and runs each of its identical messages once', async () => {
    let count = 0;
    const handle = recorder((payload) => (payload === 'same' ? sleep(1).then(() => count++) : undefined));
    const { client, server, close } = await start({}, handle);
    await server.pause('q');
    await publish(client, 'busy', Array(1500).fill('same'), { messageId: 'same' });
    await publish(client, 'other', ['behind']);
    await server.resume('q');

    await world.until(() => expect(count).toBeGreaterThanOrEqual(1500), 25_000);
    await close();

    expect([count, handle.calls.length]).toEqual([1500, 1501]);
    expect(await world.depth('q.v1.part.0-of-1')).toBe(0);
  });

  test('keeps the order of a key when one of its waiting messages expires on the way', async () => {
    const gate = deferred();
    const handle = recorder((payload) => payload === 'first' && gate.promise);
    const { client } = await start({}, handle);
    await publish(client, 'a', ['first']);
    await publish(client, 'a', ['expires'], { ttl: 1000 });
    await sleep(1100);
    await publish(client, 'a', range(300));
    await publish(client, 'b', ['behind']);
    await world.until(() => expect(handle.payloads()).toContain('behind'));

    gate.resolve();

    await world.until(() => expect(handle.payloads()).toContain(299));
    expect(handle.payloads().filter((payload) => payload !== 'expires')).toEqual(['first', 'behind', ...range(300)]);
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

    test('is alone in waiting for its handler, which fails once it has outlasted the ack timeout', async () => {
      const handle = recorder((payload) => payload === 'hangs' && new Promise(() => undefined));
      const { client } = await start({ timeout: '2h' }, handle);
      await publish(client, 'a', ['hangs', 'next']);
      for (const minutes of [16, 4, 4]) {
        await world.pass(minutes * 60_000);
        await publish(client, 'b', [minutes]);
        await world.pass(100);
      }
      expect(handle.payloads()).toEqual(['hangs', 16, 4, 4]);

      await world.pass(25 * 60_000);

      expect(handle.payloads().slice(4)).toEqual(['next']);
      expect(world.logger.text).toContain("outlasted RabbitMQ's ack timeout");
      expect(world.logger.text).not.toContain('ended the consumer');
    });

    test('keeps its retry and its rate limit through a deploy during a memory alarm', async () => {
      const handle = recorder((_payload, { partitionKey }) => partitionKey === 'dead' && fail());
      const consumer = { perKey: { rateLimit: (key) => (key === 'limited' ? { max: 1, per: '1h' } : undefined) } };
      const first = await start(consumer, handle, ['1h']);
      await start(consumer, handle, ['1h']);
      await publish(first.client, 'dead', [0]);
      await publish(first.client, 'limited', [0, 1]);
      await world.pass(1000);
      world.memory!.block();
      await first.close();
      await world.pass(60_000);
      world.memory!.unblock();

      await world.pass(3_500_000);
      expect([attempts(handle, 'dead'), attempts(handle, 'limited')]).toEqual([[1], [1]]);
      await world.pass(100_000);
      expect([attempts(handle, 'dead'), attempts(handle, 'limited')]).toEqual([
        [1, 2],
        [1, 1],
      ]);
    });

    test('keeps its retry when another instance is reading the record of it during a memory alarm', async () => {
      const handle = recorder(() => fail());
      const first = await start({}, handle, ['1h']);
      await start({}, handle, ['1h']);
      await publish(first.client, 'dead', [0]);
      await world.pass(1000);
      world.memory!.block();
      await world.raw(async (otherReader) => {
        await otherReader.consume('warren.v2.waits.q', {}, () => undefined);
        await first.close();
        await world.pass(2000);
      });
      await world.pass(60_000);
      world.memory!.unblock();
      expect(attempts(handle, 'dead')).toEqual([1]);

      await world.pass(3_600_000);
      expect(attempts(handle, 'dead')).toEqual([1, 2]);
    });

    test('starts nothing during a memory alarm that its successor could not know of', async () => {
      const handle = recorder();
      const { client } = await start({ perKey: { rateLimit: { max: 1, per: '1m' } } }, handle);
      await publish(client, 'a', [0, 1]);
      await world.pass(1000);
      world.memory!.block();
      await world.pass(600_000);
      expect(handle.payloads()).toEqual([0]);

      world.memory!.unblock();
      await world.pass(2000);

      expect(handle.calls.map(({ context }) => context.attempt)).toEqual([1, 1]);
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
