// Tables of version 1, made and used by the release that introduced them.
import { join } from 'node:path';
import { beforeAll, expect, jest, test } from '@jest/globals';
import { Test } from '@nestjs/testing';
import { QueueConsumer } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { OUTBOX } from '../../lib/util/tuning/postgres.js';
import { warren } from '../cli/warren.js';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { LIBRARIES } from '../support/postgres/libraries.js';
import { withPostgres } from '../support/postgres/suites.js';
import { buildReleased } from '../support/released.js';
import { failureOf, sleep } from '../support/waiting.js';

const describeWithPostgres = withPostgres();
const options = { queues: ['q'] };

describeWithPostgres(
  'tables of version 1',
  (world, site) => {
    let released;
    beforeAll(async () => {
      const folder = join(buildReleased('0.2.0'), 'dist/esm');
      released = { ...(await import(join(folder, 'index.js'))), ...(await import(join(folder, 'postgres/index.js'))) };
    }, 180_000);

    async function startReleased(handle?) {
      const db = await LIBRARIES.pg(site.url, 8);
      world.onClose(() => db.close());
      const database = released.fromPg(db.root);
      const moduleRef = await Test.createTestingModule({
        imports: [released.RabbitModule.forRoot({ ...world.connection, ...options, database })],
        controllers: handle ? [controllerWith([released.QueueConsumer('in'), released.Inbox()], handle)] : [],
      })
        .setLogger(world.logger)
        .compile();
      const app = moduleRef.createNestMicroservice({ ...released.rabbitTransport(), logger: world.logger });
      let closing: Promise<void> | undefined;
      const close = () => (closing ??= app.close());
      world.onClose(close);
      await app.listen();
      const client = app.get(released.RabbitClient);
      const send = (to, payload, more = {}) =>
        db.transaction((outbox) => client.publish(to, payload, { ...more, outbox }));
      return { client, db, close, send };
    }

    const definitionOf = async (schema: string) => {
      const rows = await site.query(
        `select concat_ws(' ', table_name, column_name, data_type, column_default, is_nullable) as line
          from information_schema.columns where table_schema = $1
        union all select indexdef from pg_indexes where schemaname = $1
        union all select pg_get_functiondef(oid) from pg_proc where pronamespace = $1::text::regnamespace
        union all select pg_get_triggerdef(pg_trigger.oid) from pg_trigger join pg_class on pg_class.oid = tgrelid
          where relnamespace = $1::text::regnamespace`,
        [schema],
      );
      return rows.map(({ line }) => line.replaceAll(new RegExp(`"?${schema}"?\\.warren_`, 'g'), 'warren_'));
    };

    test.each(['start-up', 'warren sql'])('keep their rows and become like new ones through %s', async (how) => {
      const old = await startReleased(() => {});
      await old.client.publish('in', 'handled', { messageId: 'handled' });
      await world.until(async () => expect(await site.count('inbox')).toBe(1));
      await old.close();
      const headers = { bytes: Buffer.from([0, 255]) };
      for (const n of range(3)) await old.send('q', n, { partitionKey: 'k', headers });
      await old.send('q', 'delayed', { delay: 500 });
      await old.send('q', 'cancelled', { delay: '1h', messageId: 'cancelled' });
      const adapter = { migrate: how === 'start-up' };
      if (!adapter.migrate) {
        expect((await failureOf(site.start({ adapter }))).message).toContain('warren sql --schema "warren" --from 1');
        await site.query((await warren(['sql', '--from', '1'])).stdout);
      }

      const handle = recorder();
      const controllers = [controllerWith([QueueConsumer({ queue: 'in', concurrency: 1 }), Inbox()], handle)];
      const { client } = await site.start({ options, adapter, controllers });

      const arrived = await world.take('q', 4);
      const keyed = arrived.filter(({ json }) => json !== 'delayed');
      expect(keyed.map(({ json }) => json)).toEqual(range(3));
      expect(keyed[0].properties.headers).toMatchObject(headers);
      expect(await client.cancel('cancelled')).toBe(true);
      for (const messageId of ['handled', 'new']) await client.publish('in', messageId, { messageId });
      await world.until(() => expect(handle.payloads()).toEqual(['new']));
      await site.start({ adapter: { schema: 'fresh' } });
      expect((await definitionOf('warren')).sort()).toEqual((await definitionOf('fresh')).sort());
      // The release made the queue, with its delivery limit.
      expect(world.logger.problems).toEqual([expect.stringContaining('"in" has a delivery limit of 20')]);
    });

    test('are migrated under a running instance, which goes on writing and sending', async () => {
      const old = await startReleased();
      const written = range(4).map(() => 0);
      let isWriting = true;
      // Half of the writers lock the two tables in the opposite order.
      const write = async (writer: number) => {
        for (; isWriting; written[writer]++) {
          const n = written[writer];
          await old.db.transaction(async (outbox) => {
            const steps = [
              () => old.client.publish('q', { writer, n }, { outbox, partitionKey: writer }),
              () => old.client.publish('q', { delayed: `${writer}.${n}` }, { outbox, delay: 20 }),
            ];
            for (const step of writer % 2 ? steps.toReversed() : steps) await step().then(() => sleep(5));
          });
        }
      };
      const writers = Promise.all(range(4).map(write));
      const progress = async () => {
        const target = Math.max(...written) + 10;
        await Promise.race([writers, world.until(() => written.every((count) => count >= target))]);
      };

      await progress();
      const instances = await Promise.all(range(2).map(() => site.start({ options })));
      await progress();
      await instances[0].send('q', { delayed: 'replaced' }, { delay: '1h', delayKey: 'k' });
      await instances[1].send('q', { delayed: 'sent by the release' }, { delay: 1500, delayKey: 'k' });
      await Promise.all(instances.map(({ close }) => close()));
      await progress();
      isWriting = false;
      await writers;

      const total = written.reduce((sum, count) => sum + count);
      const arrived = (await world.take('q', 2 * total + 1)).map(({ json }) => json);
      for (const [writer, count] of written.entries())
        expect(arrived.filter((each) => each.writer === writer).map(({ n }) => n)).toEqual(range(count));
      expect(new Set(arrived.flatMap(({ delayed }) => delayed ?? [])).size).toBe(total + 1);
      await site.drained();
      expect([await site.count('outbox_delayed'), await world.depth('q')]).toEqual([0, 0]);
      expect(world.logger.problems).toEqual([]);
    });

    test('stay writable while a long transaction holds the migration up', async () => {
      const waits = { migrationLockWait: 50, migrationTimeout: 300 };
      for (const [name, milliseconds] of Object.entries(waits)) {
        const replaced = jest.replaceProperty(OUTBOX, name as never, milliseconds as never);
        world.onClose(() => replaced.restore());
      }
      const old = await startReleased();

      await old.db.transaction(async (backup) => {
        await backup.query('table warren.warren_outbox_delayed');
        for (const library of Object.keys(LIBRARIES)) {
          const starting = failureOf(site.start({ library }));
          await old.send('q', library, { delay: 1 });
          expect((await starting).message).toContain('a long transaction or a backup keeps them locked');
        }
      });

      await (await site.start({ options })).send('q', 'new', { delay: 1, delayKey: 'k' });
      await world.expectDepth('q', Object.keys(LIBRARIES).length + 1);
    }, 120_000);

    test('let the release start again after a rollback, as the changelog describes', async () => {
      const current = await site.start({ options });
      await current.close();
      await current.send('q', 1, { partitionKey: 'k' });
      expect((await failureOf(startReleased())).message).toContain('has version 2');

      await site.query('delete from warren.warren_version where version = 2');

      await (await startReleased()).send('q', 2, { partitionKey: 'k' });
      await (await site.start({ options })).send('q', 3, { partitionKey: 'k' });
      expect((await world.take('q', 3)).map(({ json }) => json)).toEqual([1, 2, 3]);
    });
  },
  { only: (world) => Boolean(world.node) },
);
