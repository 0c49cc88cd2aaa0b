import { expect, test } from '@jest/globals';
import { QueueConsumer } from 'nestjs-warren';
import { defineEvent } from 'nestjs-warren/contracts';
import { Inbox } from 'nestjs-warren/postgres';
import { z } from 'zod';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { LIBRARIES } from '../support/postgres/libraries.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { failureOf } from '../support/waiting.js';

const describeWithPostgres = withPostgres();
const options = { queues: ['q'] };
const inAnHour = { delay: '1h', delayKey: 'k' };

describeWithPostgres('a message with a delayKey', (world, site) => {
  test('replaces the one that waits, with its own time, id and options', async () => {
    const { send } = await site.start({ options });
    await send('q', 'replaced', { ...inAnHour, messageId: 'replaced', headers: { stale: true }, partitionKey: 'p' });
    await send('q', 'another key', { ...inAnHour, delayKey: 'other' });
    const began = world.now();

    await send('q', 'latest', { delayKey: 'k', delay: 200 });

    const [{ json, properties }] = await world.take('q');
    expect(json).toBe('latest');
    expect(world.now() - began).toBeGreaterThanOrEqual(200);
    expect(properties.messageId).not.toBe('replaced');
    expect({ ...properties.headers }).not.toHaveProperty('stale');
    expect(await site.query('select delay_key from warren.warren_outbox_delayed')).toEqual([{ delay_key: 'other' }]);
  });
});

describeWithPostgres(
  'delayKey',
  (world, site) => {
    const deliveredAfter = async (time: string) => {
      await world.memory!.advance(time, { timeout: '20s' });
      return world.memory!.messages('q').map(({ payload }) => payload);
    };

    test.each(Object.keys(LIBRARIES))('replaces and cancels, if the transaction commits, with %s', async (library) => {
      const { client, db, send } = await site.start({ library, options });
      const delayKey = `'" ? $1 \t \0 \u{1f407}`;
      for (const payload of ['replaced', 'kept']) await send('q', payload, { ...inAnHour, delayKey });
      await send('q', 'cancelled', inAnHour);

      await failureOf(db.transaction((outbox) => client.publish('q', 0, { ...inAnHour, delayKey, outbox }).then(fail)));
      await failureOf(db.transaction((outbox) => client.cancel({ delayKey }, { outbox }).then(fail)));
      expect(await db.transaction((outbox) => client.cancel({ delayKey: 'k' }, { outbox }))).toBe(true);
      expect(await client.cancel({ delayKey: 'k' })).toBe(false);

      expect(await deliveredAfter('2h')).toEqual(['kept']);
      expect(await client.cancel({ delayKey })).toBe(false);
      expect(await site.count('outbox_delayed')).toBe(0);
    });

    test.each([
      ['reschedule', false],
      ['cancel and reschedule', true],
    ])('leaves only the last commit when five transactions %s at once', async (_title, cancels) => {
      const { client, db } = await site.start({ options, poolSize: 7 });
      const keys = range(10).map(String);

      for (const delayKey of keys) {
        const reschedule = (writer: number) =>
          db.transaction(async (outbox) => {
            if (cancels) await client.cancel({ delayKey }, { outbox });
            await client.publish('q', `${delayKey}.${writer}`, { delay: '1h', delayKey, outbox });
            await db.note(outbox, `${delayKey}.${writer}`);
          });
        await Promise.all(range(5).map(reschedule));
      }

      const notes = await site.notes();
      expect(await deliveredAfter('2h')).toEqual(keys.map((key) => notes.findLast((note) => note.startsWith(key))));
    });

    test.each([
      ['written', false],
      ['cancelled and written again', true],
    ])('has a cancel wait for a message that an open transaction has %s', async (_title, replaces) => {
      const { client, db, send } = await site.start({ options });
      if (replaces) await send('q', 'first', inAnHour);
      let cancelled!: Promise<boolean>;

      await db.transaction(async (outbox) => {
        if (replaces) await client.cancel({ delayKey: 'k' }, { outbox });
        await client.publish('q', 'second', { ...inAnHour, outbox });
        cancelled = client.cancel({ delayKey: 'k' });
        await world.until(async () =>
          expect(await site.query('select from pg_locks where not granted')).toHaveLength(1),
        );
      });

      expect(await cancelled).toBe(true);
      expect(await deliveredAfter('2h')).toEqual([]);
    });

    test('never sends a message that falls due while its replacement is open', async () => {
      const { client, db, send } = await site.start({ options });
      await send('q', 'replaced', inAnHour);

      await db.transaction(async (outbox) => {
        await client.publish('q', 'latest', { delayKey: 'k', delay: '3h', outbox });
        expect(await deliveredAfter('2h')).toEqual([]);
      });

      expect(await deliveredAfter('2h')).toEqual(['latest']);
    });

    test('also replaces with a time that has passed', async () => {
      const { send } = await site.start({ options });
      await send('q', 'replaced', inAnHour);
      await send('q', 'now', { delayKey: 'k', deliverAt: new Date(0) });

      expect(await deliveredAfter('1s')).toEqual(['now']);
      expect(await deliveredAfter('2h')).toEqual(['now']);
    });

    test('replaces only with a message that passes its asynchronous check', async () => {
      const Positive = defineEvent({ routingKey: 'q', schema: z.int().refine(async (n) => n > 0) });
      const { client, db, send } = await site.start({ options });
      for (const n of [1, 2]) await send(Positive, n, inAnHour);

      await db.transaction((outbox) => failureOf(client.publish(Positive, -1, { ...inAnHour, outbox })));

      expect(await deliveredAfter('2h')).toEqual([2]);
    });

    test('lets an @Inbox handler reschedule itself under one key', async () => {
      const handle = recorder((n, context) => (n < 3 ? context.publish('q', n + 1, inAnHour) : undefined));
      const { send } = await site.start({ controllers: [controllerWith([QueueConsumer('q'), Inbox()], handle)] });
      await send('q', 1, inAnHour);

      await world.memory!.advance('4h', { timeout: '20s' });

      expect(handle.payloads()).toEqual([1, 2, 3]);
    });

    test('is refused where it could not work', async () => {
      const { client, send } = await site.start({ options });
      const refusal = async (call: Promise<unknown>) => (await failureOf(call)).message;

      expect(await refusal(client.publish('q', 1, inAnHour))).toContain('delayKey needs the outbox option');
      expect(await refusal(client.publish('q', 1, { ...inAnHour, outbox: false }))).toContain('needs the outbox');
      expect(await refusal(send('q', 1, { delayKey: 'k' }))).toContain('delayKey needs delay or deliverAt');
      for (const delayKey of ['', 'x'.repeat(256), 7, null]) {
        expect(await refusal(send('q', 1, { delay: '1h', delayKey }))).toContain('delayKey must be a string');
        expect(await refusal(client.cancel({ delayKey } as never))).toContain('delayKey must be a string');
      }
      expect(await refusal(client.cancel({} as never))).toContain('delayKey is required');
      expect(await refusal(site.start({ options: { defaults: { publish: { delayKey: 'k' } } } }))).toContain(
        'defaults.publish.delayKey is not allowed',
      );
      expect(await deliveredAfter('2h')).toEqual([]);
    });
  },
  inMemory,
);
