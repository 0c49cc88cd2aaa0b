import type { Delivery } from '../port.js';
import type { Clock, Timer } from '../../util/clock.js';
import type { QueueSettings, QueueType, StreamStart } from './arguments.js';
import type { Binding } from './binding-index.js';
import { toDeadLetter, type DeathReason } from './deaths.js';
import type { Arguments } from './encoding.js';
import { ReadyList, type Entry } from './ready-list.js';
import type { QueuedMessage } from './queued-message.js';
import type { Traits } from './versions.js';

/** Where routing ends: a queue, or a caller that waits for a direct reply. */
export type Target = Pick<Queue, 'name' | 'isDeleted' | 'publish'>;

/** What a queue needs of its virtual host. */
export interface QueueHost {
  readonly clock: Clock;
  readonly traits: Traits;
  readonly isRunning: boolean;
  readonly routeWatchers: Set<() => void>;
  afterwards(task: () => void): void;
  setTimer(delay: number, operation: () => void): Timer;
  routesChanged(): void;
  routeDeadLetter(letter: QueuedMessage): Target[];
  deleteQueue(queue: Queue): void;
}

/** A subscription, or the holder of one message that `get` took. */
export interface Consumer {
  readonly queue: Queue;
  readonly tag: string;
  readonly isGet: boolean;
  /** A later consumer has a higher number. */
  readonly sequence: number;
  readonly noAck: boolean;
  readonly exclusive: boolean;
  readonly priority: number;
  /** Where it begins, in a stream. */
  readonly start?: StreamStart;
  /** How long it may hold a delivery. */
  readonly ackTimeout: number;
  /** 0 is no limit. */
  prefetch: number;
  unacked: number;
  /** Deliveries that the queue has requeued after an ack timeout, and that the consumer has not settled yet. */
  overdue: number;
  /** Whether it is in its queue's round-robin list. */
  inRotation: boolean;
  /** Its connection is closing. */
  isSilenced: boolean;
  deliver(entry: Entry): void;
  /** The queue is gone. */
  cancelled(): void;
}

/** Deliveries that one consumer settles or loses together, oldest first. */
export interface Batch {
  readonly consumer: Consumer;
  readonly entries: Entry[];
}

export interface Outcome {
  readonly action: 'ack' | 'discard' | 'requeue';
  /** Whether the delivery counts as a failed one. */
  readonly failed: boolean;
}

export interface QueueIdentity {
  readonly name: string;
  readonly durable: boolean;
  readonly autoDelete: boolean;
  /** The connection of an exclusive queue. */
  readonly owner: object | undefined;
  readonly arguments: Arguments;
}

/** Inserts behind every consumer of the same or a higher priority. */
function insertByPriority(consumers: Consumer[], consumer: Consumer): void {
  const index = consumers.findLastIndex(({ priority }) => priority >= consumer.priority) + 1;
  if (index === consumers.length) consumers.push(consumer);
  else consumers.splice(index, 0, consumer);
}

/** What the types of queue share. */
export abstract class Queue {
  abstract readonly type: QueueType;
  readonly name: string;
  readonly inboundBindings = new Set<Binding>();
  isDeleted = false;

  protected readonly ready = new ReadyList();
  protected readonly consumers = new Set<Consumer>();
  /** The consumers in round-robin order. The first gets the next message. */
  protected rotation: Consumer[] = [];
  /** With `x-single-active-consumer`, the only one that is served. */
  protected active: Consumer | undefined;

  private arrivals = 0;
  private hasRefused = false;
  private ttlTimer: Timer | undefined;
  private ttlDeadline = Infinity;
  private unusedTimer: Timer | undefined;

  constructor(
    protected readonly host: QueueHost,
    readonly identity: QueueIdentity,
    readonly settings: QueueSettings,
  ) {
    this.name = identity.name;
  }

  get messageCount(): number {
    return this.ready.length;
  }

  /** As `queue.declare` reports it. */
  abstract get consumerCount(): number;

  /** Returns false if the publish is to be nacked. `publisher` identifies a sender that waits for a confirm. */
  abstract publish(message: QueuedMessage, publisher: object | undefined): boolean;
  /** `started` runs once the consumer is accepted, before its first delivery. */
  abstract subscribe(consumer: Consumer, started: () => void): void;
  abstract unsubscribe(consumer: Consumer): void;
  abstract get(holder: Consumer): void;
  abstract settle(batch: Batch, outcome: Outcome): void;
  /** A channel has closed, with these consumers and what they held. */
  abstract release(batches: Batch[]): void;
  abstract toDelivery(entry: Entry, tag: number, isGet: boolean): Delivery;
  /** A client has declared the queue again, perhaps passively. */
  abstract redeclared(): void;
  /** Drops the expired messages, and sets a timer for the next one to expire. */
  protected abstract expire(): void;

  peek(): Delivery[] {
    return this.ready.toArray().map((entry) => this.toDelivery(entry, 0, false));
  }

  /** Delivers nothing more to a consumer that is about to be released. */
  silence(consumer: Consumer): void {
    consumer.isSilenced = true;
    this.leaveRotation(consumer);
  }

  purge(): number {
    const count = this.ready.length;
    this.ready.clear();
    this.madeRoom();
    return count;
  }

  /** The broker has stopped, and every channel is closed. */
  suspend(): void {
    this.ttlTimer?.cancel();
    this.ttlDeadline = Infinity;
    this.unusedTimer?.cancel();
  }

  /** The queue is new, or the broker has started again. */
  resume(): void {
    this.expire();
    this.renewLease();
  }

  destroy(): void {
    this.isDeleted = true;
    this.suspend();
    this.ready.clear();
    for (const consumer of this.consumers) consumer.cancelled();
    this.consumers.clear();
  }

  protected newEntry(message: QueuedMessage, priority: number, bytes: number): Entry {
    const ttl = Math.min(message.ttl, this.settings.messageTtl);
    const expiresAt = ttl === Infinity ? ttl : this.host.clock.now() + ttl;
    const { failures } = message;
    return { message, sequence: this.arrivals++, priority, bytes, expiresAt, returns: 0, failures, heapIndex: -1 };
  }

  protected hasExpired(entry: Entry | undefined): boolean {
    return entry !== undefined && entry.expiresAt !== Infinity && entry.expiresAt <= this.host.clock.now();
  }

  protected expireAt(deadline: number): void {
    if (deadline >= this.ttlDeadline || !this.host.isRunning) return;
    this.ttlTimer?.cancel();
    this.ttlDeadline = deadline;
    this.ttlTimer = this.host.setTimer(deadline - this.host.clock.now(), () => {
      this.ttlDeadline = Infinity;
      this.expire();
    });
  }

  /** Restarts the `x-expires` timer. */
  protected renewLease(): void {
    if (this.settings.expires === Infinity || !this.host.isRunning) return;
    this.unusedTimer?.cancel();
    this.unusedTimer = this.host.setTimer(this.settings.expires, () => {
      if (this.consumerCount === 0) this.host.deleteQueue(this);
    });
  }

  protected exceedsLimit(length: number, bytes: number): boolean {
    return length > this.settings.maxLength || bytes > this.settings.maxBytes;
  }

  protected dropHeadToLimit(): boolean {
    const { ready } = this;
    if (!this.exceedsLimit(ready.length, ready.bytes)) return false;
    while (this.exceedsLimit(ready.length, ready.bytes)) this.deadLetter(ready.take()!, 'maxlen');
    return true;
  }

  protected discard(entry: Entry, failed: boolean): void {
    if (failed) entry.failures++;
    this.deadLetter(entry, 'rejected');
  }

  protected refuse(): false {
    this.hasRefused = true;
    return false;
  }

  /** Signals that the queue may have room again, so that dead letters which it refused can be retried. */
  protected madeRoom(): void {
    if (!this.hasRefused) return;
    this.hasRefused = false;
    this.host.routesChanged();
  }

  protected deadLetter({ message, failures }: Entry, reason: DeathReason): void {
    const route = this.settings.deadLetter;
    if (!route) return;
    const death = { queue: this.name, reason, failures, time: this.host.clock.now() };
    this.sendDeadLetter(toDeadLetter(message, death, route, this.host.traits));
  }

  /** Dead-letters at most once: the queue does not wait for the target to confirm. */
  protected sendDeadLetter(letter: QueuedMessage): void {
    this.host.afterwards(() => {
      for (const target of this.host.routeDeadLetter(letter)) target.publish(letter, undefined);
    });
  }

  protected joinRotation(consumer: Consumer): void {
    if (consumer.inRotation || consumer.isSilenced) return;
    consumer.inRotation = true;
    insertByPriority(this.rotation, consumer);
  }

  protected leaveRotation(consumer: Consumer): void {
    if (!consumer.inRotation) return;
    consumer.inRotation = false;
    if (this.rotation[0] === consumer) this.rotation.shift();
    else this.rotation.splice(this.rotation.indexOf(consumer), 1);
  }

  protected hand(consumer: Consumer, entry: Entry): void {
    if (!consumer.noAck) consumer.unacked++;
    consumer.deliver(entry);
  }
}
