import { DIRECT_REPLY_TO } from '../port.js';
import type { Clock, Timer } from '../../util/clock.js';
import type { Binding } from './binding-index.js';
import { wouldCycle } from './deaths.js';
import { Exchange } from './exchange.js';
import { Fifo } from '../../util/fifo.js';
import type { Queue, QueueHost, Target } from './queue.js';
import type { QueuedMessage } from './queued-message.js';
import type { Traits } from './versions.js';
import type { Wire } from './wire.js';

const BUILT_IN_EXCHANGES = {
  '': 'direct',
  'amq.direct': 'direct',
  'amq.fanout': 'fanout',
  'amq.topic': 'topic',
  'amq.headers': 'headers',
  'amq.match': 'headers',
};
/** On 3.10 a dead-letter cycle can go on for ever. This limit keeps it from blocking the event loop. */
const HOPS_PER_TURN = 100;
const REPLY_ADDRESS_PREFIX = `${DIRECT_REPLY_TO}.`;

/** The exchanges and queues, and the routes between them. */
export class VirtualHost implements QueueHost {
  readonly exchanges = new Map<string, Exchange>();
  readonly queues = new Map<string, Queue>();
  /** The consumers of direct replies, by their address. */
  readonly callers = new Map<string, (reply: QueuedMessage) => void>();
  /** Each is called once, when a message that no queue accepted might now be accepted. */
  readonly routeWatchers = new Set<() => void>();
  /** Connections whose exchanges are only guesses, which another connection's declaration replaces. */
  readonly guessers = new WeakSet<object>();
  isRunning = true;
  consumersMade = 0;
  private willContinue = false;
  private readonly followUps = new Fifo<() => void>();

  constructor(
    readonly clock: Clock,
    readonly traits: Traits,
    private readonly wire: Wire,
    /** RabbitMQ's `consumer_timeout`. */
    readonly ackTimeout: number,
  ) {
    for (const [name, type] of Object.entries(BUILT_IN_EXCHANGES)) {
      const flags = { durable: true, autoDelete: false, internal: false };
      this.exchanges.set(name, new Exchange({ name, type, ...flags, arguments: new Map() }));
    }
  }

  /**
   * Defers work on another queue until the current operation ends, so that no queue is re-entered in the middle of one.
   */
  afterwards(task: () => void): void {
    this.followUps.push(task);
  }

  /** Runs the deferred work. It is called at the end of each operation. */
  runFollowUps(): void {
    for (let hops = 0; this.followUps.length > 0; hops++) {
      if (hops === HOPS_PER_TURN) return this.continueLater();
      for (let left = this.followUps.length; left > 0; left--) this.followUps.shift()!();
    }
  }

  setTimer(delay: number, operation: () => void): Timer {
    return this.clock.setTimer(delay, () => {
      operation();
      this.runFollowUps();
    });
  }

  routesChanged(): void {
    for (const watcher of this.routeWatchers) watcher();
    this.routeWatchers.clear();
  }

  route(exchange: Exchange, message: QueuedMessage): Target[] {
    const targets: Target[] = [];
    if (exchange.name === '') {
      for (const key of message.routingKeys) {
        const target = this.queues.get(key) ?? this.replyTarget(key, message);
        if (target) targets.push(target);
      }
    } else this.follow(exchange, message, targets);
    return targets.length > 1 ? [...new Set(targets)] : targets;
  }

  routeDeadLetter(letter: QueuedMessage): Target[] {
    const exchange = this.exchanges.get(letter.exchange);
    return exchange ? this.route(exchange, letter).filter(({ name }) => !wouldCycle(letter, name)) : [];
  }

  deleteQueue(queue: Queue): void {
    for (const binding of queue.inboundBindings) this.unbind(binding);
    this.queues.delete(queue.name);
    queue.destroy();
    this.routesChanged();
  }

  deleteExchange(exchange: Exchange): void {
    for (const binding of exchange.bindings.values()) this.detach(exchange, binding);
    for (const binding of exchange.inboundBindings) this.unbind(binding);
    this.exchanges.delete(exchange.name);
  }

  bind(binding: Binding): void {
    const source = this.sourceOf(binding);
    if (!source.bindings.has(binding.id)) {
      source.add(binding);
      this.destinationOf(binding).inboundBindings.add(binding);
    }
    this.routesChanged();
  }

  unbind(binding: Binding): void {
    const source = this.sourceOf(binding);
    this.detach(source, binding);
    if (source.identity.autoDelete && source.bindings.size === 0) this.deleteExchange(source);
    this.routesChanged();
  }

  sourceOf({ source }: Binding): Exchange {
    return this.exchanges.get(source)!;
  }

  destinationOf({ destination, destinationType }: Binding): Exchange | Queue {
    return (destinationType === 'queue' ? this.queues : this.exchanges).get(destination)!;
  }

  /** Keeps what RabbitMQ has on disk. Every connection is closed by now. */
  forgetTransient(): void {
    for (const queue of this.queues.values()) {
      if (queue.identity.durable) queue.suspend();
      else this.deleteQueue(queue);
    }
    if (this.traits.keepsTransientExchanges) return;
    for (const exchange of this.exchanges.values()) if (!exchange.identity.durable) this.deleteExchange(exchange);
  }

  private detach(source: Exchange, binding: Binding): void {
    source.remove(binding);
    this.destinationOf(binding).inboundBindings.delete(binding);
  }

  private continueLater(): void {
    if (this.willContinue) return;
    this.willContinue = true;
    this.wire.toClient(() => {
      this.willContinue = false;
      if (this.isRunning) this.runFollowUps();
    });
  }

  private follow(start: Exchange, message: QueuedMessage, targets: Target[]): void {
    const reached = [start];
    const reach = (exchange: Exchange | undefined): void => {
      if (exchange && !reached.includes(exchange)) reached.push(exchange);
    };
    for (const exchange of reached) {
      const matched: Binding[] = [];
      exchange.index.match(message, matched);
      if (matched.length === 0 && exchange.alternate !== undefined) reach(this.exchanges.get(exchange.alternate));
      for (const binding of matched) {
        const destination = this.destinationOf(binding);
        if (destination instanceof Exchange) reach(destination);
        else targets.push(destination);
      }
    }
  }

  private replyTarget(name: string, message: QueuedMessage): Target | undefined {
    if (!name.startsWith(REPLY_ADDRESS_PREFIX)) return undefined;
    const publish = (): true => (this.callers.get(name)?.(message), true);
    if (this.traits.repliesAreRouted) return { name, isDeleted: false, publish };
    publish();
    return undefined;
  }
}
