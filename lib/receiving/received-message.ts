import { createHash } from 'node:crypto';
import type { Delivery } from '../broker/port.js';
import type { ConsumerChannel } from './consumer-channel.js';
import { StoredMessage } from './stored-message.js';

export type Outcome = 'acked' | 'retried' | 'deferred' | 'dead-lettered' | 'handed-back';

/** A message that this process holds, and its one settlement. */
export class ReceivedMessage extends StoredMessage {
  /** The name that users know. For a partition, that is not `source`. */
  declare queue: string;
  declare attempt: number;
  outcome?: Outcome;
  /** The broker has forgotten it, so only this process can still park it. */
  isAckedEarly = false;
  /** On the broker's clock. */
  receivedAt = 0;
  /** Its share of its consumer's byte budget. */
  size: number;
  /** The budget that it counts against again while it is being moved. */
  budget?: { charge(message: ReceivedMessage): void; release(messages: readonly ReceivedMessage[]): void };
  /** Ends when the copy that replaces it is safe in the broker. */
  moved?: Promise<void>;
  /** When its delay or retry is due, on the broker's clock. */
  dueAt?: number;
  /** Set where a retry keeps its place: runs it again here, as that attempt, after the delay. */
  repeatInPlace?: (attempt: number, delay: number) => void;

  constructor(
    /** The queue on the broker that delivered it. */
    readonly source: string,
    delivery: Delivery,
    readonly channel: ConsumerChannel,
  ) {
    super(source, delivery);
    this.size = delivery.content.length;
  }

  /** The same on each delivery and each copy of it. */
  get identity(): string {
    const { properties, content } = this.delivery;
    return `${this.routingKey}\n${properties.messageId ?? createHash('sha256').update(content).digest('base64')}`;
  }

  /** True for the first settlement alone, and only while it can still take effect. */
  claim(outcome: Outcome): boolean {
    if (this.outcome !== undefined) return false;
    const isOurs = this.isAckedEarly || this.channel.isOpen;
    this.outcome = isOurs ? outcome : 'handed-back';
    return isOurs;
  }

  ack(): void {
    if (this.claim('acked')) this.channel.ack(this.delivery.tag);
  }

  requeue(): void {
    if (!this.isAckedEarly && this.claim('handed-back')) this.channel.requeue([this.delivery.tag]);
  }

  /** The same delivery, unsettled, for a further run. The context of the run before can no longer settle it. */
  again(attempt: number): ReceivedMessage {
    const { queue, receivedAt, size, budget } = this;
    return Object.assign(new ReceivedMessage(this.source, this.delivery, this.channel), {
      queue,
      receivedAt,
      size,
      budget,
      attempt,
    });
  }
}
