import { expect, test } from '@jest/globals';
import { newest } from '../support/rabbit/suites.js';
import { describeOnBrokers } from '../support/world.js';
import { DEMO, expectDemo } from './demo.js';
import { runProcess, startProcess } from './processes.js';

test.concurrent('the demo needs no broker', () => expectDemo());

test.concurrent('the demo fails when an order does not do what it should', async () => {
  // The order expires before its retry is due.
  const { code, stderr } = await runProcess(process.execPath, DEMO, {
    env: { ORDER_EXPIRY: '400ms', DEMO_PATIENCE: '4000' },
  });

  expect({ code, stderr }).toEqual({ code: 1, stderr: expect.stringMatching(/was not retried|The order is expired/) });
});

describeOnBrokers(
  'the sample',
  (world) => {
    test('the demo runs twice on one broker', async () => {
      await expectDemo({ AMQP_URL: world.vhost.url });
      await expectDemo({ AMQP_URL: world.vhost.url });

      await world.expectDepth('payments.dlq', 2);
    }, 60_000);

    test('the services start one by one, work together and stop on SIGTERM', async () => {
      const start = async (name: string) => {
        const service = startProcess(process.execPath, ['sample/dist/main.js', name], {
          env: { AMQP_URL: world.vhost.url, PORT: '0' },
        });
        world.onClose(() => (service.child.kill('SIGKILL'), service.ended));
        await world.until(() => expect(service.output.stdout + service.output.stderr).toContain('service is ready'));
        return service;
      };
      const orders = await start('orders');
      const shop = /ready at (http:\/\/127\.0\.0\.1:\d+)/.exec(orders.output.stdout)![1];
      const post = (path: string, body: object) =>
        fetch(shop + path, {
          method: 'POST',
          headers: { 'content-type': 'application/json' },
          body: JSON.stringify(body),
        });

      expect((await post('/orders', { sku: 'carrot', quantity: 1 })).status).toBe(503);
      const services = [orders, await start('inventory'), await start('payments')];
      expect((await post('/orders', { sku: 'carrot', quantity: -1 })).status).toBe(400);
      const { id } = (await (await post('/orders', { sku: 'carrot', quantity: 1 })).json()) as { id: string };
      await post(`/orders/${id}/payment`, { card: 'good' });
      await world.until(async () =>
        expect(await (await fetch(`${shop}/orders/${id}`)).json()).toMatchObject({ status: 'paid' }),
      );

      for (const { child, ended } of services) {
        child.kill('SIGTERM');
        expect([0, 'SIGTERM']).toContain((await ended).code);
      }
    });
  },
  { only: ({ node }) => node && newest(node.version) },
);
