import { expect, test } from '@jest/globals';
import { REAL_SAVE_TIME } from '../support/save-time.js';
import { describeOnBrokers, type World } from '../support/world.js';
import { ascending, launch, onNewest, onRabbit, PATIENCE, range } from './support.js';

async function enqueue(world: World, jobs: object[], queue = {}, target = 'jobs') {
  const { client, close } = await world.start({ transport: false, options: { queues: [{ name: 'jobs', ...queue }] } });
  await Promise.all(jobs.map((job) => client.publish(target, job)));
  await close();
}

/** Empties a queue, and resolves to the ids of its jobs. */
async function idsIn(world: World, queue: string) {
  const ids: number[] = [];
  const count = await world.depth(queue);
  await world.raw(async (channel) => {
    await channel.consume(queue, { noAck: true }, ({ content }) => ids.push(JSON.parse(content.toString()).id));
    await world.until(() => ids.length >= count);
  });
  return ids;
}

/** Restarts the worker as often as it dies, until the poison is parked. Resolves to the workers. */
async function superviseUntilParked(world: World, settings = {}) {
  const workers: ReturnType<typeof launch>[] = [];
  let isRunning = false;
  await world.until(async () => {
    if (!isRunning) {
      isRunning = true;
      workers.push(launch(world, 'worker', settings));
      void workers.at(-1)!.exited.then(() => (isRunning = false));
    }
    return (await world.depth('jobs.dlq')) > 0;
  }, 150_000);
  return workers;
}

describeOnBrokers(
  'SIGTERM',
  (world) => {
    test.each([
      ['a standalone application', { isHybrid: false, hasShutdownHooks: false }],
      ['a standalone application with shutdown hooks', { isHybrid: false, hasShutdownHooks: true }],
      ['a hybrid application', { isHybrid: true, hasShutdownHooks: false }],
      ['a hybrid application with shutdown hooks', { isHybrid: true, hasShutdownHooks: true }],
    ])('lets the handlers of %s finish before the database closes, and leaves the rest queued', async (_, settings) => {
      await enqueue(
        world,
        range(1000).map((id) => ({ id, takes: 500 })),
      );
      const worker = launch(world, 'worker', settings);
      await worker.recorded('started', 150);
      expect(await worker.signal('SIGTERM')).toMatchObject({ signal: 'SIGTERM' });

      const saved = worker.ids('saved');
      expect(ascending(saved)).toEqual(ascending(worker.ids('started')));
      expect(saved.length).toBeLessThan(1000);
      const afterLastSave = worker.entries().slice(worker.entries().findLastIndex(({ event }) => event === 'saved'));
      expect(afterLastSave.some(({ event }) => event === 'database closed')).toBe(settings.hasShutdownHooks);
      expect(worker.entries('log').filter(({ level }) => level !== 'log')).toEqual([]);

      await world.expectDepth('jobs', 1000 - saved.length);
      expect(ascending([...saved, ...(await idsIn(world, 'jobs'))])).toEqual(range(1000));
      expect(await world.depth('jobs.dlq')).toBe(0);
    });
  },
  onNewest,
);

describeOnBrokers(
  'SIGKILL',
  (world) => {
    async function killMidHandler(ack: string) {
      await enqueue(world, [{ id: 1 }]);
      const victim = launch(world, 'worker', { consumer: { ack }, hangs: true });
      await victim.recorded('started');
      await victim.signal('SIGKILL');
      return launch(world, 'worker', { consumer: { ack } });
    }

    test.each(['on-success', 'manual'])("in a handler with ack: '%s' has the message delivered again", async (ack) => {
      const successor = await killMidHandler(ack);
      await successor.recorded('saved');
      await successor.signal('SIGTERM');
      expect(successor.entries('started')).toMatchObject([{ id: 1, redelivered: true }]);
      expect([await world.depth('jobs'), await world.depth('jobs.dlq')]).toEqual([0, 0]);
    });

    test("in a handler with ack: 'on-delivery' never has the message run twice", async () => {
      const successor = await killMidHandler('on-delivery');
      await world.send('jobs', '{"id":2}');
      await successor.recorded('saved');
      await successor.signal('SIGTERM');
      expect(successor.ids('started')).toEqual([2]);
      expect([await world.depth('jobs'), await world.depth('jobs.dlq')]).toEqual([0, 0]);
    });

    test.each([{}, { singleActiveConsumer: true }])(
      'half-way through replacing a queue with %j loses no message and no dead letter',
      async (options) => {
        const jobs = range(1200).map((id) => ({ id }));
        const letters = range(300).map((id) => ({ id }));
        await enqueue(world, jobs, options);
        await enqueue(world, letters, options, 'jobs.dlq');
        const consumer = { queue: { name: 'jobs-2', replaces: 'jobs', ...options } };

        const victim = launch(world, 'worker', { consumer, dieAfter: 150 });
        expect(await victim.exited).toMatchObject({ signal: 'SIGKILL' });
        await world.until(async () => expect(await world.depth('jobs')).toBeGreaterThan(0));
        const successor = launch(world, 'worker', { consumer });

        const saved = () => new Set([...victim.ids('saved'), ...successor.ids('saved')]);
        await world.until(() => expect(ascending(saved())).toEqual(range(jobs.length)), PATIENCE);
        await world.expectDepth('jobs.dlq', 0);
        await successor.signal('SIGTERM');
        expect(ascending(new Set(await idsIn(world, 'jobs-2.dlq')))).toEqual(range(letters.length));
        expect([await world.depth('jobs'), await world.depth('jobs.dlq')]).toEqual([0, 0]);
      },
    );

    test('half-way through a replay loses no dead letter, and a second replay finishes the job', async () => {
      const total = 2000;
      await enqueue(
        world,
        range(total).map((id) => ({ id })),
        {},
        'jobs.dlq',
      );
      // A replay sends 1,000 at a time, so this is the first letter of the second batch.
      expect(await launch(world, 'replayer', { dieAfter: total / 2 + 1 }).exited).toMatchObject({ signal: 'SIGKILL' });
      await world.until(async () => {
        const [replayed, left] = [await world.depth('jobs'), await world.depth('jobs.dlq')];
        expect(Math.min(replayed, left)).toBeGreaterThan(0);
        // The broker has taken back what the dead process held.
        expect(replayed + left).toBeGreaterThanOrEqual(total);
        expect(world.proxy.connectionCount).toBe(0);
      });

      expect(await launch(world, 'replayer').exited).toMatchObject({ code: 0 });
      expect(ascending(new Set(await idsIn(world, 'jobs')))).toEqual(range(total));
      expect(await world.depth('jobs.dlq')).toBe(0);
    });
  },
  onNewest,
);

describeOnBrokers(
  'a message that kills its process',
  (world) => {
    test('is dead-lettered at the delivery limit, and says so', async () => {
      const queue = { name: 'jobs', deliveryLimit: 2 };
      await enqueue(world, [{ id: -1, isPoison: true }], queue);
      const workers = await superviseUntilParked(world, { consumer: { queue } });
      expect(workers.flatMap((worker) => worker.ids('started'))).toEqual([-1, -1, -1]);
      const { client } = await world.start({ transport: false });
      expect(await client.deadLetters('jobs').peek()).toMatchObject([
        { payload: { id: -1 }, deadLetter: { reason: 'delivery_limit', queue: 'jobs' } },
      ]);
    }, 60_000);
  },
  onRabbit,
);

describeOnBrokers(
  'under default options, a message that kills its process',
  (world) => {
    test('is the only one to be dead-lettered, however slow the handlers of its neighbours', async () => {
      const innocents = range(20).map((id) => ({ id, takes: id === 0 ? 1500 : 50 }));
      await enqueue(world, [{ id: -1, isPoison: true }, ...innocents]);
      const workers = await superviseUntilParked(world);
      const saved = () => new Set(workers.flatMap((worker) => worker.ids('saved')));
      await world.until(async () => saved().size + (await world.depth('jobs.dlq')) > innocents.length, PATIENCE);
      const { client } = await world.start({ transport: false });
      const parked = await client.deadLetters<{ id: number }>('jobs').peek(100);
      expect(parked.map(({ payload, deadLetter }) => [payload.id, deadLetter?.reason])).toEqual([
        [-1, 'delivery_limit'],
      ]);
      expect(ascending(saved())).toEqual(range(20));
    }, 180_000);
  },
  onNewest,
);

describeOnBrokers(
  'a process',
  (world) => {
    const cleanExit = { code: 0, signal: null, stderr: '' };

    test('exits by itself after app.close()', async () => {
      const app = launch(world, 'short-lived');
      expect(await app.exited).toEqual(cleanExit);
      expect(app.entries('closed')).toHaveLength(1);
    });

    test.each([
      ['gone', () => world.goAway()],
      ['silent', () => world.proxy.freeze()],
    ])('exits by itself after app.close() with calls pending and the broker %s', async (_, takeAway) => {
      const app = launch(world, 'short-lived', { closesWhen: 'signalled', options: { drainTimeout: 500 } });
      await app.recorded('ready');
      takeAway();
      expect(await app.signal('SIGUSR2')).toEqual(cleanExit);
      expect([app.entries('rejected').length, app.entries('closed').length]).toEqual([2, 1]);
    });

    test.each([
      ['refuses connections', 'ConnectionError', () => world.goAway(), { startup: { wait: 300 } }],
      ['is silent', 'ConnectionError', () => world.proxy.freeze(), { startup: { wait: 300 } }],
      ['lacks a queue', 'TopologyError', () => {}, { topology: 'verify' }],
    ])('exits by itself when start-up fails because the broker %s', async (_, name, prepare, options) => {
      prepare();
      const app = launch(world, 'short-lived', { options });
      expect(await app.exited).toEqual(cleanExit);
      expect(app.entries('failed')).toMatchObject([{ name }]);
    });

    test('with 12 connections and 12 consumers reconnects 20 times with no warning and no more listeners', async () => {
      const size = 12;
      const app = launch(world, 'crowd', { size });
      const listenersWhenUp = async () => {
        await world.until(() => app.ask('isUp'), PATIENCE);
        await app.ask('publishAll');
        return (await app.ask('vitals')).listeners;
      };
      await app.recorded('consume', size);
      await listenersWhenUp();
      // Each queue that was declared at start-up ends its time as a young queue with a round trip on a spare channel.
      await world.pass(REAL_SAVE_TIME);
      const before = await listenersWhenUp();
      for (let cuts = 1; cuts <= 20; cuts++) {
        world.dropConnections();
        await app.recorded('connect', cuts * size);
      }
      await world.until(async () => expect(await listenersWhenUp()).toBe(before));
    }, 90_000);
  },
  onNewest,
);
