import { expect, test } from '@jest/globals';
import { Test } from '@nestjs/testing';
import { getRabbitClientToken, QueueConsumer, RabbitModule, rabbitTransport, type RabbitClient } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { MemoryBroker } from 'nestjs-warren/testing';
import { controllerWith, recorder } from '../support/handlers.js';
import { LIBRARIES } from '../support/postgres/libraries.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';

withPostgres()(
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

    test('does so too while the queue replaces another', async () => {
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
