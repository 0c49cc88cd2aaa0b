import type { Delivery } from '../port.js';
import { PERSISTENT } from '../../message/message.js';
import { Queue, type Batch, type Consumer, type Outcome } from './queue.js';
import type { Entry } from './ready-list.js';
import { refusal, resource } from './refusals.js';
import { toDelivery, type QueuedMessage } from './queued-message.js';

const hasCredit = ({ prefetch, unacked }: Consumer): boolean => prefetch === 0 || unacked < prefetch;

export class ClassicQueue extends Queue {
  readonly type = 'classic';

  get consumerCount(): number {
    return this.consumers.size;
  }

  publish(message: QueuedMessage): boolean {
    if (this.isDeleted) return false;
    const { ready, settings } = this;
    const bytes = message.content.length;
    const entry = this.newEntry(message, Math.min(message.properties.priority ?? 0, settings.maxPriority), bytes);
    if (settings.overflow !== 'drop-head' && this.exceedsLimit(ready.length + 1, ready.bytes + bytes)) {
      if (settings.overflow === 'reject-publish-dlx') this.deadLetter(entry, 'maxlen');
      return this.refuse();
    }

    const consumer = this.nextConsumer();
    if (consumer) this.hand(consumer, entry);
    else if (settings.messageTtl > 0 || settings.deadLetter) {
      if (entry.failures > 0) entry.returns = 1;
      ready.append(entry);
      // RabbitMQ does not notice a message that reaches the head by its priority.
      if (this.trim() || ready.length === 1) this.expire();
    }
    return true;
  }

  subscribe(consumer: Consumer, started: () => void): void {
    const [first] = this.consumers;
    const { singleActiveConsumer } = this.settings;
    if (first?.exclusive || (consumer.exclusive && (first || singleActiveConsumer))) {
      throw refusal('accessRefused', `${resource('queue', this.name)} in exclusive use`);
    }
    this.consumers.add(consumer);
    this.joinRotation(consumer);
    if (singleActiveConsumer) this.active ??= consumer;
    started();
    this.dispatch();
  }

  unsubscribe(consumer: Consumer): void {
    this.remove([consumer]);
    if (!this.isDeleted && this.host.traits.cancelRunsQueue) this.requeue([], false);
  }

  get(holder: Consumer): void {
    this.renewLease();
    if (this.ready.length > 0) this.hand(holder, this.fetch());
  }

  settle({ consumer, entries }: Batch, { action, failed }: Outcome): void {
    consumer.unacked -= entries.length;
    if (this.consumers.has(consumer)) this.joinRotation(consumer);
    if (action === 'requeue') return this.requeue(entries, failed);
    if (action === 'discard') {
      for (const entry of entries.sort((a, b) => b.priority - a.priority)) this.discard(entry, failed);
    }
    this.dispatch();
  }

  release(batches: Batch[]): void {
    this.remove(batches.map(({ consumer }) => consumer));
    if (!this.isDeleted)
      this.requeue(
        batches.flatMap(({ entries }) => entries),
        true,
      );
  }

  toDelivery(entry: Entry, tag: number): Delivery {
    return toDelivery(entry.message, tag, entry.returns > 0);
  }

  redeclared(): void {
    this.renewLease();
  }

  override suspend(): void {
    super.suspend();
    const kept = this.ready.toArray().filter(({ message }) => message.properties.deliveryMode === PERSISTENT);
    this.ready.clear();
    for (const entry of kept) {
      entry.heapIndex = -1;
      this.ready.append(entry);
    }
  }

  protected expire(): void {
    const { ready } = this;
    while (this.hasExpired(ready.front?.first)) this.deadLetter(ready.take()!, 'expired');
    this.expireAt(ready.front?.first?.expiresAt ?? Infinity);
    this.madeRoom();
  }

  private remove(leaving: Consumer[]): void {
    const before = this.consumers.size;
    for (const consumer of leaving) {
      this.consumers.delete(consumer);
      this.leaveRotation(consumer);
    }
    if (this.active && !this.consumers.has(this.active)) this.active = this.rotation[0];
    if (this.consumers.size > 0) return;
    if (before > 0 && this.identity.autoDelete) this.host.deleteQueue(this);
    else this.renewLease();
  }

  private requeue(entries: Entry[], failed: boolean): void {
    for (const entry of entries) {
      if (failed) entry.failures++;
      entry.returns++;
      this.ready.restore(entry);
    }
    this.trim();
    this.expire();
    this.dispatch();
  }

  private trim(): boolean {
    return this.settings.overflow === 'drop-head' && this.dropHeadToLimit();
  }

  private fetch(): Entry {
    const entry = this.ready.take()!;
    this.expire();
    return entry;
  }

  private dispatch(): void {
    while (this.ready.length > 0) {
      const consumer = this.nextConsumer();
      if (!consumer) return;
      this.hand(consumer, this.fetch());
    }
  }

  /** A consumer whose prefetch is exhausted leaves the round-robin list only when its turn comes. */
  private nextConsumer(): Consumer | undefined {
    if (this.active) return hasCredit(this.active) && !this.active.isSilenced ? this.active : undefined;
    for (let consumer = this.rotation[0]; consumer; consumer = this.rotation[0]) {
      this.leaveRotation(consumer);
      if (!hasCredit(consumer)) continue;
      this.joinRotation(consumer);
      return consumer;
    }
    return undefined;
  }
}
