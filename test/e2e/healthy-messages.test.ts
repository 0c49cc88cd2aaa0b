// Only a message's own failures dead-letter it: no deploy, outage or other message does.
import { expect, jest, test } from '@jest/globals';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { MemoryChannel } from '../../lib/broker/memory/memory-channel.js';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

// Each of these takes seconds of processor time, which a busy machine multiplies.
jest.setTimeout(120_000);

const MINUTE = 60_000;
const HOUR = 60 * MINUTE;

const partitioned = (partitions, options = {}) =>
  QueueConsumer({ queue: { name: 'q', partitions }, exchange: 'events', ...options });

/** Publishes the numbers below `count`, each with its remainder by `keys` as its key. */
const publishBacklog = (client, count, keys) =>
  Promise.all(range(count).map((n) => client.publish('job', n, { exchange: 'events', partitionKey: `k${n % keys}` })));

const byKey = (numbers, keys) => range(keys).map((key) => numbers.filter((n) => n % keys === key));

describeOnBrokers('healthy messages', (world) => {
  test('stay in order through three rolling deploys of ten instances, with a backlog on partitions', async () => {
    const handled = new Set<number>();
    let isDeploying = true;
    const start = async () => {
      // A handler lasts until its instance is replaced, so the backlog outlasts the deploys on any machine.
      const release = deferred();
      const handle = async (n) => {
        if (isDeploying) await release.promise.then(() => sleep(40));
        handled.add(n);
      };
      // As with slower handlers and the default, an instance cannot work off its prefetch while it shuts down.
      const options = { drainTimeout: 100 };
      return { ...(await world.start({ options, controllers: [controllerWith(partitioned(2), handle)] })), release };
    };
    const instances = [await start()];
    while (instances.length < 10) instances.push(await start());
    await publishBacklog(instances[0].client, 400, 2);

    for (let replaced = 0; replaced < 30; replaced++) {
      instances.push(await start());
      const [old] = instances.splice(0, 1);
      old.release.resolve();
      await old.close();
    }
    isDeploying = false;
    for (const { release } of instances) release.resolve();

    await world.until(async () => handled.size + (await world.depth('q.dlq')) >= 400);
    expect(await world.depth('q.dlq')).toBe(0);
    expect(byKey([...handled], 2)).toEqual(byKey(range(400), 2));
  });

  test('stay in their partition when another message kills the process, which is dead-lettered alone', async () => {
    const culprit = 4;
    const handled = new Set<number>();
    let hasCrashed = false;
    const handle = (n, { signal }) => {
      if (hasCrashed || n === culprit) {
        // From here on nothing reaches the broker, as if the process had died.
        if (!hasCrashed) world.goAway();
        hasCrashed = true;
        return signal.aborted || new Promise((resolve) => signal.addEventListener('abort', resolve));
      }
      handled.add(n);
    };
    const start = () =>
      world.start({ options: { drainTimeout: 50 }, controllers: [controllerWith(partitioned(2), handle)] });
    let instance = await start();
    await instance.server.pause('q');
    await publishBacklog(instance.client, 40, 4);
    void instance.server.resume('q');

    const isDone = async () => handled.size + (await world.depth('q.dlq').catch(() => 0)) >= 40;
    for (let crashes = 0; crashes < 25; crashes++) {
      await world.until(async () => hasCrashed || (await isDone()));
      if (!hasCrashed) break;
      await instance.close();
      world.comeBack();
      hasCrashed = false;
      instance = await start();
    }

    expect(await world.depth('q.dlq')).toBe(1);
    const [letter] = await world.take('q.dlq');
    expect(letter.json).toBe(culprit);
    expect(handled.size).toBe(39);
    expect(world.logger.problems).toContainEqual(expect.stringMatching(`${letter.properties.messageId}.*dead-letter`));
  });

  test('flow within ten cool-downs after 500 bad ones have opened the breaker, and the bad ones are dead-lettered', async () => {
    // On RabbitMQ the same happens 200 times as fast.
    const second = world.memory ? 1000 : 5;
    const coolDown = 30 * second;
    const good = recorder();
    const decorators = [
      QueueConsumer({
        queue: 'q',
        breaker: { failures: 5, coolDown },
        ...(world.memory && { rateLimit: { max: 20, per: '1s' } }),
      }),
      DeadLetter({ retry: [second, 60 * second] }),
    ];
    const handle = (payload, context) => (payload === 'bad' ? fail(new TypeError('bad')) : good(payload, context));
    const { client } = await world.start({ controllers: [controllerWith(decorators, handle)] });
    await Promise.all(range(500).map(() => client.publish('q', 'bad')));

    let sent = 0;
    const sendGoodOnes = async (coolDowns, isEnough) => {
      for (let step = 0; step < 3 * coolDowns && !(await isEnough()); step++) {
        await client.publish('q', sent++);
        await world.pass(coolDown / 3);
      }
    };
    // Real time cannot be held to a count of cool-downs.
    await sendGoodOnes(world.memory ? 10 : 60, () => good.calls.length > 0);
    expect(good.calls.length).toBeGreaterThan(0);

    await sendGoodOnes(100, async () => (await world.depth('q.dlq')) >= 500 && good.calls.length === sent);
    expect(good.payloads().sort((a, b) => a - b)).toEqual(range(sent));
    expect(await world.depth('q.dlq')).toBe(500);
  });

  test('of one key run one at a time, whatever the order of the properties that orderBy gives', async () => {
    const release = deferred();
    const handle = recorder(() => release.promise);
    const { client } = await world.start({
      controllers: [controllerWith(QueueConsumer({ queue: 'q', orderBy: (payload) => payload }), handle)],
    });
    for (const key of [{ a: 1, b: 2 }, { b: 2, a: 1 }, 'another key']) await client.publish('q', key);

    await world.until(() => expect(handle.payloads()).toContain('another key'));
    const runningTogether = handle.payloads();
    release.resolve();

    expect(runningTogether).toEqual([{ a: 1, b: 2 }, 'another key']);
    await world.until(() => expect(handle.calls).toHaveLength(3));
  });
});

describeOnBrokers(
  'long waits',
  (world) => {
    test.each([
      ['a breaker', { breaker: { failures: 5, coolDown: '30s' } }, () => fail(new Error('The provider is down.'))],
      ["defer('30s')", {}, (context) => context.defer('30s')],
    ])('dead-letter nothing in an outage of six hours, on 16 partitions with %s', async (_name, options, inOutage) => {
      const handled: number[] = [];
      let isDown = true;
      const handle = (n, context) => (isDown ? inOutage(context) : handled.push(n));
      const start = () => world.start({ controllers: [controllerWith(partitioned(16, options), handle)] });
      const [{ client }] = [await start(), await start(), await start()];
      await publishBacklog(client, 160, 16);

      await world.pass(6 * HOUR);
      isDown = false;
      await world.pass(10 * MINUTE);

      expect(await world.depth('q.dlq')).toBe(0);
      expect(byKey(handled, 16)).toEqual(byKey(range(160), 16));
    });

    test('cost few publishes for an event whose method was removed, however many instances there are', async () => {
      const start = (routingKey) =>
        world.start({ controllers: [controllerWith(QueueConsumer({ queue: 'q', exchange: 'events', routingKey }))] });
      await (await start(['kept', 'removed'])).close();
      for (let count = 0; count < 10; count++) await start('kept');
      const events = 3;
      for (const n of range(events)) await world.memory!.publish('removed', n, { exchange: 'events' });
      const publish = jest.spyOn(MemoryChannel.prototype, 'publish');
      world.onClose(() => publish.mockRestore());

      await world.pass(10 * MINUTE);

      expect(await world.depth('q.dlq')).toBe(events);
      expect(publish.mock.calls.length / events).toBeLessThanOrEqual(100);
    });

    test('end the binding and unbinding of a queue whose replaces is left in place', async () => {
      world.shorten('topologyRetry', 10);
      await world.declareExchange('events', 'topic');
      await world.declareQueue('old', {}, { exchange: 'events' });
      const consumer = QueueConsumer({ queue: { name: 'q', replaces: 'old' }, exchange: 'events' });
      await world.start({ controllers: [controllerWith(consumer)] });
      const passOnBothClocks = async () => {
        for (let minute = 0; minute < 30; minute++) await Promise.all([world.pass(MINUTE), sleep(10)]);
      };
      await passOnBothClocks();
      const spies = [jest.spyOn(MemoryChannel.prototype, 'bind'), jest.spyOn(MemoryChannel.prototype, 'unbind')];
      world.onClose(() => spies.forEach((spy) => spy.mockRestore()));

      await passOnBothClocks();

      expect(spies.map((spy) => spy.mock.calls.length)).toEqual([0, 0]);
    });
  },
  { only: (world) => !world.node },
);
