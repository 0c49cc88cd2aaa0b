import { expect, jest, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import {
  DeadLetter,
  DelayedPublish,
  PublishError,
  QueueConsumer,
  RabbitContext,
  RabbitHealthIndicator,
  RpcHandler,
  TopologyError,
} from 'nestjs-warren';
import { DELAYS } from '../../lib/util/tuning/delays.js';
import { callManagement, createUser } from '../support/rabbit/node.js';
import { failureOf } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';
import { onRabbit, range } from './support.js';

function shop() {
  const attempts: number[] = [];
  const reminders: unknown[] = [];

  @Controller()
  class Shop {
    @QueueConsumer({ queue: 'payments', exchange: 'orders', routingKey: 'created' })
    @DeadLetter({ retry: [100] })
    charge(@Ctx() { attempt }: RabbitContext) {
      attempts.push(attempt);
      throw new Error('declined');
    }

    @RpcHandler('remind')
    @DelayedPublish({ exchange: 'orders', routingKey: 'reminder', delay: 200 })
    schedule(@Payload() order) {
      return order;
    }

    @QueueConsumer({ queue: 'reminders', exchange: 'orders', routingKey: 'reminder' })
    remind(@Payload() order) {
      reminders.push(order);
    }
  }
  return { controllers: [Shop], attempts, reminders };
}

describeOnBrokers(
  'a user with few rights',
  (world) => {
    async function urlWith(rights) {
      const user = await createUser(world.node, { vhost: world.vhost, ...rights });
      world.onClose(user.delete);
      return user.url;
    }

    test.each(['verify', 'none'] as const)(
      "needs no configure right under topology: '%s' to retry, delay, call, dead-letter and replay",
      async (topology) => {
        const { controllers, attempts, reminders } = shop();
        await (await world.start({ controllers })).close();
        const { client } = await world.start({
          controllers,
          options: { url: await urlWith({ configure: '' }), topology },
        });

        await client.publish('created', { id: 1 }, { exchange: 'orders' });
        await world.expectDepth('payments.dlq', 1);
        expect(await client.request('remind', { id: 2 })).toEqual({ id: 2 });
        await client.publish('reminder', { id: 3 }, { exchange: 'orders', delay: 200 });
        await world.until(() => expect(reminders).toEqual([{ id: 2 }, { id: 3 }]));

        const letters = client.deadLetters('payments');
        expect(await letters.peek()).toMatchObject([{ payload: { id: 1 }, deadLetter: { attempts: 2 } }]);
        expect(await letters.replay()).toBe(1);
        await world.until(() => expect(attempts).toEqual([1, 2, 1, 2]));
        await world.expectDepth('payments.dlq', 1);
        expect(world.logger.problems.filter((problem) => !problem.includes('declined'))).toEqual([]);
      },
    );

    test.each(['verify', 'none'] as const)(
      "is told under topology: '%s' that a delay lacks a queue, rather than have the message vanish",
      async (topology) => {
        const { controllers } = shop();
        await (await world.start({ controllers })).close();
        const { client } = await world.start({
          controllers,
          options: { url: await urlWith({ configure: '' }), topology },
        });
        // The queue for one second exists, and the one for thirty does not.
        const error = await failureOf(client.publish('reminder', {}, { exchange: 'orders', delay: '30s' }));
        expect(error).toBeInstanceOf(TopologyError);
        expect(error.message).toContain('warren topology');
      },
    );

    test.each([
      ['declare', /"orders".*(Grant|permission)/],
      ['verify', /"orders" does not exist/],
    ] as const)("is told at start-up what is missing under topology: '%s'", async (topology, advice) => {
      const options = { url: await urlWith({ configure: '' }), topology, exchanges: ['orders'] };
      const error = await failureOf(world.start({ options }));
      expect(error).toBeInstanceOf(TopologyError);
      expect(error.message).toMatch(advice);
    });

    async function startWithoutWriteRight() {
      for (const exchange of ['open', 'locked']) {
        await world.declareExchange(exchange, 'topic');
        await world.declareQueue(`from-${exchange}`, {}, { exchange });
      }
      return world.start({ options: { url: await urlWith({ write: '^(?!locked$)' }) } });
    }

    test('has only the publishes to the exchange that it may not write to refused', async () => {
      const { client } = await startWithoutWriteRight();
      const isLocked = (index: number) => index % 50 === 25;
      const results = await Promise.allSettled(
        range(200).map((index) => client.publish('key', index, { exchange: isLocked(index) ? 'locked' : 'open' })),
      );
      expect(results.map(({ status }) => status === 'rejected')).toEqual(range(200).map(isLocked));
      for (const { reason } of results.filter((result) => result.status === 'rejected')) {
        expect(reason).toBeInstanceOf(PublishError);
        expect(reason).toMatchObject({
          outcome: 'refused',
          message: expect.stringMatching(/"locked".*ACCESS.REFUSED/),
        });
      }
      expect([await world.depth('from-open'), await world.depth('from-locked')]).toEqual([196, 0]);
    });

    test('cannot reach that exchange by way of a delay', async () => {
      const { client } = await startWithoutWriteRight();
      const error = await failureOf(client.publish('key', 1, { exchange: 'locked', delay: 100 }));
      expect(error.message).toMatch(/locked.*refused/i);
      expect(await world.depth('from-locked')).toBe(0);
    });

    test('leaves due messages for that exchange to a relay that may publish them, and holds up no other', async () => {
      const { app, client } = await startWithoutWriteRight();
      const job = await world.start({ transport: false });
      await Promise.all(
        range(40).map((index) => job.client.publish('key', index, { exchange: 'locked', delay: 1000 })),
      );
      await job.close();
      await world.until(() => expect(app.get(RabbitHealthIndicator).check().rabbitmq.delays.due).toBeGreaterThan(0));
      await client.publish('key', 1, { exchange: 'open', delay: 10 });
      await world.expectDepth('from-open', 1);

      await world.start({ transport: false });

      await world.expectDepth('from-locked', 40);
      expect(await world.depth('warren.parked')).toBe(0);
    });

    test.each([{ read: '^(?!warren)' }, { write: '^$' }])(
      'runs, and leaves relaying to others, with %j',
      async (rights) => {
        const job = await world.start({ options: { queues: ['q'] } });
        await job.client.publish('q', 1, { delay: 1000 });
        await job.close();
        const { app } = await world.start({ options: { url: await urlWith(rights) } });
        await world.until(() =>
          expect(world.logger.text).toMatch(/relays no delayed|leaves delayed messages to others/),
        );
        await world.until(() =>
          expect(app.get(RabbitHealthIndicator).check().rabbitmq).toMatchObject({
            status: 'up',
            delays: { relaying: false },
          }),
        );

        await world.start();
        await world.expectDepth('q', 1);
      },
    );

    test('relays again once it is given the right to write', async () => {
      const backoff = jest.replaceProperty(DELAYS, 'destinationBackoff', 100 as never);
      world.onClose(() => backoff.restore());
      const job = await world.start({ options: { queues: ['q'] } });
      await job.client.publish('q', 1, { delay: 1000 });
      await job.close();
      const { name, url, delete: remove } = await createUser(world.node, { vhost: world.vhost, write: '^$' });
      world.onClose(remove);
      await world.start({ options: { url } });
      await world.until(() => expect(world.logger.text).toContain('leaves delayed messages to others'));

      const all = { configure: '.*', write: '.*', read: '.*' };
      await callManagement(world.node, 'PUT', ['permissions', world.vhost.name, name], all);

      await world.expectDepth('q', 1);
    });

    test('is down while its own delays are due and nobody may relay them', async () => {
      const { controllers } = shop();
      await (await world.start({ controllers })).close();
      const url = await urlWith({ read: '^(?!warren)' });
      const { app, client } = await world.start({ controllers, options: { url, topology: 'verify' } });
      const health = () => app.get(RabbitHealthIndicator).check().rabbitmq;
      await client.publish('created', { id: 1 }, { exchange: 'orders' });

      await world.until(() =>
        expect(health()).toMatchObject({
          status: 'down',
          delays: { due: 1 },
          message: expect.stringContaining('Nobody relays'),
        }),
      );
      await world.start();
      await world.until(() => expect(health().status).toBe('up'));
    });

    test('relays a delay in shorter steps when it may not make the queue for the next', async () => {
      const { controllers, reminders } = shop();
      await (await world.start({ controllers })).close();
      await world.start({ controllers, options: { url: await urlWith({ configure: '' }), topology: 'verify' } });
      const due = Date.now() + 2500;
      const headers = { 'warren-delay-to': 'orders', 'warren-delay-key': 'reminder', 'warren-delay-due': due };
      await world.send('warren.v2.due', '1', { headers });

      await world.until(() => expect(reminders).toEqual([1]));
      expect(Date.now()).toBeGreaterThanOrEqual(due);
      expect(world.logger.text).toMatch(/warren.v2.delay.2000ms.*shorter steps/);
    });

    test('relays to hundreds of exchanges within eight channels', async () => {
      const user = await createUser(world.node, { vhost: world.vhost });
      world.onClose(user.delete);
      await callManagement(world.node, 'PUT', ['user-limits', user.name, 'max-channels'], { value: 8 });
      const bindings = range(200).map((number) => ({ exchange: `e${number}` }));
      const { client } = await world.start({ options: { url: user.url, queues: [{ name: 'q', bindings }] } });

      await Promise.all(bindings.map(({ exchange }) => client.publish('key', 1, { exchange, delay: 100 })));

      await world.expectDepth('q', 200);
      expect(world.logger.problems).toEqual([]);
    });

    test('browses without the right to configure the lock, and waits for another reader', async () => {
      const { client } = await world.start({ options: { queues: ['q'] } });
      for (const body of ['1', '2']) await world.send('q.dlq', body);
      const narrow = await world.start({ options: { url: await urlWith({ configure: '' }), topology: 'none' } });

      let peeked;
      await client.deadLetters('q').purge({
        filter: async () => {
          peeked ??= narrow.client.deadLetters('q').peek();
          await new Promise((resolve) => setTimeout(resolve, 200));
          return false;
        },
      });
      expect(await peeked).toMatchObject([{ payload: 1 }, { payload: 2 }]);
    });

    test('looks at dead letters with the right to read alone only where a requeue counts against no limit', async () => {
      await (await world.start({ options: { queues: ['q'] } })).close();
      for (const body of ['1', '2']) await world.send('q.dlq', body);
      const { client } = await world.start({ options: { url: await urlWith({ write: '^$' }) } });

      const letters = client.deadLetters('q');
      if (world.version >= '4.3') expect(await letters.peek()).toMatchObject([{ payload: 1 }, { payload: 2 }]);
      else await expect(letters.peek()).rejects.toThrow(/may not write to "amq.default".*None was touched/);
      await world.expectDepth('q.dlq', 2);
      expect(await letters.purge()).toBe(2);
    });
  },
  onRabbit,
);
