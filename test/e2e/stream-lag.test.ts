import { afterEach, expect, test } from '@jest/globals';
import { metrics } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { StreamConsumer } from 'nestjs-warren';
import { overviewOf } from '../../lib/admin/queues/overview.js';
import { problemsOf } from '../../lib/admin/queues/problems.js';
import { Survey } from '../../lib/admin/queues/survey.js';
import { streamNotesOn } from '../../lib/dashboard/notes.js';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { deferred } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

class Reader extends MetricReader {
  async onForceFlush() {}
  async onShutdown() {}
}

describeOnBrokers(
  "A group's progress",
  (world) => {
    const stream = { name: 'history', maxAge: '1h' };
    const start = (handle) =>
      world.start({ controllers: [controllerWith(StreamConsumer({ stream, group: 'analytics' }), handle)] });
    const write = (count) => Promise.all(range(count).map((n) => world.memory!.publish('history', n)));
    async function overview({ client }) {
      const { runtime: application } = client;
      const census = await new Survey({ application, connector: application.services.connector }, 'warren').take();
      return overviewOf(census, application);
    }

    afterEach(() => metrics.disable());

    test('shows while no instance reads, and what a stream retains is no backlog', async () => {
      const app = await start(recorder());
      await write(2);
      await world.memory!.idle();
      await app.server.pause('analytics');
      await write(3);

      const found = await overview(app);
      expect(found.queues).toMatchObject([
        { name: 'analytics', ready: 3, group: { stream: 'history', lag: 3 }, deadLetterQueue: 'analytics.dlq' },
        { name: 'history', ready: null, retained: 5 },
      ]);
      expect(problemsOf(found).map(({ text }) => text)).toEqual(['"analytics" holds 3 messages and has no consumer.']);
      expect(found.queues.flatMap(streamNotesOn).map(({ label }) => label)).toEqual(['Lag 3', 'Stream']);
      expect(world.memory!.published()).toEqual([]);
    });

    test('has its lag and its gaps in the metrics, and a gap is a problem for a day', async () => {
      const reader = new Reader();
      metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
      const gate = deferred();
      const seen = recorder(() => gate.promise);
      const app = await start(seen);
      await world.memory!.idle();
      await app.server.pause('analytics');
      await write(4);
      await world.pass(7_200_000);
      await write(3);
      await app.server.resume('analytics');
      await world.until(() => expect(seen.calls).toHaveLength(1));

      const all = (await reader.collect()).resourceMetrics.scopeMetrics.flatMap((scope) => scope.metrics);
      const pointsOf = (name) => all.find(({ descriptor }) => descriptor.name === name)?.dataPoints;
      const attributes = { 'messaging.destination.name': 'analytics' };
      expect(pointsOf('warren.stream.lag')).toMatchObject([{ value: 3, attributes }]);
      expect(pointsOf('warren.stream.gaps')).toMatchObject([{ value: 1, attributes }]);
      gate.resolve();
      await world.memory!.idle();
      expect(problemsOf(await overview(app))).toMatchObject([{ text: expect.stringContaining('up to 4 messages') }]);
      await world.pass(86_400_000);
      expect(problemsOf(await overview(app))).toEqual([]);
    });
  },
  { only: (world) => !world.node },
);
