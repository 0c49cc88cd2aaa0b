import { expect, test } from '@jest/globals';
import { DeadLetter, StreamConsumer } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { controllerWith, fail, recorder } from '../support/handlers.js';
import { withPostgres } from '../support/postgres/suites.js';

withPostgres()('a stream and a database', (world, site) => {
  test('@Inbox has one effect of a message for each group', async () => {
    const controllers = ['left', 'right'].map((group) =>
      controllerWith([StreamConsumer({ stream: { name: 'history' }, group }), Inbox()], (id, { transaction }) =>
        transaction.query('insert into notes (text) values ($1)', [`${group} ${id}`]),
      ),
    );
    const { client } = await site.start({ controllers });

    for (const messageId of ['a', 'a', 'b']) await client.publish('history', messageId, { messageId });

    await world.until(async () =>
      expect((await site.notes()).sort()).toEqual(['left a', 'left b', 'right a', 'right b']),
    );
  });

  test('a message that fails in one group runs again there, and not in the other group', async () => {
    const runs = { left: [] as string[], right: [] as string[] };
    const controllers = ['left', 'right'].map((group) =>
      controllerWith(
        [StreamConsumer({ stream: { name: 'history' }, group }), DeadLetter({ retry: [10] }), Inbox()],
        async (id, { transaction, attempt }) => {
          runs[group].push(id);
          await transaction.query('insert into notes (text) values ($1)', [`${group} ${id}`]);
          if (group === 'left' && id === 'a' && attempt === 1) fail();
        },
      ),
    );
    const { client } = await site.start({ controllers });

    // A group reads in order, so it has passed both duplicates by the time it handles "c".
    for (const messageId of ['a', 'b', 'a', 'b', 'c']) await client.publish('history', messageId, { messageId });

    await world.until(async () => {
      await world.pass(10);
      expect((await site.notes()).sort()).toEqual(['left a', 'left b', 'left c', 'right a', 'right b', 'right c']);
    });
    expect(runs).toEqual({ left: ['a', 'a', 'b', 'c'], right: ['a', 'b', 'c'] });
  });

  test('the outbox sends what was committed through an exchange to a stream, and nothing that was rolled back', async () => {
    const seen = recorder();
    const route = { exchange: 'shop', routingKey: 'order.*' };
    const controllers = [
      controllerWith(StreamConsumer({ stream: { name: 'history' }, group: 'left', ...route }), seen),
    ];
    const { client, db, send } = await site.start({ controllers });
    const options = { exchange: 'shop', partitionKey: 'order-1' };

    await send('order.placed', 'first', options);
    const rolledBack = db.transaction(async (outbox) => {
      await client.publish('order.placed', 'rolled back', { ...options, outbox });
      fail();
    });
    await expect(rolledBack).rejects.toThrow('boom');
    await send('order.paid', 'last', options);

    await site.drained();
    await world.until(() => expect(seen.payloads()).toEqual(['first', 'last']));
    expect(seen.calls.map(({ context }) => context.routingKey)).toEqual(['order.placed', 'order.paid']);
  });

  test('a table header arrives whole through the outbox', async () => {
    const seen = recorder();
    const controllers = [controllerWith(StreamConsumer({ stream: { name: 'history' }, group: 'left' }), seen)];
    const { client, db } = await site.start({ controllers });
    const headers = { table: { list: [1, 'two'], bytes: Buffer.from([0, 255]) } };

    await db.transaction((outbox) => client.publish('history', 1, { headers, outbox }));

    await world.until(() => expect(seen.calls).toHaveLength(1));
    expect(seen.calls[0].context.headers).toEqual(headers);
  });
});
