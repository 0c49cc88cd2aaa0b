import { expect, test } from '@jest/globals';
import { StreamConsumer } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { controllerWith, recorder } from '../support/handlers.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';

withPostgres()(
  'a stream and a database',
  (world, site) => {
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

    test('a table header arrives whole through the outbox', async () => {
      const seen = recorder();
      const controllers = [controllerWith(StreamConsumer({ stream: { name: 'history' }, group: 'left' }), seen)];
      const { client, db } = await site.start({ controllers });
      const headers = { table: { list: [1, 'two'], bytes: Buffer.from([0, 255]) } };

      await db.transaction((outbox) => client.publish('history', 1, { headers, outbox }));

      await world.until(() => expect(seen.calls).toHaveLength(1));
      expect(seen.calls[0].context.headers).toEqual(headers);
    });
  },
  inMemory,
);
