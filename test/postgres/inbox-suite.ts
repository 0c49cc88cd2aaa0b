// What @Inbox must do on every database library.
import { expect, test } from '@jest/globals';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { inMemory } from '../support/postgres/suites.js';
import { deferred } from '../support/waiting.js';

const options = { queues: ['out'] };

/** The controllers of an application with one `@Inbox` handler, on the queue `q`. */
export function inbox(handle, consumer = {}, ...more: MethodDecorator[]) {
  return [controllerWith([QueueConsumer({ queue: 'q', ...consumer }), Inbox(), ...more], handle)];
}

export function describeInboxWith(library: string, describeWithPostgres) {
  describeWithPostgres(
    `@Inbox with ${library}`,
    (world, site) => {
      const idle = () => world.memory!.idle({ timeout: '20s' });
      const payloadsIn = (queue) => world.memory!.messages(queue).map(({ payload }) => payload);

      test('commits the record, the writes and the messages together, or none of them', async () => {
        const handle = recorder(async (text, context) => {
          const { transaction, attempt } = context;
          await db.note(transaction, `${text} ${attempt}`);
          await context.publish('out', `${text} ${attempt}`);
          if (attempt === 1) fail();
          // PostgreSQL answers the commit after this with a rollback, and no error.
          if (attempt === 2) await db.execute(transaction, 'select 1 / 0').catch(() => {});
        });
        const controllers = inbox(handle, {}, DeadLetter({ retry: ['1m', '1m'] }));
        const { client, db } = await site.start({ library, options, controllers });
        const messageId = `? $1 ' \0`;

        await client.publish('q', 'first', { messageId });
        await world.memory!.advance('3m', { timeout: '20s' });
        await client.publish('q', 'copy', { messageId });
        await idle();

        expect(handle.payloads()).toEqual(['first', 'first', 'first']);
        expect(await site.notes()).toEqual(['first 3']);
        expect(payloadsIn('out')).toEqual(['first 3']);
        expect([...payloadsIn('q'), ...payloadsIn('q.dlq')]).toEqual([]);
      });

      test("opens its transaction through the application's function, if there is one", async () => {
        const opened = new Set();
        const transaction = (work) => db.transaction((tx) => (opened.add(tx), work(tx)));
        const handle = async (isGood, context) => {
          await db.note(context.transaction, `${isGood} ${opened.has(context.transaction)}`);
          await context.publish('out', isGood);
          if (!isGood) fail();
        };
        const { client, db } = await site.start({
          library,
          options,
          adapter: { transaction },
          controllers: inbox(handle),
        });

        for (const isGood of [false, true, true]) await client.publish('q', isGood, { messageId: String(isGood) });
        await idle();

        expect(await site.notes()).toEqual(['true true']);
        expect([payloadsIn('out'), payloadsIn('q.dlq')]).toEqual([[true], [false]]);
      });

      test('is slowed by a small pool, even when handlers use the pool too', async () => {
        const handle = async (n, context) => {
          await db.execute(db.root, 'select 1');
          await db.note(context.transaction, String(n));
          await context.publish('out', n);
        };
        const { client, db } = await site.start({ library, options, poolSize: 2, controllers: inbox(handle) });

        await Promise.all(range(30).map((n) => client.publish('q', n)));
        await idle();

        expect(await site.notes()).toHaveLength(30);
        expect(payloadsIn('out')).toHaveLength(30);
      });

      test('lets nothing through that a handler does after its timeout', async () => {
        const [started, wake, ended] = [deferred(), deferred(), deferred<string[]>()];
        const handle = async (_payload, context) => {
          const { transaction, attempt } = context;
          const write = (text) => db.execute(transaction, `insert into notes (text) values ('${text}')`);
          await write(`attempt ${attempt}`);
          if (attempt > 1) return;
          started.resolve();
          await wake.promise;
          const late = await Promise.allSettled([
            write('late'),
            context.publish('out', 'late'),
            client.publish('out', 'late'),
            client.publish('out', 'late', { outbox: transaction as object }),
          ]);
          context.ack();
          ended.resolve(late.map(({ status }) => status));
        };
        const controllers = inbox(handle, { timeout: '1m' }, DeadLetter({ retry: ['1m'] }));
        const { client, db } = await site.start({ library, options, controllers });
        world.onClose(wake.resolve);
        await client.publish('q', 1);
        await started.promise;

        // Past the 30 s for which its slot is kept.
        await world.memory!.advance('100s');
        const locks = "select 1 from pg_locks where relation = 'notes'::regclass";
        await world.until(async () => expect(await site.query(locks)).toEqual([]));
        wake.resolve();

        expect(await ended.promise).toEqual(Array(4).fill('rejected'));
        await idle();
        await world.memory!.advance('2m');
        expect(await site.notes()).toEqual(['attempt 2']);
        expect(payloadsIn('out')).toEqual([]);
      });
    },
    inMemory,
  );
}
