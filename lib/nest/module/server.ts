import type { ApplicationConfig } from '@nestjs/core';
import { Server, type BaseRpcContext, type CustomTransportStrategy, type MsPattern } from '@nestjs/microservices';
import type { Observable } from 'rxjs';
import type { RabbitEvents, RabbitStatus } from '../../connection/events.js';
import type { RabbitContext } from '../../consuming/context.js';
import { isContract, type EventContract, type PayloadOf } from '../../contracts/contract.js';
import type { Batched, Single, Unrouted } from '../../runtime/contract-options.js';
import { refuse } from '../../util/checks.js';
import { hideFields } from '../../util/hidden-fields.js';
import type { Topology } from '../../topology/plan/topology.js';
import type { Discovery, ResolvedMethod } from '../discovery/discovery.js';
import { bootsLast, type Microservice } from '../handler-internals.js';
import type { SubscribeOptions } from '../../runtime/handler-options.js';
import { handlerSpecs } from '../discovery/handler-specs.js';
import { NestHandlers, type AddPattern } from '../invocation/nest-handlers.js';
import { routingByPattern } from '../compat/pattern-routing.js';
import { reportUnservedPatterns, PatternTable } from '../compat/pattern-table.js';
import type { Runtime } from '../../runtime/runtime.js';
import { statusOf } from '../../runtime/status.js';
import { subscribe, type PlainHandler, type RabbitSubscription } from '../../runtime/subscribe.js';
import { RabbitLifecycleModule } from './lifecycle.module.js';
import { RABBIT_TRANSPORT } from './tokens.js';

/** The transport strategy. `rabbitTransport()` hands it to Nest; inject it to control consumers. */
export class RabbitServer extends Server<RabbitEvents, RabbitStatus> implements CustomTransportStrategy {
  private readonly runtime: Runtime;
  private readonly discovery: Discovery;
  private readonly nest: NestHandlers;
  private patterns?: PatternTable;
  private isAttached = false;

  /** @internal */
  constructor(runtime: Runtime, _config: ApplicationConfig, discovery: Discovery) {
    super();
    this.discovery = discovery;
    this.runtime = runtime;
    this.transportId = RABBIT_TRANSPORT;
    this.nest = new NestHandlers(
      {
        start: (context, run) => this.onProcessingStartHook(RABBIT_TRANSPORT, context as BaseRpcContext, run),
        end: () =>
          this.onProcessingEndHook &&
          ((context) => this.onProcessingEndHook(RABBIT_TRANSPORT, context as BaseRpcContext)),
      },
      discovery,
    );
    hideFields(this);
  }

  /** The state of the connection: the current one at once, then each change. */
  override get status(): Observable<RabbitStatus> {
    return statusOf(this.runtime.services.connector);
  }

  /** Listens for connection and consumer events. Returns a function that stops listening. */
  on<Name extends keyof RabbitEvents, Listener extends RabbitEvents[Name]>(
    event: Name,
    listener: Listener,
  ): () => void {
    return this.runtime.services.connector.events.on(event, listener);
  }

  /** The connection's `RabbitServer` itself: connections come and go, so none is handed out. */
  unwrap<T>(): T {
    return this as unknown as T;
  }

  /** Stops taking a queue's messages, and returns those that have not started. Running handlers finish. */
  async pause(queue: string): Promise<void> {
    await this.runtime.consumers.get(queue).pause();
  }

  /** Undoes `pause`. */
  async resume(queue: string): Promise<void> {
    await this.runtime.consumers.get(queue).resume();
  }

  /** Handles a contract's events with a plain function. */
  subscribe<C extends EventContract>(
    contract: C,
    queueOrOptions: string | Single<Unrouted<SubscribeOptions<PayloadOf<C>>>>,
    handler: (payload: PayloadOf<C>, context: RabbitContext) => unknown,
  ): Promise<RabbitSubscription>;
  /** Handles a contract's events in batches with a plain function. */
  subscribe<C extends EventContract>(
    contract: C,
    options: Batched<Unrouted<SubscribeOptions<PayloadOf<C>>>>,
    handler: (payloads: PayloadOf<C>[], context: RabbitContext) => unknown,
  ): Promise<RabbitSubscription>;
  /** Consumes a queue with a plain function, outside Nest's guards, pipes and interceptors. */
  subscribe<Payload = unknown>(
    queueOrOptions: string | SubscribeOptions<Payload>,
    handler: (payload: Payload, context: RabbitContext) => unknown,
  ): Promise<RabbitSubscription>;
  async subscribe(...args: unknown[]): Promise<RabbitSubscription> {
    const contract = isContract(args[0]) ? args[0] : undefined;
    const [queueOrOptions, handler] = args.slice(contract ? 1 : 0);
    await this.discovery.startIfLazy(this.runtime);
    return subscribe(this.runtime, contract, queueOrOptions, handler as PlainHandler);
  }

  /** Every exchange, queue and binding that the application needs, once it has started. */
  topology(): Topology {
    return this.runtime.services.topology.plan;
  }

  /** Nest calls this. Consumers start when every module has booted. */
  listen(callback: (error?: unknown) => void): void {
    if (!this.isAttached)
      return callback(new Error('Attach the server with rabbitTransport(), not as a strategy of its own.'));
    this.runtime.listen(() => this.checkHandlers()).then(() => callback(), callback);
  }

  private checkHandlers(): void {
    const mayServePatterns = (server: unknown): boolean => !(server instanceof RabbitServer) || !!server.patterns;
    if (!this.discovery.servers().some(mayServePatterns))
      reportUnservedPatterns(this.discovery.methods(), this.runtime.services.logger);
  }

  private checkHookOrder(microservice: Microservice): void {
    if (bootsLast(microservice, RabbitLifecycleModule)) return;
    this.runtime.services.logger.error(
      'This version of Nest runs hooks in an order that nestjs-warren does not know. Consumers may start before every ' +
        'module has booted, and providers may be destroyed under running handlers. Upgrade nestjs-warren.',
    );
  }

  /** Nest calls this. It drains the consumers; the connection stays until every provider is destroyed. */
  close(): Promise<void> {
    return this.runtime.drain();
  }

  /** Nest calls this with its handlers for controllers' patterns. The server builds its own, so it keeps none of them. */
  override addHandler(): void {}

  /** @internal Without a microservice the handlers can be planned, but not run. */
  attach(microservice?: Microservice): void {
    if (this.isAttached) refuse('rabbitTransport() is attached twice for one connection. Attach it once.');
    this.isAttached = true;
    const { options, services } = this.runtime;
    const discovery = this.discovery;
    const server = {
      keyOf: (pattern: unknown) => this.normalizePattern(pattern as MsPattern),
      handlerOf: (pattern: string) => this.getHandlerByPattern(pattern),
    };
    const table = (this.patterns = options.patterns && new PatternTable(server, options.patterns, discovery.methods()));
    const addPattern: AddPattern = (method, pattern, ...rest) => {
      super.addHandler(pattern, ...rest);
      table!.add(pattern, method);
    };
    const isServed = ({ patterns, resolved }: ResolvedMethod): boolean =>
      patterns.length > 0
        ? table !== undefined
        : resolved.some((each) => each.decorator !== 'DelayedPublish' && each.options.connection === options.name);
    this.runtime.attach({
      specs: async () => {
        const methods = await discovery.resolve();
        if (microservice) {
          this.checkHookOrder(microservice);
          await this.nest.prepare(microservice, methods.filter(isServed), addPattern);
        }
        return handlerSpecs(methods, options, this.nest, table);
      },
      patternRouting: (plan) => routingByPattern(plan, services.codecs, this.nest, table!),
      buildHandlers: () => this.nest.build(),
    });
  }
}
