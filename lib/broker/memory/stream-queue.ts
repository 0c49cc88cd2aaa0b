import type { Delivery } from '../port.js';
import { Queue, type Batch, type Consumer, type Outcome } from './queue.js';
import { toDelivery, type QueuedMessage } from './queued-message.js';
import type { Entry } from './ready-list.js';
import { preconditionFailed, refusal, resource } from './refusals.js';
import { asStoredInStream } from './stream-format.js';
import { StreamLog } from './stream-log.js';

/** Every consumer reads the whole log from its own offset. An ack only gives it credit. */
export class StreamQueue extends Queue {
  readonly type = 'stream';
  private readonly traits = this.host.traits.stream;
  private readonly label = resource('queue', this.name);
  private readonly log = new StreamLog(this.host.clock, this.settings);
  /** The offset from which each consumer reads next. */
  private readonly positions = new Map<Consumer, number>();

  override get messageCount(): number {
    return this.log.span;
  }

  /** RabbitMQ does not report a stream's consumers. */
  get consumerCount(): number {
    return 0;
  }

  publish(published: QueuedMessage, publisher: object | undefined): boolean {
    if (this.isDeleted || (!publisher && !this.traits.takesDeadLetters)) return false;
    const message = asStoredInStream(published, this.traits);
    this.log.append(this.newEntry(message, 0, message.content.length + message.propertyBytes));
    for (const consumer of this.consumers) this.dispatch(consumer);
    return true;
  }

  subscribe(consumer: Consumer, started: () => void): void {
    if (consumer.prefetch === 0) {
      const subject = this.traits.hasOldTexts ? `'${this.label}'` : `stream ${this.label}`;
      throw preconditionFailed(`consumer prefetch count is not set for ${subject}`);
    }
    if (consumer.noAck) throw this.unsupported('automatic acknowledgement', this.traits.hasOldTexts);
    this.consumers.add(consumer);
    this.positions.set(consumer, this.log.seek(consumer.start ?? 'next'));
    started();
    this.dispatch(consumer);
  }

  unsubscribe(consumer: Consumer): void {
    this.consumers.delete(consumer);
    this.positions.delete(consumer);
  }

  get(): void {
    throw this.unsupported('basic.get');
  }

  override purge(): number {
    throw this.unsupported('queue.purge');
  }

  settle({ consumer, entries }: Batch, { action }: Outcome): void {
    if (action !== 'ack' && !this.traits.takesNacks) throw this.unsupported('basic.nack and basic.reject');
    consumer.unacked -= entries.length;
    if (this.consumers.has(consumer)) this.dispatch(consumer);
  }

  release(batches: Batch[]): void {
    for (const { consumer } of batches) this.unsubscribe(consumer);
  }

  toDelivery({ message, sequence }: Entry, tag: number): Delivery {
    const delivery = toDelivery(message, tag, false);
    delivery.properties.headers['x-stream-offset'] = sequence;
    return delivery;
  }

  override peek(): Delivery[] {
    return this.log.entries().map((entry) => this.toDelivery(entry, 0));
  }

  redeclared(): void {}

  /** The log applies its retention whenever it is used, so there is no timer to set. */
  protected expire(): void {}

  private dispatch(consumer: Consumer): void {
    while (consumer.unacked < consumer.prefetch && !consumer.isSilenced) {
      const entry = this.log.firstFrom(this.positions.get(consumer)!);
      if (!entry) return;
      this.positions.set(consumer, entry.sequence + 1);
      this.hand(consumer, entry);
    }
  }

  private unsupported(what: string, isPlural = true): Error {
    return refusal('notImplemented', `${what} not supported by stream ${isPlural ? 'queues ' : ''}${this.label}`);
  }
}
