// Queues that release 0.2.0 made have a delivery limit of 20, which RabbitMQ cannot change.
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from '@jest/globals';
import * as current from 'nestjs-warren';
import { warrenProcess } from '../cli/warren.js';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { listQueues } from '../support/rabbit/node.js';
import { buildReleased } from '../support/released.js';
import { describeOnBrokers } from '../support/world.js';
import { startWith } from './start-with.js';
import { NODE_START, onRabbit, PATIENCE } from './support.js';

const KEYS = 4;
const MODULE = 'test/cli/fixtures/one-queue.js';
const KINDS = [
  ['a plain queue', {}, false],
  ['a partitioned queue', { partitions: 2 }, true],
  ['a queue with a single active consumer', { singleActiveConsumer: true }, true],
] as const;

const byKey = (numbers: number[]) => range(KEYS).map((key) => numbers.filter((number) => number % KEYS === key));

describeOnBrokers(
  'queues from release 0.2.0',
  (world) => {
    let released: typeof current;
    beforeAll(async () => {
      released = await import(join(buildReleased('0.2.0'), 'dist/esm/index.js'));
    }, NODE_START);

    function start(library: typeof current, consumer?, handle?, options = {}) {
      const decorators = consumer && [library.QueueConsumer(consumer), library.DeadLetter({ retry: ['2s'] })];
      return startWith(world, library, consumer ? [controllerWith(decorators, handle)] : [], options);
    }

    const publish = (client, numbers: number[]) =>
      Promise.all(numbers.map((number) => client.publish('k', number, { exchange: 'e', partitionKey: number % KEYS })));

    /** The release leaves a dead letter, a waiting retry and a backlog of 40. */
    async function leaveWork(consumer) {
      const old = await start(released, consumer, (name) =>
        fail(name === 'letter' ? new released.NonRetryableError('no') : undefined),
      );
      for (const name of ['letter', 'retry'])
        await old.client.publish('k', name, { exchange: 'e', partitionKey: name });
      await world.expectDepth('q.dlq', 1);
      await world.until(() => expect(world.logger.text).toContain('retrying in'));
      await old.close();
      const publisher = await start(released);
      await publish(publisher.client, range(40));
      await publisher.close();
      world.logger.entries.length = 0;
    }

    async function expectWorkDone(client, queue: string, handle, count: number) {
      await world.until(() => expect(handle.calls).toHaveLength(count + 1), PATIENCE);
      expect(byKey(handle.payloads())).toEqual(byKey(range(count)));
      expect(handle.payloads()).toContain('retry');
      await world.expectDepth(`${queue}.dlq`, 1);
      expect(await client.deadLetters(queue).peek()).toMatchObject([
        { payload: 'letter', routingKey: 'k', deadLetter: { queue, error: { message: 'no' } } },
      ]);
      await client.deadLetters(queue).replay();
      await world.until(() => expect(handle.payloads().at(-1)).toBe('letter'));
    }

    const warren = (consumer, ...argv: string[]) =>
      warrenProcess(argv, { AMQP_URL: world.vhost.url, CONSUMER: JSON.stringify(consumer) });

    async function limitFindings(consumer, ...module: string[]) {
      const management = `http://127.0.0.1:${world.node.managementPort}`;
      const { stdout } = await warren(consumer, 'doctor', ...module, '--management', management, '--json');
      return JSON.parse(stdout).findings.filter(({ check }) => check === 'delivery-limit');
    }

    describe.each(KINDS)('%s', (_kind, options, isOrdered) => {
      const consumer = { queue: { name: 'q', ...options }, exchange: 'e' };

      test('passes verify and --check, keeps its work in order, and gets advice if it is ordered', async () => {
        await leaveWork(consumer);
        const handle = recorder();

        const { client } = await start(current, consumer, handle, { topology: 'verify' });

        await expectWorkDone(client, 'q', handle, 40);
        const advice = isOrdered ? [expect.stringContaining('replaces: "q"')] : [];
        expect(world.logger.problems.filter((line) => line.includes('delivery limit'))).toEqual(advice);
        expect(await warren(consumer, 'topology', MODULE, '--check')).toMatchObject({ code: 0 });
        for (const findings of [await limitFindings(consumer, MODULE), await limitFindings(consumer)])
          expect(findings).toMatchObject(advice.map((cure) => ({ subject: 'q', cure })));
      }, 60_000);

      test('loses nothing in a rolling deploy and its rollback', async () => {
        const handled: number[] = [];
        const handlers = range(3).map(() => recorder((number) => void handled.push(number)));
        const { client } = await start(released);
        let sent = 0;
        const during = async <T>(step: Promise<T>) => {
          const more = () =>
            publish(
              client,
              range(20).map(() => sent++),
            );
          const [result] = await Promise.all([step, more().then(more)]);
          await more();
          await world.until(() => expect(new Set(handled).size).toBe(sent), PATIENCE);
          return result;
        };

        const old = await start(released, consumer, handlers[0]);
        const next = await during(start(current, consumer, handlers[1]));
        await during(old.close());
        await during(start(released, consumer, handlers[2]));
        await during(next.close());

        if (isOrdered) expect(byKey(handled)).toEqual(byKey(range(sent)));
        expect(handled).toHaveLength(sent);
        for (const { calls } of handlers) expect(calls.length).toBeGreaterThan(0);
        await world.expectDepth('q.dlq', 0);
      }, 60_000);

      test('moves to a queue without a limit through replaces', async () => {
        await leaveWork(consumer);
        const successor = { ...consumer, queue: { ...options, name: 'q2', replaces: 'q' } };
        const handle = recorder();

        const { client } = await start(current, successor, handle);
        await world.until(() => expect(handle.calls.length).toBeGreaterThanOrEqual(40), PATIENCE);
        await publish(client, range(60).slice(40));

        await expectWorkDone(client, 'q2', handle, 60);
        const limits = (await listQueues(world.vhost))
          .filter(({ name }) => /^q2($|\.v1\.part)/.test(name))
          .map((queue) => queue.arguments['x-delivery-limit']);
        expect(limits).toHaveLength('partitions' in options ? 3 : 1);
        expect(Math.min(...limits)).toBeGreaterThan(1_000_000);
        expect([world.logger.problems, await limitFindings(successor, MODULE)]).toEqual([[], []]);
      }, 60_000);
    });

    test('doctor reports a queue that its module orders, and not a limit that the module states', async () => {
      const plain = { queue: 'q', exchange: 'e' };
      await start(released, plain);
      const ordered = { ...plain, concurrency: 1 };

      expect(await limitFindings(ordered, MODULE)).toMatchObject([{ subject: 'q' }]);
      expect(await limitFindings({ ...ordered, queue: { name: 'q', deliveryLimit: 20 } }, MODULE)).toEqual([]);
    });
  },
  onRabbit,
);
