import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import { destinationOf } from '../message/compose.js';
import { messageOf, printable, PublishError, quote, TopologyError, type RabbitError } from '../util/errors.js';
import type { WireMessage } from '../message/message.js';

/** The broker's `max_message_size`, if that is what it refused. */
export function largestBodyIn(error: unknown): number | undefined {
  const bytes = /is larger than .*max size (\d+)/.exec(messageOf(error))?.[1];
  return bytes === undefined ? undefined : Number(bytes);
}

/** Whether the reason for which the broker closed a channel certainly applies to this message. */
export function causedChannelError({ exchange, routingKey, content, properties }: WireMessage, error: Error): boolean {
  const largest = largestBodyIn(error);
  if (largest !== undefined) return content.length > largest;
  const names = (text: string): boolean => error.message.includes(text);
  if (names('user_id property')) return properties.userId !== undefined && names(`set to '${properties.userId}'`);
  if (names('access to topic') && !names(`topic '${routingKey}'`)) return false;
  return names(`exchange '${exchange || 'amq.default'}' in`);
}

export function reasonOf({ content }: { content: Buffer }, refusal: unknown): string {
  const largest = largestBodyIn(refusal);
  return largest === undefined
    ? printable(messageOf(refusal))
    : `its body of ${content.length} bytes is over the broker's max_message_size (max size ${largest})`;
}

export function refusalOf(message: WireMessage, cause: Error): RabbitError {
  if (hasReplyCode(cause, ReplyCode.notFound)) {
    return new TopologyError(
      `Exchange ${quote(message.exchange)} does not exist. Check its name, or list it under exchanges in RabbitModule's options.`,
      { cause },
    );
  }
  return new PublishError(
    `RabbitMQ refused the message for ${destinationOf(message)}: ${reasonOf(message, cause)}.`,
    'refused',
    { cause },
  );
}

export function gaveUp(message: WireMessage, wasSent: boolean, reason: string, cause?: unknown): PublishError {
  const fate = wasSent ? 'was not confirmed, and may still arrive' : 'was not sent';
  return new PublishError(
    `The message for ${destinationOf(message)} ${fate}: ${reason}`,
    wasSent ? 'unknown' : 'not-sent',
    { cause },
  );
}

export function nackOf(message: WireMessage): PublishError {
  return new PublishError(
    `A queue refused the message for ${destinationOf(message)}: it is full or unavailable. Any other queue keeps its copy.`,
    'refused',
  );
}
