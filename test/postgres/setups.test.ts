// Databases and libraries that are set up differently from their defaults.
import { readFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { expect, jest, test } from '@jest/globals';
import { Kysely, ParseJSONResultsPlugin, PostgresDialect } from 'kysely';
import { QueueConsumer, RabbitHealthIndicator } from 'nestjs-warren';
import { defineEvent } from 'nestjs-warren/contracts';
import { fromKysely, fromPg, Inbox } from 'nestjs-warren/postgres';
import pg from 'pg';
import { z } from 'zod';
import { OUTBOX } from '../../lib/util/tuning/postgres.js';
import { warren } from '../cli/warren.js';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { LIBRARIES } from '../support/postgres/libraries.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';

const describeWithPostgres = withPostgres();
const options = { queues: ['q'] };

/** Binds every string as TEXT, as Prisma's Rust engine does, where pg leaves the type for PostgreSQL to infer. */
class TextBindingClient extends pg.Client {
  override query(text, values?, ...rest): any {
    const cast = (placeholder, place) => (Buffer.isBuffer(values[place - 1]) ? placeholder : `(${placeholder}::text)`);
    return Reflect.apply(super.query, this, [text.replace(/\$(\d+)/g, cast), values, ...rest]);
  }
}

function parseIfJson(text: string) {
  try {
    return JSON.parse(text);
  } catch {
    return text.trim();
  }
}

describeWithPostgres(
  'the outbox and the inbox',
  (world, site) => {
    const idle = () => world.memory!.idle({ timeout: '20s' });
    const payloads = () => world.memory!.messages('q').map(({ payload }) => payload);

    function poolWith(settings: pg.PoolConfig = {}) {
      const pool = new pg.Pool({ connectionString: site.url, ...settings });
      world.onClose(() => pool.end());
      return pool;
    }

    /** Makes the library run each of its statements, and checks what comes of them. */
    async function expectEverythingToWork(database) {
      const Positive = defineEvent({ routingKey: 'q', schema: z.int().refine(async (n) => n > 0) });
      const handle = recorder(async (_payload, context) => {
        const outbox = context.transaction;
        const publish = (to, payload, more = {}) => client.publish(to, payload, { outbox, ...more });
        await publish('q', { text: '[1]' }, { partitionKey: '{"a":1}' });
        await publish('q', 'by id', { messageId: 'm', delay: '1h' });
        await publish('q', 'by key', { delayKey: 'cancelled', delay: '1h' });
        await publish('q', 'replaced', { delayKey: 'k', delay: '1h' });
        await publish(Positive, 1, { delayKey: 'k', delay: '1h' });
        await failureOf(publish(Positive, -1));
      });
      const controllers = [controllerWith([QueueConsumer('in'), Inbox()], handle)];
      await (await world.start({ options: { database } })).close();
      const { app, client } = await world.start({ options: { ...options, database }, controllers });
      await site.query(`insert into warren.warren_inbox values (1, 'in', 'expired');
        insert into warren.warren_outbox (due_at, connection, envelope, body) values (1, '', 'unreadable', '')`);

      for (const copy of range(2)) await client.publish('in', copy, { messageId: 'same' }).then(idle);
      expect([await client.cancel('m'), await client.cancel({ delayKey: 'cancelled' })]).toEqual([true, true]);
      await world.memory!.advance('61m', { timeout: '20s' });

      expect(handle.calls).toHaveLength(1);
      expect(payloads()).toEqual([{ text: '[1]' }, 1]);
      const health = () => app.get(RabbitHealthIndicator).check().rabbitmq;
      await world.until(() => expect(health()).toMatchObject({ status: 'up', outbox: { backlog: 0, stuck: 1 } }));
      await world.until(async () => expect(await site.count('inbox')).toBe(1));
      expect(world.logger.problems.filter((line) => !line.includes('neither sent nor parked'))).toEqual([]);
    }

    test('work with a library that binds strings as text', async () => {
      const pool = poolWith({ Client: TextBindingClient });
      await expect(pool.query('insert into notes (id, text) values ($1, $1)', ['1'])).rejects.toThrow('of type text');
      await expectEverythingToWork(fromPg(pool));
    });

    test("work with Kysely's ParseJSONResultsPlugin", () => {
      const dialect = new PostgresDialect({ pool: poolWith() });
      return expectEverythingToWork(fromKysely(new Kysely({ dialect, plugins: [new ParseJSONResultsPlugin()] })));
    });

    test('work with parsers that turn text into JSON and every other type into something else', () => {
      const getTypeParser = (type) => (type === pg.types.builtins.TEXT ? parseIfJson : (text) => ({ text }));
      return expectEverythingToWork(fromPg(poolWith({ types: { getTypeParser } as never })));
    });

    test('work with the grants in the manual', async () => {
      const grants = /```sql\n(GRANT[^`]+)```/.exec(await readFile('docs/postgres.md', 'utf8'))![1];
      await site.query(`create role app login; ${(await warren(['sql'])).stdout}`);
      await site.query(`revoke execute on all functions in schema warren from public; ${grants}`);

      const connectionString = site.server.urlOf(site.name, { user: 'app' });
      await expectEverythingToWork(fromPg(poolWith({ connectionString }), { migrate: false }));
    });

    test('work where transactions are serializable by default', async () => {
      await site.query(`alter database ${site.name} set default_transaction_isolation = serializable`);
      await expectEverythingToWork(fromPg(poolWith()));
    });

    test('abort no serializable writer that only publishes, and fail no statement of their own', async () => {
      await site.query(`alter database ${site.name} set default_transaction_isolation = serializable`);
      const instances = await Promise.all(range(3).map(() => site.start({ options })));

      // A serializable reader leaves predicate locks for as long as a transaction that overlapped it is open.
      await instances[0].db.transaction(async (overlapping) => {
        await overlapping.query('select 1');
        const write = async (writer: number) => {
          for (const n of range(30))
            await instances[writer % 3].send('q', n, { partitionKey: n % 2 ? `${n}` : undefined, delay: n % 3 });
        };
        await Promise.all(range(9).map(write));
        await world.expectDepth('q', 270);
        const locks = "select from pg_locks where mode = 'SIReadLock' and relation::regclass::text ~ 'outbox|inbox'";
        expect(await site.query(locks)).toHaveLength(0);
      });

      expect(world.logger.problems).toEqual([]);
    });

    test('let two writers of one key commit although a deferred foreign key makes one wait', async () => {
      const { client, db } = await site.start({ options });
      await site.query(`create table parents as select 1 as id; alter table parents add primary key (id);
        create table children (parent int references parents deferrable initially deferred)`);
      const locked = deferred();

      const locker = db.transaction(async (outbox) => {
        await outbox.query('select from parents for update');
        locked.resolve();
        await client.publish('q', 'first', { outbox, partitionKey: 'k' });
        await world.until(async () =>
          expect(await site.query('select from pg_locks where not granted')).toHaveLength(1),
        );
      });
      await locked.promise;
      const waiter = db.transaction(async (outbox) => {
        await client.publish('q', 'second', { outbox, partitionKey: 'k' });
        await outbox.query('insert into children values (1)');
      });

      await Promise.all([locker, waiter]);
      await idle();
      expect(payloads()).toEqual(['first', 'second']);
    });

    test("are repaired after MikroORM's schema:update, which ignoreSchema keeps away", async () => {
      const { EntitySchema, MikroORM } = createRequire(import.meta.url)('@mikro-orm/postgresql');
      async function updateSchema(schemaGenerator = {}) {
        const entities = [new EntitySchema({ name: 'Order', properties: { id: { type: 'number', primary: true } } })];
        const orm = await MikroORM.init({ clientUrl: site.url, entities, schemaGenerator, ensureDatabase: false });
        // Its last statement drops the schema, and fails because of the functions in it.
        await orm.schema
          .updateSchema()
          .catch((error) => expect(error.message).toContain('cannot drop schema warren'))
          .finally(() => orm.close());
        return (await site.query("select from pg_tables where schemaname = 'warren'")).length;
      }
      await (await site.start()).close();
      expect(await updateSchema({ ignoreSchema: ['warren'] })).toBe(5);
      expect(await updateSchema()).toBe(0);

      await (await site.start()).close();

      expect(world.logger.problems).toEqual([expect.stringMatching(/has lost warren_inbox, .*ignoreSchema/)]);
      world.logger.entries.length = 0;
      await expectEverythingToWork(fromPg(poolWith()));
    });

    test.each(['outbox', 'outbox_delayed', 'outbox_lease', 'inbox', 'version'])(
      'get warren_%s back when it alone was dropped, and keep the rows of the others',
      async (table) => {
        const first = await site.start({ options });
        await first.close();
        await first.send('q', 'outbox', { partitionKey: 'k' });
        await first.send('q', 'outbox_delayed', { delay: '1h' });
        await site.query(`drop table warren.warren_${table}`);
        expect((await failureOf(site.start({ adapter: { migrate: false } }))).message).toMatch(
          new RegExp(`has lost warren_${table}, and migrate is false.* warren sql --schema "warren"$`),
        );

        const { send } = await site.start({ options });
        await send('q', 'new', { delay: '2h', delayKey: 'k', partitionKey: 'k' });
        await world.memory!.advance('3h');

        expect(world.logger.problems).toEqual([expect.stringContaining(`has lost warren_${table}.`)]);
        expect(payloads()).toEqual(['outbox', 'outbox_delayed', 'new'].filter((payload) => payload !== table));
      },
    );

    test('leave an idle database alone for pollInterval, and still send at once', async () => {
      const shortened = jest.replaceProperty(OUTBOX, 'poll', 20 as never);
      world.onClose(() => shortened.restore());
      const db = await LIBRARIES.pg(site.url, 5);
      world.onClose(() => db.close());
      const pool = poolWith();
      const { client } = await world.start({ options: { ...options, database: fromPg(pool, { pollInterval: '1h' }) } });
      let statements = 0;
      pool.on('acquire', () => statements++);

      await world.until(async () => {
        const before = statements;
        await sleep(10 * OUTBOX.poll);
        expect(statements).toBe(before);
      });

      await db.transaction((outbox) => client.publish('q', 1, { outbox }));
      await db.transaction((outbox) => client.publish('q', 2, { outbox, delay: 100 }));
      await world.expectDepth('q', 2);
    });

    test('take over the lease of a dead relay without waiting for pollInterval', async () => {
      const first = await site.start({ options });
      await first.close();
      await first.send('q', 1);
      await site.query("update warren.warren_outbox_lease set holder = 'dead', expires_at = now() + '500 ms'");

      await site.start({ options, adapter: { pollInterval: '1h' } });

      await world.expectDepth('q', 1);
    });
  },
  inMemory,
);
