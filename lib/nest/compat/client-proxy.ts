import { randomUUID } from 'node:crypto';
import { ClientProxy, RmqRecord, type MsPattern, type ReadPacket, type WritePacket } from '@nestjs/microservices';
import { from, Observable } from 'rxjs';
import type { RabbitEvents, RabbitStatus } from '../../connection/events.js';
import { keepingContext } from '../../util/async-context.js';
import { aName, aPositiveDuration, layered, oneOf, options, refuse, satisfies } from '../../util/checks.js';
import { notSent, type PublishOptions } from '../../message/compose.js';
import type { Duration } from '../../util/duration.js';
import { messageOf, RpcRemoteError } from '../../util/errors.js';
import { ThrottledLog } from '../../util/logger.js';
import { ignore } from '../../util/waiting.js';
import { hideFields } from '../../util/hidden-fields.js';
import { NEST_PROTOCOL } from '../../rpc/nest-protocol.js';
import { NATIVE_PROTOCOL } from '../../rpc/protocol.js';
import { anExchange, aQueue, optionsOf, type ExchangeOptions, type QueueOptions } from '../../topology/plan/options.js';
import type { ConnectionChoice } from '../../runtime/handler-options.js';
import { publishOptionsOf } from './rmq-record.js';
import type { Draft } from '../../runtime/outbound.js';
import type { Runtime } from '../../runtime/runtime.js';
import { statusOf } from '../../runtime/status.js';

/** The options of `RabbitModule.registerClient`. */
export interface RabbitClientProxyOptions extends ConnectionChoice {
  /** The injection token. */
  name: string | symbol;
  /** Each pattern is a routing key of this exchange; without it, a queue's name. */
  exchange?: string | ExchangeOptions;
  /** `nest` speaks to a service on Nest's built-in RMQ transport, or on the `patterns` option. */
  envelope?: 'nest';
  /** With `envelope`, in place of `exchange`: that service's queue. It is created, durable and classic, if it is missing. */
  queue?: string | QueueOptions;
  /** How long `send` waits for each reply; 10 s by default. */
  timeout?: Duration;
}

const checkOptions = options<RabbitClientProxyOptions>(
  {
    name: satisfies('a string or a symbol', (value) => typeof value === 'string' || typeof value === 'symbol'),
    exchange: anExchange,
    envelope: oneOf('nest'),
    queue: aQueue,
    timeout: aPositiveDuration,
    connection: aName,
  },
  'name',
);

export function checkProxyOptions(given: RabbitClientProxyOptions): void {
  checkOptions(given, '');
  if (given.queue !== undefined && given.envelope === undefined)
    refuse("queue needs envelope: 'nest'. Without the two, each pattern is a routing key.");
  if (given.envelope !== undefined && (given.queue ?? given.exchange) === undefined)
    refuse("envelope: 'nest' needs a queue or an exchange to send to.");
  if (given.queue !== undefined && given.exchange !== undefined) refuse('Give queue or exchange, not both.');
  if (given.queue !== undefined) aName(optionsOf(given.queue).name, 'queue.name');
}

/** Nest's `ClientProxy` on the module's connection: `emit` is a confirmed publish, and `send` a stream of replies. */
export class RabbitClientProxy extends ClientProxy<RabbitEvents, RabbitStatus> {
  private readonly runtime: Runtime;
  private readonly failures: ThrottledLog;
  private readonly exchange?: string;
  private readonly queue?: string;
  private readonly hasEnvelope: boolean;
  private readonly timeout?: Duration;

  /** @internal */
  constructor(runtime: Runtime, { name, exchange, queue, envelope, timeout }: RabbitClientProxyOptions) {
    super();
    this.runtime = runtime;
    this.exchange = queue === undefined ? exchange && optionsOf(exchange).name : '';
    this.queue = queue && optionsOf(queue).name;
    this.hasEnvelope = envelope !== undefined;
    this.timeout = timeout;
    this.failures = new ThrottledLog(runtime.services.logger, 'error');
    const queues = queue
      ? [{ ...optionsOf(queue), name: this.queue!, role: 'plain', isSharedWithNest: true } as const]
      : [];
    runtime.services.topology.add([
      { origin: `registerClient(${String(name)})`, exchanges: exchange ? [exchange] : [], queues },
    ]);
    hideFields(this);
  }

  /** The state of the connection: the current one at once, then each change. */
  override get status(): Observable<RabbitStatus> {
    return statusOf(this.runtime.services.connector);
  }

  /** Listens for connection and consumer events. */
  override on<Name extends keyof RabbitEvents, Listener extends RabbitEvents[Name]>(
    event: Name,
    listener: Listener,
  ): void {
    this.runtime.services.connector.events.on(event, listener);
  }

  /** The module connects by itself, and calls wait for it. */
  connect(): Promise<void> {
    return Promise.resolve();
  }

  /** The connection is the module's, and closes with the application. */
  close(): void {}

  /** This proxy itself: connections come and go, so none is handed out. */
  unwrap<T>(): T {
    return this as unknown as T;
  }

  /** Like Nest's own method, but it does not wait for `connect`. */
  override send<Result = unknown, Input = unknown>(pattern: unknown, data: Input): Observable<Result> {
    if (pattern == null || data == null) return super.send(pattern, data);
    return new Observable((observer) => this.publish(this.packetOf(pattern, data), this.createObserver(observer)));
  }

  /** As in Nest, the event is sent at once, whether or not anyone subscribes. */
  override emit<Result = unknown, Input = unknown>(pattern: unknown, data: Input): Observable<Result> {
    if (pattern == null || data == null) return super.emit(pattern, data);
    const confirmed = this.dispatchEvent<Result>(this.packetOf(pattern, data));
    confirmed.catch((error: unknown) => this.failures.report(`emit failed: ${messageOf(error)}`));
    return from(confirmed);
  }

  protected publish(packet: ReadPacket<unknown>, observer: (packet: WritePacket<unknown>) => void): () => void {
    // Unlike a promise, an Observable would continue in the async context of the socket or the timer.
    const callback = keepingContext(observer);
    const isNest = this.hasEnvelope;
    // Callers written for Nest's transport expect what the handler sent, with no error around it.
    const error = (cause: unknown): void =>
      callback({ err: isNest && cause instanceof RpcRemoteError ? cause.details : cause });
    try {
      const id = isNest ? randomUUID() : undefined;
      const draft = this.draftOf(packet, id);
      // A request is never persistent, and lives until its deadline.
      const { ttl, persistent: _persistent, mandatory: _mandatory, ...rest } = draft.options;
      draft.options = { ...rest, timeout: ttl ?? this.timeout };
      const style = { protocol: isNest ? NEST_PROTOCOL : NATIVE_PROTOCOL, wantsStream: true, correlationId: id };
      const call = this.runtime.services.outbound.call(draft, style, {
        next: (response) => {
          call.take();
          callback({ response });
        },
        result: (response) => callback({ response, isDisposed: true }),
        complete: () => callback({ isDisposed: true }),
        error,
      });
      return () => call.cancel();
    } catch (cause) {
      error(cause);
      return ignore;
    }
  }

  protected async dispatchEvent<T>(packet: ReadPacket<unknown>): Promise<T> {
    return (await this.runtime.services.outbound.publish(this.draftOf(packet))) as T;
  }

  /** Nest 12 lets tracing tools add to each packet; Nest 11 has no such step. */
  private packetOf(pattern: unknown, data: unknown): ReadPacket<unknown> {
    return (this.createPacket as typeof this.createPacket | undefined)?.call(this, pattern, data) ?? { pattern, data };
  }

  private draftOf(
    packet: ReadPacket<unknown> & { metadata?: object },
    id?: string,
  ): Draft & { options: PublishOptions } {
    const pattern = packet.pattern as MsPattern;
    const record = packet.data instanceof RmqRecord ? (packet.data as RmqRecord<unknown>) : undefined;
    const data = record ? record.data : packet.data;
    const chosen = layered<PublishOptions>(record?.options && publishOptionsOf(record.options), {
      exchange: this.exchange,
    });
    if (packet.metadata) chosen.headers = { ...packet.metadata, ...chosen.headers };
    const routingKey = this.queue ?? this.normalizePattern(pattern);
    if (!this.hasEnvelope) return { routingKey, payload: data, options: chosen };
    const envelope = (): Buffer => {
      try {
        return Buffer.from(JSON.stringify({ pattern, data, id }));
      } catch (error) {
        throw notSent(routingKey, error);
      }
    };
    return { routingKey, payload: data, envelope, options: { contentType: 'application/json', ...chosen } };
  }
}
