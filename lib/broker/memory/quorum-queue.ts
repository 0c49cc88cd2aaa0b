import type { Delivery } from '../port.js';
import { DeadLetterForwarder } from './dead-letter-forwarder.js';
import { Queue, type Batch, type Consumer, type Outcome } from './queue.js';
import type { Entry } from './ready-list.js';
import { refusal, resource } from './refusals.js';
import { toDelivery, type QueuedMessage } from './queued-message.js';
import { byAge, byTag } from './unacked.js';

const DEFAULT_PRIORITY = 4;
const HIGHEST_PRIORITY = 31;
/** Requeued messages are delivered before those of any priority, in the order in which they were requeued. */
const RETURNS = HIGHEST_PRIORITY + 1;
const LARGEST_PREFETCH = 2000;
/** A full queue takes messages again once it is down to this share of its limit. */
const LOW_WATER = 0.8;

const creditOf = ({ prefetch, unacked }: Consumer): number => (prefetch || LARGEST_PREFETCH) - unacked;
const isInTime = ({ overdue }: Consumer): boolean => overdue === 0;
const byClaim = (a: Consumer, b: Consumer): number =>
  b.priority - a.priority || creditOf(b) - creditOf(a) || a.sequence - b.sequence;

export class QuorumQueue extends Queue {
  readonly type = 'quorum';
  private readonly traits = this.host.traits.quorum;
  private readonly rejectsPublishes = this.settings.overflow === 'reject-publish';
  private readonly forwarder: DeadLetterForwarder | undefined =
    this.settings.atLeastOnce && this.rejectsPublishes
      ? new DeadLetterForwarder(
          this.host,
          this,
          (letter) => this.bytesOf(letter),
          () => this.applyLimits(),
        )
      : undefined;

  /** Consumers that wait to become the single active one. */
  private waiting: Consumer[] = [];
  private outranked: Consumer | undefined;
  /** Cancelled consumers, and callers of `get`, that still hold messages. */
  private readonly holders = new Set<Consumer>();
  /** Only the publishers that the queue knew when it overflowed are told to stop. */
  private readonly publisherNumbers = new WeakMap<object, number>();
  private publishersSeen = 0;
  private publishersStopped = 0;
  /** The messages that the current operation has dead-lettered. They are sent when it ends. */
  private readonly dying: QueuedMessage[] = [];

  get consumerCount(): number {
    return this.consumers.size - this.waiting.length + this.holders.size;
  }

  publish(message: QueuedMessage, publisher: object | undefined): boolean {
    if (publisher && this.isStopped(publisher)) return this.refuse();
    const priority = this.traits.hasPriorities ? message.properties.priority : undefined;
    const entry = this.newEntry(
      message,
      Math.min(priority ?? DEFAULT_PRIORITY, HIGHEST_PRIORITY),
      this.bytesOf(message),
    );
    // A TTL of 0 lasts long enough to reach a consumer that is ready, or else to overflow the queue.
    const consumer = this.rotation[0];
    if (this.ready.length === 0 && consumer) this.handInTurn(consumer, entry);
    else {
      this.ready.append(entry);
      this.applyLimits();
    }
    this.checkOut();
    return true;
  }

  subscribe(consumer: Consumer, started: () => void): void {
    this.consumers.add(consumer);
    if (!this.settings.singleActiveConsumer) this.joinRotation(consumer);
    else this.wait(consumer);
    started();
    this.checkOut();
  }

  unsubscribe(consumer: Consumer): void {
    this.remove(consumer);
    if (consumer.unacked > 0) this.holders.add(consumer);
    this.checkOut();
  }

  get(holder: Consumer): void {
    if (this.settings.singleActiveConsumer) {
      const queue = resource('queue', this.name);
      throw refusal(
        'resourceLocked',
        `cannot obtain access to locked ${queue}. basic.get operations are not supported by ${this.traits.spelling} queues with single active consumer`,
      );
    }
    this.renewLease();
    this.dropExpired();
    const entry = this.ready.take();
    if (entry) this.hand(holder, entry);
    if (holder.unacked > 0) this.holders.add(holder);
    this.checkOut();
  }

  settle({ consumer, entries }: Batch, { action, failed }: Outcome): void {
    consumer.unacked -= entries.length;
    if (action === 'discard') for (const entry of entries) this.discard(entry, failed);
    else if (action === 'requeue') {
      const toBack = this.settings.deliveryLimit === undefined;
      for (const entry of entries) {
        const isKept = this.takeBack(entry, failed, toBack);
        if (!isKept && this.traits.leaksCredit && consumer.prefetch > 0) consumer.prefetch++;
      }
    }
    if (consumer.unacked === 0 && this.holders.delete(consumer)) this.renewLease();
    if (this.isServed(consumer)) this.joinRotation(consumer);
    this.checkOut();
  }

  /** Requeues deliveries whose ack timed out. Their consumer gets no more messages until it has settled them. */
  timeOut({ consumer, entries }: Batch): void {
    consumer.overdue += entries.length;
    this.leaveRotation(consumer);
    if (this.active === consumer) {
      this.active = undefined;
      this.wait(consumer);
    }
    this.settle({ consumer, entries }, { action: 'requeue', failed: false });
  }

  settleOverdue(consumer: Consumer): void {
    consumer.overdue--;
    if (this.isServed(consumer)) this.joinRotation(consumer);
    this.checkOut();
  }

  release(batches: Batch[]): void {
    for (const { consumer, entries } of batches.sort(this.traits.ordersConsumersByAge ? byAge : byTag)) {
      this.remove(consumer);
      this.holders.delete(consumer);
      for (const entry of entries) this.takeBack(entry, true, false);
    }
    this.checkOut();
  }

  toDelivery({ message, returns, failures }: Entry, tag: number, isGet: boolean): Delivery {
    const delivery = toDelivery(message, tag, returns + failures > 0);
    const { headers } = delivery.properties;
    const { tellsFailuresFromReturns } = this.host.traits;
    if (tellsFailuresFromReturns && delivery.redelivered) headers['x-acquired-count'] = returns || failures;
    if (failures > 0 || (isGet && !tellsFailuresFromReturns)) headers['x-delivery-count'] = failures;
    return delivery;
  }

  redeclared(): void {
    // Unlike on a classic queue, this does not restart the `x-expires` timer.
  }

  override purge(): number {
    const count = super.purge() + (this.traits.purgesHeldDeadLetters ? (this.forwarder?.purge() ?? 0) : 0);
    this.applyLimits();
    return count;
  }

  override suspend(): void {
    super.suspend();
    this.forwarder?.suspend();
  }

  override resume(): void {
    this.forwarder?.resume();
    super.resume();
  }

  override destroy(): void {
    super.destroy();
    this.forwarder?.purge();
  }

  protected expire(): void {
    this.dropExpired();
    this.checkOut();
  }

  protected override sendDeadLetter(letter: QueuedMessage): void {
    if (this.forwarder) this.forwarder.add(letter);
    else if (this.traits.reversesOverflow && letter.deaths[0]!.reason === 'maxlen') this.dying.unshift(letter);
    else this.dying.push(letter);
  }

  private bytesOf(message: QueuedMessage): number {
    return message.content.length + (this.traits.countsPropertyBytes ? message.propertyBytes : 0);
  }

  private takeBack(entry: Entry, failed: boolean, toBack: boolean): boolean {
    entry.returns++;
    if (failed || !this.host.traits.tellsFailuresFromReturns) entry.failures++;
    const limit = this.settings.deliveryLimit ?? Infinity;
    // A negative limit means none, in the versions that have a default to switch off.
    const isLimited = limit >= 0 || this.traits.defaultDeliveryLimit === undefined;
    const isKept = !isLimited || entry.failures <= limit;
    if (isKept) this.ready.append(entry, toBack ? entry.priority : RETURNS);
    else this.deadLetter(entry, 'delivery_limit');
    return isKept;
  }

  /** Runs after every change: expires, delivers, and applies the length limits. */
  private checkOut(): void {
    const { ready } = this;
    if (this.settings.singleActiveConsumer) this.chooseActive();
    while (ready.length > 0) {
      const consumer = this.rotation[0];
      if (this.hasExpired(ready.front?.first)) this.dropExpired();
      else if (consumer) this.handInTurn(consumer, ready.take()!);
      else break;
    }
    this.applyLimits();
    if (this.dying.length > 0) for (const letter of this.dying.splice(0)) super.sendDeadLetter(letter);
    for (const level of ready.levels) {
      const head = level.first;
      if (this.hasExpired(head)) return this.expire();
      if (head) this.expireAt(head.expiresAt);
      if (head && !this.traits.hasPriorities) break;
    }
  }

  private dropExpired(): void {
    for (const level of this.ready.levels) {
      while (this.hasExpired(level.first)) this.deadLetter(this.ready.take(level)!, 'expired');
      if (level.first && !this.traits.hasPriorities) return;
    }
  }

  private handInTurn(consumer: Consumer, entry: Entry): void {
    this.leaveRotation(consumer);
    this.hand(consumer, entry);
    if (creditOf(consumer) > 0) this.joinRotation(consumer);
  }

  private isStopped(publisher: object): boolean {
    const { maxLength, maxBytes } = this.settings;
    if (!this.rejectsPublishes || (maxLength === Infinity && maxBytes === Infinity)) return false;
    let number = this.publisherNumbers.get(publisher);
    if (number === undefined) {
      number = ++this.publishersSeen;
      this.publisherNumbers.set(publisher, number);
      this.applyLimits();
    }
    return number <= this.publishersStopped;
  }

  private applyLimits(): void {
    if (!this.rejectsPublishes) return void this.dropHeadToLimit();
    const length = this.ready.length + (this.forwarder?.length ?? 0);
    const bytes = this.ready.bytes + (this.forwarder?.bytes ?? 0);
    if (this.exceedsLimit(length, bytes)) this.publishersStopped = this.publishersSeen;
    else if (length <= this.settings.maxLength * LOW_WATER && bytes <= this.settings.maxBytes * LOW_WATER) {
      this.publishersStopped = 0;
      this.madeRoom();
    }
  }

  private remove(consumer: Consumer): void {
    this.consumers.delete(consumer);
    this.leaveRotation(consumer);
    this.waiting = this.waiting.filter((other) => other !== consumer);
    if (this.active === consumer) this.active = undefined;
    this.renewLease();
  }

  private isServed(consumer: Consumer): boolean {
    if (!isInTime(consumer)) return false;
    return this.settings.singleActiveConsumer ? consumer === this.active : this.consumers.has(consumer);
  }

  private wait(consumer: Consumer): void {
    this.waiting.push(consumer);
    if (this.traits.preemptsActiveConsumer) this.waiting.sort(byClaim);
  }

  /**
   * When a consumer of higher priority is waiting, the active one gets no more messages. It is replaced once it has
   * settled its deliveries.
   */
  private chooseActive(): void {
    const { active, waiting } = this;
    if (active) {
      const rival = waiting.find(isInTime);
      if (this.traits.preemptsActiveConsumer && rival && rival.priority > active.priority) this.outranked = active;
      if (this.outranked !== active) return;
      this.leaveRotation(active);
      if (active.unacked > 0) return;
      this.wait(active);
    }
    this.outranked = undefined;
    this.active = waiting.find(isInTime);
    if (!this.active) return;
    waiting.splice(waiting.indexOf(this.active), 1);
    this.joinRotation(this.active);
  }
}
