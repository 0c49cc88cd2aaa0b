import { afterEach, expect, test } from '@jest/globals';
import { UseGuards } from '@nestjs/common';
import { context, propagation, SpanKind, trace } from '@opentelemetry/api';
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from '@opentelemetry/sdk-trace-node';
import { QueueConsumer, RabbitHealthIndicator, StreamConsumer } from 'nestjs-warren';
import { warren } from '../cli/warren.js';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

const GROUP = { stream: { name: 'history' }, group: 'analytics' };
const STREAM = { 'x-queue-type': 'stream' };

describeOnBrokers('A group on a stream', (world) => {
  afterEach(() => [trace, context, propagation].forEach((api) => api.disable()));

  test("runs middleware and guards, in the publisher's trace", async () => {
    const spans = new InMemorySpanExporter();
    new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(spans)] }).register();
    const offsets: number[] = [];
    const middleware = [{ receive: ({ offset }, next) => (offsets.push(offset), next()) }];
    const guard = UseGuards({ canActivate: (host) => host.switchToRpc().getData() !== 'denied' });
    const seen = recorder();
    const controllers = [controllerWith([StreamConsumer(GROUP), guard], seen)];
    const { client } = await world.start({ options: { middleware } as never, controllers });

    for (const word of ['denied', 'allowed']) await client.publish('history', word);

    await world.until(() => expect(seen.payloads()).toEqual(['allowed']));
    expect(offsets).toEqual([0, 1]);
    expect((await world.take('analytics.dlq'))[0].json).toBe('denied');
    const tracesOf = (wanted) =>
      spans.getFinishedSpans().flatMap((span) => (span.kind === wanted ? [span.spanContext().traceId] : []));
    await world.until(() => expect(tracesOf(SpanKind.CONSUMER)).toHaveLength(2));
    expect(tracesOf(SpanKind.CONSUMER)).toEqual(tracesOf(SpanKind.PRODUCER));
  });

  test('dead-letters a message whose headers were too large to carry, and goes on', async () => {
    const seen = recorder();
    const { client } = await world.start({ controllers: [controllerWith(StreamConsumer(GROUP), seen)] });

    await client.publish('history', 'large', { headers: { blob: Buffer.alloc(30_000) } });
    await client.publish('history', 'small');

    await world.until(() => expect(seen.payloads()).toEqual(['small']));
    const [letter] = await world.take('analytics.dlq');
    expect(letter.json).toBe('large');
    expect(Object.values(letter.properties.headers!)).toContainEqual(expect.stringContaining('too large to carry'));
  });

  test('is not told to use replaces when its stream has another retention', async () => {
    await world.declareQueue('history', STREAM);
    const controllers = [controllerWith(StreamConsumer({ ...GROUP, stream: { name: 'history', maxAge: '1d' } }))];

    await expect(world.start({ controllers })).rejects.toThrow(/x-max-age.*or use a new name;/);
  });

  test('lets no queue replace its stream', async () => {
    await world.declareQueue('history', STREAM);
    const controllers = [controllerWith(QueueConsumer({ queue: { name: 'new', replaces: 'history' } }))];

    await world.start({ controllers });

    await world.until(() => expect(JSON.stringify(world.logger)).toMatch(/has yet to replace.*is a stream/));
  });
});

describeOnBrokers(
  'warren queue move',
  (world) => {
    test('refuses to empty a stream', async () => {
      await world.declareQueue('history', STREAM);
      await world.declareQueue('q');

      const { code, stderr } = await warren(['queue', 'move', 'history', 'q'], { url: world.vhost.url });

      expect(stderr).toContain('is a stream');
      expect(code).not.toBe(0);
    });
  },
  { only: (world) => Boolean(world.node) },
);

describeOnBrokers(
  'A stream that was made again',
  (world) => {
    test("is noticed when it has a hole at the offset of the group's last message", async () => {
      const stream = { name: 'history', maxLengthBytes: 10_000 };
      const start = (handle, group = 'analytics') =>
        world.start({ controllers: [controllerWith(StreamConsumer({ stream, group }), handle)] });
      const fill = async ({ client }, count, text) => {
        for (const n of range(count)) await client.publish('history', `${n}${text}`);
        await world.memory!.idle();
      };
      const [scout, seen] = [recorder(), recorder()];
      const remake = async (app) => {
        await app.close();
        world.memory!.deleteQueue('history');
      };
      const large = 'x'.repeat(600);
      const scouting = await start(scout, 'scout');
      await fill(scouting, 6, large);
      const hole = scout.calls.findIndex(({ context }, index) => context.offset !== index);
      await remake(scouting);
      const first = await start(seen);
      await fill(first, hole + 1, '');
      expect(seen.calls.at(-1)!.context.offset).toBe(hole);
      await remake(first);
      await fill(await start(recorder(), 'other'), 6, large);

      const { app } = await start(seen);
      await world.pass(10_000);

      expect(seen.payloads().slice(hole + 1)).toEqual(scout.payloads());
      expect(app.get(RabbitHealthIndicator).check().rabbitmq.streamGaps).toMatchObject({
        analytics: { reason: 'recreated' },
      });
    });
  },
  { only: (world) => !world.node },
);
