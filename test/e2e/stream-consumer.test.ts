import { describe, expect, it } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { Payload } from '@nestjs/microservices';
import { DeadLetter, DeadLetterConsumer, RabbitHealthIndicator, StreamConsumer } from 'nestjs-warren';
import { defineEvent } from 'nestjs-warren/contracts';
import { z } from 'zod';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred } from '../support/waiting.js';
import { describeOnBrokers, type World } from '../support/world.js';

const GROUP = { stream: 'history', group: 'analytics' };
const STREAM = { name: 'history', type: 'stream' } as const;

function helpers(world: World) {
  return {
    read: (options, handle, ...others) =>
      world.start({ controllers: [controllerWith([StreamConsumer({ ...GROUP, ...options }), ...others], handle)] }),
    async writer(stream = {}) {
      const { client } = await world.start({ transport: false, options: { queues: [{ ...STREAM, ...stream }] } });
      const write = async (...payloads) => {
        await Promise.all(payloads.map((payload) => client.publish('history', payload)));
      };
      return { client, write };
    },
    expectSeen: (seen, payloads) => world.until(() => expect(seen.payloads()).toEqual(payloads)),
  };
}

describeOnBrokers('A stream consumer', (world) => {
  const { read, writer, expectSeen } = helpers(world);

  it('reads history in order, and hands over without repeating anything', async () => {
    const { write, client } = await writer();
    await write(...range(300));
    const gate = deferred();
    const seen = recorder((n) => (n === 120 ? gate.promise : undefined));
    const first = await read({}, seen);
    await expectSeen(seen, range(121));
    expect(await first.client.stats('analytics')).toEqual({ messages: 180, consumers: 1, lag: 180 });
    await read({}, seen);
    const closing = first.close();
    gate.resolve();
    await closing;
    await expectSeen(seen, range(300));
    expect(seen.calls.map(({ context }) => context.offset)).toEqual(range(300));
    expect(seen.calls[0].context).toMatchObject({ queue: 'analytics', redelivered: false });
    expect(seen.calls[0].context.headers).toEqual({});
    await world.until(async () => expect(await client.stats('analytics')).toMatchObject({ messages: 0, lag: 0 }));
  });

  it('replays a dead letter to its group alone', async () => {
    const { write, client } = await writer();
    const headers = { tags: ['x', { y: 1 }], bytes: Buffer.from([255, 0]) };
    for (const word of ['a', 'bad', 'c']) await client.publish('history', word, { headers });
    let isMended = false;
    const [seen, other] = [recorder((word) => word === 'bad' && !isMended && fail()), recorder()];
    await read({}, seen, DeadLetter({ retry: [1] }));
    await read({ group: 'audit' }, other);
    await expectSeen(seen, ['a', 'bad', 'bad', 'c']);
    await world.expectDepth('analytics.dlq', 1);
    isMended = true;
    await client.deadLetters('analytics').replay();
    await write('d');
    await world.until(() => expect(seen.payloads().slice(4).sort()).toEqual(['bad', 'd']));
    for (const { context } of seen.calls.filter(({ payload }) => payload === 'bad'))
      expect([context.offset, context.headers]).toEqual([1, headers]);
    await expectSeen(other, ['a', 'bad', 'c', 'd']);
  });

  it('without a group, reads what is new on every instance, and goes on after a reconnect', async () => {
    const { write } = await writer();
    await write('old');
    const readers = [recorder(), recorder()];
    for (const seen of readers) await read({ group: undefined }, seen);
    world.dropConnections();
    await world.send('history', '"during"', { contentType: 'application/json' });
    for (const seen of readers) await expectSeen(seen, ['during']);
    world.dropConnections();
    await world.send('history', '"after"', { contentType: 'application/json' });
    for (const seen of readers) await expectSeen(seen, ['during', 'after']);
  });

  it('waits for a stream that it only names, before that is made and after it is deleted', async () => {
    const [grouped, alone] = [recorder(), recorder()];
    const apps = [await read({}, grouped), await read({ group: undefined }, alone)];
    const expectHealth = (expected) =>
      world.until(() => {
        for (const { app } of apps) expect(JSON.stringify(app.get(RabbitHealthIndicator).check())).toMatch(expected);
      });
    const waiting = /"status":"down".*The stream \\"history\\" does not exist/;
    await expectHealth(waiting);
    expect(world.logger.problems).toContainEqual(expect.stringContaining('The stream "history" does not exist'));
    const owner = await world.start({ transport: false, options: { queues: [{ ...STREAM, maxAge: '7d' }] } });
    await owner.client.publish('history', 'a');
    for (const seen of [grouped, alone]) await expectSeen(seen, ['a']);
    await expectHealth(/"status":"up"/);

    await owner.close();
    await world.raw((channel) => channel.deleteQueue('history'));
    await expectHealth(waiting);
    await (await writer({ maxAge: '7d' })).write('b');
    for (const seen of [grouped, alone]) await expectSeen(seen, ['a', 'b']);
  });

  it('is refused a queue that it names as its stream', async () => {
    await world.declareQueue('history', { 'x-queue-type': 'quorum' });
    await expect(read({}, recorder())).rejects.toThrow('"history" is a queue, and no stream');
  });

  it('reports what retention deleted unread, and takes no hole for a gap', async () => {
    const { write } = await writer({ maxLengthBytes: 10_000 });
    const seen = recorder();
    const fill = async (from, count) => {
      for (const n of range(count)) await write({ n: from + n, text: 'x'.repeat(600) });
    };
    const first = await read({}, seen);
    await fill(0, 6);
    await world.until(() => expect(seen.calls).toHaveLength(6));
    expect(seen.calls[5].context.offset).toBeGreaterThan(5);
    expect(first.app.get(RabbitHealthIndicator).check().rabbitmq.streamGaps).toBeUndefined();
    await first.close();
    await fill(6, 40);
    const second = await read({}, seen);
    await world.until(() => expect(seen.payloads().at(-1).n).toBe(45));
    const { streamGaps } = second.app.get(RabbitHealthIndicator).check().rabbitmq;
    expect(streamGaps).toMatchObject({ analytics: { reason: 'retention', stream: 'history' } });
    expect(seen.calls.length).toBeLessThan(46);
    expect(streamGaps!.analytics.messages).toBeGreaterThanOrEqual(46 - seen.calls.length);
    expect(JSON.stringify(world.logger)).toContain('has skipped up to');
  });
});

describeOnBrokers(
  'A group',
  (world) => {
    const { read, writer, expectSeen } = helpers(world);
    const idle = () => world.memory!.idle();

    it('keeps a waiting retry, its attempts and what was finished past it through a deploy', async () => {
      const { write } = await writer();
      await write('a1', 'b1', 'a2', 'b2');
      const seen = recorder((word, { attempt }) => word === 'a1' && attempt < 3 && fail());
      const start = () =>
        read({ concurrency: 4, orderBy: (word) => word[0] }, seen, DeadLetter({ retry: ['1h', '2d'] }));
      const first = await start();
      await world.pass(2 * 3_600_000);
      await first.close();
      await start();
      await world.pass(46 * 3_600_000);
      expect(seen.payloads()).toEqual(['a1', 'b1', 'b2', 'a1']);
      await world.pass(2 * 3_600_000);
      expect(seen.payloads().slice(4)).toEqual(['a1', 'a2']);
    });

    it('repeats only the unfinished message after a lost connection', async () => {
      const { write } = await writer();
      await write(...range(10));
      const gate = deferred();
      const seen = recorder((n, { redelivered }) => (n === 3 && !redelivered ? gate.promise : undefined));
      await read({ concurrency: 2 }, seen);
      await expectSeen(seen, range(10));
      world.dropConnections();
      await expectSeen(seen, [...range(10), 3]);
      gate.resolve();
    });

    it('gives each message to the method that matches, and passes over the others', async () => {
      const Created = defineEvent({ exchange: 'orders', routingKey: 'order.created', schema: z.number() });
      const [created, paid, letters] = [recorder(), recorder(), recorder()];
      const stream = { name: 'history', bindings: [{ exchange: 'orders' }, { exchange: 'other' }] };
      const { client } = await world.start({
        controllers: [
          controllerOf({
            created: [StreamConsumer(Created, { ...GROUP, stream }), created],
            paid: [StreamConsumer({ ...GROUP, exchange: 'orders', routingKey: '*.paid' }), paid],
            dead: [DeadLetterConsumer('analytics'), letters],
          }),
        ],
      });
      await client.publish(Created, 1);
      await client.publish('order.shipped', 2, { exchange: 'orders' });
      await client.publish('order.paid', 3, { exchange: 'other' });
      await client.publish('order.paid', 4, { exchange: 'orders' });
      await client.publish('order.created', 'five', { exchange: 'orders' });
      await idle();
      expect([created, paid, letters].map((seen) => seen.payloads())).toEqual([[1], [4], ['five']]);
      expect(await client.stats('analytics')).toMatchObject({ lag: 0 });
    });

    it('runs batches on a provider, and pauses by its name', async () => {
      const batches: number[][] = [];
      @Injectable()
      class Projection {
        @StreamConsumer({ ...GROUP, batch: { size: 3, wait: 10 } })
        project(@Payload() numbers: number[]) {
          batches.push(numbers);
        }
      }
      const { write } = await writer();
      const { server } = await world.start({ providers: [Projection] });
      await server.pause('analytics');
      await write(...range(7));
      await idle();
      expect(batches).toEqual([]);
      await server.resume('analytics');
      await idle();
      expect(batches).toEqual([[0, 1, 2], [3, 4, 5], [6]]);
    });

    it.each([
      ['next', ['meanwhile']],
      ['1h', ['recent', 'meanwhile']],
    ])('counts %j from its start, though it can connect only later', async (from, expected) => {
      const { write } = await writer();
      await write('old');
      await world.pass(7_200_000);
      await write('recent');
      await world.pass(60_000);
      const seen = recorder();
      const controllers = [controllerWith(StreamConsumer({ ...GROUP, from } as never), seen)];
      world.goAway();
      await world.start({ controllers, options: { startup: { wait: false } } });
      await world.pass(7_200_000);
      world.comeBack();
      await world.memory!.publish('history', 'meanwhile');
      await expectSeen(seen, expected);
    });

    it.each([
      ['next', ['new']],
      [{ offset: 1 }, ['recent', 'new']],
      ['1h', ['recent', 'new']],
      [new Date(0), ['old', 'recent', 'new']],
    ])('begins at %j, also if it stops before its first message', async (from, expected) => {
      const { write } = await writer();
      await write('old');
      await world.pass(7_200_000);
      await write('recent');
      const seen = recorder();
      const first = await read({ from }, seen);
      await idle();
      await first.close();
      await write('new');
      await read({ from }, seen);
      await idle();
      expect(seen.payloads()).toEqual(expected);
    });

    it.each([1, 9])('reads a stream that was made again from its start, with %i messages in it', async (count) => {
      const { write } = await writer();
      await write('a', 'b', 'c');
      const seen = recorder();
      const first = await read({}, seen);
      await idle();
      await first.close();
      world.memory!.deleteQueue('history');
      await (await writer()).write(...range(count));
      const { app } = await read({}, seen);
      await world.pass(10_000);
      expect(seen.payloads()).toEqual(['a', 'b', 'c', ...range(count)]);
      expect(app.get(RabbitHealthIndicator).check().rabbitmq.streamGaps).toMatchObject({
        analytics: { reason: 'recreated' },
      });
    });

    it.each([
      ['binds', { exchange: 'orders' }, []],
      ['describes', { stream: { name: 'history' } }, []],
      ['lists in queues', {}, ['history']],
    ])('makes a stream that its application %s', async (_title, options, queues) => {
      const controllers = [controllerWith(StreamConsumer({ ...GROUP, ...options }), recorder())];
      await world.start({ options: { queues }, controllers });
      expect(world.memory!.queues()).toContain('history');
      expect(world.logger.problems).toEqual([]);
    });

    it.each([
      ['raw', { raw: true }, 'application/json'],
      ['binary', {}, 'application/octet-stream'],
      ['decoded', {}, 'application/x-view'],
    ])('keeps its place when a handler writes into its %s payload', async (_title, options, contentType) => {
      const { client } = await writer();
      await client.publish('history', Buffer.from('abc'), { contentType });
      const seen = recorder((bytes, context) => void [bytes.fill(0), context.content.fill(0)]);
      const codecs = [
        { contentType: 'application/x-view', encode: (bytes) => bytes, decode: (bytes) => bytes.subarray(1) },
      ];
      const controllers = [controllerWith(StreamConsumer({ ...GROUP, ...options }), seen)];
      for (let turn = 0; turn < 2; turn++) {
        const reader = await world.start({ options: { codecs }, controllers });
        await idle();
        await reader.close();
      }
      expect(seen.calls).toHaveLength(1);
      expect(world.logger.problems).toEqual([]);
    });

    it('takes only a few large bodies at a time', async () => {
      const { write } = await writer();
      await write(...range(200).map((n) => ({ n, text: 'x'.repeat(10_000) })));
      const gate = deferred();
      const seen = recorder(() => gate.promise);
      const { app } = await world.start({
        options: { limits: { consumerBytes: 100_000 } },
        controllers: [controllerWith(StreamConsumer(GROUP), seen)],
      });
      await world.until(() => expect(seen.calls).toHaveLength(1));
      const [source] = (app.get(RabbitHealthIndicator) as any).runtime.consumers
        .get('analytics')
        .consumer.sources.values();
      await world.until(() => expect(source.feed.waiting.length).toBeGreaterThan(0));
      expect(source.unsettledCount + source.feed.waiting.length).toBeLessThan(20);
      gate.resolve();
      await idle();
      expect(seen.payloads().map(({ n }) => n)).toEqual(range(200));
    });

    describe('is refused', () => {
      it.each([
        [{ from: 5 }, /from must be 'first', 'next'/],
        [{ group: 'history' }, /cannot have the name of its stream/],
        [{ stream: { name: 'history', type: 'quorum' } }, /use @QueueConsumer/],
        [{ ack: 'manual' }, /ack is not an option/],
      ])('with %j', async (options, error) => {
        await expect(read(options, recorder())).rejects.toThrow(error);
      });

      it("the name of another service's queue", async () => {
        await world.declareQueue('analytics', { 'x-queue-type': 'quorum' });
        await expect(read({}, recorder())).rejects.toThrow(/Rename the group/);
      });
    });
  },
  { only: (world) => !world.node },
);
