import { expect, test } from '@jest/globals';
import { RabbitHealthIndicator, type RabbitContext } from 'nestjs-warren';
import { deferred } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';
import { onNewest, PATIENCE, range } from './support.js';

describeOnBrokers(
  'recovery',
  (world) => {
    test('notices a silent connection, fails the pending call, and sends the unconfirmed publish again', async () => {
      const { client, server } = await world.start({ options: { heartbeat: '1s' } });
      const received = new Map();
      await server.subscribe('jobs', (payload, { properties }) => {
        received.set(payload, new Set(received.get(payload)).add(properties.messageId));
      });
      await world.declareQueue('unanswered');
      await client.publish('jobs', 'before');
      const call = client.request('unanswered', {}, { timeout: '1h' }).catch((error) => error);
      await world.expectDepth('unanswered', 1);
      const lost = deferred<Error>();
      client.on('disconnect', lost.resolve);

      world.proxy.freeze();
      const publishing = client.publish('jobs', 'during');
      expect((await lost.promise).message).toMatch(/was lost: Heartbeat timeout/);
      expect(await call).toMatchObject({ name: 'ConnectionError' });
      world.proxy.thaw();

      await publishing;
      await world.until(() => expect(received.get('during')?.size).toBe(1));
      await world.until(async () => expect((await client.stats('jobs')).consumers).toBe(1));
      await world.until(() => expect(world.proxy.connectionCount).toBe(2));
    });

    test('names a handler that held the event loop past the heartbeat, and delivers its message again', async () => {
      // Past the proxy, which runs on the same event loop.
      const { server, close } = await world.start({ options: { url: world.vhost.url, heartbeat: '1s' } });
      const deliveries: boolean[] = [];
      await server.subscribe('jobs', (_, { redelivered }: RabbitContext) => {
        if (deliveries.push(redelivered) === 1) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5000);
      });
      await world.raw(async (channel) =>
        channel.publish({ exchange: '', routingKey: 'jobs', content: Buffer.from('1'), properties: {} }, false),
      );

      await world.until(() => expect(deliveries).toEqual([false, true]), PATIENCE);
      await close();
      expect([await world.depth('jobs'), await world.depth('jobs.dlq')]).toEqual([0, 0]);
      expect(world.logger.problems).toContainEqual(expect.stringMatching(/was lost.*event loop/));
    });

    test('starts over when the connection drops while queues are being declared again, and is down until then', async () => {
      const queues = range(30).map(
        (index) => ({ name: `q${index}`, type: 'classic', deadLetterExchange: false }) as const,
      );
      const { app, client, server } = await world.start({ options: { queues } });
      const received: unknown[] = [];
      await server.subscribe({ queue: 'jobs', exchange: 'orders' }, (payload) => received.push(payload));
      const health = () => app.get(RabbitHealthIndicator).check().rabbitmq.status;
      const remove = (queue: string) => world.raw((channel) => channel.deleteQueue(queue));

      world.goAway();
      await world.until(() => health() === 'down');
      for (const queue of ['jobs', ...queues.map(({ name }) => name)]) await remove(queue);
      // The proxy lets bytes through a moment at a time, so the declaring cannot run ahead of the test.
      world.proxy.freeze();
      world.comeBack();
      for (const reached of ['q2', 'q8']) {
        while (!(await world.exists(reached))) {
          world.proxy.thaw();
          await new Promise((resolve) => setTimeout(resolve));
          world.proxy.freeze();
        }
        expect([await world.exists('jobs'), health()]).toEqual([false, 'down']);
        world.dropConnections();
      }
      world.proxy.thaw();

      await world.until(() => health() === 'up');
      await client.publish('created', 1, { exchange: 'orders' });
      await world.until(() => expect(received).toEqual([1]));
      expect((await client.stats('jobs')).consumers).toBe(1);
      expect(await world.exists('q29')).toBe(true);
    });
  },
  onNewest,
);
