import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { expect, jest, test } from '@jest/globals';
import { DeadLetter, QueueConsumer, RabbitHealthIndicator } from 'nestjs-warren';
import { AmqpChannel } from '../../lib/broker/amqp/amqp-channel.js';
import { ConnectionPair } from '../../lib/connection/connection-pair.js';
import { DELAYS } from '../../lib/util/tuning/delays.js';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('the relay', (world) => {
  const publisher = (options = {}) => world.start({ transport: false, options });
  const publishAll = (client, count: number, key: string, options: object) =>
    Promise.all(range(count).map((number) => client.publish(key, number, options)));
  const healthOf = ({ app }) => app.get(RabbitHealthIndicator).check().rabbitmq;
  const tune = (name: keyof typeof DELAYS, value: number) => {
    const replaced = jest.replaceProperty(DELAYS, name, value as never);
    world.onClose(() => replaced.restore());
  };
  /** On RabbitMQ the wait that follows sits through it. */
  const skip = (duration: string) => world.memory?.advance(duration);

  test("forty delays for a deleted queue are parked, and hold up none of another service's retries", async () => {
    const handle = recorder((_, { attempt }) => attempt === 1 && fail());
    const service = { controllers: [controllerWith([QueueConsumer('q'), DeadLetter({ retry: ['2s'] })], handle)] };
    const first = await world.start(service);
    const job = await publisher();
    await publishAll(job.client, 40, 'deleted', { delay: '1s' });
    await publishAll(job.client, 100, 'q', {});
    await world.until(() => expect(handle.calls).toHaveLength(100));
    await Promise.all([first.close(), job.close()]);
    await world.pass(2000);

    const { client } = await world.start(service);
    await publishAll(client, 50, 'q.dlq', { delay: 10 });

    await world.until(() => expect(handle.calls).toHaveLength(200));
    await world.expectDepth('q.dlq', 50);
    await skip('3s');
    await world.expectDepth('warren.parked', 40);
  });

  test('a consumer that delays nothing, and came first, relays for a publisher that has exited', async () => {
    const handle = recorder();
    const consumer = await world.start({
      controllers: [controllerWith(QueueConsumer({ queue: 'q', exchange: 'e', routingKey: 'good' }), handle)],
    });
    await world.until(() => healthOf(consumer).delays.relaying);
    const job = await publisher();
    await publishAll(job.client, 40, 'unheard', { exchange: 'e', delay: '1s', mandatory: false });
    await publishAll(job.client, 10, 'good', { exchange: 'e', delay: '1s' });
    await job.close();
    await world.pass(1000);

    await world.until(() => expect(handle.calls).toHaveLength(10));
    expect(handle.calls[0].context.headers).toEqual({});
    await world.until(() => expect(healthOf(consumer).delays).toEqual({ relaying: true, due: 0, oldestAge: 0 }));
    expect([await world.depth('warren.parked'), world.logger.problems]).toEqual([0, []]);
  });

  test('ttl and BCC hold for a backlog that is more than a relay takes at once', async () => {
    tune('prefetch', 20);
    for (const queue of ['expired', 'blind']) await world.declareQueue(queue);
    await world.declareQueue('q', { 'x-dead-letter-exchange': '', 'x-dead-letter-routing-key': 'expired' });
    const { client } = await publisher();
    await publishAll(client, 500, 'q', { delay: 500, ttl: 1 });
    await publishAll(client, 100, 'nobody', { delay: 500, headers: { BCC: ['blind'] } });
    await world.pass(600);

    await world.expectDepth('expired', 500);
    for (const { properties } of await world.take('blind', 100)) expect(properties.headers).toEqual({});
  });

  test('what a full queue refuses is counted, holds up no other, and arrives once there is room', async () => {
    await world.declareQueue('full', { 'x-max-length': 100, 'x-overflow': 'reject-publish' });
    await world.declareQueue('other');
    const app = await publisher();
    await publishAll(app.client, 100, 'full', {});
    await publishAll(app.client, 100, 'full', { delay: 10 });
    await app.client.publish('other', 1, { delay: 20 });

    await world.expectDepth('other', 1);
    await world.pass(1500);
    await world.until(() => expect(healthOf(app)).toMatchObject({ status: 'up', delays: { due: 100 } }));
    expect(healthOf(app).delays.oldestAge).toBeGreaterThan(1400);

    await world.raw((channel) => channel.purgeQueue('full'));
    await skip('2s');
    await world.expectDepth('full', 100);
    await world.until(() => expect(healthOf(app).delays).toMatchObject({ due: 0, oldestAge: 0 }));
    expect(await world.depth('warren.parked')).toBe(0);
  });

  test('a queue or exchange that is gone for a moment gets its messages', async () => {
    await world.declareExchange('e', 'topic');
    const app = await publisher();
    await app.client.publish('k', 1, { exchange: 'e', delay: 500 });
    await app.client.publish('q', 2, { delay: 500 });
    await world.raw((channel) => channel.deleteExchange('e'));
    await world.pass(500);
    await world.until(() => expect(healthOf(app).delays.due).toBe(2));

    await world.declareExchange('e', 'topic');
    await world.declareQueue('q', {}, { exchange: 'e' });

    await world.expectDepth('q', 2);
  });

  test('a destination that failed does not keep the connection of that time in memory', async () => {
    setFlagsFromString('--expose-gc');
    const pairs: WeakRef<ConnectionPair>[] = [];
    // A spy would keep them itself.
    const { open } = ConnectionPair.prototype;
    world.onClose(() => (ConnectionPair.prototype.open = open));
    ConnectionPair.prototype.open = function (...args) {
      pairs.push(new WeakRef(this));
      return open.apply(this, args);
    };
    await world.declareExchange('e', 'topic');
    const app = await publisher();
    await app.client.publish('k', 1, { exchange: 'e', delay: 500 });
    await world.raw((channel) => channel.deleteExchange('e'));
    await world.pass(500);
    await world.until(() => expect(world.logger.text).toContain('will be tried again'));
    await world.declareExchange('e', 'topic');
    await world.declareQueue('q', {}, { exchange: 'e' });
    await skip('1s');
    await world.expectDepth('q', 1);

    world.dropConnections();

    await world.until(() => pairs.length > 1 && healthOf(app).delays.relaying);
    await world.until(() => (runInNewContext('gc')(), pairs[0].deref() === undefined));
  });

  test('while the parking queue is full, what cannot be parked waits on and holds up no other', async () => {
    tune('prefetch', 4);
    await world.declareQueue('warren.parked', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
    await world.declareQueue('q');
    const { app, client } = await publisher();
    // The due queue is declared in the background, and what is sent straight to it before that goes nowhere.
    await world.until(() => healthOf({ app }).delays.relaying === true);
    const hopeless = { 'warren-delay-to': '', 'warren-delay-key': 'gone', 'warren-delay-due': 1 };
    for (const number of range(10))
      await world.send('warren.v2.due', `${number}`, { headers: { ...hopeless, 'warren-delay-unrouted-since': 1 } });
    await client.publish('q', 1, { delay: 1 });

    await world.expectDepth('q', 1);
    await world.declareQueue('gone');
    await world.expectDepth('gone', 10);
  });

  test('no held message makes a shorter one late', async () => {
    tune('prefetch', 20);
    const handle = recorder();
    const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('q'), handle)] });
    const later = world.now() + 940;
    await publishAll(client, 100, 'q', { deliverAt: later });
    await client.publish('q', 'short', { delay: 1 });

    await world.until(() => handle.calls.length > 0);
    // Only a clock that stands still tells lateness from a slow disk.
    if (world.memory) expect(handle.payloads()).toEqual(['short']);
    await world.pass(940);
    await world.until(() => expect(new Set(handle.payloads())).toEqual(new Set(['short', ...range(100)])));
    expect(handle.calls).toHaveLength(101);
  });

  test('large messages come a few at a time, and all arrive', async () => {
    tune('maxUnsettledBytes', 100_000);
    // After a tick, health also counts the messages that are still in the due queue.
    tune('tick', 600_000);
    await world.declareQueue('q');
    const job = await publisher();
    await Promise.all(range(50).map(() => job.client.publish('q', Buffer.alloc(30_000), { delay: '1s' })));
    await job.close();
    await world.pass(1000);
    await world.expectDepth('warren.v2.due', 50);

    const app = await publisher();
    let most = 0;
    const sampler = setInterval(() => (most = Math.max(most, healthOf(app).delays.due)));
    world.onClose(() => clearInterval(sampler));
    await world.expectDepth('q', 50);
    expect(most).toBeLessThanOrEqual(3);
  });

  test('what a relay holds goes to another when it closes or loses its connection', async () => {
    await world.declareQueue('q');
    const first = await publisher();
    await publishAll(first.client, 20, 'q', { delay: 900 });
    world.dropConnections();
    await first.client.publish('q', 20, { delay: 900 });
    await first.close();
    await publisher();
    await world.pass(900);

    expect(new Set((await world.take('q', 21)).map(({ json }) => json)).size).toBe(21);
  });

  test('messages with the same delay keep their order, whatever their priority', async () => {
    await world.declareQueue('q');
    const { client } = await publisher();
    await Promise.all(range(200).map((number) => client.publish('q', number, { delay: '1s', priority: number % 10 })));
    await world.pass(1000);

    const arrived = await world.take('q', 200);
    expect(arrived.map(({ json, properties }) => [json, properties.priority])).toEqual(
      range(200).map((n) => [n, n % 10]),
    );
  });

  test('delays to many exchanges make no queue for any', async () => {
    const exchanges = range(80).map((number) => `e${number}`);
    const bindings = exchanges.map((exchange) => ({ exchange }));
    const { client, server } = await publisher({ queues: [{ name: 'q', type: 'classic', bindings }] });
    await Promise.all(exchanges.map((exchange) => client.publish('k', 1, { exchange, delay: 10 })));

    await world.expectDepth('q', 80);
    expect(
      server
        .topology()
        .queues.map(({ name }) => name)
        .sort(),
    ).toEqual(['q', 'q.dlq', 'warren.parked', 'warren.v2.due']);
  });

  test('a deleted waiting queue is made again, for a call and for a relay', async () => {
    await world.declareQueue('q');
    const { client } = await publisher();
    await client.publish('q', 1, { delay: '1s' });
    await world.pass(1000);
    await world.take('q');

    await world.raw((channel) => channel.deleteQueue('warren.v2.delay.1000ms'));
    await client.publish('q', 2, { delay: '1s' });
    await world.pass(1000);
    await world.take('q');

    await world.raw((channel) => channel.deleteQueue('warren.v2.delay.1000ms'));
    const headers = { 'warren-delay-to': '', 'warren-delay-key': 'q', 'warren-delay-due': world.now() + 1500 };
    await world.send('warren.v2.due', '3', { headers });
    await world.pass(1500);
    expect((await world.take('q'))[0].json).toBe(3);
  });

  test.each([{}, { 'warren-delay-to': 7, 'warren-delay-key': 'q', 'warren-delay-due': 'now' }])(
    'a stray message in the due queue is parked: %j',
    async (headers) => {
      const app = await publisher();
      await world.until(() => healthOf(app).delays.relaying);
      await world.send('warren.v2.due', '1', { headers });

      expect((await world.take('warren.parked'))[0].json).toBe(1);
    },
  );

  if (!world.node) {
    test('a delay of three years is on time, and deliverAt follows the clock', async () => {
      const handle = recorder(() => arrivals.push(world.now()));
      const arrivals: number[] = [];
      const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('q'), handle)] });
      await world.memory!.advance('1h');
      const deliverAt = world.now() + 98_765_432_109;
      await client.publish('q', 1, { deliverAt });

      await world.memory!.advance(deliverAt - world.now() - 5000);
      expect(arrivals).toEqual([]);
      await world.memory!.advance(5000);
      expect(arrivals.map((at) => at >= deliverAt && at < deliverAt + 1000)).toEqual([true]);
    });

    test('while the broker blocks publishes, health counts what is due, and nothing is sent twice', async () => {
      tune('prefetch', 10);
      tune('tick', 5);
      await world.declareQueue('q');
      const app = await publisher();
      await publishAll(app.client, 50, 'q', { delay: '1s' });
      world.memory!.block();
      await world.pass(60_000);

      await world.until(() => expect(healthOf(app).delays.due).toBe(50));
      expect(healthOf(app).delays.oldestAge).toBeGreaterThan(58_000);
      world.memory!.unblock();
      await world.memory!.idle();
      expect(await world.depth('q')).toBe(50);
    });
  }

  /** The declaration of `slow` is not answered until the result is called. */
  async function reconnectWithoutAnswer(client) {
    let answer!: () => void;
    const answered = new Promise<void>((resolve) => (answer = resolve));
    world.onClose(answer);
    world.intercept(
      'declareQueue',
      async (queue, declare) => (queue.name === 'slow' && (await answered), declare(queue)),
    );
    const connected = new Promise((resolve) => client.on('connect', resolve));
    world.dropConnections();
    await connected;
    return answer;
  }

  /** With short ticks, a busy machine can make a message that has arrived be sent again. */
  async function expectArrivals(queue: string, payloads: unknown[]) {
    const arrived = new Set();
    await world.until(async () => {
      for (const { json } of await world.take(queue, await world.depth(queue))) arrived.add(json);
      expect(arrived).toEqual(new Set(payloads));
    });
  }

  test('a destination that answers nothing holds up no other, and gets its messages later', async () => {
    tune('prefetch', 4);
    tune('tick', 20);
    tune('destinationBackoff', 200);
    const queues = [{ name: 'slow', bindings: [{ exchange: 'e' }] }, 'q'];
    const { client } = await publisher({ queues });
    await publishAll(client, 10, 'k', { exchange: 'e', delay: '1s' });
    const answer = await reconnectWithoutAnswer(client);
    await client.publish('q', 1, { delay: '1s' });

    await expectArrivals('q', [1]);
    answer();
    await expectArrivals('slow', range(10));
  });

  test('a message that was given up before it was sent holds up no other of its exchange', async () => {
    tune('tick', 20);
    tune('destinationBackoff', 200);
    const queues = ['slow', 'q'].map((name) => ({ name, bindings: [{ exchange: 'e', routingKey: name }] }));
    const { client } = await publisher({ queues });
    const answer = await reconnectWithoutAnswer(client);
    // The sender would wait for the declaration as well.
    const job = await publisher({ exchanges: ['e'] });
    await job.client.publish('slow', 1, { exchange: 'e', delay: '1s' });
    await job.close();
    await world.until(() => expect(world.logger.text).toMatch(/"slow".*no answer/));

    await client.publish('q', 1, { exchange: 'e', delay: 1 });
    await expectArrivals('q', [1]);
    answer();
    await expectArrivals('slow', [1]);
  });

  if (world.node) {
    test('two channels to publish on are enough when delays fall due as a publish begins', async () => {
      const queues = [{ name: 'q', bindings: [{ exchange: 'e' }] }];
      const job = await publisher({ queues });
      await job.client.publish('k', 'due', { exchange: 'e', delay: '1s' });
      await job.close();
      await world.expectDepth('warren.v2.due', 1);
      // Both are open before either sender asks for a third, to try the exchange on.
      let opened = 0;
      const { enableConfirms } = AmqpChannel.prototype;
      const spy = jest.spyOn(AmqpChannel.prototype, 'enableConfirms').mockImplementation(async function (this: never) {
        opened++;
        await world.until(() => opened >= 2);
        return enableConfirms.call(this);
      });
      world.onClose(() => spy.mockRestore());

      const { client } = await world.start({ options: { queues, url: `${world.connection.url}?channel_max=2` } });
      await client.publish('k', 'plain', { exchange: 'e', timeout: 10_000 });
      await world.expectDepth('q', 2);
      expect(world.logger.text).not.toContain('no answer');
    });
  }
});
