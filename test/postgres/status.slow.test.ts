import { expect, test } from '@jest/globals';
import { warrenProcess } from '../cli/warren.js';
import { withPostgres } from '../support/postgres/suites.js';
import { newest } from '../support/rabbit/suites.js';

withPostgres()(
  'warren status',
  (world, site) => {
    async function status() {
      const env = { AMQP_URL: world.vhost.url, DATABASE_URL: site.url };
      const { code, stdout } = await warrenProcess(['status', 'test/cli/fixtures/with-outbox.js', '--json'], env);
      return { code, ...JSON.parse(stdout) };
    }

    test('says when the outbox is stuck, or cannot be read', async () => {
      await (await site.start({ options: { queues: ['q'] } })).close();
      expect(await status()).toMatchObject({ code: 0, outbox: { backlog: 0, stuck: 0 } });

      const insert = (table: string) =>
        site.query(`insert into warren.${table} (connection, due_at, envelope, body) values ('', $1, '{}', '')`, [
          Date.now() - 300_000,
        ]);
      await Promise.all([insert('warren_outbox'), insert('warren_outbox_delayed')]);
      expect(await status()).toMatchObject({
        code: 7,
        problems: [
          expect.stringContaining('The outbox holds 1 message, and the oldest has been due for '),
          'The outbox holds 1 message that the broker would neither take nor park.',
        ],
      });

      await site.query('drop schema warren cascade');
      expect(await status()).toMatchObject({
        code: 7,
        outbox: null,
        problems: [expect.stringContaining('The outbox cannot be read')],
      });
    });
  },
  { only: ({ node }) => Boolean(node) && newest(node.version) },
);
