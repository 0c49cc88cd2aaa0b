import { expect, jest, test } from '@jest/globals';
import { AmqpBroker } from '../../lib/broker/amqp/amqp-broker.js';
import { StateLock } from '../../lib/consuming/lock/state-lock.js';
import { planStateLock, readState } from '../../lib/consuming/lock/state-queues.js';
import { createServices } from '../../lib/runtime/create-services.js';
import { STATE_LOCK } from '../../lib/util/tuning/state-lock.js';
import { MemoryBroker } from 'nestjs-warren/testing';
import { describeOnBrokers, type World } from '../support/world.js';
import { sleep } from '../support/waiting.js';

const QUEUE = 'warren.v2.state.job';

async function instanceOn(world: World, memory = world.memory) {
  const services = createServices({}, memory ?? new AmqpBroker([world.connection.url as string]), world.logger);
  const { connector, topology, publisher } = services;
  const generated = { queues: planStateLock(topology.names, 'job') };
  topology.add([{ origin: 'test', generated, queues: [{ name: 'out' }] }]);
  await connector.start(10_000);
  const events: unknown[] = [];
  const lock = new StateLock(services, 'job', {
    acquired: (state) => events.push(state ?? 'nothing'),
    lost: () => events.push('lost'),
  });
  world.onClose(async () => {
    await lock.close();
    await publisher.close(0);
    topology.detach();
    await connector.close();
  });
  await lock.join();
  const expectEvents = (...expected) => world.until(() => expect(events).toEqual(expected));
  const read = async () => (await readState(connector, topology.names, 'job'))?.state;
  return { services, lock, events, expectEvents, read };
}

async function holderOn(world: World, memory = world.memory) {
  const instance = await instanceOn(world, memory);
  await instance.expectEvents('nothing');
  return instance;
}

const staged = (routingKey: string) => ({
  message: { exchange: '', routingKey, content: Buffer.from('1'), properties: {} },
  terms: { mandatory: true },
});

describeOnBrokers('A lock with state', (world) => {
  test('has one holder, and hands its last commit to the next', async () => {
    const first = await holderOn(world);
    const second = await instanceOn(world);
    expect(await second.lock.commit('not held')).toBe(false);
    expect([second.lock.mayWork, await first.lock.whenMayWork()]).toEqual([false, true]);
    for (let count = 1; count <= 50; count++) void first.lock.commit(count);
    await first.lock.release();
    await second.expectEvents(50);
    expect(first.events).toEqual(['nothing']);
  });

  test('keeps its state through a lost connection, and ignores an earlier epoch and foreign messages', async () => {
    const { lock, expectEvents } = await holderOn(world);
    expect(await lock.commit('kept')).toBe(true);
    world.dropConnections();
    await expectEvents('nothing', 'lost', 'kept');
    await world.send(QUEUE, JSON.stringify({ epoch: 1, sequence: 99, state: 'late' }));
    await world.send(QUEUE, 'null');
    await lock.release();
    await lock.join();
    await expectEvents('nothing', 'lost', 'kept', 'kept');
  });

  test('shows its state to readers at once, with a holder and without', async () => {
    const { lock, read, events } = await holderOn(world);
    expect(await read()).toBeUndefined();
    for (const state of [1, 2, 3]) await lock.commit(state);
    await world.until(async () => expect(await read()).toBe(3));
    await lock.release();
    expect(await Promise.all([read(), read()])).toEqual([3, 3]);
    expect(events).toEqual(['nothing']);
  });

  test('commits together with other messages, and gives up the lock when that fails', async () => {
    const { lock, services, expectEvents } = await holderOn(world);
    await lock.commitWith('sent', [staged('out')], services.committer);
    await world.expectDepth('out', 1);
    await expect(lock.commitWith('returned', [staged('missing')], services.committer)).rejects.toThrow('no queue took');
    await expectEvents('nothing', 'lost', 'returned');
  });

  test('puts its state back when its queue is deleted', async () => {
    const { lock, expectEvents } = await holderOn(world);
    await lock.commit('kept');
    await world.raw((channel) => channel.deleteQueue(QUEUE));
    await expectEvents('nothing', 'lost', 'kept');
  });
});

describeOnBrokers(
  'A lock with state',
  (world) => {
    test('must renew a lapsed lease before work, which an alarm does not prevent', async () => {
      const replaced = jest.replaceProperty(STATE_LOCK, 'lease', 200 as never);
      world.onClose(() => replaced.restore());
      const { lock } = await holderOn(world);
      world.memory!.block();
      for (let round = 0; round < 2; round++) {
        await sleep(220);
        expect(lock.mayWork).toBe(false);
        expect(await lock.whenMayWork()).toBe(true);
      }
      const committed = lock.commit('after the alarm');
      world.memory!.unblock();
      expect(await committed).toBe(true);
    });

    test('says so while every round trip outlasts the lease', async () => {
      const { lock } = await holderOn(world);
      const replaced = jest.replaceProperty(STATE_LOCK, 'lease', 0 as never);
      world.onClose(() => replaced.restore());
      const mayWork = lock.whenMayWork();
      await world.until(() => expect(lock.problem?.message).toContain('starts no work'));
      expect(world.logger.problems).toEqual([expect.stringContaining('starts no work')]);
      replaced.restore();
      expect([await mayWork, lock.problem]).toEqual([true, undefined]);
    });

    test.each([
      ['4.3', '30d'],
      ['4.0', '12h'],
      ['3.10', '12h'],
    ] as const)('stays with an idle holder on %s for %s', async (version, time) => {
      const memory = new MemoryBroker({ version });
      const { lock, events } = await holderOn(world, memory);
      await memory.advance(time);
      expect([lock.isHeld, events, world.logger.problems]).toEqual([true, ['nothing'], []]);
    });

    test('learns a shorter ack timeout from its first loss', async () => {
      const memory = new MemoryBroker({ version: '4.0', ackTimeout: '2m' });
      const { lock, expectEvents } = await holderOn(world, memory);
      await lock.commit('kept');
      await memory.advance('1h');
      await expectEvents('nothing', 'lost', 'kept');
    });
  },
  { only: (world) => !world.node },
);
