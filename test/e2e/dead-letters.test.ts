import { once } from 'node:events';
import { expect, test } from '@jest/globals';
import { RpcException } from '@nestjs/microservices';
import { DeadLetter, DeadLetterConsumer, QueueConsumer, RpcHandler, UnroutableError } from 'nestjs-warren';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('dead letters', (world) => {
  const start = (handle, options = {}, deadLetter = {}) =>
    world.start({
      controllers: [controllerWith([QueueConsumer({ queue: 'q', ...options }), DeadLetter(deadLetter)], handle)],
    });

  /** As a process that dies with the message in hand. */
  async function crashOn(queue: string, times: number) {
    for (let crashes = 0; crashes < times;) if (await world.raw((channel) => channel.get(queue))) crashes++;
  }

  test('all four causes reach the dead-letter consumer, with the original address', async () => {
    const letters = recorder();
    const queue = { name: 'q', maxLength: 1, overflow: 'drop-head' as const, deliveryLimit: 1 };
    const Handlers = controllerOf({
      work: [QueueConsumer({ queue, exchange: 'e' }), () => fail(new RangeError('too much'))],
      letters: [DeadLetterConsumer('q'), letters],
    });
    const { client, server } = await world.start({ controllers: [Handlers] });
    const publish = (name: string, options = {}) => client.publish(`key.${name}`, name, { exchange: 'e', ...options });
    const seen = (count: number) => world.until(() => expect(letters.calls).toHaveLength(count));

    await publish('rejected').then(() => seen(1));
    await server.pause('q');
    await publish('expired', { ttl: 1 }).then(() => seen(2));
    await publish('maxlen');
    await publish('delivery_limit').then(() => seen(3));
    await crashOn('q', 2).then(() => seen(4));

    for (const { payload, context } of letters.calls) {
      expect(context).toMatchObject({
        exchange: 'e',
        routingKey: `key.${payload}`,
        deadLetter: { reason: payload, queue: 'q' },
      });
      expect(Math.abs(context.deadLetter!.time.getTime() - world.now())).toBeLessThan(60_000);
    }
    expect(letters.calls[0].context.deadLetter).toMatchObject({
      attempts: 1,
      error: { name: 'RangeError', message: 'too much', stack: expect.stringContaining('dead-letters.test') },
    });
  });

  test('a dead letter keeps its bytes and properties, does not expire, and has its error cut to fit', async () => {
    const { client } = await start(() => fail(new Error('é\n'.repeat(100_000))), { raw: true });
    const body = Buffer.from([0, 255, 1]);
    const same = {
      contentType: 'image/png',
      messageId: 'm',
      correlationId: 'c',
      priority: 3,
      timestamp: 5,
      type: 't',
      appId: 'a',
      replyTo: 'r',
    };
    await world.send('q', body, { ...same, expiration: '500', headers: { tenant: 'x' } });
    await world.expectDepth('q.dlq', 1);
    await world.pass(600);

    const [letter] = await client.deadLetters('q').peek();
    expect(letter).toMatchObject({
      content: body,
      headers: { tenant: 'x' },
      properties: { ...same, expiration: '500', deliveryMode: 2 },
    });
    const { message, stack } = letter.deadLetter!.error!;
    expect([Buffer.byteLength(message) <= 1024, message.endsWith('…'), stack!.includes('dead-letters.test')]).toEqual([
      true,
      true,
      true,
    ]);
    expect(world.logger.problems[0]).not.toContain('\n');
  });

  test('a body that cannot be decoded, or is past a limit, is parked unread and unlogged, and the next message runs', async () => {
    const handle = recorder();
    const controllers = [
      controllerWith([QueueConsumer({ queue: 'q', prefetch: 1 }), DeadLetter({ retry: ['1h'] })], handle),
    ];
    const { client } = await world.start({ controllers, options: { limits: { bodySize: 1000 } } });

    await world.send('q', 'secret');
    await world.send('q', JSON.stringify('x'.repeat(1000)));
    await world.send('q', '1', { headers: { big: 'x'.repeat(40_000) } });
    await world.send('q', '{"__proto__": {"admin": true}}');

    await world.until(() => expect(handle.calls).toHaveLength(1));
    expect([handle.calls[0].payload.admin, ({} as any).admin]).toEqual([undefined, undefined]);
    const letters = await client.deadLetters('q').peek();
    expect(letters.map(({ deadLetter }) => deadLetter!.error!.message)).toEqual(
      [/not valid JSON/, /limits.bodySize/, /limits.headerSize/].map(expect.stringMatching),
    );
    expect([letters[0].content.toString(), String(letters[2].headers.big).length]).toEqual(['secret', 40_000]);
    expect(world.logger.text).not.toContain('secret');
  });

  test('headers too large to copy are moved whole by the broker', async () => {
    await start(recorder());
    await world.send('q', '1', { headers: { big: 'x'.repeat(65_000) } });
    expect((await world.take('q.dlq'))[0].properties.headers!.big).toHaveLength(65_000);
  });

  test('adding or changing @DeadLetter meets no conflict, and what waits moves to the new queue', async () => {
    const first = await world.start({
      controllers: [controllerWith(QueueConsumer({ queue: { name: 'q', messageTtl: '1h' } }), () => fail())],
    });
    await first.client.publish('q', 'old');
    await world.expectDepth('q.dlq', 1);
    const before = first.server.topology().queues.find(({ name }) => name === 'q');
    await first.close();

    const { client, server } = await start(
      () => fail(),
      { queue: { name: 'q', messageTtl: '1h' } },
      { retry: [0], queue: 'failed' },
    );
    await client.publish('q', 'new');
    await world.expectDepth('failed', 2);
    await server.pause('q');
    await client.publish('q', 'expired', { ttl: 1 });

    await world.expectDepth('failed', 3);
    expect(server.topology().queues.find(({ name }) => name === 'q')).toEqual(before);
    const letters = (await client.deadLetters('q').peek()).map(
      ({ payload, deadLetter }) => `${payload} ${deadLetter!.reason}`,
    );
    expect(letters.sort()).toEqual(['expired expired', 'new rejected', 'old rejected']);
  });

  test('a custom exchange and key get handler failures and broker deaths alike, and a retry there keeps the record', async () => {
    const letters = recorder((_payload, { attempt }) => attempt === 1 && fail());
    const Handlers = controllerOf({
      work: [
        [QueueConsumer({ queue: 'q', exchange: 'e' }), DeadLetter({ exchange: 'dlx', routingKey: 'failed.q' })],
        () => fail(),
      ],
      audit: [
        [QueueConsumer({ queue: 'audit', exchange: 'dlx', routingKey: 'failed.*' }), DeadLetter({ retry: [0] })],
        letters,
      ],
    });
    const { client, server } = await world.start({ controllers: [Handlers] });

    await client.publish('a', 'rejected', { exchange: 'e' });
    await world.until(() => letters.calls.length === 2);
    await server.pause('q');
    await client.publish('a', 'expired', { exchange: 'e', ttl: 1 });

    await world.until(() => expect(letters.calls).toHaveLength(4));
    for (const { payload, context } of letters.calls)
      expect(context).toMatchObject({ routingKey: 'a', deadLetter: { reason: payload, queue: 'q' } });
  });

  test("a queue's own dead-letter exchange is used, and what it cannot route is parked and can be replayed", async () => {
    const handle = recorder(() => handle.calls.length === 1 && fail());
    const { client } = await start(handle, { queue: { name: 'q', deadLetterExchange: 'unbound' } });
    await client.publish('q', 1);
    await world.expectDepth('warren.parked', 1);

    expect(await client.deadLetters('warren.parked').replay()).toBe(1);
    await world.until(() => expect(handle.payloads()).toEqual([1, 1]));
  });

  test("on someone else's quorum queue, a message that keeps coming back is parked only if the broker would drop it", async () => {
    await world.declareQueue('q', { 'x-queue-type': 'quorum' });
    await world.send('q', '1');
    await crashOn('q', 15);
    const handle = recorder();
    const { client } = await start(handle);

    // RabbitMQ 3 has no default delivery limit.
    if (world.version < '4') return world.until(() => expect(handle.payloads()).toEqual([1]));
    await world.expectDepth('q.dlq', 1);
    expect((await client.deadLetters('q').peek())[0].deadLetter!.reason).toBe('delivery_limit');
    expect(handle.calls).toEqual([]);
  });

  test('two queues that dead-letter into each other do not loop', async () => {
    const handle = recorder(() => fail());
    const link = (queue: string, to: string) => [
      QueueConsumer({ queue, exchange: queue }),
      DeadLetter({ exchange: to }),
    ];
    const { client } = await world.start({
      controllers: [controllerOf({ a: [link('a', 'b'), handle], b: [link('b', 'a'), handle] })],
    });
    await client.publish('k', 1, { exchange: 'a' });
    await world.expectDepth('warren.parked', 1);
    expect(handle.calls).toHaveLength(11);
  });

  test('an exchange gets a dead letter under its own key after a retry, but never under a forged one', async () => {
    const decorators = [
      QueueConsumer({ queue: 'q', exchange: 'e', routingKey: 'order.*' }),
      DeadLetter({ exchange: 'dlx', retry: [0] }),
    ];
    await world.start({ options: { unclaimedTimeout: 0 }, controllers: [controllerWith(decorators, () => fail())] });
    await world.declareQueue('all', {}, { exchange: 'dlx' });
    await world.send('order.paid', '1', {}, 'e');
    expect((await world.take('all'))[0].routingKey).toBe('order.paid');

    for (const key of ['elsewhere', `order.${'x'.repeat(300)}`]) {
      await world.send('q', '1', {
        headers: { 'warren-attempt': 2, 'warren-exchange': 'e', 'warren-routing-key': key },
      });
      expect((await world.take('all'))[0].routingKey).toBe('q');
    }
  });

  test.each([1, 100])(
    'a message that keeps killing its consumer takes no neighbour with it, at concurrency %i',
    async (concurrency) => {
      world.reconnectAtOnce();
      const handled = new Set<number>();
      let crashes = 0;
      const handle = async (number, { signal }) => {
        if (number === 3 && !signal.aborted) return (crashes++, world.dropConnections(), once(signal, 'abort'));
        await sleep(30);
        if (!signal.aborted) handled.add(number);
      };
      const { client, server } = await start(handle, { concurrency });
      await server.pause('q');
      await Promise.all(range(8).map((number) => client.publish('q', number)));
      await server.resume('q');

      await world.until(async () => expect([handled.size, await world.depth('q.dlq')]).toEqual([7, 1]), 25_000);
      expect((await world.take('q.dlq'))[0].json).toBe(3);
      expect(crashes).toBeGreaterThan(5);
    },
  );

  test('a dead-letter consumer gets undecodable bytes; its own failure is parked once, and replays with the first record', async () => {
    const letters = recorder(() => letters.calls.length === 1 && fail(new Error('second')));
    const { client } = await world.start({
      controllers: [controllerOf({ work: [QueueConsumer('q')], letters: [DeadLetterConsumer('q'), letters] })],
    });
    await world.send('q', '{');

    await world.expectDepth('q.dlq.dlq', 1);
    await sleep(50);
    expect(letters.payloads()).toEqual([Buffer.from('{')]);

    await client.deadLetters('q.dlq').replay();
    await world.until(() =>
      expect(letters.calls[1]?.context.deadLetter).toMatchObject({ queue: 'q', error: { name: 'DecodeError' } }),
    );
  });

  async function withDeadLetters(count: number, deadLetter = {}) {
    const state = { isBroken: true };
    const handle = recorder(() => state.isBroken && fail());
    const app = await start(handle, { exchange: 'e', concurrency: 1 }, deadLetter);
    await Promise.all(range(count).map((number) => app.client.publish('k', number, { exchange: 'e' })));
    const letters = app.client.deadLetters<number>('q');
    await world.until(async () => expect(await letters.count()).toBe(count));
    handle.calls.length = 0;
    return { ...app, state, handle, letters };
  }

  test('peeking, however often, changes neither the messages nor their order', async () => {
    const { letters } = await withDeadLetters(30);
    // The memory broker shows that this passes the default delivery limit of 20.
    for (let round = 0; round < (world.node ? 3 : 25); round++) {
      expect((await letters.peek(12)).map(({ payload }) => payload)).toEqual(range(12));
      expect(await letters.count()).toBe(30);
    }
    expect(await letters.peek(100)).toHaveLength(30);
  });

  test('calls that one client makes at once each see every letter once, and keep the order', async () => {
    const { client, letters } = await withDeadLetters(30);
    const peek = async () => (await client.deadLetters('q').peek(100)).map(({ payload }) => payload);
    const [first, purged, second] = await Promise.all([
      peek(),
      letters.purge({ filter: ({ payload }) => payload === 0 }),
      peek(),
    ]);
    expect([first, purged, second]).toEqual([range(30), 1, range(30).slice(1)]);
  });

  test('a purge of all also deletes the letters that an earlier call holds', async () => {
    const { letters } = await withDeadLetters(5);
    let purged;
    await letters.replay({
      filter: () => {
        purged ??= letters.purge();
        return letters.count().then((count) => count !== 5);
      },
    });
    expect([await purged, await letters.count()]).toEqual([5, 0]);
  });

  test("peeking does not use up the delivery limit of someone else's dead-letter queue", async () => {
    await world.declareQueue('q.dlq', { 'x-queue-type': 'quorum', 'x-delivery-limit': 1 });
    const { letters } = await withDeadLetters(3);
    for (let round = 0; round < 4; round++)
      expect(await letters.peek(2)).toMatchObject(
        [0, 1].map((payload) => ({ payload, routingKey: 'k', deadLetter: { attempts: 1 } })),
      );
    expect(await letters.count()).toBe(3);
  });

  /** From RabbitMQ 4.3, a nack counts against no delivery limit. */
  const requeuesFreely = () => world.version >= '4.3';

  /** A dead-letter queue that holds these numbers, and drops one at its second return. */
  async function withFragileLetters(count: number, args = {}) {
    await world.declareQueue('q.dlq', { 'x-queue-type': 'quorum', 'x-delivery-limit': 1, ...args });
    const { client } = await world.start();
    await Promise.all(range(count).map((number) => client.publish('q.dlq', number)));
    return client.deadLetters<number>('q');
  }

  test('a filter or progress report that throws, or a replay that is refused, uses up no delivery limit', async () => {
    await world.declareQueue('q', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
    const letters = await withFragileLetters(20);
    for (let round = 0; round < 2; round++) {
      await expect(letters.purge({ filter: () => fail() })).rejects.toThrow('boom');
      await expect(letters.purge({ dryRun: true, onProgress: () => fail() })).rejects.toThrow('boom');
      await expect(letters.replay()).rejects.toMatchObject({ outcome: 'refused' });
    }
    const left = await world.take('q.dlq', 20);
    expect(left.map(({ json, redelivered }) => [json, redelivered])).toEqual(
      range(20).map((number) => [number, requeuesFreely()]),
    );
  });

  test('peeking at a full queue loses no letter, and requeues only where that is free', async () => {
    const full = { 'x-delivery-limit': 0, 'x-max-length': 49, 'x-overflow': 'reject-publish' };
    const letters = await withFragileLetters(50, full);
    for (const limit of [1, 5, 100])
      expect((await letters.peek(limit)).map(({ payload }) => payload)).toEqual(range(Math.min(limit, 50)));
    expect((await world.take('q.dlq', 50)).map(({ json, redelivered }) => [json, redelivered])).toEqual(
      range(50).map((number) => [number, requeuesFreely()]),
    );
  });

  test('peeking shows each letter once and keeps its priority, although copies of high priority overtake', async () => {
    const handle = recorder(() => fail());
    const { client } = await start(handle, { concurrency: 1 });
    const priorityOf = (number: number) => [9, undefined, 1][number % 3];
    await Promise.all(range(30).map((number) => client.publish('q', number, { priority: priorityOf(number) })));
    await world.expectDepth('q.dlq', 30);
    const died = handle.payloads();

    for (let round = 0; round < 3; round++) {
      const letters = await client.deadLetters<number>('q').peek(100);
      expect(letters.map(({ payload, properties }) => [payload, properties.priority])).toEqual(
        died.map((number) => [number, priorityOf(number)]),
      );
    }
    await client.deadLetters('q').replay();
    await world.until(() => expect(handle.calls).toHaveLength(60));
    for (const { payload, context } of handle.calls) expect(context.properties.priority).toBe(priorityOf(payload));
  });

  test.each(['the library', 'the broker'])('a letter of %s that is shovelled back finds its method', async (killer) => {
    let isBroken = killer === 'the library';
    const [made, paid] = [recorder(() => isBroken && fail()), recorder(() => isBroken && fail())];
    const on = (routingKey: string) => QueueConsumer({ queue: 'q', exchange: 'e', routingKey });
    const { client } = await world.start({
      controllers: [controllerOf({ made: [on('order.made'), made], paid: [on('order.paid'), paid] })],
    });
    for (const body of ['made', 'paid']) {
      if (isBroken) await client.publish(`order.${body}`, body, { exchange: 'e' });
      else {
        const death = { queue: 'q', reason: 'expired', count: 1, exchange: 'e', 'routing-keys': [`order.${body}`] };
        await world.send('q.dlq', `"${body}"`, { headers: { 'x-death': [death] } });
      }
    }
    const letters = await world.take('q.dlq', 2);
    isBroken = false;
    made.calls.length = paid.calls.length = 0;

    for (const { content, properties } of letters) await world.send('q', content, properties);

    await world.until(() => expect([made.payloads(), paid.payloads()]).toEqual([['made'], ['paid']]));
    expect(paid.calls[0].context).toMatchObject({ exchange: 'e', routingKey: 'order.paid', attempt: 1 });
  });

  test("the record has a remote RpcException's details, and the causes of an error", async () => {
    const circular: Error = new Error('round');
    circular.cause = circular;
    const errors = {
      local: () => fail(new RpcException({ code: 'LOCAL' })),
      remote: () => client.request('stock'),
      wrapped: () => client.request('stock').catch((cause) => fail(new Error('no quote', { cause }))),
      circular: () => fail(circular),
    };
    const { client } = await world.start({
      controllers: [
        controllerOf({
          work: [QueueConsumer({ queue: 'q', concurrency: 1 }), (name) => errors[name]()],
          stock: [RpcHandler('stock'), () => fail(new RpcException({ code: 'SOLD_OUT', sku: 7 }))],
        }),
      ],
    });
    for (const name of Object.keys(errors)) await client.publish('q', name);
    await world.expectDepth('q.dlq', 4);

    expect((await client.deadLetters('q').peek()).map(({ deadLetter }) => deadLetter!.error)).toMatchObject([
      { name: 'RpcException', details: '{"code":"LOCAL"}' },
      { name: 'RpcRemoteError', details: '{"code":"SOLD_OUT","sku":7}' },
      { message: 'no quote', cause: expect.stringMatching(/^RpcRemoteError: .* \{"code":"SOLD_OUT","sku":7\}$/) },
      { cause: Array(5).fill('Error: round').join('\n') },
    ]);
  });

  test('replay honours filter and limit, reaches the source queue alone, and resets the attempts', async () => {
    const { letters, state, handle } = await withDeadLetters(20, { retry: [0] });
    await world.declareQueue('subscriber', {}, { exchange: 'e' });
    state.isBroken = false;

    expect(await letters.replay({ filter: ({ payload }) => payload % 2 === 1, dryRun: true })).toBe(10);
    expect(await letters.replay({ filter: ({ payload }) => payload % 2 === 1, limit: 3 })).toBe(3);

    await world.until(() => expect(handle.payloads()).toEqual([1, 3, 5]));
    expect(handle.calls[0].context).toMatchObject({
      attempt: 1,
      exchange: 'e',
      routingKey: 'k',
      deadLetter: undefined,
    });
    expect([await letters.count(), await world.depth('subscriber')]).toEqual([17, 0]);
    expect((await letters.peek(3)).map(({ payload }) => payload)).toEqual([0, 2, 4]);
  });

  test('replay ends even though every message fails again', async () => {
    const { letters, handle } = await withDeadLetters(200);
    expect(await letters.replay()).toBe(200);
    await world.expectDepth('q.dlq', 200);
    expect(handle.calls).toHaveLength(200);
  });

  test('a replay that is cut off, whose filter throws, or whose queue is gone loses nothing', async () => {
    const { letters, close } = await withDeadLetters(60);
    await expect(letters.replay({ filter: ({ payload }) => payload > 20 && fail() })).rejects.toThrow('boom');
    await close();
    const { client } = await world.start({ transport: false });

    const cut = client
      .deadLetters<number>('q')
      .replay({ filter: ({ payload }) => (payload === 30 && world.dropConnections(), true) });
    await expect(cut).rejects.toThrow();
    await world.until(async () =>
      expect((await world.depth('q')) + (await world.depth('q.dlq'))).toBeGreaterThanOrEqual(60),
    );

    const left = await world.depth('q.dlq');
    await world.raw((channel) => channel.deleteQueue('q'));
    await expect(client.deadLetters('q').replay()).rejects.toThrow(UnroutableError);
    await world.expectDepth('q.dlq', left);
  });

  test('purge takes what its filter picks, or everything', async () => {
    const { letters } = await withDeadLetters(10);
    expect(await letters.purge({ filter: ({ payload }) => payload < 4 })).toBe(4);
    expect(await letters.purge()).toBe(6);
    expect(await letters.count()).toBe(0);
  });

  test('in a queue that two sources share, each sees and purges only its own', async () => {
    const on = (queue: string) => [QueueConsumer(queue), DeadLetter({ queue: 'failed' })];
    const { client } = await world.start({
      controllers: [controllerOf({ a: [on('a'), () => fail()], b: [on('b'), () => fail()] })],
    });
    for (const queue of ['a', 'b', 'b']) await client.publish(queue, queue);
    await world.expectDepth('failed', 3);

    expect([await client.deadLetters('a').count(), await client.deadLetters('b').purge()]).toEqual([1, 2]);
    expect((await world.take('failed'))[0].json).toBe('a');
  });
});

describeOnBrokers(
  'a small frame',
  (world) => {
    test('has a message parked whole where a retry would lose one of its headers', async () => {
      const handle = recorder(() => fail());
      await world.start({
        options: { url: `${world.connection.url}?frameMax=8192` },
        controllers: [controllerWith([QueueConsumer('q'), DeadLetter({ retry: [0] })], handle)],
      });

      await world.send('q', '1', { headers: { big: 'x'.repeat(7500) } });

      expect((await world.take('q.dlq'))[0].properties.headers!.big).toHaveLength(7500);
      expect(handle.calls).toHaveLength(1);
    });
  },
  { only: (world) => !!world.node },
);
