import { expect, test } from '@jest/globals';
import { defineEvent } from 'nestjs-warren/contracts';
import { z } from 'zod';
import { range } from '../support/handlers.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { deferred, failureOf } from '../support/waiting.js';

const describeWithPostgres = withPostgres();
const options = { queues: ['q'] };

describeWithPostgres('the outbox', (world, site) => {
  const taken = async (count: number, queue = 'q') => {
    const payloads = (await world.take(queue, count)).map(({ json }) => json);
    await site.drained();
    expect(await world.depth(queue)).toBe(0);
    return payloads;
  };

  test('a message arrives as it would have without the outbox, fixed at the call', async () => {
    const middleware = [{ send: (message) => void (message.headers.tenant = 'a') }];
    const { client, db } = await site.start({ options: { ...options, middleware, appId: 'app' } });
    const given = {
      headers: { nested: { at: new Date(5), bytes: Buffer.from([0, 255]) } },
      messageId: 'm',
      timestamp: 17,
      priority: 3,
      ttl: '1h',
      type: 't',
      correlationId: 'c',
      replyTo: 'r',
      contentEncoding: 'gzip',
      partitionKey: 'k',
    };
    const payload = { text: 'nul \0' };

    await client.publish('q', payload, given);
    await db.transaction(async (outbox) => {
      await client.publish('q', payload, { ...given, outbox });
      payload.text = 'changed';
    });

    const [direct, relayed] = await world.take('q', 2);
    expect(relayed.content).toEqual(direct.content);
    expect(relayed.properties).toEqual(direct.properties);
    expect(relayed.properties.headers).toMatchObject({ tenant: 'a' });
  });

  test('messages of one key leave in commit order, whichever was written first', async () => {
    const { client, db, send } = await site.start({ options });
    world.goAway();

    await db.transaction(async (outbox) => {
      await client.publish('q', 'second', { outbox, partitionKey: 'k' });
      await client.publish('q', 'third', { outbox, partitionKey: 'k' });
      await send('q', 'first', { partitionKey: 'k' });
    });
    world.comeBack();

    expect(await taken(3)).toEqual(['first', 'second', 'third']);
  });

  test('three instances behind PgBouncer send each message once, and each key in order', async () => {
    const url = site.server.urlOf(site.name, { through: await site.server.startBouncer() });
    const instances = await Promise.all(range(3).map(() => site.start({ url, options })));
    await site.query('create table counters as select generate_series(0, 3) as key, 0 as n');

    // The message is written before the row's lock is taken, so only the commit can give the order.
    const commits: string[][] = range(4).map(() => []);
    await Promise.all(
      range(9).map(async (writer) => {
        const { client, db } = instances[writer % 3];
        for (const turn of range(20)) {
          const [key, id] = [turn % 4, `${writer}.${turn}`];
          await db.transaction(async (outbox) => {
            await client.publish('q', { key, id }, { outbox, partitionKey: `key ${key}` });
            await outbox.query('update counters set n = n + 1 where key = $1', [key]);
            commits[key].push(id);
          });
        }
      }),
    );

    const arrived = await taken(180);
    expect(range(4).map((key) => arrived.filter((each) => each.key === key).map(({ id }) => id))).toEqual(commits);
    expect(world.logger.problems).toEqual([]);
  });

  test('a row that commits after a later one has been sent is still sent', async () => {
    const { client, db, send } = await site.start({ options });

    await db.transaction(async (outbox) => {
      await client.publish('q', 'slow', { outbox });
      await send('q', 'quick');
      await world.expectDepth('q', 1);
    });

    expect(await taken(2)).toEqual(['quick', 'slow']);
  });

  test('what the broker refuses or cannot route is parked, and the others go once', async () => {
    await world.declareQueue('full', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
    const { client, db } = await site.start({ options });

    await db.transaction(async (outbox) => {
      const publish = (key, payload, more = {}) => client.publish(key, payload, { outbox, ...more });
      await publish('q', 1);
      await publish('full', 'nacked');
      await publish('nowhere', 'unroutable', { partitionKey: 'k', ttl: '1h' });
      await publish('q', 2, { partitionKey: 'k' });
      await publish('q', 'no exchange', { exchange: 'missing' });
      await publish('q', 'wrong login', { userId: 'another' });
      await publish('nowhere', 'may go unheard', { mandatory: false });
      await publish('q', 3);
    });

    await world.expectDepth('q', 3);
    expect(await site.count('outbox')).toBeGreaterThan(0);
    await world.memory?.advance('5s');
    expect((await taken(3)).sort()).toEqual([1, 2, 3]);
    const parked = client.deadLetters('warren.parked');
    const records = (await parked.peek()).map(({ payload, routingKey, deadLetter }) => [
      payload,
      routingKey,
      deadLetter!.reason,
    ]);
    expect(records.sort()).toEqual([
      ['nacked', 'full', 'maxlen'],
      ['no exchange', 'q', 'unroutable'],
      ['unroutable', 'nowhere', 'unroutable'],
      ['wrong login', 'q', 'rejected'],
    ]);

    await world.declareQueue('nowhere');
    expect(await parked.replay({ filter: ({ routingKey }) => routingKey === 'nowhere' })).toBe(1);
    const [replayed] = await world.take('nowhere');
    expect(replayed.json).toBe('unroutable');
    expect(replayed.properties.headers).toMatchObject({ 'warren-partition-key': 'k' });
  });

  test('a broker outage loses and parks nothing', async () => {
    const { client, send } = await site.start({ options });
    const disconnected = deferred<unknown>();
    client.on('disconnect', disconnected.resolve);
    world.goAway();
    await disconnected.promise;

    for (const n of range(5)) await send('q', n, { partitionKey: 'k', delay: n === 4 ? 50 : 0, timeout: 2000 });
    await world.pass(world.memory ? 30 * 86_400_000 : 100);
    await world.until(async () => expect(await site.count('outbox')).toBe(5));
    world.comeBack();

    expect(await taken(5)).toEqual(range(5));
    expect(world.logger.text).not.toContain('parked');
  });

  test('a delay waits in its row until it is due, or is cancelled', async () => {
    const { client, send } = await site.start({ options });
    const began = world.now();
    await send('q', 'due', { messageId: 'due', delay: 300 });
    await send('q', 'cancelled', { messageId: 'cancelled', deliverAt: began + 3_600_000 });
    await send('q', 'at once', { messageId: 'at once' });

    expect(await client.cancel('cancelled')).toBe(true);
    for (const id of ['cancelled', 'at once', 'unknown']) expect(await client.cancel(id)).toBe(false);
    await world.expectDepth('q', 2);

    expect(world.now() - began).toBeGreaterThanOrEqual(300);
    expect(await client.cancel('due')).toBe(false);
    expect(await site.count('outbox_delayed')).toBe(0);
    expect((await taken(2)).sort()).toEqual(['at once', 'due']);
  });

  test('closing sends what was just committed, and the next instance sends what was left', async () => {
    const first = await site.start({ options });
    await first.send('q', 'before');
    await first.close();
    expect(await world.depth('q')).toBe(1);
    await first.send('q', 'after');

    await site.start({ options });

    expect(await taken(2)).toEqual(['before', 'after']);
  });
});

describeWithPostgres(
  'the outbox, whatever the broker,',
  (world, site) => {
    const delivered = async (queue = 'q') => {
      await world.memory!.idle({ timeout: '20s' });
      return world.memory!.messages(queue).map(({ payload }) => payload);
    };

    test('refuses a bad payload or option at the call, and leaves the transaction usable', async () => {
      const Sync = defineEvent({ routingKey: 'q', schema: z.int() });
      const Async = defineEvent({ routingKey: 'q', schema: z.int().refine(async (n) => n > 0) });
      const { client, db } = await site.start({ options });

      await db.transaction(async (outbox) => {
        const refusal = (to, payload, more = {}) => failureOf(client.publish(to, payload, { outbox, ...more }));
        const circle = {};
        Object.assign(circle, { circle });
        expect(await refusal('q', circle)).toMatchObject({ outcome: 'not-sent' });
        expect(await refusal('q', 1, { priority: 300 })).toMatchObject({ outcome: 'not-sent' });
        expect(await refusal('q', 1, { signal: AbortSignal.abort() })).toMatchObject({ outcome: 'not-sent' });
        expect(await refusal(Sync, 'one')).toMatchObject({ code: 'CONTRACT' });
        expect(await refusal(Async, -1, { partitionKey: 'k' })).toMatchObject({ code: 'CONTRACT' });
        expect(await refusal(Async, -2, { delay: 1 })).toMatchObject({ code: 'CONTRACT' });
        await client.publish(Async, 1, { outbox });
        await client.publish(Sync, 2, { outbox });
        await client.transaction((batch) => batch.publish(Sync, 3, { outbox }));
        expect(await delivered()).toEqual([]);
      });

      await world.memory!.advance('1s');
      expect(await delivered()).toEqual([1, 2, 3]);
    });

    test('gives up on a check that outlasts the timeout', async () => {
      const verdict = deferred<boolean>();
      const Slow = defineEvent({ routingKey: 'q', schema: z.int().refine(async () => verdict.promise) });
      const { send } = await site.start({ options });
      world.onClose(() => verdict.resolve(true));

      const error = await failureOf(send(Slow, 1, { timeout: 50 }));

      expect(error.message).toContain('within 50ms. Roll the transaction back.');
      expect(await delivered()).toEqual([]);
    }, 15_000);

    test('says that it needs a database', async () => {
      const { client } = await world.start({ options });
      expect((await failureOf(client.publish('q', 1, { outbox: {} }))).message).toContain('needs a database');
      expect((await failureOf(client.cancel('m'))).message).toContain('needs a database');
    });

    test.each(['read committed', 'serializable'])('makes no %s transactions collide over keys', async (level) => {
      const { client, db } = await site.start({ options });
      const halfway = [deferred(), deferred()];
      const write = (me: number, keys: string[]) =>
        db.transaction(async (outbox) => {
          await outbox.query(`set transaction isolation level ${level}`);
          for (const partitionKey of keys) {
            await client.publish('q', me, { outbox, partitionKey });
            halfway[me].resolve();
            await halfway[1 - me].promise;
          }
        });
      const keys = range(150).map(String);

      await Promise.all([write(0, keys), write(1, keys.toReversed())]);

      expect(await delivered()).toHaveLength(300);
    });

    test('follows savepoints', async () => {
      const { client, db } = await site.start({ options });
      await db.transaction(async (outbox) => {
        await outbox.query('savepoint s');
        await client.publish('q', 'undone', { outbox, partitionKey: 'k' });
        await outbox.query('rollback to s');
        await client.publish('q', 'kept', { outbox, partitionKey: 'k' });
      });
      expect(await delivered()).toEqual(['kept']);
    });

    test('has each delay fall due in its turn under advance()', async () => {
      const { send } = await site.start({ options });
      for (const hours of [3, 1, 2]) await send('q', hours, { delay: `${hours}h` });

      await world.memory!.advance('59m');
      expect(await delivered()).toEqual([]);
      await world.memory!.advance('62m');
      expect(world.memory!.messages('q').map(({ payload }) => payload)).toEqual([1, 2]);
    });

    test('never sends a message that falls due while its cancel is open', async () => {
      const { client, db, send } = await site.start({ options });
      for (const messageId of ['a', 'b']) await send('q', messageId, { messageId, delay: '1h' });

      await db.transaction(async (outbox) => {
        expect(await client.cancel('a', { outbox })).toBe(true);
        await world.memory!.advance('2h');
        expect(await delivered()).toEqual(['b']);
      });

      expect(await delivered()).toEqual(['b']);
    });

    test('sends a backlog of more rows and bytes than it holds at once, in order', async () => {
      const { client, db } = await site.start({ options });
      await db.transaction(async (outbox) => {
        await client.publish('q', 0, { outbox });
        await outbox.query(`insert into warren.warren_outbox (connection, due_at, envelope, body)
          select connection, due_at, envelope, (n || repeat(' ', case when n < 6 then 9000000 else 0 end))::bytea
          from warren.warren_outbox, generate_series(1, 6999) as n order by n`);
      });
      expect(await delivered()).toEqual(range(7000));
    });

    test('takes over from a relay that died with the lease', async () => {
      const { send } = await site.start({ options });
      await site.query("update warren.warren_outbox_lease set holder = 'dead', expires_at = now() + '1 hour'");
      await send('q', 1);
      expect(await delivered()).toEqual([]);

      await site.query('update warren.warren_outbox_lease set expires_at = now()');

      expect(await delivered()).toEqual([1]);
    });

    test('hands over to an instance that still has its broker', async () => {
      const { MemoryBroker } = await import('nestjs-warren/testing');
      const broker = new MemoryBroker();
      const cutOff = await site.start({ options: { ...options, broker } });
      broker.block();
      await cutOff.send('q', 1);
      await world.until(async () => expect(await site.count('outbox_lease where expires_at > now()')).toBe(1));
      await site.start({ options });
      expect(await delivered()).toEqual([]);

      broker.stop();

      await world.expectDepth('q', 1);
    });
  },
  inMemory,
);
