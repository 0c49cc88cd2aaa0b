import type { Activity, Broker, BrokerConnection, ConnectionEvents, ConnectRequest } from '../broker/port.js';
import {
  checkUse,
  isContract,
  type Contract,
  type EventContract,
  type InputOf,
  type PayloadOf,
  type ReplyInputOf,
  type RpcContract,
} from '../contracts/contract.js';
import { draftOf } from '../contracts/draft.js';
import type { Yielding } from '../runtime/contract-options.js';
import {
  aFunction,
  aName,
  anInteger,
  anything,
  aPositiveDuration,
  aShortString,
  oneOf,
  options,
  refuse,
} from '../util/checks.js';
import type { Clock } from '../util/clock.js';
import { Codecs, type Codec } from '../message/codecs.js';
import { Composer, type PublishOptions } from '../message/compose.js';
import { DEFAULT_LIMITS } from '../util/limits.js';
import { toMilliseconds, type Duration } from '../util/duration.js';
import { quote, TopologyError } from '../util/errors.js';
import { hideFields } from '../util/hidden-fields.js';
import { TEST_KIT } from '../util/tuning/test-kit.js';
import { isDelayQueue, logicalQueueOf } from '../message/stored-format.js';
import { MemoryServer } from '../broker/memory/memory-server.js';
import { MEMORY_USER } from '../broker/memory/server-channel.js';
import { History, toBrokerMessage, type BrokerMessage, type PublishedFilter } from './history.js';
import { Listeners } from './listeners.js';
import { publishFromOutside } from './outside-producer.js';
import { QuietWatch } from './quiet.js';
import { StandIns } from './stand-in.js';

/** The options of `new MemoryBroker`. */
export interface MemoryBrokerOptions {
  /** The RabbitMQ that it behaves as; `4.3` by default. */
  version?: '3.10' | '4.0' | '4.3';
  /** How long a delivery may stay unsettled, as RabbitMQ's `consumer_timeout`; 30 minutes by default. */
  ackTimeout?: Duration;
  /** How long `idle` and `advance` wait for work to end; 4 s by default, inside a test runner's own 5 s. */
  idleTimeout?: Duration;
  /** How many messages `published` keeps; the latest 100,000 by default. */
  history?: number;
  /** For the payloads of `publish`, `published` and `messages`. */
  codecs?: readonly Codec[];
}

const checkOptions = options<MemoryBrokerOptions>({
  version: oneOf('3.10', '4.0', '4.3'),
  ackTimeout: aPositiveDuration,
  idleTimeout: aPositiveDuration,
  history: anInteger(0),
  codecs: anything,
});
const checkFilter = options<PublishedFilter>({ exchange: aShortString, routingKey: aShortString });
const checkRouteOptions = options({ exchange: aShortString });
const checkWaitOptions = options({ timeout: anything });

type OutsideOptions = Omit<PublishOptions, 'delay' | 'deliverAt' | 'signal'>;

/** A test must be able to send what an application would refuse. */
const OUTSIDE_LIMITS = { ...DEFAULT_LIMITS, bodySize: Infinity, headerSize: Infinity };

const UNROUTABLE_ADVICE = {
  event: "In a test, use broker.listen(key, { exchange }) to stand in for another service's queue.",
  request: "In a test, use broker.reply(key, answer, { exchange }) to stand in for another service's handler.",
};

/** RabbitMQ inside the process, with a clock that jumps and faults on demand. Applications run on it unchanged. */
export class MemoryBroker implements Broker {
  /** Its time, which `advance` moves. */
  readonly clock: Clock;
  /** For the library. */
  readonly addresses = ['memory://'];
  /** For the library. */
  readonly virtualHosts = ['/'];
  /** The login that a `userId` must match. */
  readonly user = MEMORY_USER;
  /** For the library. */
  readonly unroutableAdvice = UNROUTABLE_ADVICE;
  private readonly server: MemoryServer;
  private readonly quiet: QuietWatch;
  private readonly history: History;
  private readonly codecs: Codecs;
  private readonly customCodecs?: readonly Codec[];
  private readonly composer: Composer;
  private readonly idleTimeout: Duration;
  /** The ids of the test's own messages, while they are on their way. */
  private readonly fromOutside = new Set<string | undefined>();
  private readonly standIns: StandIns;
  private readonly listeners: Listeners;

  constructor(given: MemoryBrokerOptions = {}) {
    checkOptions(given, '');
    this.history = new History(given.history ?? TEST_KIT.history);
    this.server = new MemoryServer({
      version: given.version,
      ackTimeout: given.ackTimeout === undefined ? undefined : toMilliseconds(given.ackTimeout, 'ackTimeout'),
      onPublish: (message) => {
        if (this.fromOutside.size === 0 || !this.fromOutside.delete(message.properties.messageId))
          this.history.record(message);
      },
    });
    this.clock = this.server.clock;
    this.quiet = new QuietWatch(this.server);
    this.customCodecs = given.codecs;
    this.codecs = new Codecs(given.codecs, OUTSIDE_LIMITS);
    this.composer = new Composer({
      clock: this.clock,
      codecs: this.codecs,
      limits: OUTSIDE_LIMITS,
      isOutsider: true,
    });
    this.idleTimeout = given.idleTimeout ?? TEST_KIT.idleTimeout;
    this.standIns = new StandIns({
      clock: this.clock,
      addresses: this.addresses,
      virtualHosts: this.virtualHosts,
      user: this.user,
      // A stand-in knows only its exchange's name, and may come before the application that knows the rest.
      connect: (request, events) => this.server.connect(request, events, true),
      watch: (probe) => this.quiet.add(probe),
    });
    this.listeners = new Listeners(this.server);
    hideFields(this, 'clock', 'addresses', 'virtualHosts', 'user');
  }

  /** Publishes by a contract, as an outside producer would. To send what breaks it, give the routing key instead. */
  publish<C extends EventContract>(
    contract: C,
    payload: InputOf<C>,
    options?: Omit<OutsideOptions, 'exchange'>,
  ): Promise<void>;
  /** Publishes as an outside producer would, and resolves at the confirm. It does not show in `published`. */
  publish(routingKey: string, payload: unknown, options?: OutsideOptions): Promise<void>;
  async publish(to: string | EventContract, payload: unknown, given?: OutsideOptions): Promise<void> {
    const draft = draftOf('event', to, payload, given, this.codecs);
    const chosen = this.composer.options('event', draft.routingKey, draft.options);
    const message = this.composer.encode('event', draft.routingKey, payload, chosen);
    if (draft.check) await draft.check(message);
    if (message.delay > 0)
      refuse('An outside producer has no delays. Publish with RabbitClient, or advance the clock first.');
    this.fromOutside.add(message.properties.messageId);
    await publishFromOutside(this.server, message).finally(() => this.fromOutside.delete(message.properties.messageId));
  }

  /** Answers a contract's requests in place of its service, as an `@RpcHandler` would. Resolves to a function that stops it. */
  reply<C extends RpcContract>(
    contract: C,
    answer: (payload: PayloadOf<C>, message: BrokerMessage<InputOf<C>>) => Yielding<ReplyInputOf<C>>,
  ): Promise<() => Promise<void>>;
  /** Answers the requests for a key in place of its service. A later `reply` for the same key takes over. */
  reply<T = unknown>(
    routingKey: string,
    answer: (payload: T, message: BrokerMessage<T>) => unknown,
    options?: { exchange?: string },
  ): Promise<() => Promise<void>>;
  async reply(
    to: string | RpcContract,
    answer: (payload: never, message: BrokerMessage<never>) => unknown,
    given: { exchange?: string } = {},
  ): Promise<() => Promise<void>> {
    const contract = isContract(to) ? to : undefined;
    if (contract) checkUse(contract, 'rpc', given);
    else aName(to, 'The routing key');
    aFunction(answer, 'The answer');
    checkRouteOptions(given, '');
    const { exchange = '', routingKey } = isContract(to) ? to : { ...given, routingKey: to };
    return this.standIns.add({
      exchange,
      routingKey,
      contract,
      codecs: this.customCodecs,
      answer: (payload, request) => answer(payload as never, toBrokerMessage(request, this.codecs)),
    });
  }

  /** Stands in for another service's queue on a contract's route. Resolves to a function that stops it. */
  listen(contract: EventContract): Promise<() => Promise<void>>;
  /** Stands in for another service's queue, so that a publish is routed. With an `exchange`, the key may be a pattern. */
  listen(routingKey: string, options?: { exchange?: string }): Promise<() => Promise<void>>;
  async listen(to: string | EventContract, given: { exchange?: string } = {}): Promise<() => Promise<void>> {
    if (isContract(to)) checkUse(to, 'event', given);
    checkRouteOptions(given, '');
    const { exchange = '', routingKey } = isContract(to) ? to : { ...given, routingKey: to };
    (exchange === '' ? aName : aShortString)(routingKey, 'The routing key');
    return this.listeners.add(exchange, routingKey);
  }

  /** Resolves when no delivery, handler, publish or call is under way. After `timeout` it rejects, naming what is busy. */
  async idle(options: { timeout?: Duration } = {}): Promise<void> {
    await this.quiet.idle(this.timeoutIn(options));
  }

  /** Jumps the clock, firing each TTL, retry, delay and deadline in order, and letting handlers finish between them. */
  async advance(duration: Duration, options: { timeout?: Duration } = {}): Promise<void> {
    const { clock } = this.server;
    const stalled = new Set<unknown>();
    const limit = this.timeoutIn(options);
    // Only jumps count against the duration. The real time that passes between them comes on top.
    for (let left = toMilliseconds(duration, 'The duration'); ;) {
      await this.quiet.beforeJump(limit, stalled);
      const gap = Math.max(0, (clock.nextDeadline() ?? Infinity) - clock.now());
      if (left === 0 && gap > 0) return;
      clock.jump(Math.min(gap, left));
      left -= Math.min(gap, left);
    }
  }

  /** What applications published on a contract's route, oldest first, as it travelled. */
  published<C extends Contract>(contract: C): BrokerMessage<InputOf<C>>[];
  /** What applications published and the broker took, oldest first. A delayed message shows when it is due; retries and replies do not show. */
  published<T = unknown>(filter?: PublishedFilter | ((message: BrokerMessage<T>) => boolean)): BrokerMessage<T>[];
  published<T>(filter: Contract | PublishedFilter | ((message: BrokerMessage<T>) => boolean) = {}): BrokerMessage<T>[] {
    if (typeof filter === 'function') return this.published<T>().filter(filter);
    if (isContract(filter)) return this.published<T>({ exchange: filter.exchange, routingKey: filter.routingKey });
    checkFilter(filter, 'filter');
    return this.history
      .list()
      .filter(
        ({ exchange, routingKey }) =>
          exchange === (filter.exchange ?? exchange) && routingKey === (filter.routingKey ?? routingKey),
      )
      .map((message) => toBrokerMessage<T>(message, this.codecs));
  }

  /** Forgets what `published` would return. */
  clearPublished(): void {
    this.history.clear();
  }

  /** What waits in a queue, in delivery order, or partition by partition. Throws if there is no such queue, so that a misspelt name fails the test. */
  messages<T = unknown>(queue: string): BrokerMessage<T>[] {
    this.requireQueue(queue);
    const partitions = this.queues().filter((name) => name !== queue && logicalQueueOf(name) === queue);
    return [...partitions, queue]
      .flatMap((name) => this.server.peek(name) ?? [])
      .map((message) => toBrokerMessage<T>(message, this.codecs, queue));
  }

  /** The names of its queues. */
  queues(): string[] {
    return this.server.queueNames();
  }

  /** Stops and starts. Only durable exchanges and queues and persistent messages remain. */
  restart(): void {
    this.stop();
    this.start();
  }

  /** Closes every connection and refuses new ones. */
  stop(): void {
    this.server.stop();
  }

  /** Undoes `stop`. */
  start(): void {
    this.server.start();
  }

  /** Cuts every connection, as a network failure would. */
  dropConnections(): void {
    this.server.dropConnections();
  }

  /** Raises a memory alarm: publishes wait until `unblock`. */
  block(): void {
    this.server.block();
  }

  /** Clears the alarm. */
  unblock(): void {
    this.server.unblock();
  }

  /** Deletes a queue with its messages, as an operator would. Throws if there is no such queue. */
  deleteQueue(name: string): void {
    this.requireQueue(name);
    this.server.deleteQueue(name);
  }

  /** For the library. */
  connect(request: ConnectRequest, events: ConnectionEvents): Promise<BrokerConnection> {
    return this.server.connect(request, events);
  }

  /** For the library. */
  watch(probe: () => Activity[], lookAround?: () => void): () => void {
    const unwatch = this.quiet.add(probe, lookAround);
    this.standIns.countApplication(1);
    return () => {
      if (unwatch()) this.standIns.countApplication(-1);
    };
  }

  private timeoutIn(given: { timeout?: Duration }): number {
    checkWaitOptions(given, '');
    return toMilliseconds(given.timeout ?? this.idleTimeout, 'timeout');
  }

  private requireQueue(queue: string): void {
    const names = this.queues();
    if (names.includes(queue)) return;
    const known = names.filter((name) => !isDelayQueue(name) && logicalQueueOf(name) === name);
    throw new TopologyError(
      `The memory broker has no queue ${quote(queue)}. It has ${known.map(quote).join(', ') || 'none'}.`,
    );
  }
}
