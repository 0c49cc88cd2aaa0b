// What the outbox must do on every database library.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { expect, test } from '@jest/globals';
import { fail, range } from '../support/handlers.js';
import { inMemory } from '../support/postgres/suites.js';
import { deferred, failureOf } from '../support/waiting.js';

const options = { queues: ['q'] };
const AWKWARD = `'"; drop table notes; -- ? \\? ?? $1 $$ :name \0 \u{1f407}`;

export function describeOutboxWith(library: string, describeWithPostgres) {
  describeWithPostgres(
    library,
    (world, site) => {
      const delivered = async () => {
        await world.memory!.idle();
        return world.memory!.messages('q').map(({ payload }) => payload);
      };

      test('a message is published if and only if its transaction commits', async () => {
        const { client, db } = await site.start({ library, options });
        const write = async (tx, text) => {
          await db.note(tx, text);
          await client.publish('q', text, { outbox: tx });
        };

        await db.transaction(async (tx) => {
          await write(tx, 'kept');
          expect(await delivered()).toEqual([]);
        });
        await failureOf(db.transaction((tx) => write(tx, 'dropped').then(() => fail())));
        // The rollback begins while the other two are still being written.
        const burst = (outbox) => ['9s', 'never', '9s'].map((ttl) => client.publish('q', ttl, { outbox, ttl }));
        await failureOf(db.transaction((tx) => Promise.all(burst(tx))));

        expect(await delivered()).toEqual(['kept']);
        expect(await site.notes()).toEqual(['kept']);
        expect(await site.count('outbox')).toBe(0);
      });

      test('a branch that runs on behind a rollback neither publishes nor cancels', async () => {
        const { client, db, send } = await site.start({ library, options });
        await send('q', 'kept', { messageId: 'kept', delayKey: 'kept', delay: '1m' });
        const calls = [
          (outbox) => client.publish('q', 'late', { outbox }),
          (outbox) => client.publish('q', 'late', { outbox, delay: '1m' }),
          (outbox) => client.publish('q', 'late', { outbox, delay: '1m', delayKey: 'kept' }),
          (outbox) => client.cancel('kept', { outbox }),
          (outbox) => client.cancel({ delayKey: 'kept' }, { outbox }),
        ];

        for (const call of calls) {
          let branch!: Promise<Error>;
          const work = async (tx) => {
            // It makes its call when the rollback has been asked for, and not yet answered.
            branch = failureOf(db.execute(tx, 'select pg_sleep(0.05)::text').then(() => call(tx)));
            await nextTurn();
            fail();
          };
          await failureOf(db.transaction(work));
          const { message, cause } = await branch;
          expect(`${message} ${cause}`).toMatch(/transaction/i);
        }
        await world.memory!.advance('2m');

        expect(await delivered()).toEqual(['kept']);
      });

      test('a branch of Promise.all publishes nothing, at whatever moment its sibling throws', async () => {
        const { client, db } = await site.start({ library, options });
        const after = async (turns) => {
          for (let turn = 0; turn < turns; turn++) await (turn < 8 ? undefined : nextTurn());
        };

        for (const turns of range(20)) {
          let branch!: Promise<unknown>;
          const work = (outbox) => {
            branch = after(turns).then(() => client.publish('q', turns, { outbox }));
            return Promise.all([branch, after(2).then(() => fail())]);
          };
          await failureOf(db.transaction(work));
          await branch.catch(() => {});
        }

        expect(await delivered()).toEqual([]);
      });

      // A client of plain pg is the connection itself, so nothing tells one of its transactions from the next.
      if (!library.startsWith('pg'))
        test('a transaction that has rolled back does not join the next one on its connection', async () => {
          const { client, db } = await site.start({ library, options, poolSize: 1 });
          const old = deferred<{ outbox }>();
          await failureOf(db.transaction(async (outbox) => (old.resolve({ outbox }), fail())));

          const error = await db.transaction(async (tx) => {
            await db.execute(tx, 'select 1');
            return failureOf(client.publish('q', 'late', await old.promise));
          });

          expect(error).toMatchObject({ outcome: 'not-sent' });
          expect(await delivered()).toEqual([]);
        });

      test('outbox: true commits by itself', async () => {
        const { client, db } = await site.start({ library, options });

        await failureOf(db.transaction(() => client.publish('q', 'alone', { outbox: true }).then(() => fail())));

        expect(await delivered()).toEqual(['alone']);
      });

      test('what is not a transaction is refused', async () => {
        const { client, db } = await site.start({ library, options });
        const finished = await db.transaction(async (tx) => ({ tx }));

        for (const outbox of [db.root, {}, [], () => {}, null, 1, 'tx', finished.tx]) {
          const error = await failureOf(client.publish('q', 1, { outbox } as never));
          expect(error).toMatchObject({ code: 'PUBLISH', outcome: 'not-sent' });
          expect(error.message).toMatch(/transaction/i);
        }
        expect((await failureOf(client.cancel('m', { outbox: db.root }))).message).toContain('not an open transaction');
        expect(await delivered()).toEqual([]);
      });

      test('names and values stay text, and bytes stay bytes', async () => {
        const schema = `a"b'c ? $1 $$ \\ \u{1f407}`;
        const { client, send } = await site.start({ library, options, adapter: { schema } });
        const body = Buffer.from(range(256));
        const headers = { [AWKWARD]: AWKWARD, binary: body, lookalike: { bytes: 'AA==' }, list: [1.5, null, [true]] };

        await send('q', body, { headers, messageId: AWKWARD, partitionKey: AWKWARD });
        await send('q', 'withdrawn', { messageId: AWKWARD, delay: '1h' });
        await send('q', Buffer.alloc(0), { delay: '1h' });
        expect(await client.cancel(AWKWARD)).toBe(true);
        await world.memory!.advance('61m');

        const [first, empty] = await world.take('q', 2);
        expect(first.content.equals(body)).toBe(true);
        expect(first.properties).toMatchObject({ messageId: AWKWARD, headers });
        expect(empty.content).toHaveLength(0);
        expect(await world.depth('q')).toBe(0);
        expect(await site.query('select 1 from pg_tables where schemaname = $1', [schema])).toHaveLength(5);
      });

      test('a cancel in a transaction counts only if that commits', async () => {
        const { client, db, send } = await site.start({ library, options });
        for (const messageId of ['a', 'b']) await send('q', messageId, { messageId, delay: '1h' });

        expect(await db.transaction((outbox) => client.cancel('a', { outbox }))).toBe(true);
        await failureOf(db.transaction((outbox) => client.cancel('b', { outbox }).then(() => fail())));
        await world.memory!.advance('61m');

        expect(await delivered()).toEqual(['b']);
        expect(await client.cancel('b')).toBe(false);
      });
    },
    inMemory,
  );
}
