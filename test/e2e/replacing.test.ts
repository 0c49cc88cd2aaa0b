import { beforeEach, expect, jest, test } from '@jest/globals';
import { DeadLetter, QueueConsumer, RabbitHealthIndicator, RpcHandler } from 'nestjs-warren';
import { DEFAULTS } from '../../lib/util/defaults.js';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('a queue that replaces another', (world) => {
  beforeEach(() => void world.shorten('topologyRetry', 100));
  const successor = { name: 'new', replaces: 'old' };
  const version = (queue, handle, ...decorators) =>
    world.start({ controllers: [controllerWith([QueueConsumer({ queue, exchange: 'e' }), ...decorators], handle)] });
  const publishAll = (client, numbers: number[], options = (_number: number) => ({})) =>
    Promise.all(numbers.map((number) => client.publish('k', number, { exchange: 'e', ...options(number) })));
  const distinct = (...handlers) => [...new Set(handlers.flatMap((each) => each.payloads()))].sort((a, b) => a - b);

  /** Once it is unbound again, the new queue's binding is the only one. */
  async function expectOldUnbound(client) {
    const own = { source: 'e', destination: 'new', destinationType: 'queue', routingKey: '#', arguments: {} } as const;
    world.intercept('bind', async (binding, bind) => binding.destination !== 'new' && bind(binding));
    await world.raw((channel) => channel.unbind(own));
    await world.until(() => expect(publishAll(client, [0])).rejects.toThrow('No queue'));
  }

  test('gets its backlog with the keys that it came by, and what is published later only once', async () => {
    const bindings = [{ exchange: 'e', routingKey: ['made', 'paid'] }];
    const { client } = await world.start({ options: { queues: [{ name: 'old', maxLength: 5, bindings }] } });
    await client.publish('made', 1, { exchange: 'e', headers: { tenant: 't' } });
    await client.publish('paid', 2, { exchange: 'e' });
    const [made, paid] = [recorder(), recorder()];
    const on = (routingKey: string) => QueueConsumer({ queue: successor, exchange: 'e', routingKey });

    await world.start({ controllers: [controllerOf({ made: [on('made'), made], paid: [on('paid'), paid] })] });
    await world.until(() => expect([made.payloads(), paid.payloads()]).toEqual([[1], [2]]));
    for (const number of range(20)) await client.publish('paid', 10 + number, { exchange: 'e' });
    await client.publish('old', 3, { headers: { CC: ['paid'] } });

    await world.until(() => expect(paid.payloads()).toEqual([2, ...range(20).map((number) => 10 + number), 3]));
    expect(made.calls[0].context).toMatchObject({ queue: 'new', exchange: 'e', attempt: 1, headers: { tenant: 't' } });
    expect(await world.depth('old')).toBe(0);
  });

  test('gets its retries in flight and its dead letters', async () => {
    const failing = recorder((payload, context) => (payload === 'dead' ? context.reject('no') : fail()));
    const before = await version('old', failing, DeadLetter({ retry: [1500] }));
    await publishAll(before.client, ['dead', 'retried'] as never);
    await world.until(() => expect(failing.calls).toHaveLength(2));
    await before.close();

    const handle = recorder();
    const { client } = await version(successor, handle);
    await world.pass(1500);
    await world.until(() => expect(handle.calls[0]?.context).toMatchObject({ attempt: 2, routingKey: 'k' }));
    await world.expectDepth('new.dlq', 1);

    expect((await client.deadLetters('new').peek())[0].deadLetter).toMatchObject({ queue: 'new', routingKey: 'k' });
    await client.deadLetters('new').replay();
    await world.until(() => expect(handle.payloads()).toEqual(['retried', 'dead']));
    expect(await world.depth('old.dlq')).toBe(0);
  });

  test('finds its dead letters in a queue that both share', async () => {
    const before = await version('old', () => fail(), DeadLetter({ queue: 'failed' }));
    await publishAll(before.client, [1]);
    await world.expectDepth('failed', 1);
    await before.close();
    const handle = recorder();
    const { client } = await version(successor, handle, DeadLetter({ queue: 'failed' }));

    expect(await client.deadLetters('new').replay()).toBe(1);

    await world.until(() => expect(handle.payloads()).toEqual([1]));
  });

  test('loses nothing beside old instances that bind again, with several instances and cut connections', async () => {
    const handlers = range(3).map(() => recorder());
    const old = await version('old', handlers[0]);
    const publisher = await world.start();
    let sent = 0;
    const publishMore = () =>
      publishAll(
        publisher.client,
        range(30).map(() => sent++),
      );

    await Promise.all([publishMore(), version(successor, handlers[1]), version(successor, handlers[2])]);
    const reconnected = new Promise((resolve) => old.client.on('connect', resolve));
    const inFlight = publishMore();
    world.dropConnections();
    await Promise.all([inFlight, reconnected, publishMore()]);
    await old.close();
    await world.until(() => expect(distinct(...handlers)).toEqual(range(sent)));

    await expectOldUnbound(publisher.client);
  });

  test('unbinds the old queue again when a message shows that it was bound anew', async () => {
    world.shorten('unbindPeriod', 0);
    await world.declareQueue('old');
    const { client } = await version(successor, recorder());
    await world.pass(10);
    await world.declareQueue('old', {}, { exchange: 'e' });
    await expectOldUnbound(client);
  });

  test('unbinds the old queue again while an old instance takes all of its messages', async () => {
    const old = { name: 'old', singleActiveConsumer: true };
    await version(old, recorder());
    const { client } = await version(successor, recorder());
    await version(old, recorder());
    await expectOldUnbound(client);
  });

  test('leaves in the old queue what does not fit yet, also when it is stopped half-way', async () => {
    const { client } = await world.start({ options: { queues: [{ name: 'old', bindings: [{ exchange: 'e' }] }] } });
    await publishAll(client, range(10));
    const small = { ...successor, type: 'classic', maxLength: 4, bindings: [{ exchange: 'e' }] };

    const first = await world.start({ options: { queues: [small as never] } });
    await world.expectDepth('new', 4);
    await first.close();
    await world.expectDepth('old', 6);

    const handle = recorder();
    await version(small, handle);
    await world.until(() => expect(distinct(handle)).toEqual(range(10)));
  });

  test('holds no more of a backlog that does not fit than consumerBytes', async () => {
    const { client } = await world.start({ options: { queues: ['old'] } });
    await Promise.all(range(40).map((index) => client.publish('old', { index, text: 'x'.repeat(10_000) })));
    const small = { ...successor, type: 'classic', maxLength: 4 } as const;

    await world.start({ options: { queues: [small], limits: { consumerBytes: 35_000, bodySize: 11_000 } } });
    await world.expectDepth('new', 4);
    await world.expectDepth('old', 33);

    const handle = recorder();
    await version(small, handle);
    await world.until(() => expect(new Set(handle.payloads().map(({ index }) => index)).size).toBe(40));
  });

  test('answers the requests that are sent to the old name', async () => {
    await world.declareQueue('old');
    const { client } = await world.start({
      controllers: [controllerWith(RpcHandler({ queue: successor }), (n) => n + 1)],
    });

    expect(await client.request('old', 1)).toBe(2);
  });

  test('starts without a word where the old queue does not exist, and does not make it', async () => {
    const handle = recorder();
    const { client } = await version({ ...successor, singleActiveConsumer: true }, handle);
    await publishAll(client, [1]);

    await world.until(() => expect(handle.payloads()).toEqual([1]));
    expect([await world.exists('old'), world.logger.problems]).toEqual([false, []]);
  });

  test.each([
    [{ partitions: 2 }, { partitions: 3 }],
    [{ singleActiveConsumer: true }, { partitions: 2 }],
    [{ partitions: 2 }, { singleActiveConsumer: true }],
  ])('keeps the order of each key from %j to %j', async (before, after) => {
    const { client } = await world.start({
      options: { queues: [{ name: 'old', ...before, bindings: [{ exchange: 'e' }] }] },
    });
    const keyed = (number: number) => ({ partitionKey: number % 4 });
    await publishAll(client, range(40), keyed);
    const gate = deferred();
    const handle = recorder(() => gate.promise);

    const { app } = await version({ ...successor, ...after }, handle);
    await version({ ...successor, ...after }, handle);
    await publishAll(client, range(80).slice(40), keyed);
    expect(app.get(RabbitHealthIndicator).check().rabbitmq.status).toBe('up');
    gate.resolve();

    await world.until(() => expect(handle.calls).toHaveLength(80));
    for (const key of range(4)) {
      const isOfKey = (number: number) => number % 4 === key;
      expect(handle.payloads().filter(isOfKey)).toEqual(range(80).filter(isOfKey));
    }
  });

  test('that keeps order gets its turn although the old name is published to all the time', async () => {
    // Each clearance opens and closes a consumer, which takes up to a second on a busy broker.
    if (!world.memory) {
      const replaced = jest.replaceProperty(DEFAULTS, 'handoverDrains', 3 as never);
      world.onClose(() => replaced.restore());
    }
    const { client } = await world.start({ options: { queues: ['old'] } });
    const sent: Promise<void>[] = [client.publish('old', 'by name')];
    const traffic = setInterval(() => sent.push(client.publish('old', 'by name')), 5);
    world.onClose(() => clearInterval(traffic));
    const handle = recorder();
    await world.start({
      controllers: [controllerWith(QueueConsumer({ queue: successor, exchange: 'e', concurrency: 1 }), handle)],
    });

    await client.publish('k', 'own', { exchange: 'e' });
    await world.until(() => expect(handle.payloads()).toContain('own'));
    clearInterval(traffic);

    await Promise.all(sent);
    await world.until(() => expect(handle.calls).toHaveLength(sent.length + 1));
  });

  test('that keeps order waits for old instances, but no longer than drainTimeout, and then says so', async () => {
    await version({ name: 'old', singleActiveConsumer: true }, recorder());
    const handle = recorder();
    const queue = { ...successor, singleActiveConsumer: true };
    const { client } = await world.start({
      controllers: [controllerWith(QueueConsumer({ queue, exchange: 'e' }), handle)],
      options: { drainTimeout: world.memory ? '25s' : '1s' },
    });

    await publishAll(client, [1]);
    if (world.memory) {
      await world.memory.advance('24s');
      expect(handle.calls).toEqual([]);
    }
    await world.pass(1000);

    await world.until(() => expect(handle.payloads()).toEqual([1]));
    expect(world.logger.problems).toEqual([expect.stringMatching(/"old" is empty, but still has consumers/)]);
  });

  test.each([
    [{ queue: { name: 'old', replaces: 'old' } }, [], 'cannot replace itself'],
    [{ queue: { replaces: 'old', exclusive: true } }, [], 'would be deleted with it'],
    [{ queue: successor, exchange: { name: 'd', type: 'direct' } }, [], 'Set routingKey'],
    [{ queue: successor }, ['old'], 'still declares'],
  ])('is refused with %j', async (options, queues, expected) => {
    const starting = world.start({ controllers: [controllerWith(QueueConsumer(options))], options: { queues } });

    await expect(starting).rejects.toThrow(expected);
  });
});
