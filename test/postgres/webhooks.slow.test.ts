import { expect, test } from '@jest/globals';
import { runProcess } from '../package/processes.js';
import { withPostgres } from '../support/postgres/suites.js';
import { newest } from '../support/rabbit/suites.js';

async function expectDemo(env = {}) {
  const { code, stdout } = await runProcess(process.execPath, ['sample/dist/webhooks/demo.js'], {
    env: { DATABASE_URL: '', AMQP_URL: '', ...env },
    timeout: 100_000,
  });
  expect({ code, stdout }).toEqual({ code: 0, stdout: expect.stringContaining('got all 300 webhooks') });
  expect(stdout.match(/^\w+ +was told .*/gm)).toEqual(['garage     was told about order.1, order.2, order.3']);
  expect(Number(/^florist .* after (\d+) ms/m.exec(stdout)?.[1])).toBeGreaterThanOrEqual(2000);
}

test('the webhook demo needs no server', () => expectDemo(), 120_000);

withPostgres()(
  'the webhook demo',
  (world, site) => {
    test('runs on real servers', async () => {
      await expectDemo({ DATABASE_URL: site.url, AMQP_URL: world.vhost.url });
      expect(await site.query('select tenant from endpoints where not enabled')).toEqual([{ tenant: 'garage' }]);
      expect(await site.count('outbox_delayed')).toBe(0);
    }, 120_000);
  },
  { only: ({ node }) => node && newest(node.version) },
);
