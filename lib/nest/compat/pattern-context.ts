import { RmqContext } from '@nestjs/microservices';
import type { RabbitContext } from '../../consuming/context.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { refuse } from '../../util/checks.js';
import { addHiddenField } from '../../util/hidden-fields.js';
import type { MessageProperties } from '../../message/message.js';

interface Held {
  received: ReceivedMessage;
  context: RabbitContext;
  isRequest: boolean;
}

type Outcome = 'ack' | 'retry' | 'reject';

/** The other methods that handlers call on amqplib's channel, and what to use instead. */
const REPLACEMENTS = {
  publish: 'RabbitClient.publish',
  sendToQueue: 'RabbitClient.publish',
  get: 'RabbitClient.pull',
  checkQueue: 'RabbitClient.stats',
  consume: 'RabbitServer.subscribe',
  cancel: 'RabbitServer.pause',
  prefetch: 'the option patterns.prefetch',
  assertQueue: 'the option queues',
  bindQueue: 'the option queues',
  assertExchange: 'the option exchanges',
};
const REFUSALS = Object.fromEntries(
  Object.entries(REPLACEMENTS).map(([name, replacement]) => [
    name,
    () => refuse(`getChannelRef() only settles messages. In place of ${name}, use ${replacement}.`),
  ]),
);

/** The shape of amqplib's message. */
class PatternMessage {
  readonly fields: { deliveryTag: number; redelivered: boolean; exchange: string; routingKey: string };
  readonly properties: MessageProperties;
  readonly content: Buffer;
  declare private readonly held: Held;

  constructor(held: Held) {
    const { exchange, routingKey, redelivered, attempt, properties, content } = held.context;
    const deliveryTag = held.received.delivery.tag;
    this.fields = { deliveryTag, redelivered: redelivered || attempt > 1, exchange, routingKey };
    this.properties = properties;
    this.content = content;
    addHiddenField(this, 'held', held);
  }

  static heldBy(message: unknown): Held {
    return message instanceof PatternMessage
      ? message.held
      : refuse('Pass the channel the message from context.getMessage().');
  }
}

const failure = (requeue: boolean): Outcome => (requeue ? 'retry' : 'reject');

/** Makes the contexts that handlers written for Nest's RMQ transport expect, for one queue. */
export class PatternContexts {
  /** With manual acks, the events that `allUpTo` may cover. Otherwise each is acked when its own handler ends. */
  private readonly unsettled = new Set<Held>();

  /** Replaces amqplib's channel. A requeue becomes a retry, which is delayed and limited. A second ack does nothing. */
  private readonly channel = {
    ...REFUSALS,
    ack: (message: unknown, allUpTo = false) => this.settle(message, allUpTo, 'ack'),
    nack: (message: unknown, allUpTo = false, requeue = true) => this.settle(message, allUpTo, failure(requeue)),
    reject: (message: unknown, requeue = true) => this.settle(message, false, failure(requeue)),
    ackAll: () => this.unsettled.forEach((held) => this.settleOne(held, 'ack')),
    nackAll: (requeue = true) => this.unsettled.forEach((held) => this.settleOne(held, failure(requeue))),
  };

  constructor(
    private readonly isManual: boolean,
    private readonly prefetch: number,
  ) {}

  create(received: ReceivedMessage, context: RabbitContext, pattern: string, isRequest: boolean): RmqContext {
    const held = { received, context, isRequest };
    if (this.isManual && !isRequest) this.track(held);
    return new RmqContext([new PatternMessage(held), this.channel, pattern]);
  }

  private track(held: Held): void {
    // If there are more than the prefetch allows, some must have ended without an ack: the handler threw, or the
    // channel closed.
    if (this.unsettled.size >= 2 * this.prefetch) {
      for (const each of this.unsettled)
        if (each.received.outcome !== undefined || !each.received.channel.isOpen) this.unsettled.delete(each);
    }
    this.unsettled.add(held);
  }

  private settle(message: unknown, allUpTo: boolean, outcome: Outcome): void {
    const last = PatternMessage.heldBy(message);
    if (allUpTo) {
      const { channel, delivery } = last.received;
      for (const held of this.unsettled)
        if (held.received.channel === channel && held.received.delivery.tag < delivery.tag)
          this.settleOne(held, outcome);
    }
    this.settleOne(last, outcome);
  }

  private settleOne(held: Held, outcome: Outcome): void {
    this.unsettled.delete(held);
    // A request is answered once and never requeued, whatever its handler asks for.
    held.context[held.isRequest ? 'ack' : outcome]();
  }
}
