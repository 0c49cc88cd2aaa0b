import { crc32 } from 'node:zlib';
import { expect, jest, test } from '@jest/globals';
import fc from 'fast-check';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { AmqpChannel } from '../../lib/broker/amqp/amqp-channel.js';
import { MemoryChannel } from '../../lib/broker/memory/memory-channel.js';
import type { MemoryConnection } from '../../lib/broker/memory/memory-connection.js';
import { Consumer } from '../../lib/consuming/consumer.js';
import { Subscription } from '../../lib/receiving/subscription.js';
import { CONSUMING } from '../../lib/util/tuning/consuming.js';
import { BALANCING } from '../../lib/util/tuning/dispatch.js';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { startProxy } from '../support/rabbit/proxy.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeOnBrokers, type World } from '../support/world.js';

const keysOf = (partition: number) => range(20).filter((key) => crc32(String(key)) % 2 === partition);
const [first, second] = [keysOf(0), keysOf(1)];

const turns = async (count: number) => {
  for (let turn = 0; turn < count; turn++) await new Promise((resolve) => setImmediate(resolve));
};

/** An instance of a queue with two partitions. */
const instance = (world: World, handle, { consumer = {}, deadLetter = {}, options = {} } = {}) =>
  world.start({
    options,
    controllers: [
      controllerWith(
        [QueueConsumer({ queue: { name: 'q', partitions: 2 }, exchange: 'e', ...consumer }), DeadLetter(deadLetter)],
        handle,
      ),
    ],
  });

const publish = ({ client }, partitionKey: number, payload: unknown) =>
  client.publish('k', payload, { exchange: 'e', partitionKey });

/** Has instances compare their shares without pause, and calls `before` as each handover begins. */
function watchHandovers(world: World, before?: () => void) {
  const { handOver } = Consumer.prototype;
  const spy = jest.spyOn(Consumer.prototype, 'handOver').mockImplementation(function (this: Consumer, source) {
    before?.();
    handOver.call(this, source);
  });
  const replaced = [
    jest.replaceProperty(BALANCING, 'checkInterval', 2 as never),
    jest.replaceProperty(BALANCING, 'maxHandoverPause', 2 as never),
  ];
  world.onClose(() => {
    spy.mockRestore();
    for (const each of replaced) each.restore();
  });
  return () => world.until(() => expect(spy).toHaveBeenCalled());
}

describeOnBrokers('the handover of a partition', (world) => {
  /** Its second partition has the handler that has run longest, so it would rather hand over the first. */
  async function giverWith(handle, settings = {}) {
    const anchor = deferred();
    const anchored = recorder(() => anchor.promise);
    const giver = await instance(
      world,
      (payload, context) => (payload === 'anchor' ? anchored : handle)(payload, context),
      settings,
    );
    world.onClose(() => anchor.resolve());
    await publish(giver, second[0], 'anchor');
    await world.until(() => anchored.calls.length === 1);
    await sleep(5);
    return giver;
  }

  test('does not reorder a key whose bodies do not all fit in memory', async () => {
    const begun = watchHandovers(world);
    const gates = [deferred(), deferred()];
    const handle = recorder(({ index }) => gates[index]?.promise);
    const giver = await giverWith(handle, { options: { limits: { consumerBytes: 45_000 } } });
    for (const index of range(12)) await publish(giver, first[0], { index, text: 'x'.repeat(10_000) });
    await world.expectDepth('q.v1.part.0-of-2', 0);
    gates[0].resolve();
    await world.until(() => handle.calls.length === 2);

    await instance(world, handle);
    await begun();
    gates[1].resolve();

    await world.until(() => handle.calls.length === 12);
    expect(handle.payloads().map(({ index }) => index)).toEqual(range(12));
  });

  test('does not hold up other keys behind a handler that hangs, where another partition can go', async () => {
    const begun = watchHandovers(world);
    const hang = deferred();
    const handle = recorder((payload) => payload === 'hangs' && hang.promise);
    const giver = await instance(world, handle);
    await publish(giver, first[0], 'hangs');
    await publish(giver, second[0], 'ends');
    await world.until(() => handle.calls.length === 2);

    await instance(world, handle);
    world.onClose(() => hang.resolve());
    await begun();
    await Promise.all([publish(giver, first[1], 'a'), publish(giver, second[1], 'b')]);

    await world.until(() => expect(handle.payloads().sort()).toEqual(['a', 'b', 'ends', 'hangs']));
  });

  test('spreads a backlog that had all arrived by the end of start-up', async () => {
    watchHandovers(world);
    const gate = deferred();
    const [giving, taking] = [recorder(() => gate.promise), recorder()];
    const giver = await instance(world, giving, { consumer: { concurrency: 1 } });
    await giver.server.pause('q');
    await Promise.all([publish(giver, first[0], 0), publish(giver, second[0], 1)]);
    await giver.server.resume('q');
    await world.until(() => giving.calls.length === 1);
    await Promise.all(range(2).map((index) => world.expectDepth(`q.v1.part.${index}-of-2`, 0)));

    await instance(world, taking);
    world.onClose(() => gate.resolve());

    await world.until(() => expect([...giving.payloads(), ...taking.payloads()].sort()).toEqual([0, 1]));
  });

  test('starts no retry while it waits for a copy, which would then run on both instances at once', async () => {
    await world.declareQueue('full', { 'x-max-length': 1, 'x-overflow': 'reject-publish' });
    await world.send('full', '0');
    const begun = watchHandovers(world);
    const [failing, repeating] = [deferred(), deferred()];
    const giving = recorder((_, { attempt }) => (attempt === 1 ? failing.promise.then(fail) : repeating.promise));
    const taking = recorder();
    const deadLetter = { queue: 'full', retry: [20] };
    const giver = await giverWith(giving, { deadLetter });
    await world.send('q.v1.part.0-of-2', '{', { contentType: 'application/json' });
    await publish(giver, first[0], 1);
    await world.until(() => giving.calls.length === 1);
    await instance(world, taking, { deadLetter });
    world.onClose(() => repeating.resolve());

    await begun();
    failing.resolve();
    await world.until(() => expect(world.logger.text).toContain('retrying in'));
    await sleep(60);
    await world.take('full');

    await world.until(() => expect(taking.payloads()).toEqual([1]));
    expect(giving.payloads()).toEqual([1]);
  });

  test("does not wait for another partition's copies", async () => {
    await world.declareQueue('full', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
    const begun = watchHandovers(world);
    const replaced = jest.replaceProperty(CONSUMING, 'moveWait', 60_000 as never);
    world.onClose(() => replaced.restore());
    const taking = recorder();
    const deadLetter = { queue: 'full' };
    const giver = await giverWith(recorder(), { deadLetter });
    await world.send('q.v1.part.1-of-2', '{', { contentType: 'application/json' });
    await publish(giver, first[0], 0);
    await world.until(() => expect(world.logger.text).toContain('A message stays in "q"'));

    await instance(world, taking, { deadLetter });
    await begun();
    await publish(giver, first[0], 1);

    await world.until(() => expect(taking.payloads()).toContain(1));
  });

  test('takes back no message that a handler has yet to ack by hand', async () => {
    const begun = watchHandovers(world);
    const handle = recorder((payload, context) => payload !== 'held' && context.ack());
    const consumer = { ack: 'manual' };
    const giver = await giverWith(handle, { consumer });
    await publish(giver, first[0], 'held');
    await world.until(() => handle.calls.length === 1);

    await instance(world, handle, { consumer });
    await begun();
    await publish(giver, first[0], 'next');

    await world.until(() => expect(handle.payloads()).toContain('next'));
    expect(handle.payloads()).toEqual(['held', 'next']);
  });

  test('parks nothing where the delivery limit allows no return', async () => {
    watchHandovers(world);
    const looks = jest.spyOn(Subscription.prototype, 'status');
    world.onClose(() => looks.mockRestore());
    const gate = deferred();
    const handle = recorder(() => gate.promise);
    const consumer = { queue: { name: 'q', partitions: 2, deliveryLimit: 0 } };
    const giver = await giverWith(handle, { consumer });
    await publish(giver, first[0], 0);
    await world.until(() => handle.calls.length === 1);

    await instance(world, handle, { consumer });
    looks.mockClear();
    await world.until(() => looks.mock.calls.length > 2);
    await publish(giver, first[0], 1);
    await world.expectDepth('q.v1.part.0-of-2', 0);
    gate.resolve();

    await world.until(() => expect(handle.payloads()).toEqual([0, 1]));
  });
});

describeOnBrokers('a connection that is lost during a handover', (world) => {
  /** An instance whose connections can be cut alone. */
  async function cuttable(handle, connectionName: string) {
    if (world.memory) {
      const { memory } = world;
      const connect = memory.connect.bind(memory);
      const connections: MemoryConnection[] = [];
      memory.connect = async (request, events) => {
        const connection = await connect(request, events);
        if (request.name.startsWith(connectionName)) connections.push(connection as MemoryConnection);
        return connection;
      };
      const cut = () => connections.splice(0).forEach((each) => each.closeAtBroker(new Error('cut')));
      return { cut, ...(await instance(world, handle, { options: { connectionName } })) };
    }
    const proxy = await startProxy(world.node.port);
    world.onClose(() => proxy.close());
    const url = world.vhost.url.replace(`:${world.node.port}`, `:${proxy.port}`);
    return { cut: proxy.cut, ...(await instance(world, handle, { options: { url } })) };
  }

  /** In the order in which a handover takes them. `taken` is the taker's first run. */
  const STEPS = ['begun', 'ack', 'close', 'taken', 'consume'] as const;
  const KEYS = [...first.slice(0, 2), ...second.slice(0, 2)];
  const EACH = 3;

  test.each([[['giver']], [['taker']], [['giver', 'taker']]])(
    "loses nothing and keeps each key's order, at every step, when it is that of %j",
    async (victims) => {
      world.reconnectAtOnce();
      let reach: (step: string) => void = () => undefined;
      watchHandovers(world, () => reach('begun'));
      const { prototype } = world.memory ? MemoryChannel : AmqpChannel;
      for (const method of ['ack', 'close', 'consume'] as const) {
        const original = prototype[method] as (...args) => never;
        const spy = jest.spyOn(prototype, method).mockImplementation(function (this: never, ...args) {
          reach(method);
          return original.apply(this, args);
        });
        world.onClose(() => spy.mockRestore());
      }
      const lengths = fc.sample(fc.constantFrom(0, 0, 1, 3), { seed: 1, numRuns: 97 });
      const faults: string[] = [];
      const finished = new Map(KEYS.map((key) => [key, 0]));
      let running = 0;
      let gate = deferred();
      let runs = 0;
      const handlerOf =
        (name: string) =>
        async ({ key, index }) => {
          if (name === 'taker') reach('taken');
          if (index > finished.get(key)!) faults.push(`${key}:${index} overtook`);
          running++;
          await gate.promise;
          await turns(lengths[runs++ % lengths.length]);
          running--;
          finished.set(key, Math.max(finished.get(key)!, index + 1));
        };
      const apps = {
        giver: await cuttable(handlerOf('giver'), 'giver'),
        taker: await cuttable(handlerOf('taker'), 'taker'),
      };
      const publisher = await world.start({ transport: false });
      const consumers = async () => (await world.raw((channel) => channel.checkQueue('q.v1.instances'))).consumers;
      let sent = 0;
      const publishMore = async () => {
        for (const last = sent + EACH; sent < last; sent++)
          await Promise.all(KEYS.map((key) => publish(publisher, key, { key, index: sent })));
      };

      // A turn of the event loop is one trip over the memory broker's wire. A real one brings its own variety.
      for (const lag of world.memory ? [0, 1, 2] : [0]) {
        for (const step of STEPS) {
          await apps.taker.server.pause('q');
          await world.until(async () => (await consumers()) === 1);
          gate = deferred();
          await publishMore();
          // Each key's handler runs on the giver, and others wait behind it.
          await world.until(() => expect(running).toBe(KEYS.length));

          const cutDone = deferred();
          const cut = () => {
            for (const name of victims) apps[name].cut();
            cutDone.resolve();
          };
          const reachStep = (reached: string) => {
            if (reached !== step) return;
            reach = () => undefined;
            if (lag === 0) cut();
            else void turns(lag).then(cut);
          };
          reach = (reached) => {
            if (reached !== 'begun') return;
            // These would overtake if the taker got the partition too soon.
            publishMore().then(() => gate.resolve(), gate.reject);
            (reach = reachStep)(reached);
          };
          const connected = victims.map((name) => new Promise((resolve) => apps[name].server.on('connect', resolve)));
          await apps.taker.server.resume('q');
          await Promise.all([cutDone.promise, ...connected]);

          await world.until(() =>
            expect({ step, lag, faults, finished: [...finished.values()] }).toEqual({
              step,
              lag,
              faults: [],
              finished: KEYS.map(() => sent),
            }),
          );
          await world.until(async () => (await consumers()) === 2 && running === 0);
        }
      }
      expect(await world.depth('q.dlq')).toBe(0);
    },
  );
});
