// One busy or broken key never holds up the others.
import { expect, test } from '@jest/globals';
import { metrics } from '@opentelemetry/api';
import {
  AggregationTemporality,
  InMemoryMetricExporter,
  MeterProvider,
  PeriodicExportingMetricReader,
} from '@opentelemetry/sdk-metrics';
import { fail, range } from '../support/handlers.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeKeyedQueues, type Job } from './keyed-queue.js';

const failIfDead = ({ key }: Job) => key.startsWith('dead') && fail();

describeKeyedQueues('fairness between keys', (world, open) => {
  test.each([
    ['the default prefetch', {}],
    ['a stated prefetch', { prefetch: 5 }],
  ])('a dead key with 150 messages waits alone, with %s', async (_title, consumer) => {
    const queue = open();
    await queue.start(failIfDead, { consumer, retry: ['10m'] });
    await queue.publish('dead', 150);

    await queue.expectOthersToRun();

    expect(queue.numbersOf('dead')).toEqual([0]);
  });

  test('a key whose handler is slow does not fill the prefetch with its backlog', async () => {
    const queue = open();
    let isSlow = true;
    await queue.start(({ key }) => key === 'busy' && isSlow && sleep(200));
    await queue.publish('busy', 500);

    await queue.expectOthersToRun();

    isSlow = false;
    await queue.untilCalled('busy', 500);
    expect(queue.numbersOf('busy')).toEqual(range(500));
  });

  test('keys take turns for a handler slot', async () => {
    const queue = open();
    const gate = deferred();
    await queue.start(({ key }) => key === 'first' && gate.promise, { consumer: { concurrency: 1 } });
    await queue.publish('first');
    await queue.publish('a', 20);
    await queue.publish('b', 3);
    await queue.publish('c', 3);
    await sleep(100);

    gate.resolve();

    await queue.untilCalled('a', 20);
    expect(queue.calls.slice(1, 12).map(({ key }) => key)).toEqual([...'abcabcabcaa']);
  });

  test.each([
    ['the rate limit', { rateLimit: { max: 10, per: '200ms' } }, 0],
    ['the only handler slot', { concurrency: 1 }, 20],
  ])('a tenant with 5 messages shares %s with one that has 1,500 ahead of it', async (_title, consumer, work) => {
    const queue = open();
    const { server } = await queue.start(() => sleep(work), { consumer });
    await server.pause('q');
    await queue.publish('big', 1500);
    await queue.publish('small', 5);
    await server.resume('q');

    await queue.untilCalled('small', 5);

    const keys = queue.calls.map(({ key }) => key);
    const [first, last] = [keys.indexOf('small'), keys.lastIndexOf('small')];
    expect(first).toBeLessThan(500);
    expect(last - first).toBeLessThan(20);
    expect(queue.numbersOf('big')).toEqual(range(queue.callsOf('big').length));
  });

  test.each([
    ['one after another', undefined],
    ['side by side', { concurrency: 5 }],
  ])('the breaker stays closed when one key fails five times %s', async (_title, perKey) => {
    const queue = open();
    const consumer = { perKey, breaker: { failures: 5, coolDown: '10m' } };
    const { client, health } = await queue.start(failIfDead, { consumer, retry: [10, 10, 10, 10, '1h'] });
    const changes: string[] = [];
    client.on('breaker', (_queue, state) => changes.push(state));
    await queue.publish('dead', 150);
    await queue.untilCalled('dead', 5);

    await Promise.all(range(80).map((index) => queue.publish(`healthy ${index}`)));

    await world.until(() => expect(queue.calls.filter(({ key }) => key !== 'dead')).toHaveLength(80));
    expect([changes, health().breakers]).toEqual([[], { q: 'closed' }]);
  });

  test('the breaker opens when several keys fail', async () => {
    const queue = open();
    const consumer = { breaker: { failures: 3, coolDown: '10m' } };
    const { health } = await queue.start(failIfDead, { consumer, retry: ['1h'] });

    for (const index of range(6)) await queue.publish(`dead ${index}`);

    await world.until(() => expect(health().breakers).toEqual({ q: 'open' }));
  });

  test('when a key fills consumerBytes, the log, health and a metric name it, and nothing is lost or reordered', async () => {
    const exporter = new InMemoryMetricExporter(AggregationTemporality.CUMULATIVE);
    const reader = new PeriodicExportingMetricReader({ exporter });
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
    world.onClose(() => reader.shutdown().then(() => metrics.disable()));
    const gauge = async () =>
      (await reader.collect()).resourceMetrics.scopeMetrics
        .flatMap((scope) => scope.metrics)
        .filter(({ descriptor }) => descriptor.name === 'warren.look_ahead.blocking_messages')
        .flatMap(({ dataPoints }) => dataPoints.map(({ attributes, value }) => [attributes['warren.key'], value]));
    const queue = open();
    let isSlow = true;
    const { health } = await queue.start(({ key }) => key === 'tenant-7' && isSlow && sleep(100), {
      options: { limits: { consumerBytes: 200_000 } },
    });
    await queue.publish('tenant-7', 800, { text: 'x'.repeat(1000) });
    await queue.publish('behind', 3);

    await world.until(() =>
      expect(health()).toMatchObject({
        status: 'up',
        blockingKeys: { q: [{ key: 'tenant-7', messages: expect.any(Number) }] },
      }),
    );
    expect(health().blockingKeys.q[0].messages).toBeGreaterThan(50);
    await world.until(async () => expect(await gauge()).toEqual([['tenant-7', health().blockingKeys.q[0].messages]]));
    expect(world.logger.problems).toContainEqual(expect.stringContaining('tenant-7'));
    expect(queue.callsOf('behind')).toEqual([]);

    isSlow = false;
    await queue.untilCalled('tenant-7', 800);
    await queue.untilCalled('behind', 3);
    expect([queue.numbersOf('tenant-7'), queue.numbersOf('behind')]).toEqual([range(800), range(3)]);
    await world.until(() => expect(health().blockingKeys).toBeUndefined());
  });

  test('a queue with a delivery limit, as release 0.2.0 made them, keeps its prefetch', async () => {
    const queue = open({ deliveryLimit: 20 });
    const { health } = await queue.start(failIfDead, { consumer: { prefetch: 10 }, retry: ['10m'] });
    await queue.publish('dead', 15);
    await queue.publish('behind');

    await world.until(() => expect(health().blockingKeys).toEqual({ q: [{ key: 'dead', messages: 10 }] }));

    expect(queue.calls).toHaveLength(1);
  });

  test('a backlog that fits in the look-ahead is not reported', async () => {
    const queue = open();
    const { health } = await queue.start(failIfDead, { retry: ['10m'] });
    await queue.publish('dead', 400);

    await queue.expectOthersToRun();

    expect(health().status).toBe('up');
    expect(health().blockingKeys).toBeUndefined();
  });
});
