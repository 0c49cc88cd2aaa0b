// `perKey`: a concurrency and a rate limit for each key, which hold over all instances.
import { expect, test } from '@jest/globals';
import { QueueConsumer } from 'nestjs-warren';
import { controllerWith, fail, range } from '../support/handlers.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';
import { describeKeyedQueues, type Job } from './keyed-queue.js';

describeKeyedQueues('limits for each key', (world, open) => {
  test.each([
    ['is 1 by default', {}, { a: 1, b: 1 }],
    ['may be a number', { concurrency: 3 }, { a: 3, b: 3 }],
    ['may differ from key to key', { concurrency: (key) => (key === 'a' ? 4 : 2) }, { a: 4, b: 2 }],
  ])('the concurrency %s', async (_title, perKey, expected) => {
    const queue = open();
    const gate = deferred();
    await queue.start(({ key }) => key in expected && gate.promise, { consumer: { perKey } });
    for (const key of 'ab') await queue.publish(key, 10);
    await queue.expectOthersToRun();

    await world.until(() => expect({ a: queue.callsOf('a').length, b: queue.callsOf('b').length }).toEqual(expected));

    gate.resolve();
    for (const key of 'ab') await queue.untilCalled(key, 10);
  });

  test('the concurrency holds while the key passes to another instance', async () => {
    const queue = open();
    let [running, most] = [0, 0];
    const handle = async () => {
      most = Math.max(most, ++running);
      await sleep(40);
      running--;
    };
    const settings = { consumer: { perKey: { concurrency: 3 } }, options: { drainTimeout: '5s' } };
    const first = await queue.start(handle, settings);
    await queue.start(handle, settings);
    await queue.publish('a', 30);
    await queue.untilCalled('a', 4);

    await first.close();

    await queue.untilCalled('a', 30);
    expect([most, queue.calls.at(-1)?.instance]).toEqual([3, 2]);
  });

  test('a retry that waits takes one of the slots of its key', async () => {
    const queue = open();
    const handle = ({ key, n }: Job) => key === 'a' && (n === 0 || n === 5) && fail();
    await queue.start(handle, { consumer: { perKey: { concurrency: 2 } }, retry: ['1h'] });
    await queue.publish('a', 10);
    await queue.untilCalled('a', 6);

    await queue.expectOthersToRun();

    expect(queue.numbersOf('a')).toEqual(range(6));
  });

  test('context.defer holds back the whole key, and no other', async () => {
    const queue = open();
    await queue.start((_job, context) => queue.calls.length === 1 && context.defer(600), {
      consumer: { perKey: { concurrency: 3 } },
    });
    await queue.publish('a');
    await queue.untilCalled('a', 1);
    await queue.publish('a', 4);
    await queue.expectOthersToRun();

    await queue.untilCalled('a', 6);

    expect(queue.gapsOf('a')[0]).toBeGreaterThanOrEqual(600);
    expect(queue.numbersOf('a').sort()).toEqual([0, 0, 1, 2, 3, 4]);
  });

  test('each key has its own rate limit, or none', async () => {
    const queue = open();
    const limits = { slow: { max: 2, per: '1h' }, medium: { max: 3, per: 200 } };
    await queue.start(undefined, { consumer: { perKey: { rateLimit: (key) => limits[key] } } });
    await queue.publish('slow', 150);
    await queue.publish('medium', 9);
    await queue.publish('free', 50);

    await queue.untilCalled('free', 50);
    await queue.untilCalled('medium', 9);

    expect([queue.numbersOf('slow'), queue.numbersOf('medium')]).toEqual([range(2), range(9)]);
    expect(Math.min(...queue.gapsOf('medium', 3))).toBeGreaterThanOrEqual(200);
  });

  test('a retry counts against the rate limit', async () => {
    const queue = open();
    const consumer = { perKey: { rateLimit: { max: 1, per: 200 } } };
    await queue.start(() => fail(), { consumer, retry: [1, 1] });
    await queue.publish('a');

    await queue.untilCalled('a', 3);

    expect(Math.min(...queue.gapsOf('a'))).toBeGreaterThanOrEqual(200);
  });

  test('the rate limit counts entries into the method, even when middleware has held messages up', async () => {
    const queue = open();
    const gate = deferred();
    const consumer = { perKey: { concurrency: 10, rateLimit: { max: 2, per: 150 } } };
    const middleware = [{ receive: (_context, next) => gate.promise.then(() => next()) }];
    await queue.start(undefined, { consumer, options: { middleware } });
    await queue.publish('a', 6);
    await sleep(500);

    gate.resolve();

    await queue.untilCalled('a', 6);
    expect(Math.min(...queue.gapsOf('a', 2))).toBeGreaterThanOrEqual(150);
  });

  test.each([
    ['handover', 800],
    ['crash', 800],
    ['handover', 3_600_000],
    ['crash', 3_600_000],
  ])('the rate limit holds across a %s, with a window of %d ms', async (succession, per) => {
    const queue = open();
    const start = () => queue.start(undefined, { consumer: { perKey: { rateLimit: { max: 2, per } } } });
    const first = await start();
    if (succession === 'handover') await start();
    await queue.publish('a', 4);
    await queue.untilCalled('a', 2);

    await (succession === 'handover' ? first.close() : queue.crash(first).then(start));

    await queue.expectOthersToRun();
    if (per > 800 && !world.memory) return expect(queue.callsOf('a')).toHaveLength(2);
    await world.pass(per);
    await queue.untilCalled('a', 4);
    expect(Math.min(...queue.gapsOf('a', 2))).toBeGreaterThanOrEqual(per);
  });

  test.each([
    ['rateLimit', { max: 5, per: '1s' }, [10, 'fast', {}, { max: 0, per: '1s' }, { max: 1, per: 'soon' }]],
    ['concurrency', 2, [0, -1, 1.5, NaN, '2']],
  ])('a %s function that throws or returns nonsense fails that key alone', async (option, good, nonsense) => {
    const queue = open();
    const answers = { ...nonsense, promise: Promise.resolve(good), good };
    const limitOf = (key) => (key === 'throws' ? fail(new Error('No such tenant')) : answers[key]);
    const { client } = await queue.start(undefined, { consumer: { perKey: { [option]: limitOf } }, retry: [] });
    const badKeys = ['throws', ...Object.keys(answers).filter((key) => key !== 'good')];
    for (const key of [...badKeys, 'good']) await queue.publish(key);

    await world.expectDepth('q.dlq', badKeys.length);
    await queue.untilCalled('good', 1);

    expect(queue.calls).toHaveLength(1);
    const errors = world.logger.problems.filter((line) => line.includes(`perKey.${option}`));
    expect(errors).toContainEqual(expect.stringContaining('No such tenant'));
    for (const letter of await client.deadLetters('q').peek())
      expect(letter.deadLetter?.error?.message).toContain(`perKey.${option}`);
  });

  test('a key that is a number reaches the functions as a string', async () => {
    const queue = open();
    const keys = new Set();
    const note = (answer) => (key) => (keys.add(key), answer);
    const perKey = { concurrency: note(1), rateLimit: note(undefined) };
    const { client } = await queue.start(undefined, { consumer: { perKey } });

    await client.publish('job', { key: 7 }, { exchange: 'e', partitionKey: 7 });

    await world.until(() => queue.calls.length === 1);
    expect([...keys]).toEqual(['7']);
  });
});

describeOnBrokers(
  'perKey',
  (world) => {
    const partitioned = { name: 'q', partitions: 2 };
    const orderBy = ({ key }) => key;

    test.each([
      ['a plain queue', { queue: 'q' }, /partitions.*singleActiveConsumer/s],
      ['orderBy alone', { queue: 'q', orderBy }, /singleActiveConsumer/],
      ['a single active consumer alone', { queue: { name: 'q', singleActiveConsumer: true } }, /orderBy/],
      ['batch', { queue: partitioned, batch: { size: 2, wait: 10 } }, /batch/],
      ['a concurrency of 0', { queue: partitioned, perKey: { concurrency: 0 } }, /concurrency/],
      ['a rate limit with no window', { queue: partitioned, perKey: { rateLimit: { max: 1 } } }, /rateLimit/],
      ['a misspelt option', { queue: partitioned, perKey: { ratelimit: { max: 1, per: 1 } } }, /ratelimit/],
    ])('is refused at start-up with %s', async (_title, options, cause) => {
      const start = async () =>
        world.start({
          controllers: [controllerWith(QueueConsumer({ perKey: { concurrency: 2 }, ...options } as never))],
        });

      const { message } = await failureOf(start());

      expect(message).toContain('perKey');
      expect(message).toMatch(cause);
    });
  },
  { only: (world) => !world.node },
);
