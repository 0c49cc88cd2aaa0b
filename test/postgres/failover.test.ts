import { expect, test } from '@jest/globals';
import { RabbitHealthIndicator } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { range } from '../support/handlers.js';
import { query } from '../support/postgres/server.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { startProxy } from '../support/rabbit/proxy.js';
import { failureOf } from '../support/waiting.js';

const describeWithPostgres = withPostgres();
const TOO_LARGE_FOR_THE_BROKER = Buffer.alloc(2 ** 24 + 1);

describeWithPostgres(
  'a failover to a standby that lags',
  (world, site) => {
    test('leaves the relay to send each new row, although it has the id of one that was sent or stuck', async () => {
      const proxy = await startProxy(site.server.port);
      world.onClose(() => proxy.close());
      const { app, client, db } = await site.start({
        url: site.server.urlOf(site.name, { through: proxy.port }),
        options: { queues: ['q'], limits: { bodySize: 2 ** 25 } },
      });
      const standby = await site.server.startStandby();
      world.onClose(() => standby.dispose());
      const ids = (url: string) => query(url, 'select id from warren.warren_outbox order by id');

      // The relay reads three rows that the standby never gets, and learns their fate while it has no database.
      standby.lag();
      world.memory!.block();
      await db.transaction(async (outbox) => {
        for (const payload of ['old', 'old', TOO_LARGE_FOR_THE_BROKER]) await client.publish('q', payload, { outbox });
      });
      const oldIds = await ids(site.url);
      await world.until(async () => {
        const { message } = await failureOf(world.memory!.idle({ timeout: 50 }));
        expect(message).toMatch(/Still busy: [^;]*publish/);
        expect(message).not.toContain('the outbox relay');
      });
      proxy.refuse();
      proxy.cut();
      world.memory!.unblock();
      await world.expectDepth('q', 2);
      await world.until(() => expect(world.logger.text).toContain('can be neither sent nor parked'));

      await standby.promote();
      const broker = new MemoryBroker();
      broker.stop();
      const url = standby.urlOf(site.name);
      const writer = await site.start({ url, options: { broker, startup: { wait: false } } });
      for (const n of range(3)) await writer.send('q', n);
      await writer.close();
      expect(await ids(url)).toEqual(oldIds);
      proxy.retarget(standby.port);
      proxy.accept();

      await world.until(() => expect(app.get(RabbitHealthIndicator).check().rabbitmq.status).toBe('up'));
      await world.memory!.idle();
      expect(world.memory!.messages('q').map(({ payload }) => payload)).toEqual(['old', 'old', 0, 1, 2]);
    });
  },
  inMemory,
);
