// A rate limit holds at the moments when methods are entered, and never stops a queue in silence.
import { expect, test } from '@jest/globals';
import { QueueConsumer, RabbitHealthIndicator } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { AmqpBroker } from '../../lib/broker/amqp/amqp-broker.js';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { withPostgres } from '../support/postgres/suites.js';
import { slowDownConfirms } from '../support/slow-confirms.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const limitedTo = (max, per) => QueueConsumer({ queue: 'q', rateLimit: { max, per } });

describeOnBrokers('a rate limit', (world) => {
  test('lets handlers run where confirms take 700 ms', async () => {
    const broker = world.memory ?? new AmqpBroker([world.vhost.url]);
    const connect = broker.connect.bind(broker);
    const setTimer = (delay, fire) => broker.clock.setTimer(delay, fire);
    broker.connect = async (...args) => slowDownConfirms(await connect(...args), setTimer, () => 700);
    const handle = recorder();
    await world.start({
      options: { broker, url: undefined },
      controllers: [controllerWith(limitedTo(20, '1s'), handle)],
    });

    await world.send('q', '1');

    await world.until(() => expect(handle.calls).toHaveLength(1));
  });

  test('applies as soon as a deploy changes it from 3 an hour to 3 in 200 ms', async () => {
    const handle = recorder();
    const start = (per) => world.start({ controllers: [controllerWith(limitedTo(3, per), handle)] });
    const old = await start('1h');
    await Promise.all(range(9).map((n) => old.client.publish('q', n)));
    await world.until(() => expect(handle.calls).toHaveLength(3));

    await start('200ms');
    await old.close();

    await world.until(() => expect(handle.calls).toHaveLength(9));
  });
});

describeOnBrokers(
  'a rate limit under a memory alarm',
  (world) => {
    test('lets handlers run, or health says why not', async () => {
      const handle = recorder();
      const { app, client, server } = await world.start({ controllers: [controllerWith(limitedTo(20, '1s'), handle)] });
      await server.pause('q');
      await client.publish('q', 'job');

      world.memory!.block();
      world.onClose(() => world.memory!.unblock());
      await server.resume('q');

      await world.until(() => {
        const { rabbitmq } = app.get(RabbitHealthIndicator).check();
        if (handle.calls.length === 0)
          expect(rabbitmq).toMatchObject({ status: 'down', message: expect.stringMatching(/memory|block/i) });
      });
      world.memory!.unblock();
      await world.until(() => expect(handle.calls).toHaveLength(1));
    });
  },
  { only: (world) => !world.node },
);

withPostgres()('a rate limit on an @Inbox handler', (world, site) => {
  test('counts the moments at which the method is entered, also after the pool was busy', async () => {
    const entries: number[] = [];
    const controllers = [controllerWith([limitedTo(5, '500ms'), Inbox()], () => entries.push(world.now()))];
    const { client, db } = await site.start({ poolSize: 5, controllers });
    const release = deferred();
    const busyPool = range(5).map(() => db.transaction(() => release.promise));

    await Promise.all(range(12).map((n) => client.publish('q', n)));
    await sleep(1200);
    release.resolve();
    await Promise.all(busyPool);

    await world.until(() => expect(entries).toHaveLength(12));
    const windowsOfSix = entries.slice(5).map((time, index) => time - entries[index]);
    expect(Math.min(...windowsOfSix)).toBeGreaterThanOrEqual(500);
  });
});
