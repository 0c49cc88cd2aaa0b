import { crc32 } from 'node:zlib';
import { expect, test } from '@jest/globals';
import { ConfigurationError, DeadLetter, QueueConsumer, RpcHandler, TopologyError } from 'nestjs-warren';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { failureOf } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

/** Classic queues are quicker to make, and route alike. */
const queueOf = (partitions: number, options = {}) => ({ name: 'q', partitions, type: 'classic' as const, ...options });
const bindings = [{ exchange: 'e' }];
const partition = (index: number, count: number) => `q.v1.part.${index}-of-${count}`;
const keys = range(12).map((number) => `key-${number}`);

/** The payloads of each key, in the order in which they were handled. */
function byKey(handle) {
  const seen = {};
  for (const { payload, context } of handle.calls) (seen[context.partitionKey] ??= []).push(payload);
  return seen;
}

describeOnBrokers('a queue with partitions', (world) => {
  const consuming = (queue, handle, ...decorators) =>
    world.start({ controllers: [controllerWith([QueueConsumer({ queue, exchange: 'e' }), ...decorators], handle)] });

  test('routes by the documented hash, whatever the publisher knows of it', async () => {
    await world.start({ options: { queues: [queueOf(6, { bindings })] } });
    const { client } = await world.start();

    for (const key of [...keys, 'é😀', 7]) await client.publish('k', key, { exchange: 'e', partitionKey: key });

    for (const index of range(6)) {
      const expected = [...keys, 'é😀', 7].filter((key) => crc32(String(key)) % 6 === index);
      await world.expectDepth(partition(index, 6), expected.length);
      expect((await world.take(partition(index, 6), expected.length)).map(({ json }) => json)).toEqual(expected);
    }
  });

  test.each([
    ['through an exchange', (client, key, number) => client.publish('k', number, { exchange: 'e', partitionKey: key })],
    ['to its one name', (client, key, number) => client.publish('q', number, { partitionKey: key })],
  ])('handles each key in order when it is published %s', async (_way, publish) => {
    const handle = recorder((number) => new Promise((resolve) => setTimeout(resolve, number % 3)));
    const { client } = await consuming(queueOf(5), handle);

    await Promise.all(range(10).flatMap((number) => keys.map((key) => publish(client, key, number))));

    await world.until(() => expect(byKey(handle)).toEqual(Object.fromEntries(keys.map((key) => [key, range(10)]))));
    expect(new Set(handle.calls.map(({ context }) => context.queue))).toEqual(new Set(['q']));
  });

  test("takes a foreign producer's key to the same partition, and a message with none to the first, as they were sent", async () => {
    const handle = recorder();
    const { client, server } = await consuming(queueOf(4), handle);
    await server.pause('q');
    const index = Math.floor(crc32('b') / 6) % 4;

    await client.publish('own', 1, { exchange: 'e', partitionKey: 'b' });
    await world.send('foreign', '2', { headers: { 'warren-partition-key': 'b' }, expiration: '60000' }, 'e');
    await client.publish('bare', 3, { exchange: 'e' });
    expect(index).not.toBe(0);
    await world.expectDepth(partition(index, 4), 2);
    await world.expectDepth(partition(0, 4), 1);
    await server.resume('q');

    await world.until(() => expect(handle.calls).toHaveLength(3));
    const seen = handle.calls.map(({ payload, context }) => [
      payload,
      context.exchange,
      context.routingKey,
      context.attempt,
    ]);
    expect(seen.sort()).toEqual([
      [1, 'e', 'own', 1],
      [2, 'e', 'foreign', 1],
      [3, 'e', 'bare', 1],
    ]);
    expect(handle.calls.find(({ payload }) => payload === 2)!.context.properties.expiration).toBe('60000');
  });

  test.each([42, Buffer.from('42')])("reads a foreign producer's key %p as text", async (key) => {
    const handle = recorder();
    const { server } = await consuming(queueOf(6), handle);
    await server.pause('q');
    const index = crc32('42') % 6;

    await world.send('foreign', '1', { headers: { 'warren-partition-key': key } }, 'e');
    expect(index).not.toBe(0);
    await world.expectDepth(partition(index, 6), 1);
    await server.resume('q');

    await world.until(() => expect(byKey(handle)).toEqual({ 42: [1] }));
  });

  test('lets nothing that is moved on overtake a message that a full partition refused', async () => {
    const handle = recorder();
    const { client, server } = await consuming(queueOf(1, { maxLength: 2 }), handle);
    await server.pause('q');
    for (const number of range(5)) await world.until(() => client.publish('q', number, { partitionKey: 'a' }));
    await world.until(() => expect(world.logger.text).toContain('A message stays in "q"'));

    await server.resume('q');
    await client.publish('q', 5, { partitionKey: 'a' });

    await world.until(() => expect(handle.payloads()).toEqual(range(6)));
  });

  test('gives each of its methods its own routing keys, also for a delayed message', async () => {
    const [made, paid] = [recorder(), recorder()];
    const on = (routingKey: string) => QueueConsumer({ queue: queueOf(2), exchange: 'e', routingKey });
    const { client } = await world.start({
      controllers: [controllerOf({ made: [on('*.made'), made], paid: [on('*.paid'), paid] })],
    });

    await client.publish('order.made', 1, { exchange: 'e', partitionKey: 'a' });
    await client.publish('order.paid', 2, { exchange: 'e', partitionKey: 'a', delay: 20 });
    await expect(client.publish('order.lost', 3, { exchange: 'e', partitionKey: 'a' })).rejects.toThrow('No queue');
    await world.pass(20);

    await world.until(() => expect([byKey(made), byKey(paid)]).toEqual([{ a: [1] }, { a: [2] }]));
  });

  test('keeps its dead letters under the one name, and replays them with their key', async () => {
    let isBroken = true;
    const handle = recorder(() => isBroken && fail());
    const { client, server } = await consuming(queueOf(3), handle, DeadLetter({ retry: [10], keepOrder: false }));
    await client.publish('k', 'failed', { exchange: 'e', partitionKey: 'a' });
    await world.until(() => expect(handle.calls).not.toHaveLength(0));
    await world.pass(10);
    await world.expectDepth('q.dlq', 1);
    await server.pause('q');
    await client.publish('k', 'expired', { exchange: 'e', partitionKey: 'b', ttl: 0 });
    await world.expectDepth('q.dlq', 2);

    const letters = await client.deadLetters('q').peek();
    expect(letters.map(({ deadLetter }) => [deadLetter!.queue, deadLetter!.routingKey])).toEqual(
      Array(2).fill(['q', 'k']),
    );
    isBroken = false;
    await server.resume('q');
    expect(await client.deadLetters('q').replay()).toBe(2);

    await world.until(() => expect(byKey(handle)).toEqual({ a: ['failed', 'failed', 'failed'], b: ['expired'] }));
  });

  test.each([[[]], [['q']], [[{ name: 'q', partitions: 3 }]]])(
    'is counted and pulled by one name, by an application with %j',
    async (queues) => {
      const owner = await world.start({ options: { queues: [{ name: 'q', partitions: 3, bindings }] } });
      for (const key of keys) await owner.client.publish('k', key, { exchange: 'e', partitionKey: key });
      await owner.client.publish('q', 'by name');
      const { client } = await world.start({ options: { queues } });

      await world.until(async () => expect(await client.stats('q')).toEqual({ messages: 13, consumers: 0 }));
      const pulled: unknown[] = [];
      for (let message; (message = await client.pull('q'));) {
        pulled.push([message.queue, message.payload]);
        await (message.payload === keys[0] ? message.reject() : message.ack());
      }

      expect(pulled.sort()).toEqual([...keys, 'by name'].map((payload) => ['q', payload]).sort());
      await world.expectDepth('q.dlq', 1);
    },
  );

  test.each([
    [2, 3, /"q" exists with 2 partitions, but the options ask for 3.*replaces: "q"/],
    [undefined, 2, /"q" exists with no partitions, but the options ask for 2/],
    [2, undefined, /"q" exists with 2 partitions, but the options ask for none/],
  ])('that changes from %s to %s is refused before anything is bound', async (before, after, expected) => {
    const { client } = await world.start({ options: { queues: [{ name: 'q', partitions: before, bindings }] } });

    const error = await failureOf(consuming({ name: 'q', partitions: after }, recorder()));

    expect(error).toBeInstanceOf(TopologyError);
    expect(error.message).toMatch(expected);
    await client.publish('k', 1, { exchange: 'e', partitionKey: 'a' });
    await world.until(async () => expect((await client.stats('q')).messages).toBe(1));
    expect(await world.exists(partition(0, after ?? 1))).toBe(false);
  });

  test('is refused to a consumer that gives its name alone', async () => {
    await world.start({ options: { queues: [queueOf(2)] } });

    await expect(world.start({ controllers: [controllerWith(QueueConsumer('q'))] })).rejects.toThrow('2 partitions');
  });

  /** Sends one message for each of 64 keys at a time, and tells how many partitions each handler had in that round. */
  function roundsTo(client, handlers) {
    let round = 0;
    return async () => {
      round++;
      await Promise.all(range(64).map((key) => client.publish('k', round, { exchange: 'e', partitionKey: key })));
      const callsOf = ({ calls }) => calls.filter(({ payload }) => payload === round);
      await world.until(() => handlers.flatMap(callsOf).length >= 64);
      const partitionOf = ({ context }) => crc32(context.partitionKey) % 6;
      return handlers.map((handle) => new Set(callsOf(handle).map(partitionOf)).size);
    };
  }

  test.each(['quorum', 'classic'])(
    'of type %s spreads evenly over its instances, in order, and is taken over when one pauses or goes',
    async (type) => {
      const all = recorder();
      const handlers = range(3).map(() => recorder(all));
      const apps = [];
      for (const handle of handlers) apps.push(await consuming(queueOf(6, { type }), handle));
      const nextRound = roundsTo(apps[2].client, handlers);
      const settlesAt = (shares) => world.until(async () => expect(await nextRound()).toEqual(shares));

      await settlesAt([2, 2, 2]);
      await apps[0].server.pause('q');
      await settlesAt([0, 3, 3]);
      await apps[0].server.resume('q');
      await apps[1].close();
      await settlesAt([3, 0, 3]);

      for (const rounds of Object.values<number[]>(byKey(all)))
        expect(rounds).toEqual(rounds.map((_, index) => index + 1));
    },
  );

  test('keeps a partition whose retry waits in its place, and hands over another', async () => {
    const handlers = [recorder((payload) => payload === 0 && fail()), recorder()];
    const retry = DeadLetter({ retry: ['5m'] });
    const { client } = await consuming(queueOf(6), handlers[0], retry);
    const failing = range(100).find((key) => key >= 64 && crc32(String(key)) % 6 === 0);
    await client.publish('k', 0, { exchange: 'e', partitionKey: failing });
    await world.until(() => handlers[0].calls.length === 1);
    await consuming(queueOf(6), handlers[1], retry);
    const nextRound = roundsTo(client, handlers);

    await world.until(async () => expect(await nextRound()).toEqual([3, 3]));
    expect(handlers.flatMap((handle) => handle.payloads()).filter((payload) => payload === 0)).toEqual([0]);
  });

  test('goes on after an instance has ended, with messages unacked, just as another joined', async () => {
    const queue = { name: 'q', partitions: 8 };
    const stuck = recorder(() => new Promise(() => undefined));
    const first = await world.start({
      options: { drainTimeout: 1 },
      controllers: [controllerWith(QueueConsumer({ queue, exchange: 'e' }), stuck)],
    });
    await Promise.all(range(64).map((key) => first.client.publish('k', 0, { exchange: 'e', partitionKey: key })));
    await world.until(() => stuck.calls.length === 64);
    const second = await consuming(queue, recorder());
    await first.close();
    await second.close();

    const handle = recorder();
    const { client } = await world.start({ transport: false });
    await Promise.all(range(64).map((key) => client.publish('k', 1, { exchange: 'e', partitionKey: key })));
    await consuming(queue, handle);
    await world.until(() => expect(handle.payloads().filter((payload) => payload === 1)).toHaveLength(64));
  });
});

describeOnBrokers(
  'partitions that cannot work',
  (world) => {
    test.each([
      [QueueConsumer({ queue: queueOf(0) }), 'partitions must be a whole number from 1 to 256'],
      [QueueConsumer({ queue: queueOf(2, { exclusive: true }) }), 'cannot have exclusive'],
      [QueueConsumer({ queue: queueOf(2, { maxPriority: 3 }) }), 'overtake'],
      [QueueConsumer({ queue: queueOf(2, { name: 'q'.repeat(245) }) }), 'The name of its partitions'],
      [QueueConsumer({ queue: queueOf(2), consumerPriority: 1 }), 'consumerPriority can stall'],
      [QueueConsumer({ queue: { name: 'q', singleActiveConsumer: true }, consumerPriority: 1 }), 'can stall'],
      [RpcHandler({ queue: queueOf(2) }), 'Only a queue of events'],
    ])('are refused at start-up: %#', async (decorator, expected) => {
      const error = await failureOf((async () => world.start({ controllers: [controllerWith(decorator)] }))());

      expect(error).toBeInstanceOf(ConfigurationError);
      expect(error.message).toContain(expected);
    });
  },
  { only: (world) => !world.node },
);
