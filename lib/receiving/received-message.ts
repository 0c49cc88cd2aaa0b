import { createHash } from 'node:crypto';
import type { Delivery } from '../broker/port.js';
import type { NonEmpty } from '../util/non-empty.js';
import type { ConsumerChannel } from './consumer-channel.js';
import { StoredMessage } from './stored-message.js';

export type OutcomeKind = 'acked' | 'retried' | 'deferred' | 'dead-lettered' | 'handed-back';

/** What a retry or `defer` in place waits for. */
export interface Wait {
  /** The attempt that runs next. */
  attempt: number;
  dueAt: number;
  /** Whether no other message of its key may start meanwhile, even where several may run at once. */
  holdsKey: boolean;
}

/** Where a message is settled: an AMQP channel, or a reader's turn at a stream. */
export type MessageChannel = Pick<
  ConsumerChannel,
  'isOpen' | 'ack' | 'reject' | 'abandon' | 'confirmSettlements' | 'unsettledCount'
> & { requeue(tags: readonly number[]): unknown };

/** The one message of a job, or those of its batch. */
export type Messages = Readonly<NonEmpty<ReceivedMessage>>;

/** A message that this process holds, and its one settlement. */
export class ReceivedMessage<Channel extends MessageChannel = MessageChannel> extends StoredMessage {
  /** The name that users know. For a partition, that is not `source`. */
  declare queue: string;
  declare attempt: number;
  outcome?: OutcomeKind;
  /** It was acked on delivery, so only this process can still dead-letter it. */
  isAckedEarly = false;
  /** On the broker's clock. */
  receivedAt = 0;
  /** Its share of its consumer's byte budget. */
  size: number;
  /** Rises with the order in which its consumer received the messages. */
  sequence = 0;
  /** It has been redelivered so often that it may be crashing the processes that handle it. */
  isSuspect = false;
  /** Set while the crash guard watches it: what the crashes and lost connections during its runs add up to. */
  crashScore?: number;
  /** Set while the broker keeps a record of its retry in place. */
  savedWait?: Wait;
  /** When its delay or retry is due, on the broker's clock. */
  dueAt?: number;
  /** The headers that were too large to come through a stream whole. */
  lostHeaders?: string[];
  private knownIdentity?: string;

  constructor(
    /** The queue on the broker that delivered it. */
    readonly source: string,
    delivery: Delivery,
    readonly channel: Channel,
    /** Empty for a message that was pulled or browsed. */
    readonly consumerTag = '',
  ) {
    super(source, delivery);
    this.size = delivery.content.length;
  }

  /** The same on each delivery and each copy of it. */
  get identity(): string {
    const { properties, content } = this.delivery;
    return (this.knownIdentity ??= `${this.routingKey}\n${this.partitionKey ?? ''}\n${properties.messageId ?? createHash('sha256').update(content).digest('base64')}`);
  }

  /** Whether this process can still settle it. */
  get isUnsettled(): boolean {
    return this.outcome === undefined && (this.isAckedEarly || this.channel.isOpen);
  }

  /** Reserves the message for one outcome. Returns false if it already has one, or if its channel is lost. */
  claim(outcome: OutcomeKind): boolean {
    if (this.outcome !== undefined) return false;
    const isOurs = this.isAckedEarly || this.channel.isOpen;
    this.outcome = isOurs ? outcome : 'handed-back';
    return isOurs;
  }

  ack(): void {
    if (this.claim('acked')) this.sendAck();
  }

  /**
   * Acks a claimed message, unless it was acked on delivery. In that case its tag may now be another message's, because
   * a renewed channel numbers its tags from 1.
   */
  sendAck(): void {
    if (!this.isAckedEarly) this.channel.ack(this.delivery.tag);
  }

  requeue(): void {
    if (!this.isAckedEarly && this.claim('handed-back')) this.channel.requeue([this.delivery.tag]);
  }

  /** The same delivery, unsettled, for a further run. The context of the run before can no longer settle it. */
  again(attempt: number): ReceivedMessage {
    const { queue, receivedAt, size, sequence, crashScore, savedWait } = this;
    return Object.assign(new ReceivedMessage(this.source, this.delivery, this.channel, this.consumerTag), {
      queue,
      receivedAt,
      size,
      sequence,
      savedWait,
      // It has just run to completion without a crash, so its score is reset.
      crashScore: crashScore && 0,
      attempt,
    });
  }
}
