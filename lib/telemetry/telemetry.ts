import type * as OpenTelemetry from '@opentelemetry/api';
import { messageOf } from '../util/errors.js';
import { attributeNaming, destinationAttributes, messageAttributes, serverAttributes, spanName } from './attributes.js';
import type { MessageKind } from '../message/compose.js';
import { asText } from '../message/headers.js';
import type { FieldTable, WireMessage } from '../message/message.js';
import { registeredSdk, ROOT_CONTEXT, SPAN_FAILED, spanIn, SpanKind, withSpan, type Sdk } from './sdk.js';
import type { NonEmpty } from '../util/non-empty.js';

/** One traced and measured publish, request or handler run. */
export interface Operation {
  /** Makes it the parent of what `task` starts. */
  run<T>(task: () => T): T;
  end(outcome: string, error?: unknown): void;
}

interface Instruments {
  count: OpenTelemetry.Counter;
  duration: OpenTelemetry.Histogram;
}

/** A value that is read whenever metrics are collected. */
export interface Gauge {
  name: string;
  unit: string;
  description: string;
  /** Calls `record` once for each set of attributes. If it throws, that collection has no value. */
  observe(record: (value: number, attributes?: Record<string, string | boolean>) => void): void | Promise<void>;
}

/** A delivery, on its way to a handler. */
export interface Processed {
  queue: string;
  delivery: WireMessage & { tag?: number };
  attempt: number;
}

type OperationType = 'send' | 'process';

const SCOPE = 'nestjs-warren';
const OUTCOME = 'warren.outcome';
const METRICS = {
  send: { count: 'messaging.client.sent.messages', duration: 'messaging.client.operation.duration' },
  process: { count: 'messaging.client.consumed.messages', duration: 'messaging.process.duration' },
};
const SECONDS = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10];

const HEADER_WRITER: OpenTelemetry.TextMapSetter<FieldTable> = {
  set: (headers, name, value) => void (headers[name] = value),
};

const HEADER_READER: OpenTelemetry.TextMapGetter<FieldTable> = {
  keys: (headers) => Object.keys(headers),
  get: (headers, name) => {
    const value = headers[name];
    return Buffer.isBuffer(value) ? value.toString() : asText(value);
  },
};

/** Spans and metrics to the messaging conventions. Without an SDK, every operation is `undefined`. */
export class Telemetry {
  private meters?: { provider: unknown; meter: OpenTelemetry.Meter } & Record<OperationType, Instruments>;
  private readonly named = attributeNaming(process.env.OTEL_SEMCONV_STABILITY_OPT_IN);
  private readonly system = this.named({ 'messaging.system': 'rabbitmq' });
  private server: OpenTelemetry.Attributes = {};
  private readonly gauges = new Map<Gauge, (() => void) | undefined>();

  /** Gauges report from here on, with no message needed. */
  load(): void {
    this.instruments(registeredSdk());
  }

  connectedTo(address: string): void {
    this.server = serverAttributes(address);
  }

  /** Reports the gauge until the connection closes. Without an SDK it is never read. */
  gauge(gauge: Gauge): void {
    this.gauges.set(gauge, this.meters && this.observe(this.meters.meter, gauge));
  }

  /** Adds one to a counter of events on a queue. */
  count({ name, unit, description }: Omit<Gauge, 'observe'>, queue: string): void {
    const counter = registeredSdk()?.metrics?.getMeter(SCOPE).createCounter(name, { unit, description });
    counter?.add(1, { ...this.system, ...destinationAttributes(queue) });
  }

  close(): void {
    for (const stop of this.gauges.values()) stop?.();
    this.gauges.clear();
  }

  /** Adds the trace context to the message's headers. */
  send(kind: MessageKind, message: WireMessage): Operation | undefined {
    const sdk = registeredSdk();
    if (!sdk) return undefined;
    const common = this.common(
      kind === 'event' ? 'publish' : 'request',
      'send',
      message.exchange || message.routingKey,
    );
    const options = { kind: SpanKind.PRODUCER, attributes: messageAttributes(message) };
    const { context, operation } = this.start(sdk, 'send', common, options, sdk.context?.active() ?? ROOT_CONTEXT);
    sdk.propagation?.inject(context, (message.properties.headers = { ...message.properties.headers }), HEADER_WRITER);
    return operation;
  }

  process(queue: string, delivery: WireMessage, attempt: number): Operation | undefined {
    return this.processAll([{ queue, delivery, attempt }]);
  }

  /** One span for one run of a handler, linked to where each message was sent. End it once for each message. */
  processAll(messages: Readonly<NonEmpty<Processed>>): Operation | undefined {
    const sdk = registeredSdk();
    if (!sdk) return undefined;
    const origins = messages.map(
      ({ delivery }) =>
        sdk.propagation?.extract(ROOT_CONTEXT, delivery.properties.headers ?? {}, HEADER_READER) ?? ROOT_CONTEXT,
    );
    const links = origins.flatMap((origin) => spanIn(origin) ?? []).map((span) => ({ context: span.spanContext() }));
    const { queue, delivery, attempt } = messages[0];
    // A batch has several messages, so its span cannot be the child of any one of them.
    const [parent, attributes] =
      messages.length > 1
        ? [ROOT_CONTEXT, { 'messaging.batch.message_count': messages.length }]
        : [origins[0]!, { ...messageAttributes(delivery), 'warren.attempt': attempt }];
    const options = { kind: SpanKind.CONSUMER, attributes, links };
    return this.start(sdk, 'process', this.common('process', 'process', queue), options, parent, messages.length)
      .operation;
  }

  /** The attributes that spans and metrics share. None of them has a different value for each message or instance. */
  private common(name: string, type: OperationType, destination: string): OpenTelemetry.Attributes {
    return {
      ...this.system,
      'messaging.operation.name': name,
      'messaging.operation.type': type,
      ...destinationAttributes(destination),
      ...this.server,
    };
  }

  private start(
    sdk: Sdk,
    type: OperationType,
    common: OpenTelemetry.Attributes,
    options: OpenTelemetry.SpanOptions,
    parent: OpenTelemetry.Context,
    unended = 1,
  ): { context: OpenTelemetry.Context; operation: Operation } {
    const attributes = { ...common, ...this.named(options.attributes ?? {}) };
    const span = sdk.trace?.getTracer(SCOPE).startSpan(spanName(common), { ...options, attributes }, parent);
    const context = withSpan(parent, span);
    const started = performance.now();

    const end = (outcome: string, error?: unknown): void => {
      const result: OpenTelemetry.Attributes = { [OUTCOME]: outcome };
      if (error !== undefined) {
        result['error.type'] = asText((Object(error) as Error).name) ?? '_OTHER';
        span?.setStatus({ code: SPAN_FAILED, message: messageOf(error) });
        span?.recordException(error as Error);
      }
      span?.setAttributes(result);
      if (--unended === 0) span?.end();
      const instruments = this.instruments(sdk)?.[type];
      instruments?.count.add(1, { ...common, ...result });
      instruments?.duration.record((performance.now() - started) / 1000, { ...common, ...result });
    };
    return { context, operation: { run: (task) => (sdk.context ? sdk.context.with(context, task) : task()), end } };
  }

  /** An SDK may register late, so the instruments are created again when the meter provider changes. */
  private instruments(sdk?: Sdk): Record<OperationType, Instruments> | undefined {
    const provider = sdk?.metrics;
    if (!provider) return undefined;
    if (this.meters?.provider !== provider) {
      const meter = provider.getMeter(SCOPE);
      const create = (type: OperationType): Instruments => ({
        count: meter.createCounter(METRICS[type].count, { unit: '{message}' }),
        duration: meter.createHistogram(METRICS[type].duration, {
          unit: 's',
          advice: { explicitBucketBoundaries: SECONDS },
        }),
      });
      this.meters = { provider, meter, send: create('send'), process: create('process') };
      for (const [gauge, stop] of this.gauges) {
        stop?.();
        this.gauge(gauge);
      }
    }
    return this.meters;
  }

  private observe(meter: OpenTelemetry.Meter, gauge: Gauge): () => void {
    const instrument = meter.createObservableGauge(gauge.name, { unit: gauge.unit, description: gauge.description });
    const read: OpenTelemetry.ObservableCallback = (result) =>
      gauge.observe((value, attributes) => result.observe(value, { ...this.system, ...attributes }));
    instrument.addCallback(read);
    return () => instrument.removeCallback(read);
  }
}
