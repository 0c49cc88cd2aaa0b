import { once } from 'node:events';
import { gzipSync } from 'node:zlib';
import { expect, test } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import { NEVER } from 'rxjs';
import { DeadLetter, QueueConsumer, RabbitHealthIndicator } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const MINUTE = 60_000;

function appsOn(world) {
  return {
    start: (options, handle, decorators: MethodDecorator[] = [], module = {}) =>
      world.start({
        options: module,
        controllers: [controllerWith([QueueConsumer({ queue: 'q', ...options }), ...decorators], handle)],
      }),
    publishAll: (client, payloads: unknown[]) => Promise.all(payloads.map((payload) => client.publish('q', payload))),
  };
}

describeOnBrokers('what a consumer takes', (world) => {
  const { start, publishAll } = appsOn(world);

  test('a slow handler leaves the backlog to other instances', async () => {
    const gate = deferred();
    const other = recorder();
    const { client } = await start({ concurrency: 1 }, () => gate.promise);
    await publishAll(client, range(30));
    await world.expectDepth('q', 29);

    await start({ concurrency: 1 }, other);
    await world.until(() => expect(other.payloads()).toEqual(range(30).slice(1)));
    gate.resolve();
  });

  test.each([
    ['succeeds', {}, [], () => undefined],
    ['succeeds as a single active consumer', { singleActiveConsumer: true }, [], () => undefined],
    ['has its messages parked', {}, [], fail],
    ['has its messages retried', {}, [DeadLetter({ retry: ['1h'] })], fail],
  ])('a fast one that %s gets its full prefetch, in order and once', async (_, queue, decorators, work) => {
    const gate = deferred();
    const handle = recorder((number) => (number === 150 ? gate.promise : number < 150 && work()));
    const { client, server } = await start({ queue: { name: 'q', ...queue }, concurrency: 1 }, handle, decorators);
    await server.pause('q');
    await publishAll(client, range(300));
    await server.resume('q');

    await world.until(async () => expect(await world.depth('q')).toBeLessThan(120));
    gate.resolve();
    await world.until(() => expect(handle.payloads()).toEqual(range(300)));
  });

  test('one that turns slow gives back what it had prefetched', async () => {
    const gate = deferred();
    const handle = recorder((number) => number >= 40 && gate.promise);
    const { client, server } = await start({ concurrency: 2 }, handle);
    await server.pause('q');
    await publishAll(client, range(100));
    await server.resume('q');
    await world.until(() => handle.calls.length === 42);

    await world.until(async () => expect(await world.depth('q')).toBeGreaterThanOrEqual(56));
    gate.resolve();
    await world.until(() => expect(handle.payloads().sort((a, b) => a - b)).toEqual(range(100)));
  });

  test('bodies are decoded within a budget in bytes, and what is far past it goes back', async () => {
    const gates = range(40).map(() => deferred());
    const handle = recorder(({ index }) => gates[index].promise);
    const { client } = await start({}, handle, [], { limits: { consumerBytes: 35_000 } });
    await publishAll(
      client,
      range(40).map((index) => ({ index, text: 'x'.repeat(10_000) })),
    );

    await world.until(async () => expect(await world.depth('q')).toBeGreaterThanOrEqual(30));
    expect(handle.calls).toHaveLength(3);
    for (const gate of gates) gate.resolve();
    await world.until(() => expect(new Set(handle.payloads().map(({ index }) => index)).size).toBe(40));
    expect(handle.calls).toHaveLength(40);
  });

  test('failed messages count against that budget until they are parked', async () => {
    await world.declareQueue('full', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
    const handle = recorder(() => fail());
    const { client } = await start({}, handle, [DeadLetter({ queue: 'full' })], { limits: { consumerBytes: 35_000 } });

    for (const index of range(40)) await client.publish('q', { index, text: 'x'.repeat(10_000) });

    await world.until(async () => expect(await world.depth('q')).toBeGreaterThanOrEqual(30));
    expect(handle.calls).toHaveLength(3);
  });

  test('health is down while messages that cannot be parked keep it from taking any, and no sooner', async () => {
    await world.declareQueue('full', { 'x-max-length': 1, 'x-overflow': 'reject-publish' });
    await world.send('full', '0');
    const handle = recorder((payload) => payload === 'bad' && fail());
    const { app, client } = await start({ prefetch: 2 }, handle, [DeadLetter({ queue: 'full' })]);
    const health = () => app.get(RabbitHealthIndicator).check().rabbitmq;
    await client.publish('q', 'bad');
    await world.until(() => expect(world.logger.problems).toContainEqual(expect.stringContaining('stays in "q"')));
    expect(health().status).toBe('up');

    await publishAll(client, ['bad', 'good']);
    await world.until(() =>
      expect(health()).toMatchObject({ status: 'down', message: expect.stringMatching(/"q".*full/) }),
    );

    await world.take('full');
    await world.until(() => expect(handle.payloads()).toContain('good'));
    await world.until(() => expect(health().status).toBe('up'));
  });

  test('a compressed body counts at its expanded size, and plain ones do not pass it', async () => {
    const gate = deferred();
    const handle = recorder(() => gate.promise);
    await start({}, handle, [], { limits: { consumerBytes: 250_000, decompressedSize: 110_000 } });
    for (const index of range(6)) {
      const body = JSON.stringify({ index, text: index === 3 ? '' : 'x'.repeat(100_000) });
      await world.send('q', index === 3 ? body : gzipSync(body), { contentEncoding: index === 3 ? undefined : 'gzip' });
    }
    await world.expectDepth('q', 0);
    await world.until(() => handle.calls.length >= 2);
    expect(handle.calls).toHaveLength(2);

    gate.resolve();
    await world.until(() => expect(handle.payloads().map(({ index }) => index)).toEqual(range(6)));
  });

  test.each([
    ['plain', []],
    ['behind an interceptor', [UseInterceptors({ intercept: (_context, next) => next.handle() })]],
  ])('a %s handler that ignores its timeout keeps its slot and holds back its retry', async (_kind, decorators) => {
    const gate = deferred();
    const handle = recorder((number, { attempt }) => number === 0 && attempt === 1 && gate.promise);
    const { client } = await start({ timeout: 30, concurrency: 1 }, handle, [
      DeadLetter({ retry: [0] }),
      ...decorators,
    ]);
    await publishAll(client, [0, 1]);
    await world.until(() => handle.calls[0]?.context.signal.aborted === true);
    await world.pass(100);
    expect(handle.payloads()).toEqual([0]);

    gate.resolve();
    await world.until(() => expect(handle.payloads().sort()).toEqual([0, 0, 1]));
  });

  test('an Observable that times out is left, and frees its slot at once', async () => {
    const handle = recorder((number) => number === 0 && NEVER);
    const { client } = await start({ timeout: 30, concurrency: 1 }, handle);
    await publishAll(client, [0, 1]);
    await world.until(() => expect(handle.payloads()).toEqual([0, 1]));
  });

  test('consumerPriority picks the instance, and consumerTag names it', async () => {
    const [low, high] = [recorder(), recorder()];
    const { client } = await start({ queue: { name: 'q', type: 'classic' } }, low);
    await start({ queue: { name: 'q', type: 'classic' }, consumerPriority: 5, consumerTag: 'primary' }, high);
    await publishAll(client, range(6));

    await world.until(() => expect(high.payloads()).toEqual(range(6)));
    expect(low.calls).toEqual([]);
  });
});

describeOnBrokers(
  'the ack timeout',
  (world) => {
    const { start, publishAll } = appsOn(world);
    const timedOutAfter = (timeout: number) => ({ name: 'q', arguments: { 'x-consumer-timeout': timeout } });
    const work = (time: number) =>
      new Promise<void>((resolve) =>
        world.memory ? world.memory.clock.setTimer(time, resolve) : sleep(time).then(resolve),
      );

    test.each([
      ['one at a time', { concurrency: 1 }],
      ['behind one key', { orderBy: () => 'hot' }],
      ['under a stated prefetch', { concurrency: 1, prefetch: 50 }],
    ])('no message times out for waiting %s', async (_how, options) => {
      const handle = recorder(() => work(60));
      const { client } = await start({ queue: timedOutAfter(800), ...options }, handle);
      await publishAll(client, range(20));

      await world.until(() => expect(handle.payloads()).toEqual(range(20)));
      expect(world.logger.problems).toEqual([]);
    });

    test('a handler that outlasts it has failed, never runs beside itself, and is parked with the cure', async () => {
      const running = { now: 0, most: 0 };
      const handle = recorder(async (_payload, { signal }) => {
        running.most = Math.max(running.most, ++running.now);
        await once(signal, 'abort');
        await work(150);
        running.now--;
      });
      // The retry comes after the last delivery's timer. On an idle queue, RabbitMQ 4.3 may set none for one that overlaps it.
      // A handler is blamed only if it started within a fifth of the timeout, which must be long enough on a busy machine.
      const { client } = await start({ queue: timedOutAfter(1500) }, handle, [DeadLetter({ retry: [1600] })]);
      await client.publish('q', 1);

      await world.expectDepth('q.dlq', 1);
      expect(handle.calls.map(({ context }) => context.attempt)).toEqual([1, 2]);
      expect(running.most).toBe(1);
      expect((await client.deadLetters('q').peek())[0].deadLetter!.error!.message).toMatch(
        /ack timeout.*consumer_timeout/,
      );
    });
  },
  { only: (world) => world.version >= '4.3' },
);

describeOnBrokers(
  'long jobs',
  (world) => {
    const { start, publishAll } = appsOn(world);

    test.each(['3.10', '4.3'] as const)(
      'ten minutes each need no tuning on %s, and one of 40 is parked',
      async (version) => {
        const broker = new MemoryBroker({ version });
        const handle = recorder(
          (minutes) => new Promise<void>((resolve) => broker.clock.setTimer(minutes * MINUTE, resolve)),
        );
        const { client } = await start({ concurrency: 1 }, handle, [], { broker });
        const jobs = [10, 10, 10, 10, 10, 40, 10];
        await publishAll(client, jobs);

        for (let minute = 0; minute < 110; minute++) {
          (broker.clock as any).jump(MINUTE);
          await sleep(2);
        }

        expect(handle.payloads()).toEqual(jobs);
        expect(broker.messages('q.dlq')).toMatchObject([
          { payload: 40, deadLetter: { error: { name: 'HandlerTimeoutError' } } },
        ]);
      },
    );

    test('a handler that never ends gives up its slot 30 s after its timeout', async () => {
      const handle = recorder((number) => number === 0 && new Promise(() => undefined));
      const { client } = await start({ timeout: 10, concurrency: 1 }, handle);
      await publishAll(client, [0, 1]);
      await world.expectDepth('q.dlq', 1);

      await world.pass(29_000);
      expect(handle.payloads()).toEqual([0]);
      await world.pass(1000);
      expect(handle.payloads()).toEqual([0, 1]);
    });
  },
  { only: (world) => !world.node },
);
