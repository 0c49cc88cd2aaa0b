import { expect, test } from '@jest/globals';
import { Test } from '@nestjs/testing';
import { getRabbitClientToken, QueueConsumer, RabbitModule, rabbitTransport, type RabbitClient } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { MemoryBroker } from 'nestjs-warren/testing';
import { controllerWith, recorder } from '../support/handlers.js';
import { LIBRARIES } from '../support/postgres/libraries.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { inbox } from './inbox-suite.js';

const describeWithPostgres = withPostgres();

describeWithPostgres(
  '@Inbox on connections that share the tables and a queue name',
  (world, site) => {
    /** Each connection has a broker of its own. `deliver` resolves to whether the handler ran. */
    async function start(name?: string, { queue = { name: 'q' }, library = 'pg', adapter = {} } = {}) {
      const db = await LIBRARIES[library](site.url, 3);
      world.onClose(() => db.close());
      const broker = new MemoryBroker();
      const handle = recorder();
      const controllers = [controllerWith([QueueConsumer({ queue, connection: name }), Inbox()], handle)];
      const options = { name, broker, database: db.adapter(adapter) };
      const imports = [RabbitModule.forRoot(options)];
      const moduleRef = await Test.createTestingModule({ imports, controllers }).setLogger(world.logger).compile();
      const app = moduleRef.createNestMicroservice({ ...rabbitTransport(name), logger: world.logger });
      world.onClose(() => app.close());
      await app.listen();
      const client = app.get<RabbitClient>(getRabbitClientToken(name));
      return async (messageId: string) => {
        const before = handle.calls.length;
        await client.publish('q', 1, { messageId });
        await broker.idle({ timeout: '20s' });
        return handle.calls.length > before;
      };
    }

    test.each(['pg', 'Kysely'])('handles an id once on each connection, with %s', async (library) => {
      const connections = [await start('eu', { library }), await start(undefined), await start('us', { library })];

      for (const deliver of connections) expect(await deliver('m')).toBe(true);
      for (const deliver of connections) expect(await deliver('m')).toBe(false);
    });

    test('stores any id as the text that it is', async () => {
      const ids = [`'); drop table notes; --`, `\\'`, '\\', '$$ $1 ?', '\u{1f407}'];
      const deliver = await start(undefined);

      for (const id of ids) expect([await deliver(id), await deliver(id)]).toEqual([true, false]);

      const rows = await site.query('select message_id from warren.warren_inbox');
      expect(rows.map(({ message_id }) => JSON.parse(`"${message_id}"`)).sort()).toEqual(ids.sort());
    });

    test('handles an id once on each connection while the queue replaces another', async () => {
      const queue = { name: 'q', replaces: 'old' };
      const connections = [await start(undefined, { queue }), await start('eu', { queue })];

      for (const deliver of connections) expect(await deliver('m')).toBe(true);
      for (const deliver of connections) expect(await deliver('m')).toBe(false);
    });

    test('shares its records with instances of 0.2.0, which name no connection', async () => {
      const connections = [await start(undefined), await start('eu')];
      const recordAsReleased = (id) =>
        site.query(
          `insert into warren.warren_inbox (queue, message_id, expires_at) values ('q', $1, 9e15)
          on conflict do nothing returning 1`,
          [id],
        );
      await recordAsReleased('old');

      for (const deliver of connections) expect(await deliver('old')).toBe(false);
      expect(await connections[1]('new')).toBe(true);
      expect(await recordAsReleased('new')).toEqual([]);
    });

    test('remembers an id for longer than the connection that handled it first', async () => {
      const brief = await start(undefined, { adapter: { inboxRetention: '1h' } });
      const long = await start('eu');
      await brief('m');
      await long('m');

      await site.query('delete from warren.warren_inbox where expires_at < $1', [Date.now() + 86_400_000]);

      expect(await long('m')).toBe(false);
    });
  },
  inMemory,
);

describeWithPostgres(
  "a handler's transaction, given to a connection with an adapter of its own",
  (world, site) => {
    async function publishThrough(url: string) {
      const db = await LIBRARIES.pg(url, 3);
      world.onClose(() => db.close());
      const broker = new MemoryBroker();
      const imports = [RabbitModule.forRoot({ name: 'other', broker, queues: ['out'], database: db.adapter() })];
      const outcomes: string[] = [];
      const handle = async (_payload, { transaction }) => {
        const published = app.get(getRabbitClientToken('other')).publish('out', 1, { outbox: transaction });
        outcomes.push(await published.then(() => 'resolved', String));
      };
      const { app, client } = await site.start({ imports, controllers: inbox(handle) });
      await client.publish('q', 1);
      await world.memory!.idle();
      await broker.idle();
      return { outcomes, sent: broker.messages('out').length, left: await site.count('outbox') };
    }

    test('commits the message if both use one database', async () => {
      expect(await publishThrough(site.url)).toEqual({ outcomes: ['resolved'], sent: 1, left: 0 });
    });

    test('is refused if that connection would never read the row', async () => {
      const elsewhere = site.server.urlOf(await site.server.createDatabase());

      const outcomes = [expect.stringContaining('belongs to another database')];
      expect(await publishThrough(elsewhere)).toEqual({ outcomes, sent: 0, left: 0 });
    });
  },
  inMemory,
);
