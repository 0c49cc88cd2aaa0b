import { expect, test } from '@jest/globals';
import { DeadLetter, NonRetryableError, QueueConsumer, RabbitHealthIndicator } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

const sorted = (numbers: number[]) => [...numbers].sort((a, b) => a - b);
const publishAll = (client, payloads: unknown[]) => Promise.all(payloads.map((each) => client.publish('q', each)));
const starter =
  (world) =>
  (options, handle, deadLetter = {}, module = {}) =>
    world.start({
      options: module,
      controllers: [controllerWith([QueueConsumer({ queue: 'q', ...options }), DeadLetter(deadLetter)], handle)],
    });

/** The shortest time that `max + 1` starts took. */
const tightestWindow = (starts: number[], max: number) =>
  Math.min(...starts.slice(max).map((time, index) => time - starts[index]));

describeOnBrokers('a rate limit', (world) => {
  const start = starter(world);

  test('holds over all instances in any window, while they join and restart', async () => {
    const starts: number[] = [];
    const per = world.memory ? 60_000 : 1000;
    const receive = (_context, next) => (starts.push(world.now()), next());
    const join = () => start({ rateLimit: { max: 10, per } }, undefined, {}, { middleware: [{ receive }] });
    const first = await join();
    const { client } = await world.start({ transport: false });
    await publishAll(client, range(25));
    await join();
    await first.close();
    await join();
    await world.pass(world.memory ? 3 * per : 0);

    await world.until(() => expect(starts).toHaveLength(25));
    expect(tightestWindow(starts, 10)).toBeGreaterThanOrEqual(per);
  });

  test('outlives its queue and its connection', async () => {
    const handle = recorder();
    const { client, server } = await start({ rateLimit: { max: 50, per: 100 } }, handle);
    const { name } = server.topology().queues.find(({ name }) => name.includes('.rate.'))!;
    await world.raw((channel) => channel.deleteQueue(name));
    await publishAll(client, [0]);
    await world.pass(world.memory ? 2000 : 0);
    await world.until(() => expect(handle.payloads()).toEqual([0]));

    world.dropConnections();
    await publishAll(client, [1]);
    await world.until(() => expect(handle.payloads()).toContain(1));
  });
});

describeOnBrokers('a breaker', (world) => {
  const start = starter(world);
  const breaker = { failures: 3, coolDown: 100 };

  test.each([
    ['with no order', {}],
    ['one at a time', { concurrency: 1 }],
    ['with keys', { orderBy: (number) => number % 4 }],
  ])('an outage parks nothing and uses no attempt, %s', async (_how, options) => {
    let isDown = true;
    const handled: number[] = [];
    const handle = recorder((number) => (isDown ? fail() : handled.push(number)));
    const { app, client } = await start({ breaker, ...options }, handle, { retry: [10] });
    const states: string[] = [];
    client.on('breaker', (queue, state) => states.push(`${queue} ${state}`));
    const health = () => app.get(RabbitHealthIndicator).check().rabbitmq;
    await publishAll(client, range(12));
    await world.until(() => expect(health()).toMatchObject({ status: 'up', breakers: { q: 'open' } }));
    const before = handle.calls.length;
    await world.pass(450);
    await world.until(() => expect(handle.calls.length).toBeGreaterThanOrEqual(before + 2));

    isDown = false;
    await world.until(() => expect(sorted(handled)).toEqual(range(12)));
    expect(handle.calls.filter(({ context }) => context.attempt > 1)).toEqual([]);
    expect(await world.depth('q.dlq')).toBe(0);
    expect([states, health().breakers]).toEqual([['q open', 'q closed'], { q: 'closed' }]);
    expect(world.logger.text.match(/The breaker of "q" is \w+/g)).toHaveLength(2);
  });

  test.each([
    [1, {}],
    [3, {}],
    [1, { concurrency: 1 }],
    [1, { orderBy: (name) => name }],
  ])(
    'one bad message cannot keep it open, and is parked after its attempts (%s failures, %o)',
    async (failures, options) => {
      const handle = recorder((name) => name === 'bad' && fail());
      const { app, client } = await start({ breaker: { failures, coolDown: 50 }, ...options }, handle, { retry: [10] });
      await publishAll(client, ['bad', 'a', 'b']);

      await world.expectDepth('q.dlq', 1);
      expect((await client.deadLetters('q').peek())[0].deadLetter!.attempts).toBe(2);
      await world.until(() =>
        expect(
          handle
            .payloads()
            .filter((name) => name !== 'bad')
            .sort(),
        ).toEqual(['a', 'b']),
      );
      expect(app.get(RabbitHealthIndicator).check().rabbitmq.breakers).toEqual({ q: 'closed' });
    },
  );

  test('failures that are not retryable are parked, and do not open it', async () => {
    const { app, client } = await start({ breaker }, () => fail(new NonRetryableError('no')));
    await publishAll(client, range(5));
    await world.expectDepth('q.dlq', 5);
    expect(app.get(RabbitHealthIndicator).check().rabbitmq.breakers).toEqual({ q: 'closed' });
  });
});

describeOnBrokers(
  'over hours',
  (world) => {
    const start = starter(world);

    test.each([
      ['3.10', {}],
      ['4.3', { concurrency: 1 }],
      ['3.10', { queue: { name: 'q', singleActiveConsumer: true }, orderBy: (number) => number % 5 }],
    ] as const)('an outage trips no ack timeout or delivery limit on %s, with %o', async (version, options) => {
      const broker = new MemoryBroker({ version });
      let isDown = true;
      const handled: number[] = [];
      const handle = recorder((number) => (isDown ? fail() : handled.push(number)));
      const { client } = await start({ breaker: { failures: 5, coolDown: '30s' }, ...options }, handle, {}, { broker });
      await publishAll(client, range(150));
      await broker.advance('1h');
      const before = handle.calls.length;
      await broker.advance('10m');
      expect(handle.calls.length - before).toBeLessThanOrEqual(20);
      isDown = false;
      await broker.advance('1m');

      expect([sorted(handled), broker.messages('q.dlq')]).toEqual([range(150), []]);
      expect(world.logger.text).not.toContain('ended the consumer');
    });

    test.each([
      ['an open breaker', { breaker: { failures: 5, coolDown: '30s' } }],
      ['a slow rate limit', { rateLimit: { max: 10, per: '1h' } }],
    ])('partitions that gave their messages back for %s take them again, in order', async (_why, options) => {
      let isDown = 'breaker' in options;
      const handled: number[][] = range(8).map(() => []);
      const handle = (number) => (isDown ? fail() : handled[number % 8].push(number));
      const { client } = await start({ queue: { name: 'q', partitions: 4 }, ...options }, handle);
      await Promise.all(range(24).map((number) => client.publish('q', number, { partitionKey: number % 8 })));
      await world.memory!.advance('2h');
      isDown = false;
      await world.memory!.advance('30m');

      expect(handled).toEqual(range(8).map((key) => [key, key + 8, key + 16]));
    });

    test('a backlog of many hours behind a rate limit keeps each key in order', async () => {
      const handled: number[][] = range(8).map(() => []);
      const options = { queue: { name: 'q', partitions: 2 }, rateLimit: { max: 20, per: '1h' } };
      const { client } = await start(options, (number) => handled[number % 8].push(number));
      await Promise.all(range(160).map((number) => client.publish('q', number, { partitionKey: number % 8 })));
      await world.memory!.advance('9h');

      expect(handled).toEqual(range(8).map((key) => range(20).map((turn) => key + 8 * turn)));
    });

    test('an outage does not reorder a queue with concurrency: 1 and keepOrder', async () => {
      let isDown = true;
      const handled: number[] = [];
      const handle = (number) => (isDown && number >= 20 ? fail() : handled.push(number));
      const options = { concurrency: 1, breaker: { failures: 5, coolDown: '30s' } };
      const { client } = await start(options, handle, { keepOrder: true });
      await publishAll(client, range(40));
      await world.memory!.advance('1h');
      isDown = false;
      await world.memory!.advance('1m');

      expect(handled).toEqual(range(40));
    });

    test.each([{}, { concurrency: 1 }, { orderBy: (number) => number }])(
      'one success in the middle of an outage does not turn the backlog into bad messages, with %o',
      async (options) => {
        let successes = 0;
        const handled: number[] = [];
        const handle = (number) => (successes-- > 0 ? handled.push(number) : fail());
        const breaker = { failures: 5, coolDown: '30s' };
        const { client } = await start({ breaker, ...options }, handle, { retry: ['1s', '1m'] });
        await publishAll(client, range(12));
        await world.memory!.advance('10m');
        successes = 1;
        await world.memory!.advance('10m');
        successes = Infinity;
        await world.memory!.advance('2m');

        expect([sorted(handled), world.memory!.messages('q.dlq')]).toEqual([range(12), []]);
      },
    );

    test('a provider that comes back for one call at a time dead-letters nothing, even with no retries', async () => {
      let successes = 0;
      const handled: number[] = [];
      const handle = (number) => (successes-- > 0 ? handled.push(number) : fail());
      const { client } = await start({ breaker: { failures: 5, coolDown: '30s' } }, handle);
      await publishAll(client, range(50));
      for (let flaps = 0; flaps < 5; flaps++) {
        await world.memory!.advance('2m');
        successes = 1;
      }
      successes = Infinity;
      await world.memory!.advance('2m');

      expect([sorted(handled), world.memory!.messages('q.dlq')]).toEqual([range(50), []]);
    });

    test('several bad messages among good ones are all parked', async () => {
      const handle = recorder((number) => number < 3 && fail());
      const { client } = await start({ breaker: { failures: 2, coolDown: '30s' } }, handle, { retry: ['1s'] });
      for (const number of range(20)) {
        await publishAll(client, [number]);
        await world.memory!.advance('3m');
      }

      expect(sorted(world.memory!.messages<number>('q.dlq').map(({ payload }) => payload))).toEqual(range(3));
      expect(new Set(handle.payloads()).size).toBe(20);
    });

    test.each([
      [20, 10_000],
      [1, 60_000],
      [2, 1_200_000],
    ])('three instances with a backlog reach 90%% of %s in %s ms, and never more', async (max, per) => {
      const starts: number[] = [];
      const options = { rateLimit: { max, per } };
      const { client } = await start(options, () => starts.push(world.now()));
      for (let joined = 0; joined < 2; joined++) await start(options, () => starts.push(world.now()));
      await publishAll(client, range(max * 12));
      await world.pass(per * 10);

      expect(starts.length).toBeGreaterThanOrEqual(max * 9);
      expect(tightestWindow(starts, max)).toBeGreaterThanOrEqual(per);
      expect([world.memory!.messages('q.dlq'), world.logger.problems]).toEqual([[], []]);
      expect(world.memory!.published()).toHaveLength(max * 12);
    });

    test('a message that is deferred in its place for hours keeps it', async () => {
      const handle = recorder((_name, context) => handle.calls.length === 1 && context.defer('2h'));
      const { client } = await start({ orderBy: () => 'key' }, handle);
      await publishAll(client, ['a', 'b']);
      await world.pass(7_100_000);
      expect(handle.payloads()).toEqual(['a']);
      await world.pass(101_000);
      expect([handle.payloads(), world.logger.problems]).toEqual([['a', 'a', 'b'], []]);
    });
  },
  { only: (world) => !world.node },
);
