import { expect, test } from '@jest/globals';
import { EventPattern } from '@nestjs/microservices';
import { DeadLetter, DeadLetterConsumer, QueueConsumer, RpcHandler } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { LIBRARIES } from '../support/postgres/libraries.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { deferred, failureOf } from '../support/waiting.js';
import { describeInboxWith, inbox } from './inbox-suite.js';

const describeWithPostgres = withPostgres();
const options = { queues: ['out'] };

for (const library of Object.keys(LIBRARIES)) describeInboxWith(library, describeWithPostgres);

describeWithPostgres('@Inbox', (world, site) => {
  const note = (context, text) => context.transaction.query('insert into notes (text) values ($1)', [text]);
  const expectNotes = (notes) => world.until(async () => expect((await site.notes()).sort()).toEqual(notes));

  test.each(['commits', 'fails'])('has one effect of copies on two instances, when the first %s', async (fate) => {
    const release = deferred();
    const handle = recorder(async (_payload, context) => {
      const isFirst = handle.calls.length === 1;
      await note(context, isFirst ? 'first' : 'second');
      await release.promise;
      if (isFirst && fate === 'fails') fail();
    });
    const start = () => site.start({ controllers: inbox(handle, { prefetch: 1 }) });
    const instances = [await start(), await start()];

    for (const copy of range(2)) await instances[0].client.publish('q', copy, { messageId: 'm' });
    await world.until(async () => (await site.query('select 1 from pg_locks where not granted')).length === 1);
    release.resolve();

    await expectNotes([fate === 'commits' ? 'first' : 'second']);
    await world.expectDepth('q.dlq', fate === 'commits' ? 0 : 1);
    for (const { close } of instances) await close();
    expect(handle.calls).toHaveLength(fate === 'commits' ? 1 : 2);
    expect(await world.depth('q')).toBe(0);
  });

  test('runs a replayed dead letter, and the same id on another queue', async () => {
    let isBroken = true;
    const Handlers = controllerOf({
      one: [[Inbox(), QueueConsumer('q')], (_, context) => note(context, 'q').then(() => isBroken && fail())],
      other: [[QueueConsumer('other'), Inbox()], (_, context) => note(context, 'other').then(() => fail())],
      dead: [[DeadLetterConsumer('other'), Inbox()], (_, context) => note(context, 'dead')],
    });
    const { client } = await site.start({ controllers: [Handlers] });
    for (const queue of ['q', 'other']) await client.publish(queue, 1, { messageId: 'm' });
    await world.expectDepth('q.dlq', 1);
    await expectNotes(['dead']);

    isBroken = false;
    await client.deadLetters('q').replay();

    await expectNotes(['dead', 'q']);
  });

  test('runs a dead letter that is replayed with a new payload', async () => {
    const handle = (payload, context) => note(context, payload).then(() => payload === 'broken' && fail());
    const { client } = await site.start({ controllers: inbox(handle) });
    await client.publish('q', 'broken', { messageId: 'm' });
    await world.expectDepth('q.dlq', 1);

    await client.deadLetters('q').replay({ transform: () => 'mended' });

    await expectNotes(['mended']);
  });

  test('parks a message with no id, with the reason', async () => {
    const handle = recorder();
    const Handlers = controllerOf({
      plain: [[QueueConsumer('q'), DeadLetter({ retry: ['1h'] }), Inbox()], handle],
      chosen: [[QueueConsumer('chosen'), Inbox<any>({ id: ({ order }) => order.id })], handle],
    });
    const { client } = await site.start({ controllers: [Handlers] });

    await world.send('q', '1');
    for (const order of [{ id: 7 }, { id: '7' }, {}, null, { id: 'x'.repeat(2000) }])
      await client.publish('chosen', { order });

    await world.expectDepth('q.dlq', 1);
    await world.expectDepth('chosen.dlq', 3);
    const reasons = async (queue) =>
      (await client.deadLetters(queue).peek()).map((it) => it.deadLetter!.error!.message);
    expect(await reasons('q')).toEqual([expect.stringContaining('it has no messageId')]);
    expect(await reasons('chosen')).toEqual(Array(3).fill(expect.stringContaining('The id function of @Inbox')));
    await world.until(async () => (await site.count('inbox')) === 1);
    expect(handle.calls).toHaveLength(1);
  });

  test('holds an ack until the commit, and rolls back for any other settlement', async () => {
    const seen = new Set();
    const settle = {
      ack: (context) => context.ack(),
      'ack and throw': (context) => (context.ack(), fail()),
      retry: (context) => context.retry(10),
      defer: (context) => context.defer(10),
      reject: (context) => context.reject('no'),
    };
    const handle = async (how, context) => {
      await note(context, seen.has(how) ? `${how} again` : how);
      if (!seen.has(how) && seen.add(how)) settle[how](context);
    };
    const { client } = await site.start({ controllers: inbox(handle) });

    for (const how of Object.keys(settle)) await client.publish('q', how);

    await expectNotes(['ack', 'defer again', 'retry again']);
    expect((await world.take('q.dlq', 2)).map(({ json }) => json).sort()).toEqual(['ack and throw', 'reject']);
  });

  test('has one effect when the connection is lost under the handler', async () => {
    const handle = recorder(async (_payload, context) => {
      await note(context, 'once');
      if (handle.calls.length === 1) world.dropConnections();
    });
    const { client, close } = await site.start({ controllers: inbox(handle, { concurrency: 1 }) });
    await world.send('q', '1', { messageId: 'm' });
    await world.until(() => handle.calls.length > 0);

    await client.publish('q', 2);

    await world.until(() => handle.payloads().includes(2));
    await expectNotes(['once', 'once']);
    await close();
    expect(await site.notes()).toHaveLength(2);
  });
});

describeWithPostgres(
  '@Inbox, whatever the broker,',
  (world, site) => {
    const sent = () => world.memory!.messages('out').map(({ payload }) => payload);

    test('has a cancel join its transaction', async () => {
      const handle = (isGood, { transaction: outbox }) =>
        client.cancel(`hold ${isGood}`, { outbox }).then(() => isGood || fail());
      const { client, send } = await site.start({ options, controllers: inbox(handle) });

      for (const isGood of [false, true]) {
        await send('out', isGood, { messageId: `hold ${isGood}`, delay: '1h' });
        await client.publish('q', isGood);
      }
      await world.memory!.advance('61m');

      expect(sent()).toEqual([false]);
    });

    test('works on a pool of one', async () => {
      const { client } = await site.start({
        options,
        poolSize: 1,
        controllers: inbox((n, context) => context.publish('out', n)),
      });
      for (const n of range(10)) await client.publish('q', n);
      await world.memory!.idle();
      expect(sent()).toEqual(range(10));
    });

    test('does not count the wait for a connection against the timeout', async () => {
      const handle = recorder();
      const { client, db } = await site.start({ poolSize: 2, controllers: inbox(handle, { timeout: '1s' }) });

      await db.transaction(async (tx) => {
        await db.execute(tx, 'lock table warren.warren_inbox');
        for (const n of range(3)) await client.publish('q', n);
        await world.until(async () => (await world.depth('q')) === 0);
        await new Promise<void>((resolve) => world.memory!.clock.setTimer(1200, resolve));
      });
      await world.memory!.idle();

      expect(handle.payloads()).toEqual(range(3));
      expect(await world.depth('q.dlq')).toBe(0);
    });

    test('forgets a message after inboxRetention', async () => {
      const handle = recorder();
      const { client } = await site.start({ adapter: { inboxRetention: '1h' }, controllers: inbox(handle) });
      for (const turn of range(2)) {
        await client.publish('q', turn, { messageId: 'm' });
        await world.memory!.advance('40m');
      }
      await world.until(async () => (await site.count('inbox')) === 0);

      await client.publish('q', 2, { messageId: 'm' });

      await world.memory!.idle();
      expect(handle.payloads()).toEqual([0, 2]);
    });

    test('waits for a database that is down, and parks nothing', async () => {
      const handle = recorder();
      const { client } = await site.start({ controllers: inbox(handle) });
      await site.server.stop();
      try {
        for (const n of range(20)) await client.publish('q', n);
        await world.until(() => world.logger.text.includes('@Inbox cannot use the database'));
      } finally {
        await site.server.start();
      }

      await world.memory!.idle({ timeout: '20s' });

      expect(handle.calls).toHaveLength(20);
      expect(await world.depth('q.dlq')).toBe(0);
    });

    test.each([
      ['batch', [QueueConsumer({ queue: 'q', batch: { size: 2, wait: 1 } }), Inbox()], 'excludes batch'],
      ['manual acks', [QueueConsumer({ queue: 'q', ack: 'manual' }), Inbox()], "excludes ack: 'manual'"],
      ['early acks', [QueueConsumer({ queue: 'q', ack: 'on-delivery' }), Inbox()], "excludes ack: 'on-delivery'"],
      ['an RPC handler', [RpcHandler('r'), Inbox()], 'needs @QueueConsumer'],
      ['a pattern', [EventPattern('p'), Inbox()], 'needs @QueueConsumer'],
      ['a plain method', [Inbox()], 'needs @QueueConsumer'],
      ['itself twice', [QueueConsumer('q'), Inbox(), Inbox()], 'is applied twice'],
      ['a bad option', [QueueConsumer('q'), Inbox({ id: 'id' } as never)], 'id must be a function'],
    ])('refuses %s at start-up', async (_, decorators, reason) => {
      const { message } = await failureOf(site.start({ controllers: [controllerWith(decorators)] }));
      expect(message).toContain('Handlers.handle');
      expect(message).toContain(reason);
    });

    test('says that it needs a database, and that a context without it has no transaction', async () => {
      expect((await failureOf(world.start({ controllers: inbox(() => {}) }))).message).toContain('needs a database');
      const handle = recorder();
      const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('q'), handle)] });
      await client.publish('q', 1);
      await world.memory!.idle();
      expect(() => handle.calls[0].context.transaction).toThrow('@Inbox');
    });
  },
  inMemory,
);
