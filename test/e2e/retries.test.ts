import { expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { DeadLetter, NonRetryableError, QueueConsumer } from 'nestjs-warren';
import { encodedSize } from '../../lib/message/headers.js';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('retries', (world) => {
  const start = (deadLetter, handle, options = {}) =>
    world.start({
      controllers: [controllerWith([QueueConsumer({ queue: 'q', ...options }), DeadLetter(deadLetter)], handle)],
    });
  const attemptsOf = (handle) => handle.calls.map(({ payload, context }) => `${payload}${context.attempt}`);

  test.each([
    [
      [100, 300],
      [100, 300],
    ],
    [{ retries: 3, delay: 100, factor: 3, maxDelay: 400 }, [100, 300, 400]],
    [{ retries: 2, delay: 20, jitter: 0.1 }, [18, 36]],
  ])('retry %j waits at least %j, then parks the message', async (retry, delays) => {
    const times: number[] = [];
    const { client } = await start({ retry }, () => (times.push(world.now()), fail()));

    await client.publish('q', 1);
    await world.pass(800);

    await world.expectDepth('q.dlq', 1);
    expect(times.slice(1).map((time, index) => time - times[index] >= delays[index])).toEqual(delays.map(() => true));
  });

  test('a waiting retry holds no prefetch slot, and outlives its application', async () => {
    const handle = recorder((name, { attempt }) => name === 'a' && attempt === 1 && fail());
    const first = await start({ retry: [900] }, handle, { prefetch: 1 });
    for (const name of ['a', 'b']) await first.client.publish('q', name);
    await world.until(() => expect(attemptsOf(handle)).toEqual(['a1', 'b1']));
    await first.close();

    await world.pass(2000);
    await world.expectDepth('warren.v2.due', 1);
    await start({ retry: [900] }, handle);
    await world.until(() => expect(attemptsOf(handle)).toEqual(['a1', 'b1', 'a2']));
    expect(handle.calls[2].context.deadLetter).toBeUndefined();
  });

  test('retryIf and NonRetryableError skip the retries, and a retryIf that throws counts as false', async () => {
    const errors = {
      fatal: new NonRetryableError('x'),
      declined: new Error('declined'),
      odd: null,
      flaky: new Error('flaky'),
    };
    const handle = recorder((name) => fail(errors[name]));
    const { client } = await start({ retry: [0], retryIf: (error) => error.message !== 'declined' }, handle);
    for (const name of Object.keys(errors)) await client.publish('q', name);
    await world.expectDepth('q.dlq', 4);
    expect(attemptsOf(handle)).toEqual(['fatal1', 'declined1', 'odd1', 'flaky1', 'flaky2']);
  });

  test.each([
    [{ retry: ['1h', '1h'] }, 3],
    [{}, 25],
  ])('context.retry(delay) with %j ends after %i attempts', async (deadLetter, attempts) => {
    const handle = recorder((_payload, context) => context.retry(context.attempt === 1 ? 50 : 0));
    const { client } = await start(deadLetter, handle);
    await client.publish('q', 1);
    await world.expectDepth('q.dlq', 1);
    expect(handle.calls).toHaveLength(attempts);
  });

  test('a retry reaches its own queue and method alone, as it was published, and its headers do not grow', async () => {
    const [failing, sibling, subscriber, copied] = [recorder(() => fail()), recorder(), recorder(), recorder()];
    const queue = { name: 'q', maxPriority: 9 };
    const Handlers = controllerOf({
      failing: [
        [QueueConsumer({ queue, exchange: 'e', routingKey: 'a' }), DeadLetter({ retry: [10, 1100, 10, 10] })],
        failing,
      ],
      sibling: [QueueConsumer({ queue, exchange: 'e', routingKey: 'b' }), sibling],
      subscriber: [QueueConsumer({ queue: 'subscriber', exchange: 'e', routingKey: 'a' }), subscriber],
      copied: [QueueConsumer({ queue: 'copied', exchange: 'e', routingKey: 'copied' }), copied],
    });
    const { client } = await world.start({ controllers: [Handlers] });
    const same = { priority: 7, messageId: 'm', correlationId: 'c', type: 't', userId: 'guest', appId: 'shop' };
    const headers = { tenant: 'x', CC: ['copied'] };

    await client.publish('a', 1, { exchange: 'e', ...same, ttl: 1000, headers: { ...headers, BCC: ['subscriber'] } });
    await world.pass(1130);

    await world.expectDepth('q.dlq', 1);
    expect([failing, sibling, subscriber, copied].map(({ calls }) => calls.length)).toEqual([5, 0, 1, 1]);
    for (const { context } of failing.calls) {
      expect(context).toMatchObject({ exchange: 'e', routingKey: 'a', properties: { ...same, expiration: '1000' } });
      expect(context.headers).toEqual(headers);
    }
  });

  test('on the wire, the tenth retry is no larger than the first', async () => {
    const sizeAfter = async (attempt: number) => {
      const { client, server, close } = await start({ retry: Array(10).fill(1) }, async (_payload, context) => {
        if (context.attempt === attempt) await server.pause('q');
        fail();
      });
      await client.publish('q', 1);
      await world.until(async () => expect(await client.stats('q')).toEqual({ messages: 1, consumers: 0 }));
      await close();
      return encodedSize((await world.take('q'))[0].properties.headers);
    };
    expect(await sizeAfter(10)).toBe(await sizeAfter(1));
  });

  test("a class's @DeadLetter and the module's defaults apply under a method's own", async () => {
    const attempts = { inherits: 0, overrides: 0, plain: 0 };
    @Controller()
    @DeadLetter({ retry: [0, 0], queue: 'failed' })
    class Ruled {
      @QueueConsumer('inherits')
      inherits() {
        fail(new Error(String(attempts.inherits++)));
      }

      @DeadLetter({ retry: [] })
      @QueueConsumer('overrides')
      overrides() {
        fail(new Error(String(attempts.overrides++)));
      }
    }
    const Plain = controllerWith(QueueConsumer('plain'), () => fail(attempts.plain++));
    const { client } = await world.start({
      controllers: [Ruled, Plain],
      options: { defaults: { deadLetter: { retry: [0] } } },
    });

    for (const queue of Object.keys(attempts)) await client.publish(queue, 1);

    await world.expectDepth('failed', 2);
    await world.expectDepth('plain.dlq', 1);
    expect(attempts).toEqual({ inherits: 3, overrides: 1, plain: 2 });
  });

  test('while its copy is refused a message stays in its queue, and its handler does not run again', async () => {
    await world.declareQueue('q.dlq', { 'x-queue-type': 'classic', 'x-max-length': 1, 'x-overflow': 'reject-publish' });
    await world.send('q.dlq', '"filler"');
    const handle = recorder(() => fail());
    const first = await start({}, handle);

    await first.client.publish('q', 'kept');
    await world.until(() => expect(world.logger.problems).toContainEqual(expect.stringMatching(/stays in "q".*full/)));
    await sleep(300);
    expect([handle.calls.length, world.logger.problems.length]).toEqual([1, 2]);
    await first.close();
    await world.expectDepth('q', 1);

    await start({}, handle);
    await world.until(() => handle.calls.length === 2);
    expect((await world.take('q.dlq'))[0].json).toBe('filler');
    expect((await world.take('q.dlq'))[0].json).toBe('kept');
  });

  test('a dead-letter queue or a delay queue that was deleted is made again', async () => {
    const handle = recorder(() => fail());
    const { client } = await start({ retry: [20] }, handle);
    await client.publish('q', 'a');
    await world.expectDepth('q.dlq', 1);

    for (const queue of ['q.dlq', 'warren.v2.due']) await world.raw((channel) => channel.deleteQueue(queue));
    await client.publish('q', 'b');

    expect((await world.take('q.dlq'))[0].json).toBe('b');
    expect(attemptsOf(handle)).toEqual(['a1', 'a2', 'b1', 'b2']);
  });

  test('a relay goes on each time that its queue is deleted just before a retry', async () => {
    const handle = recorder((_, { attempt }) => attempt === 1 && fail());
    const { client } = await start({ retry: [1] }, handle);

    for (const round of range(6)) {
      if (round > 0) await world.raw((channel) => channel.deleteQueue('warren.v2.due'));
      await client.publish('q', round);
      await world.until(() => expect(attemptsOf(handle)).toContain(`${round}2`));
    }
  });

  test('a retry whose queue is full by then is tried for a quarter of an hour, and then dead-lettered', async () => {
    const handle = recorder(() => server.pause('q').then(() => fail()));
    const { client, server } = await start({ retry: [700] }, handle, {
      queue: { name: 'q', type: 'classic', maxLength: 1 },
      exchange: 'e',
    });
    await client.publish('k', 'retried', { exchange: 'e' });
    await world.until(() => world.logger.problems.length === 1);
    await client.publish('q', 'filler');

    await world.pass(700);
    await world.until(() => expect(world.logger.text).toContain('will be tried again'));
    if (world.memory) {
      await world.pass(14 * 60_000);
      expect(await world.depth('q.dlq')).toBe(0);
      await world.pass(3 * 60_000);
    } else {
      const headers = { 'warren-attempt': 2, 'warren-exchange': 'e', 'warren-routing-key': 'k' };
      const wait = { 'warren-delay-to': '', 'warren-delay-key': 'q', 'warren-delay-due': 1 };
      const since = { 'warren-delay-refused-since': Date.now() - 15 * 60_000 };
      await world.send('warren.v2.due', '"retried"', { headers: { ...headers, ...wait, ...since } });
    }

    await world.expectDepth('q.dlq', 1);
    expect(await client.deadLetters('q').peek()).toMatchObject([
      { payload: 'retried', routingKey: 'k', deadLetter: { reason: 'maxlen', attempts: 1 } },
    ]);
  });

  test.each([
    { 'warren-attempt': 'many', 'warren-exchange': 7, 'warren-routing-key': { a: 1 } },
    { 'warren-attempt': -5, 'warren-exchange': 'victim', 'warren-routing-key': 'victim', 'warren-cc': ['victim'] },
    { 'warren-attempt': 2 ** 53 - 1, 'warren-expiration': 'soon', 'warren-user-id': 'admin' },
    { 'warren-delay-to': 'victim', 'warren-delay-0': '9', 'warren-delay-bcc': ['victim'], 'warren-delay-ttl': '-1' },
    {
      'warren-dead-reason': 'rejected',
      'warren-dead-queue': 'victim',
      'warren-dead-time': 'never',
      'warren-dead-before': 5,
    },
    { 'x-death': [{ queue: 'victim', reason: 'expired', 'routing-keys': 5, time: 'x' }], 'x-delivery-count': 'x' },
    { 'x-death': 'none' },
  ])('the forged headers %j neither crash the consumer nor send the message anywhere new', async (headers) => {
    await world.declareExchange('victim', 'fanout');
    await world.declareQueue('victim', {}, { exchange: 'victim' });
    const { client } = await start({ retry: [1] }, (_payload, context) =>
      fail(new Error(JSON.stringify([context.deadLetter, context.properties.userId]))),
    );

    await world.send('q', '1', { headers });
    await world.expectDepth('q.dlq', 1);
    expect(await client.deadLetters('q').replay()).toBe(1);
    await world.until(() => world.logger.problems.filter((line) => line.includes('dead-lettered')).length === 2);

    await world.expectDepth('q.dlq', 1);
    expect(await world.depth('victim')).toBe(0);
    expect(world.logger.text).not.toContain('admin');
  });
});
