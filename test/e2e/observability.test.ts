import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { Controller, Get } from '@nestjs/common';
import { HealthCheckService, TerminusModule } from '@nestjs/terminus';
import { context, metrics, propagation, SpanKind, SpanStatusCode, trace } from '@opentelemetry/api';
import {
  AggregationTemporality,
  InMemoryMetricExporter,
  MeterProvider,
  PeriodicExportingMetricReader,
} from '@opentelemetry/sdk-metrics';
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from '@opentelemetry/sdk-trace-node';
import { DeadLetter, QueueConsumer, RabbitHealthIndicator, rabbitTransport, RpcHandler } from 'nestjs-warren';
import { controllerOf, controllerWith, fail, range } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('tracing and metrics', (world) => {
  let spans: InMemorySpanExporter;
  let reader: PeriodicExportingMetricReader;

  beforeEach(() => {
    spans = new InMemorySpanExporter();
    new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(spans)] }).register();
    reader = new PeriodicExportingMetricReader({
      exporter: new InMemoryMetricExporter(AggregationTemporality.CUMULATIVE),
    });
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
  });

  afterEach(async () => {
    await reader.shutdown();
    for (const api of [trace, metrics, context, propagation]) api.disable();
  });

  test('one trace runs through publish, delay, retry, dead letter, replay and RPC', async () => {
    let runs = 0;
    const Handlers = controllerOf({
      work: [
        [QueueConsumer({ queue: 'q', exchange: 'e' }), DeadLetter({ retry: [10] })],
        () => (++runs < 3 ? fail(new RangeError('no')) : client.request('r')),
      ],
      answer: [RpcHandler('r'), () => 'yes'],
    });
    const { client } = await world.start({ controllers: [Handlers] });

    await trace
      .getTracer('test')
      .startActiveSpan('http', (span) =>
        client.publish('k', 1, { exchange: 'e', delay: 10, messageId: 'm' }).finally(() => span.end()),
      );
    await world.expectDepth('q.dlq', 1);
    await client.deadLetters('q').replay();
    await world.until(() => expect(spans.getFinishedSpans()).toHaveLength(7));

    const finished = spans.getFinishedSpans();
    const nameOf = (id?: string) => finished.find((span) => span.spanContext().spanId === id)?.name;
    expect(new Set(finished.map((span) => span.spanContext().traceId)).size).toBe(1);
    expect(
      finished
        .map(
          ({ name, parentSpanContext, attributes }) =>
            `${nameOf(parentSpanContext?.spanId)} > ${name}: ${attributes['warren.outcome']}`,
        )
        .sort(),
    ).toEqual([
      'http > publish e: confirmed',
      'process q > request r: replied',
      'publish e > process q: acked',
      'publish e > process q: dead-lettered',
      'publish e > process q: retried',
      'request r > process r: replied',
      'undefined > http: undefined',
    ]);
    expect(finished.find(({ attributes }) => attributes['warren.outcome'] === 'dead-lettered')).toMatchObject({
      kind: SpanKind.CONSUMER,
      status: { code: SpanStatusCode.ERROR },
      attributes: {
        'messaging.system': 'rabbitmq',
        'messaging.destination.name': 'q',
        'messaging.message.id': 'm',
        'error.type': 'RangeError',
        'warren.attempt': 2,
      },
    });
  });

  const earlier = [
    'messaging.rabbitmq.destination.routing_key',
    'messaging.rabbitmq.message.delivery_tag',
    'messaging.system',
  ];
  const current = ['messaging.system.name', 'rabbitmq.destination.routing_key', 'rabbitmq.message.delivery_tag'];

  test.each([
    ['http', earlier],
    ['http, messaging', current],
    ['messaging,messaging/dup', [...earlier, ...current]],
  ])('OTEL_SEMCONV_STABILITY_OPT_IN=%j chooses the names of attributes', async (optIn, expected) => {
    const replaced = jest.replaceProperty(process, 'env', { ...process.env, OTEL_SEMCONV_STABILITY_OPT_IN: optIn });
    world.onClose(() => replaced.restore());
    const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('q'))] });
    await client.publish('q', 1);
    await world.until(() => expect(spans.getFinishedSpans()).toHaveLength(2));

    const renamed = (attributes) =>
      Object.keys(attributes)
        .filter((name) => /system|rabbitmq/.test(name))
        .sort();
    expect(renamed(spans.getFinishedSpans().find(({ name }) => name === 'process q')!.attributes)).toEqual(expected);
    const { resourceMetrics } = await reader.collect();
    const points = resourceMetrics.scopeMetrics[0].metrics.flatMap(({ dataPoints }) => dataPoints as { attributes }[]);
    expect(new Set(points.map(({ attributes }) => renamed(attributes).join()))).toEqual(
      new Set([expected.filter((name) => name.includes('system')).join()]),
    );
  });

  test('a queue per instance is named by its template, and a batch is one span linked to each sender', async () => {
    const { client } = await world.start({
      controllers: [
        controllerWith(QueueConsumer({ exchange: 'e', queue: { exclusive: true }, batch: { size: 3, wait: '5s' } })),
      ],
    });
    await Promise.all(range(3).map((index) => client.publish('k', index, { exchange: 'e' })));
    await world.until(() => expect(spans.getFinishedSpans()).toHaveLength(4));

    const [batch] = spans.getFinishedSpans().filter(({ kind }) => kind === SpanKind.CONSUMER);
    const senders = spans.getFinishedSpans().filter(({ kind }) => kind === SpanKind.PRODUCER);
    expect(batch).toMatchObject({
      name: 'process warren.v1.instance.{id}',
      parentSpanContext: undefined,
      attributes: { 'messaging.batch.message_count': 3, 'messaging.destination.anonymous': true },
    });
    expect(batch.links.map(({ context }) => context.spanId).sort()).toEqual(
      senders.map((span) => span.spanContext().spanId).sort(),
    );
    expect(batch.attributes['server.port']).toBe(world.proxy?.port);
    const { scopeMetrics } = (await reader.collect()).resourceMetrics;
    expect(JSON.stringify(scopeMetrics)).toContain('instance.{id}');
    expect(JSON.stringify(scopeMetrics)).not.toMatch(/instance\.[\da-f]{8}/);
  });

  test('messages are counted and timed by queue and outcome', async () => {
    const { client } = await world.start({
      controllers: [controllerWith(QueueConsumer('q'), (number) => number === 0 && fail())],
    });
    await Promise.allSettled([
      ...range(3).map((number) => client.publish('q', number)),
      client.publish('nowhere', 0),
      world.send('q', '{'),
    ]);
    await world.until(() => expect(spans.getFinishedSpans()).toHaveLength(8));

    const { metrics: collected } = (await reader.collect()).resourceMetrics.scopeMetrics[0];
    const totals = (name: string) => {
      const sums = {};
      for (const { attributes, value } of collected.find(({ descriptor }) => descriptor.name === name)!.dataPoints) {
        const key = `${attributes['messaging.destination.name']} ${attributes['warren.outcome']}`;
        sums[key] = (sums[key] ?? 0) + (typeof value === 'number' ? value : value.count);
      }
      return sums;
    };
    for (const name of ['client.sent.messages', 'client.operation.duration'])
      expect(totals(`messaging.${name}`)).toEqual({ 'q confirmed': 3, 'nowhere failed': 1 });
    for (const name of ['client.consumed.messages', 'process.duration'])
      expect(totals(`messaging.${name}`)).toEqual({ 'q acked': 2, 'q dead-lettered': 2 });
  });

  test('gauges show the delayed messages that are due, and the age of the oldest', async () => {
    await world.declareQueue('full', { 'x-max-length': 0, 'x-overflow': 'reject-publish' });
    const { client } = await world.start();
    for (const number of range(3)) await client.publish('full', number, { delay: 1 });
    await world.pass(300);

    await world.until(async () => {
      const { metrics: collected } = (await reader.collect()).resourceMetrics.scopeMetrics[0];
      const [due, age] = ['due', 'oldest_age'].map(
        (name) => collected.find(({ descriptor }) => descriptor.name === `warren.delays.${name}`)!.dataPoints[0].value,
      ) as number[];
      expect([due, age > 0.25 && age < 30]).toEqual([3, true]);
    });
  });
});

describeOnBrokers('health', (world) => {
  test('a terminus check follows the connection and the consumers, and opens nothing', async () => {
    @Controller()
    class Health {
      constructor(
        private readonly health: HealthCheckService,
        private readonly rabbit: RabbitHealthIndicator,
      ) {}

      @Get('health')
      check() {
        return this.health.check([() => this.rabbit.check('rabbitmq')]);
      }
    }
    const moduleRef = await world.compile({
      imports: [TerminusModule],
      controllers: [Health, controllerWith(QueueConsumer('q'))],
    });
    const app = moduleRef.createNestApplication({ logger: world.logger });
    world.onClose(() => app.close());
    app.connectMicroservice(rabbitTransport());
    await app.startAllMicroservices();
    await app.listen(0, '127.0.0.1');
    const probe = async () => {
      const response = await fetch(`${await app.getUrl()}/health`, { headers: { connection: 'close' } });
      return [response.status, ((await response.json()) as any).details.rabbitmq];
    };

    const delays = { relaying: true, due: 0, oldestAge: 0 };
    await world.until(async () => expect((await probe())[1].delays).toEqual(delays));
    for (let round = 0; round < 100; round++)
      expect(await probe()).toEqual([
        200,
        { status: 'up', connection: 'connected', blocked: false, consumers: { q: 'consuming' }, delays },
      ]);
    expect(world.proxy?.connectionCount ?? 2).toBe(2);

    world.goAway();
    await world.until(async () =>
      expect(await probe()).toMatchObject([
        503,
        { status: 'down', connection: 'disconnected', consumers: { q: 'recovering' } },
      ]),
    );
    world.comeBack();
    await world.until(async () => expect((await probe())[0]).toBe(200));
  });
});
