import { AsyncLocalStorage } from 'node:async_hooks';
import { once } from 'node:events';
import { expect, test } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import { ConfigurationError, ConnectionError, DeadLetter, QueueConsumer, TopologyError } from 'nestjs-warren';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('consuming', (world) => {
  const start = (options, handle, ...decorators) =>
    world.start({ controllers: [controllerWith([QueueConsumer({ queue: 'q', ...options }), ...decorators], handle)] });
  const publishAll = (client, payloads: unknown[]) =>
    Promise.all(payloads.map((payload) => client.publish('q', payload)));

  test('prefetch bounds what the broker sends, and concurrency what runs', async () => {
    const gate = deferred();
    const handle = recorder(() => gate.promise);
    const { client } = await start({ prefetch: 5, concurrency: 2 }, handle);

    await publishAll(client, range(12));

    await world.expectDepth('q', 7);
    await world.until(() => expect(handle.payloads()).toEqual([0, 1]));
    gate.resolve();
    await world.until(() => expect(handle.payloads()).toEqual(range(12)));
  });

  test('a slow handler holds back no other ack, and no ack covers it', async () => {
    const gate = deferred();
    const handle = recorder((number, context) => number === 0 && !context.redelivered && gate.promise);
    const { client } = await start({ prefetch: 4 }, handle);
    await publishAll(client, range(50));
    await world.until(() => handle.calls.length === 50);
    await client.publish('q', 'barrier').then(() => sleep(100));

    world.dropConnections();

    await world.until(() =>
      expect(handle.calls.filter(({ context }) => context.redelivered).map(({ payload }) => payload)).toContain(0),
    );
    expect(handle.calls[0].context.signal.reason).toBeInstanceOf(ConnectionError);
    gate.resolve();
  });

  test('concurrency: 1 keeps delivery order, and a retry goes behind', async () => {
    const finished: number[] = [];
    const handle = async (number, { attempt }) => {
      await sleep(number % 3);
      if (number === 2 && attempt === 1) fail();
      finished.push(number);
    };
    const { client, server } = await start({ concurrency: 1 }, handle, DeadLetter({ retry: [0] }));
    await server.pause('q');
    await publishAll(client, range(12));
    await server.resume('q');
    await world.until(() => expect(finished).toEqual([...range(12).filter((number) => number !== 2), 2]));
  });

  test('orderBy keeps each key in order while other keys pass it', async () => {
    const gate = deferred();
    const finished: string[] = [];
    const handle = async ({ key, step }) => {
      await (key === 'a' && step === 0 ? gate.promise : sleep(3 - step));
      finished.push(key + step);
    };
    const { client } = await start({ orderBy: ({ key }) => [key] }, handle);

    await publishAll(
      client,
      range(3).flatMap((step) => ['a', 'b'].map((key) => ({ key, step }))),
    );

    await world.until(() => expect(finished).toEqual(['b0', 'b1', 'b2']));
    gate.resolve();
    await world.until(() => expect(finished.slice(3)).toEqual(['a0', 'a1', 'a2']));
  });

  test('concurrency: 1 keeps delivery order across keys, and no message inherits async context from the one before', async () => {
    const tenant = new AsyncLocalStorage();
    const seen: unknown[] = [];
    const enter = {
      intercept: (context, next) => (
        seen.push(tenant.getStore()),
        tenant.run(context.getArgByIndex(0), () => next.handle())
      ),
    };
    const handle = recorder(() => sleep(5));
    const { client, server } = await start(
      { concurrency: 1, orderBy: (name) => name[0] },
      handle,
      UseInterceptors(enter),
    );
    await server.pause('q');
    await tenant.run('publisher', () => publishAll(client, ['a1', 'a2', 'b1']));
    await tenant.run('operator', () => server.resume('q'));

    await world.until(() => expect(handle.payloads()).toEqual(['a1', 'a2', 'b1']));
    await tenant.run('publisher', () => client.publish('q', 'c1'));
    await world.until(() => expect(seen).toEqual([undefined, undefined, undefined, undefined]));
  });

  test.each(['close', 'pause'])(
    'with a single active consumer, order holds when the first instance is told to %s',
    async (how) => {
      const gate = deferred();
      const finished: number[] = [];
      const options = { queue: { name: 'q', singleActiveConsumer: true }, concurrency: 1, prefetch: 5 };
      const handle = recorder(async (number) => finished.push((number === 0 && (await gate.promise), number)));
      const first = await start(options, handle);
      const { client } = await start(options, handle);
      await publishAll(client, range(12));
      await world.expectDepth('q', 7);

      const stopped = how === 'close' ? first.close() : first.server.pause('q');
      await sleep(100);
      gate.resolve();
      await stopped;

      await world.until(() => expect(finished).toEqual(range(12)));
    },
  );

  test('a handler that writes into its Buffer does not change the dead letter', async () => {
    await start({ raw: true }, (bytes) => fail(bytes.fill(0)));
    await world.send('q', 'abc');
    expect((await world.take('q.dlq'))[0].content.toString()).toBe('abc');
  });

  test('a message whose orderBy throws is parked', async () => {
    const { client } = await start({ orderBy: (payload) => payload.customer.id }, recorder());
    await client.publish('q', {});
    await world.expectDepth('q.dlq', 1);
  });

  test('a batch runs when it is full or its wait is over, and a part batch runs at shutdown', async () => {
    const handle = recorder();
    const { client, close } = await start({ batch: { size: 3, wait: 1200 } }, handle);

    await publishAll(client, range(4));
    await world.until(() => expect(handle.payloads()).toEqual([[0, 1, 2]]));
    await world.pass(1200);
    await world.until(() => expect(handle.payloads()).toEqual([[0, 1, 2], [3]]));

    await publishAll(client, [4, 5]);
    await world.expectDepth('q', 0);
    await sleep(100);
    await close();
    expect(handle.payloads().slice(2)).toEqual([[4, 5]]);
    expect(await world.depth('q')).toBe(0);
  });

  test('one message of a batch fails alone, and a throw fails those that are not settled', async () => {
    const handle = recorder((numbers, { messages }) => {
      if (numbers[0] === 0) return messages[1].reject('odd one out');
      messages[0].ack();
      fail();
    });
    const { client, close } = await start({ batch: { size: 3, wait: '1m' } }, handle);

    await world.send('q', 'not json');
    await publishAll(client, range(6));

    expect((await world.take('q.dlq', 4)).map(({ content }) => content.toString())).toEqual([
      'not json',
      '1',
      '4',
      '5',
    ]);
    await close();
    expect([await world.depth('q'), await world.depth('q.dlq')]).toEqual([0, 0]);
  });

  test("with ack: 'manual', the first settlement wins, a throw takes the failure path, and an unsettled message comes back", async () => {
    const actions = {
      ack: (context) => (context.ack(), context.reject(), context.retry(), fail()),
      reject: (context) => (context.reject('no'), context.ack()),
      late: (context) => void setTimeout(() => context.ack(), 10),
      throws: () => fail(),
      forgets: () => undefined,
    };
    const { client, close } = await start({ ack: 'manual' }, (name, context) => actions[name](context));

    await publishAll(client, Object.keys(actions));
    await world.send('q', '{');

    expect((await world.take('q.dlq', 3)).map(({ content }) => content.toString()).sort()).toEqual([
      '"reject"',
      '"throws"',
      '{',
    ]);
    await sleep(50);
    await close();
    await world.expectDepth('q', 1);
    expect((await world.take('q'))[0].json).toBe('forgets');
  });

  test("with ack: 'on-delivery', a message never runs twice, and a failure is still parked", async () => {
    const gate = deferred();
    const handle = recorder(() => gate.promise.then(() => fail()));
    const { client } = await start({ ack: 'on-delivery' }, handle);
    await client.publish('q', 1);
    await world.until(() => handle.calls.length === 1);

    world.dropConnections();
    gate.resolve();

    await world.expectDepth('q.dlq', 1);
    expect(handle.calls).toHaveLength(1);
  });

  test('a timeout aborts the signal, counts as a failure, and frees the slot when the handler heeds it', async () => {
    const handle = recorder((number, { signal }) => number === 0 && once(signal, 'abort'));
    const { client } = await start({ timeout: 200, concurrency: 1 }, handle);
    await publishAll(client, [0, 1]);

    await world.pass(200);

    await world.until(() => expect(handle.payloads()).toEqual([0, 1]));
    await world.expectDepth('q.dlq', 1);
    expect(handle.calls.map(({ context }) => context.signal.aborted)).toEqual([true, false]);
    expect((await client.deadLetters('q').peek())[0].deadLetter!.error!.name).toBe('HandlerTimeoutError');
  });

  test('pause requeues what has not started and survives a reconnect; resume keeps the order', async () => {
    const handle = recorder((number) => number === 0 && server.pause('q'));
    const app = await start({ concurrency: 1 }, handle);
    const { server } = app;
    await server.pause('q');
    await publishAll(app.client, range(5));
    await server.resume('q');
    await world.expectDepth('q', 4);
    await sleep(50);

    const reconnected = new Promise((resolve) => server.on('connect', resolve));
    world.dropConnections();
    await reconnected;
    expect(await app.client.stats('q')).toEqual({ messages: 4, consumers: 0 });

    await server.resume('q');
    await world.until(() => expect(handle.payloads()).toEqual(range(5)));
    await expect(server.pause('other')).rejects.toThrow('does not consume "other". It consumes "q"');
  });

  test('subscribe declares, retries and survives a reconnect; unsubscribe lets its handler finish', async () => {
    const { client, server } = await world.start();
    const gate = deferred();
    const handle = recorder((name, { attempt }) => (name === 'slow' ? gate.promise : attempt === 1 && fail()));
    const subscription = await server.subscribe(
      { queue: 'q', exchange: 'e', routingKey: 'k', deadLetter: { retry: [0] } },
      handle,
    );
    await expect(server.subscribe('q', handle)).rejects.toThrow(ConfigurationError);

    const consuming = new Promise((resolve) => server.on('consume', resolve));
    world.dropConnections();
    await consuming;
    await client.publish('k', 'flaky', { exchange: 'e' });
    await world.until(() => expect(handle.payloads()).toEqual(['flaky', 'flaky']));

    await client.publish('k', 'slow', { exchange: 'e' });
    await world.until(() => handle.calls.length === 3);
    const ended = subscription.unsubscribe();
    gate.resolve();
    await ended;
    await world.until(async () => expect(await client.stats('q')).toEqual({ messages: 0, consumers: 0 }));
  });

  test('a subscription that the broker refuses leaves nothing behind, and a queue per instance ends with its subscription', async () => {
    await world.declareQueue('taken');
    const { server } = await world.start();
    await expect(server.subscribe({ queue: { name: 'taken', maxLength: 1 } }, recorder())).rejects.toThrow(
      TopologyError,
    );
    expect(server.topology().queues.filter(({ name }) => name !== 'warren.v2.due')).toEqual([]);

    const { queue, unsubscribe } = await server.subscribe({ queue: { exclusive: true }, exchange: 'e' }, recorder());
    await unsubscribe();
    expect(await world.exists(queue)).toBe(false);
  });

  test('pull hands out one message at a time, to be acked, requeued or rejected', async () => {
    await world.declareQueue('q');
    const { client } = await world.start({ transport: false });
    await world.send('q', 'not json');
    await publishAll(client, ['a', 'b']);

    const first = (await client.pull('q'))!;
    expect(first).toMatchObject({ payload: 'a', queue: 'q', redelivered: false });
    await expect(client.pull('missing')).rejects.toThrow(TopologyError);
    await first.requeue();
    const again = (await client.pull('q'))!;
    expect(again).toMatchObject({ payload: 'a', redelivered: true });
    await again.ack();
    await again.reject('too late');
    await (await client.pull('q'))!.reject('unwanted');

    expect(world.logger.problems.at(-1)).toMatch(/^pull rejected message ".+" from "q".*unwanted.*"q.dlq"/);
    expect(await client.pull('q')).toBeUndefined();
    const letters = await client.deadLetters('q').peek();
    expect(letters.map(({ deadLetter }) => deadLetter!.error)).toMatchObject([
      { name: 'DecodeError' },
      { message: 'unwanted' },
    ]);
  });

  test('settling a pulled message after its connection was lost says so', async () => {
    const { client } = await world.start({ options: { queues: ['q'] } });
    await client.publish('q', 1);
    const message = (await client.pull('q'))!;
    const reconnected = new Promise((resolve) => client.on('connect', resolve));
    world.dropConnections();
    await reconnected;

    await expect(message.ack()).rejects.toThrow(ConnectionError);
    await world.expectDepth('q', 1);
  });
});
