import type { Broker } from '../broker/port.js';
import type { Contract } from '../contracts/contract.js';
import { refuse, within } from '../util/checks.js';
import { DEFAULTS } from '../util/defaults.js';
import { toMilliseconds } from '../util/duration.js';
import type { Log } from '../util/logger.js';
import { realNow, setTimeout } from '../util/real-time.js';
import { settlesWithin } from '../util/waiting.js';
import { DeadLetters } from '../admin/dead-letters/dead-letters.js';
import { DeadLetterLocks } from '../admin/dead-letters/lock.js';
import { optionsOf } from '../topology/plan/options.js';
import type { TopologyNeed } from '../topology/plan/plan-topology.js';
import { Consumers } from './consumers.js';
import type { QueuePlan } from './queue-plan.js';
import type { Routing } from './routing.js';
import { ContractRegistry } from './contract-registry.js';
import { createServices } from './create-services.js';
import type { AttachedDatabase } from './database.js';
import type { DelayedPublishOptions } from './handler-options.js';
import type { RabbitModuleOptions } from './module-options.js';
import { withInbox, type HandlerSpec } from './planned-handler.js';
import { Puller } from './puller.js';
import type { Services } from './services.js';

/** What the application's decorators declare for one connection. */
export interface Declared {
  delayedPublishes: { name: string; options: DelayedPublishOptions; contract?: Contract }[];
  /** The names of the methods that need a transport. */
  handlers: string[];
}

type Owned = Pick<RabbitModuleOptions, 'exchanges' | 'queues' | 'sends'>;

/** What an attached `RabbitServer` adds to the runtime. */
export interface Attachment {
  specs(): Promise<HandlerSpec[]>;
  patternRouting(plan: QueuePlan): Routing;
  /** The application has been set up by then, in whichever order. */
  buildHandlers(): void;
}

/** Manages one connection from planning to shutdown. Every step may be called twice, as Nest 11 does. */
export class Runtime {
  readonly name: string | undefined;
  readonly services: Services;
  readonly consumers: Consumers;
  readonly contracts: ContractRegistry;
  readonly puller: Puller;
  readonly database?: AttachedDatabase;
  readonly drainTimeout: number;
  private readonly deadLetterLocks: DeadLetterLocks;
  private readonly startupWait: number | false;
  private attachment?: Attachment;
  private planned?: Promise<void>;
  private handlersPlanned?: Promise<string[]>;
  private consuming?: Promise<void>;
  private drained?: Promise<void>;
  private closed?: Promise<void>;
  private isListening = false;
  private isBootstrapped = false;
  private isStarting = false;
  private hasNotedWait = false;
  private deadline = 0;

  constructor(
    readonly options: RabbitModuleOptions,
    broker: Broker,
    logger: Log,
    private readonly declared: () => Promise<Declared>,
  ) {
    this.name = options.name;
    this.services = createServices(options, broker, logger);
    this.database = this.services.outbound.database = options.database?.attach(this.services, options.name ?? '');
    this.drainTimeout = toMilliseconds(options.drainTimeout ?? DEFAULTS.drainTimeout, 'drainTimeout');
    this.consumers = new Consumers(this.services, options.defaults ?? {}, this.drainTimeout);
    this.contracts = new ContractRegistry(this.services.topology);
    this.puller = new Puller(this.services, (queue) => this.consumers.parkingFor(queue));
    this.deadLetterLocks = new DeadLetterLocks(this.services.connector);
    const wait = options.startup?.wait ?? DEFAULTS.startupWait;
    this.startupWait = wait === false ? false : toMilliseconds(wait, 'startup.wait');

    this.planTopology('RabbitModule', options);
    this.services.health.add(() => ({ problem: this.awaitedStep() }));
  }

  /** Adds exchanges and queues that no handler names. A module that is loaded late waits for the broker to have them. */
  async declare(origin: string, topology: Owned): Promise<void> {
    this.planTopology(origin, topology);
    if (this.isStarting) await this.declareAdditions();
  }

  /** The dead letters of `source`, which `queue` holds. */
  deadLetters<T = unknown>(source: string, queue = this.consumers.deadLetterQueueOf(source)): DeadLetters<T> {
    return new DeadLetters(this.services, this.deadLetterLocks, source, queue);
  }

  attach(attachment: Attachment): void {
    this.attachment ??= attachment;
  }

  /** Compiles the decorators into the plan. It touches no broker. */
  async plan(): Promise<void> {
    await (this.planned ??= this.planDelays());
    const { attachment } = this;
    if (!attachment) return;
    await (this.handlersPlanned ??= attachment.specs().then((specs) =>
      this.consumers.add(
        specs.map((spec) => withInbox(this.contracts.addHandler(spec), this.database, this.options.defaults?.consumer)),
        attachment.patternRouting,
      ),
    ));
  }

  /** Connects and declares. No consumer starts yet. */
  start(): Promise<void> {
    this.isStarting = true;
    return this.closeOnError(() => this.connect());
  }

  /** `check` runs once the plan is complete, and may throw. */
  listen(check: () => void): Promise<void> {
    this.isListening = true;
    return this.closeOnError(async () => {
      await this.connect();
      check();
      await this.consume();
    });
  }

  /** Every module has booted. */
  bootstrap(): Promise<void> {
    this.isBootstrapped = true;
    return this.closeOnError(async () => {
      const handlers = await this.handlersPlanned;
      if (!this.attachment) await this.noteIdleHandlers();
      this.database?.startRelay();
      void this.services.delayer.relay.start();
      await this.startConsumers(this.consumers.queues.filter((queue) => !handlers?.includes(queue)));
      if (this.isListening) await this.consume();
      await this.consumers.replaceUnconsumed();
      this.noteWait();
    });
  }

  /** For queues that are added while the application runs. */
  async activate(queues: string[]): Promise<void> {
    if (this.drained) refuse('The application is closing, so it takes no new consumer.');
    await this.declareAdditions(this.consumers.needsOf(queues));
    if (!this.isBootstrapped) return this.noteWait();
    void this.services.delayer.relay.start();
    await this.startConsumers(queues);
  }

  /** Stops consuming and lets running handlers finish. The client still works. */
  drain(): Promise<void> {
    return (this.drained ??= (async () => {
      this.deadline = realNow() + this.drainTimeout;
      this.services.delayer.relay.stop();
      await this.consumers.drain(undefined, this.drainTimeout);
      // The user's pool may close with its module, long before the connection does.
      await this.database?.stopRelay();
    })());
  }

  close(): Promise<void> {
    return (this.closed ??= this.closeOnce());
  }

  private async closeOnce(): Promise<void> {
    const { connector, outbound, republisher, delayer, replier } = this.services;
    const timeLeft = (): number => Math.max(DEFAULTS.closeGrace, this.deadline - realNow());
    await this.drain();
    await republisher.finish(timeLeft());
    await Promise.all([outbound.close(timeLeft), replier.close()]);
    await Promise.all([
      this.consumers.close(),
      settlesWithin(DEFAULTS.closeGrace, Promise.all([delayer.close(), this.puller.close()])),
    ]);
    this.services.topology.detach();
    await connector.close();
  }

  /** An application that failed to start must not be kept alive by its connections. */
  private async closeOnError(step: () => Promise<void>): Promise<void> {
    try {
      await step();
    } catch (error) {
      await this.close();
      throw error;
    }
  }

  /**
   * Handlers with no transport are normal in a process that only publishes. Otherwise they are a mistake that nothing
   * else would reveal.
   */
  private async noteIdleHandlers(): Promise<void> {
    const { handlers } = await this.declared();
    if (handlers.length === 0) return;
    this.services.logger.log(
      `No rabbitTransport() is attached so far. These handlers run only once one is: ${handlers.join(', ')}`,
    );
  }

  /** A hybrid application starts in two calls, in either order, and consumers need both. */
  private awaitedStep(): string | undefined {
    if (this.drained || this.consumers.queues.length === 0) return undefined;
    if (!this.isBootstrapped) return 'Consumers start when every module has booted, after app.init() or app.listen().';
    if (this.attachment && !this.isListening)
      return 'Consumers start after app.startAllMicroservices(), or listen() on the microservice.';
    return undefined;
  }

  /** The other call usually follows at once, so it warns only after a while. */
  private noteWait(): void {
    if (!this.awaitedStep() || this.hasNotedWait) return;
    this.hasNotedWait = true;
    const warn = (): void => {
      const step = this.awaitedStep();
      if (step) this.services.logger.warn(`The handlers have not started yet. ${step}`);
    };
    setTimeout(warn, DEFAULTS.idleWarning).unref();
  }

  private planTopology(origin: string, { exchanges = [], queues = [], sends = [] }: Owned): void {
    const named = queues.map((queue) => {
      const {
        name = refuse(`${origin}: each of queues needs a name. A queue per instance belongs on a @QueueConsumer.`),
        ...rest
      } = optionsOf(queue);
      return { ...rest, name };
    });
    for (const contract of sends) this.contracts.addSent(origin, contract);
    const targets = sends.map(({ exchange }) => exchange).filter((exchange) => exchange !== '');
    this.services.topology.add([{ origin, exchanges: [...exchanges, ...targets], queues: named }]);
  }

  private async planDelays(): Promise<void> {
    const { delayer, topology, telemetry } = this.services;
    telemetry.load();
    const { delayedPublishes } = await this.declared();
    const needs = delayedPublishes.map(({ name, options, contract }): TopologyNeed => {
      if (contract) this.contracts.addSent(name, contract);
      const exchange = contract?.exchange ?? options.exchange ?? this.options.defaults?.publish?.exchange ?? '';
      const delays = typeof options.delay === 'function' ? [] : [toMilliseconds(options.delay, 'delay')];
      return {
        ...within(name, () => delayer.need(name, delays)),
        exchanges: exchange === '' ? [] : [exchange],
      };
    });
    topology.add(needs);
  }

  private async connect(): Promise<void> {
    await this.plan();
    await this.database?.prepare();
    await this.services.connector.start(this.startupWait);
    await this.declareAdditions();
  }

  /** Without a connection there is nothing to do: the next one declares the whole plan. */
  private async declareAdditions(needs?: readonly TopologyNeed[]): Promise<void> {
    const { connector, topology } = this.services;
    const { pair } = connector;
    await (pair && topology.update(needs))?.catch((error: unknown) => {
      if (pair?.isOpen) throw error;
    });
  }

  private async consume(): Promise<void> {
    if (!this.isListening || !this.isBootstrapped || !this.handlersPlanned) return this.noteWait();
    this.attachment!.buildHandlers();
    await (this.consuming ??= this.handlersPlanned.then((queues) => this.startConsumers(queues)));
  }

  private startConsumers(queues: string[]): Promise<void> {
    return this.consumers.start(queues, this.startupWait !== false);
  }
}
