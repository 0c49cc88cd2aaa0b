import { expect, test } from '@jest/globals';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const SINGLE = { name: 'q', singleActiveConsumer: true };
const byLetter = { orderBy: (name: string) => name[0] };

describeOnBrokers('order', (world) => {
  const start = (options, handle, deadLetter = {}, module = {}) =>
    world.start({
      options: module,
      controllers: [controllerWith([QueueConsumer({ queue: 'q', ...options }), DeadLetter(deadLetter)], handle)],
    });
  const publishAll = (client, payloads: unknown[]) => Promise.all(payloads.map((each) => client.publish('q', each)));
  const runs = (handle) => handle.calls.map(({ payload, context }) => `${payload}#${context.attempt}`);

  test.each([undefined, 1])(
    'a retry keeps its place while other keys go on, and its key moves on once it is parked (concurrency %s)',
    async (concurrency) => {
      const handle = recorder((name) => name === 'a1' && fail());
      const { client, server } = await start({ ...byLetter, concurrency }, handle, { retry: [300, 0] });
      await server.pause('q');
      await publishAll(client, ['a1', 'a2', 'b1', 'b2']);
      await server.resume('q');

      await world.until(() => expect(runs(handle)).toEqual(['a1#1', 'b1#1', 'b2#1', 'a1#2', 'a1#3', 'a2#1']));
      expect((await client.deadLetters('q').peek()).map(({ deadLetter }) => deadLetter!.attempts)).toEqual([3]);
    },
  );

  test('keepOrder: false lets later ones pass', async () => {
    const handle = recorder((name, { attempt }) => name === 'a1' && attempt === 1 && fail());
    const { client } = await start(byLetter, handle, { retry: [200], keepOrder: false });
    await publishAll(client, ['a1', 'a2']);
    await world.until(() => expect(runs(handle)).toEqual(['a1#1', 'a2#1', 'a1#2']));
  });

  test('with concurrency: 1, keepOrder holds the whole queue, and the retry gets a fresh payload', async () => {
    const seen: string[] = [];
    const handle = (payload, { attempt }) => {
      seen.push(payload.name);
      payload.name = 'changed';
      if (seen.length === 1 && attempt === 1) fail();
    };
    const { client } = await start({ concurrency: 1 }, handle, { retry: [30], keepOrder: true });
    await publishAll(client, [{ name: 'a' }, { name: 'b' }]);
    await world.until(() => expect(seen).toEqual(['a', 'a', 'b']));
  });

  test('a retry in place keeps its attempt through a pause and a lost connection', async () => {
    const handle = recorder((name, { attempt }) => name === 'a1' && attempt < 3 && fail());
    const { client, server } = await start(byLetter, handle, { retry: [250, 250] });
    await publishAll(client, ['a1', 'a2']);
    await world.until(() => handle.calls.length === 1);
    await server.pause('q');
    await server.resume('q');
    await world.until(() => handle.calls.length === 2);
    world.dropConnections();

    await world.until(() => expect(runs(handle)).toEqual(['a1#1', 'a1#2', 'a1#3', 'a2#1']));
  });

  test.each([
    ['in its place', byLetter, ['a1#1', 'a1#1', 'a1#1', 'a2#1']],
    ['behind later ones', {}, ['a1#1', 'a2#1', 'a1#1', 'a1#1']],
  ])('defer comes back %s, and uses no attempt', async (_where, options, expected) => {
    let deferrals = 2;
    const handle = recorder((name, context) => name === 'a1' && deferrals-- > 0 && context.defer(150));
    const { client } = await start(options, handle);
    await publishAll(client, ['a1', 'a2']);
    await world.until(() => expect(runs(handle)).toEqual(expected));
  });

  test.each([
    ['a single active consumer', { queue: SINGLE, concurrency: 1, prefetch: 100 }],
    ['a single active consumer with one key', { queue: SINGLE, orderBy: () => 'hot' }],
    ['concurrency: 1', { concurrency: 1 }],
  ])('40 pauses of %s under load neither reorder nor dead-letter', async (_what, options) => {
    const finished: number[] = [];
    const { client, server } = await start(options, (number) => sleep(1).then(() => finished.push(number)));
    await publishAll(client, range(200));
    for (let pauses = 0; pauses < 40; pauses++) {
      await server.pause('q');
      await sleep(3);
      await server.resume('q');
      await sleep(pauses % 2);
    }

    await world.until(() => expect(finished).toEqual(range(200)));
    expect(await world.depth('q.dlq')).toBe(0);
  });

  test("a pause keeps the order with ack: 'manual', and waits for an ack that is on its way", async () => {
    const held = deferred();
    const handle = recorder((number, context) =>
      number === 0
        ? void held.promise.then(() => context.ack())
        : number === 1
          ? server.pause('q').then(() => context.ack())
          : context.ack(),
    );
    const { client, server } = await start({ concurrency: 1, ack: 'manual' }, handle);
    await server.pause('q');
    await publishAll(client, range(150));
    await server.resume('q');
    await world.until(() => handle.calls.length === 2);
    held.resolve();
    await world.expectDepth('q', 148);

    await server.resume('q');
    await world.until(() => expect(handle.payloads()).toEqual(range(150)));
  });

  test('restarts under load with concurrency: 1 do not reorder', async () => {
    const finished: number[] = [];
    const handle = async (number) => finished.push(number);
    const { client } = await world.start({ options: { queues: ['q'] }, transport: false });
    await publishAll(client, range(1500));
    for (let restarts = 0; restarts < 10; restarts++) {
      const { close } = await start({ concurrency: 1 }, handle);
      await sleep(restarts);
      await close();
    }
    await start({ concurrency: 1 }, handle);

    await world.until(() => expect(finished).toEqual(range(1500)));
  });

  test.each([
    ['ends while a handler runs', (pause, resume, finish) => pause().then(resume).then(finish)],
    ['begins as a handler ends', (pause, resume, finish) => Promise.all([pause(), finish()]).then(resume)],
    ['begins as a slow handler ends', (pause, resume, finish) => sleep(80).then(finish).then(pause).then(resume)],
  ])('a pause that %s does not reorder what another instance returned', async (_when, steps) => {
    const first = await start({ concurrency: 1, prefetch: 10 }, () => deferred().promise, {}, { drainTimeout: 10 });
    await publishAll(first.client, range(5));
    await world.expectDepth('q', 0);
    await first.close();
    const held = deferred();
    const handle = recorder((number) => number === 0 && held.promise);
    const { server } = await start({ concurrency: 1 }, handle);
    await world.until(() => expect(handle.payloads()).toEqual([0]));

    await steps(
      () => server.pause('q'),
      () => server.resume('q'),
      () => held.resolve(),
    );

    await world.until(() => expect(handle.calls).toHaveLength(5));
    expect(handle.payloads()).toEqual(range(5));
  });

  test.each([10, 50])('batches of %i do not reorder what another instance returned', async (size) => {
    const first = await start({ concurrency: 1, prefetch: 200 }, () => deferred().promise, {}, { drainTimeout: 10 });
    await publishAll(first.client, range(200));
    await world.expectDepth('q', 0);
    await first.close();
    await world.expectDepth('q', 200);
    const handle = recorder();
    await start({ concurrency: 1, batch: { size, wait: 200 } }, handle);

    await world.until(() => expect(handle.payloads().flat()).toHaveLength(200));
    expect(handle.payloads().flat()).toEqual(range(200));
  });

  test('a handler that outlasts drainTimeout goes back ahead of the prefetched ones', async () => {
    const options = { queue: SINGLE, concurrency: 1, prefetch: 10 };
    const stuck = recorder(() => deferred().promise);
    const next = recorder();
    const first = await start(options, stuck, {}, { drainTimeout: 50 });
    const { client } = await start(options, next);
    await publishAll(client, [1, 2, 3]);
    await world.expectDepth('q', 0);

    await first.close();
    await world.until(() => expect(next.payloads()).toEqual([1, 2, 3]));
  });
});

describeOnBrokers(
  'order at start-up',
  (world) => {
    const on = (options) => QueueConsumer({ queue: 'q', exchange: 'e', ...options });

    test.each([
      [
        /cancelled shares "q" with .*created.*Give both an orderBy/,
        { created: [on({ routingKey: 'a', ...byLetter })], cancelled: [on({ routingKey: 'b' })] },
      ],
      [/keepOrder needs an order/, { none: [[on({}), DeadLetter({ keepOrder: true })]] }],
    ])('refuses %s', async (message, methods) => {
      await expect(world.start({ controllers: [controllerOf(methods as never)] })).rejects.toThrow(message);
    });
  },
  { only: (world) => !world.node },
);
