// A retry that keeps its place may be of any length. Its attempt and its due time outlive the instance.
import { expect, jest, test } from '@jest/globals';
import { Journal } from '../../lib/consuming/journal.js';
import { fail } from '../support/handlers.js';
import { describeOnBrokers, type World } from '../support/world.js';
import { describeKeyedQueues, KeyedQueue, type Job } from './keyed-queue.js';

const MINUTE = 60_000;
const HOUR = 60 * MINUTE;
const DAY = 24 * HOUR;

const onMemory = { only: (world: World) => !world.node };
const failFirstOfDead = ({ key, n }: Job) => key === 'dead' && n === 0 && fail();
const historyOf = (queue: KeyedQueue, key: string) => queue.callsOf(key).map(({ n, attempt }) => `${n}: ${attempt}`);

/** The ways in which a queue passes to a new instance. Each resolves to that instance. */
function successions(queue: KeyedQueue, start: () => ReturnType<KeyedQueue['start']>) {
  return {
    deploy: (old) => old.close().then(start),
    crash: (old) => queue.crash(old).then(start),
    async handover(old) {
      const next = await start();
      await old.close();
      return next;
    },
  };
}

/** Until the test ends, the system's clock is that much ahead. Timers that are already set take no notice. */
function setClockAhead(world: World, milliseconds: number) {
  const { now } = Date;
  const spy = jest.spyOn(Date, 'now').mockImplementation(() => now() + milliseconds);
  world.onClose(() => spy.mockRestore());
}

async function expectBackoffOfThreeDays(world: World, queue: KeyedQueue) {
  const retry = [MINUTE, HOUR, DAY, 2 * DAY];
  const start = () => queue.start(failFirstOfDead, { retry });
  const { deploy, crash, handover } = successions(queue, start);
  let instance = await start();
  await queue.publish('dead', 2);
  await queue.untilCalled('dead', 1);

  for (const [wait, replace] of [
    [30 * MINUTE, deploy],
    [11 * HOUR, crash],
    [12 * HOUR, handover],
    [12 * HOUR, crash],
    [12 * HOUR, deploy],
    [24 * HOUR, handover],
  ] as const) {
    await world.pass(wait);
    instance = await replace(instance);
  }
  expect(await world.depth('q.dlq')).toBe(0);
  await world.pass(2 * HOUR);

  expect(historyOf(queue, 'dead')).toEqual(['0: 1', '0: 2', '0: 3', '0: 4', '0: 5', '1: 1']);
  retry.forEach((delay, index) => {
    expect(queue.gapsOf('dead')[index]).toBeGreaterThanOrEqual(delay);
    expect(queue.gapsOf('dead')[index]).toBeLessThan(delay + MINUTE);
  });
  expect(await world.depth('q.dlq')).toBe(1);
}

describeKeyedQueues('a retry in place', (world, open) => {
  test('is logged with the key that waits for it', async () => {
    const queue = open();
    await queue.start(failFirstOfDead, { retry: [MINUTE] });
    await queue.publish('dead');

    await world.until(() => expect(world.logger.text).toMatch(/attempt 1, key "dead": .* — retrying in 1m/));
  });

  test.each(['deploy', 'handover', 'crash'])('keeps its attempt and its due time through a %s', async (succession) => {
    const queue = open();
    const start = () => queue.start(failFirstOfDead, { retry: [10, MINUTE] });
    const write = jest.spyOn(Journal.prototype, 'write');
    world.onClose(() => write.mockRestore());
    const first = await start();
    await queue.publish('dead', 2);
    await queue.untilCalled('dead', 2);
    await queue.expectOthersToRun();
    await world.until(() => write.mock.calls.some(([, { attempt }]) => attempt === 3));
    await Promise.all(write.mock.results.map(({ value }) => value));

    // The first instance would wait for the whole minute, however long the succession takes.
    if (!world.memory) setClockAhead(world, MINUTE - 1200);
    await successions(queue, start)[succession](first);
    if (world.memory) await world.pass(MINUTE);

    await queue.untilCalled('dead', 4);
    expect(historyOf(queue, 'dead')).toEqual(['0: 1', '0: 2', '0: 3', '1: 1']);
    expect(queue.gapsOf('dead')[1]).toBeGreaterThanOrEqual(MINUTE);
    await world.expectDepth('q.dlq', 1);
  });

  test('does not pass its attempt on to a later message that looks the same', async () => {
    const queue = open();
    const start = () => queue.start((_job, { attempt }) => attempt === 1 && fail(), { retry: [50] });
    const first = await start();
    const publish = ({ client }) =>
      client.publish('job', { key: 'a', n: 0 }, { exchange: 'e', partitionKey: 'a', messageId: 'same' });
    await publish(first);
    await queue.untilCalled('a', 2);
    await first.close();

    await publish(await start());

    await world.until(() => expect(historyOf(queue, 'a')).toEqual(['0: 1', '0: 2', '0: 1', '0: 2']));
  });
});

describeKeyedQueues(
  'a wait of days',
  (world, open) => {
    test('a backoff ends after three days, through deploys, handovers and crashes', async () => {
      await expectBackoffOfThreeDays(world, open());
    }, 60_000);

    test('a message that is deferred for a day holds back its own key alone, and uses no attempt', async () => {
      const queue = open();
      const start = () => queue.start((_job, context) => queue.calls.length === 1 && context.defer('1d'));
      const first = await start();
      await queue.publish('limited', 2);
      await world.pass(12 * HOUR);
      await queue.expectOthersToRun();
      await successions(queue, start).crash(first);
      await queue.expectOthersToRun();

      await world.pass(12 * HOUR + MINUTE);

      expect(historyOf(queue, 'limited')).toEqual(['0: 1', '0: 1', '1: 1']);
      expect(queue.gapsOf('limited')[0]).toBeGreaterThanOrEqual(DAY);
    }, 60_000);
  },
  onMemory,
);

describeOnBrokers(
  'a wait of days, with orderBy alone,',
  (world) => {
    test('a backoff ends after three days, through deploys, handovers and crashes', async () => {
      await expectBackoffOfThreeDays(world, new KeyedQueue(world, { queue: 'q', orderBy: ({ key }) => key }));
    }, 60_000);
  },
  onMemory,
);
