import type { ApplicationConfig } from '@nestjs/core';
import {
  Server,
  type BaseRpcContext,
  type CustomTransportStrategy,
  type MessageHandler,
  type MsPattern,
} from '@nestjs/microservices';
import type { Observable } from 'rxjs';
import type { RabbitEvents, RabbitStatus } from '../../connection/events.js';
import type { RabbitContext } from '../../consuming/context.js';
import { isContract, type EventContract, type PayloadOf } from '../../contracts/contract.js';
import type { Batched, Single, Unrouted } from '../../runtime/contract-options.js';
import { refuse } from '../../util/checks.js';
import { hideFields } from '../../util/hidden-fields.js';
import type { Topology } from '../../topology/plan/topology.js';
import { isHandler } from '../discovery/declarations.js';
import type { Discovery } from '../discovery/discovery.js';
import { globalEnhancersOf, LateEnhancers, type GlobalEnhancers } from '../internals.js';
import type { SubscribeOptions } from '../../runtime/handler-options.js';
import { handlerSpecs } from '../discovery/handler-specs.js';
import { NestHandlers } from '../invocation/nest-handlers.js';
import { routingByPattern } from '../compat/pattern-routing.js';
import { noteUnserved, PatternTable } from '../compat/pattern-table.js';
import type { Runtime } from '../../runtime/runtime.js';
import type { FoundMethod } from '../discovery/scan-methods.js';
import { statusOf } from '../../runtime/status.js';
import { subscribe, type PlainHandler, type RabbitSubscription } from '../../runtime/subscribe.js';
import { RABBIT_TRANSPORT } from './tokens.js';

/** The transport strategy. `rabbitTransport()` hands it to Nest; inject it to control consumers. */
export class RabbitServer extends Server<RabbitEvents, RabbitStatus> implements CustomTransportStrategy {
  private readonly runtime: Runtime;
  private readonly discovery: Discovery;
  private readonly nest: NestHandlers;
  private readonly config: ApplicationConfig;
  private lateEnhancers?: LateEnhancers;
  private patterns?: PatternTable;
  private isAttached = false;

  /** @internal */
  constructor(runtime: Runtime, config: ApplicationConfig, discovery: Discovery) {
    super();
    this.discovery = discovery;
    this.runtime = runtime;
    this.config = config;
    // Nest offers a server with no id every handler, those marked Transport.RMQ among them.
    this.transportId = runtime.options.patterns ? undefined : RABBIT_TRANSPORT;
    this.nest = new NestHandlers(
      {
        start: (context, run) => this.onProcessingStartHook(RABBIT_TRANSPORT, context as BaseRpcContext, run),
        end: () =>
          this.onProcessingEndHook &&
          ((context) => this.onProcessingEndHook(RABBIT_TRANSPORT, context as BaseRpcContext)),
      },
      () => globalEnhancersOf(config),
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
    this.nest.checkPaired();
    const mayServePatterns = (server: unknown): boolean => !(server instanceof RabbitServer) || !!server.patterns;
    if (!this.discovery.servers().some(mayServePatterns))
      noteUnserved(this.discovery.methods(), this.runtime.services.logger);
  }

  private checkEnhancers(): void {
    const names = this.lateEnhancers!.list().map((enhancer) => enhancer.constructor.name);
    if (names.length === 0) return;
    refuse(
      `Handlers would run without the global ${names.join(', ')}, set after Nest had built them. Call useGlobalGuards ` +
        'and its like before connectMicroservice. One that is for HTTP alone checks context.getType().',
    );
  }

  /** Nest calls this. It drains the consumers; the connection stays until every provider is destroyed. */
  close(): Promise<void> {
    return this.runtime.drain();
  }

  /** Nest calls this. */
  override addHandler(
    pattern: MsPattern,
    handler: MessageHandler,
    isEventHandler?: boolean,
    extras?: Record<string, unknown>,
  ): void {
    const method = this.nest.pair(extras, handler);
    if (!method) return;
    this.lateEnhancers!.handlerBuilt();
    super.addHandler(pattern, handler, isEventHandler, extras);
    if (method.patterns.length > 0) this.patterns!.add(pattern, method);
  }

  /** @internal Runs before Nest builds its handlers. */
  attach(extra?: GlobalEnhancers): void {
    if (this.isAttached) refuse('rabbitTransport() is attached twice for one connection. Attach it once.');
    this.isAttached = true;
    this.lateEnhancers = new LateEnhancers(this.config);
    const { options, services } = this.runtime;
    const discovery = this.discovery;
    const isServed = (method: FoundMethod): boolean =>
      method.declarations.some(isHandler) || (options.patterns !== undefined && method.patterns.length > 0);
    this.nest.expect(
      discovery.methods().filter((method) => method.isOnController && isServed(method)),
      extra,
    );

    const server = {
      keyOf: (pattern: unknown) => this.normalizePattern(pattern as MsPattern),
      handlerOf: (pattern: string) => this.getHandlerByPattern(pattern),
    };
    const table = (this.patterns = options.patterns && new PatternTable(server, options.patterns, discovery.methods()));
    this.runtime.attach({
      specs: async () => handlerSpecs(await discovery.resolve(), options, this.nest, table),
      patternRouting: (plan) => routingByPattern(plan, services.codecs, this.nest, table!),
      checkBeforeConsuming: () => this.checkEnhancers(),
    });
  }
}
