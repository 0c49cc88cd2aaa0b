// A stream stores messages in AMQP 1.0's format. What comes back over AMQP 0-9-1 has been converted twice.
import { TRANSIENT, type FieldTable, type FieldValue } from '../../message/message.js';
import { isTable, typeName } from './encoding.js';
import type { QueuedMessage } from './queued-message.js';
import { BrokerError, ReplyCode } from '../broker-error.js';
import type { Traits } from './versions.js';

/** Names under which RabbitMQ 4 stores a message's address and properties. */
const ANNOTATIONS = /^x-(exchange|routing-key|cc|death|basic-.*)$/;

/** RabbitMQ's answer when its own code crashes. It closes the connection. */
export const crash = (): BrokerError => new BrokerError(ReplyCode.internalError, 'INTERNAL_ERROR');

function bytesToText(value: FieldValue): FieldValue {
  if (Buffer.isBuffer(value)) return value.toString();
  if (Array.isArray(value)) return value.map(bytesToText);
  if (!isTable(value)) return value;
  if (typeName(value) === 'decimal') throw crash();
  return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, item && bytesToText(item)]));
}

export function asStoredInStream(message: QueuedMessage, { hasAnnotations }: Traits['stream']): QueuedMessage {
  const kept: [string, FieldValue | undefined][] = [];
  for (const [name, value] of Object.entries(message.properties.headers ?? {})) {
    const type = typeName(value);
    if (type === 'decimal') throw crash();
    const isNested = type === 'array' || type === 'table';
    if (!hasAnnotations) {
      if (!isNested) kept.push([name, value]);
    } else if (!ANNOTATIONS.test(name) && (!isNested || name.startsWith('x-') || name === 'CC')) {
      kept.push([name, value && bytesToText(value)]);
    }
  }
  const headers: FieldTable = Object.fromEntries(kept);
  const { deliveryMode = hasAnnotations ? TRANSIENT : undefined } = message.properties;
  return { ...message, properties: { ...message.properties, headers, deliveryMode } };
}
