import { RmqContext } from '@nestjs/microservices';
import type { RabbitContext } from '../consuming/context.js';
import type { ReceivedMessage } from '../consuming/received-message.js';
import { refuse } from '../core/checks.js';

const contexts = new WeakMap<object, { context: RabbitContext; isRequest: boolean }>();

function settle(message: object, outcome: 'ack' | 'retry' | 'reject'): void {
  const { context, isRequest } =
    contexts.get(message) ?? refuse('Pass the channel the message from context.getMessage().');
  // A request is answered once and never requeued, whatever its handler asks for.
  context[isRequest ? 'ack' : outcome]();
}

/** Stands in for the amqplib channel. A requeue becomes a retry, which is spaced and bounded; a second ack does nothing. */
const CHANNEL = Object.freeze({
  ack: (message: object): void => settle(message, 'ack'),
  nack: (message: object, _allUpTo?: boolean, requeue = true): void => settle(message, requeue ? 'retry' : 'reject'),
  reject: (message: object, requeue = true): void => settle(message, requeue ? 'retry' : 'reject'),
});

/** The context that handlers written for Nest's RMQ transport expect. */
export function rmqContextOf(
  received: ReceivedMessage,
  context: RabbitContext,
  pattern: string,
  isRequest: boolean,
): RmqContext {
  const { exchange, routingKey, redelivered, properties, content } = context;
  const message = {
    fields: {
      deliveryTag: received.delivery.tag,
      redelivered: redelivered || context.attempt > 1,
      exchange,
      routingKey,
    },
    properties,
    content,
  };
  contexts.set(message, { context, isRequest });
  return new RmqContext([message, CHANNEL, pattern]);
}
