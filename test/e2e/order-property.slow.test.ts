import { expect, jest, test } from '@jest/globals';
import fc from 'fast-check';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { BALANCING } from '../../lib/util/tuning/dispatch.js';
import { controllerWith, fail, range } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

const ATTEMPTS = 3;
const RUNS = Number(process.env.WARREN_ORDER_RUNS ?? 12);
const instance = fc.nat(2);
const message = fc.record({
  key: fc.nat(5),
  failures: fc.constantFrom(0, 0, 0, 1, 2, ATTEMPTS),
  turns: fc.constantFrom(0, 0, 1, 8),
});
const steps = fc.array(
  fc.oneof(
    { weight: 4, arbitrary: fc.record({ do: fc.constant('publish'), messages: fc.array(message, { maxLength: 12 }) }) },
    { weight: 5, arbitrary: fc.record({ do: fc.constantFrom('pause', 'resume', 'restart', 'leave'), instance }) },
    { weight: 2, arbitrary: fc.record({ do: fc.constant('wait'), turns: fc.nat(20) }) },
    { weight: 1, arbitrary: fc.record({ do: fc.constantFrom('advance', 'cut') }) },
  ),
  { minLength: 10, maxLength: 24 },
);

const turns = async (count: number) => {
  for (let turn = 0; turn < count; turn++) await new Promise((resolve) => setImmediate(resolve));
};

describeOnBrokers(
  'a partitioned queue',
  (world) => {
    async function play(version, concurrency, script) {
      const broker = new MemoryBroker({ version });
      const sent = new Map<number, number>();
      const succeeded = new Set<string>();
      const running = new Map<number, AbortSignal>();
      const faults: string[] = [];
      const isOver = (key, step) =>
        succeeded.has(`${key}:${step}`) ||
        broker.messages<any>('q.dlq').some(({ payload }) => payload.key === key && payload.step === step);

      const handle = async ({ key, step, failures, turns: length }, { attempt, signal }) => {
        if (step > 0 && !isOver(key, step - 1)) faults.push(`${key}:${step} overtook`);
        // A handler whose connection was cut has been told to stop.
        if (running.get(key)?.aborted === false) faults.push(`${key}:${step} ran beside another`);
        running.set(key, signal);
        await turns(length);
        if (running.get(key) === signal) running.delete(key);
        if (attempt <= failures) fail();
        succeeded.add(`${key}:${step}`);
      };
      const decorators = () => [
        QueueConsumer({ queue: { name: 'q', partitions: 3 }, concurrency }),
        DeadLetter({ retry: ['1s', '2s'] }),
      ];
      const join = () => world.start({ options: { broker }, controllers: [controllerWith(decorators(), handle)] });
      const apps: any[] = [await join()];
      const publisher = await world.start({ options: { broker }, transport: false });

      for (const step of script) {
        const app = apps[step.instance];
        if (step.do === 'publish') {
          for (const each of step.messages) {
            sent.set(each.key, (sent.get(each.key) ?? 0) + 1);
            await publisher.client.publish(
              'q',
              { ...each, step: sent.get(each.key)! - 1 },
              { partitionKey: `k${each.key}` },
            );
          }
        } else if (step.do === 'pause' || step.do === 'resume') await app?.server[step.do]('q');
        else if (step.do === 'wait') await turns(step.turns);
        else if (step.do === 'advance') await broker.advance('1s');
        else if (step.do === 'cut') broker.dropConnections();
        else {
          await app?.close();
          apps[step.instance] = step.do === 'restart' ? await join() : undefined;
        }
      }
      apps.push(await join());
      for (const app of apps) await app?.server.resume('q');
      await broker.advance('10m');

      const unfinished = [...sent].flatMap(([key, count]) => range(count).filter((step) => !isOver(key, step)));
      const healthyParked = broker.messages<any>('q.dlq').filter(({ payload }) => payload.failures < ATTEMPTS);
      for (const app of [...apps, publisher]) await app?.close();
      expect({ faults, unfinished, healthyParked }).toEqual({ faults: [], unfinished: [], healthyParked: [] });
    }

    test.each(['3.10', '4.3'])(
      'keeps each key in order through failures, pauses, restarts, joins and lost connections, as on %s',
      (version) => {
        // So that partitions change hands within a script.
        const replaced = jest.replaceProperty(BALANCING, 'checkInterval', 1 as never);
        world.onClose(() => replaced.restore());
        return fc.assert(
          fc.asyncProperty(fc.constantFrom(undefined, 1, 2), steps, (concurrency, script) =>
            play(version, concurrency, script),
          ),
          { seed: Number(process.env.WARREN_ORDER_SEED ?? 1), numRuns: RUNS },
        );
      },
      RUNS * 2500,
    );
  },
  { only: (world) => !world.node },
);
