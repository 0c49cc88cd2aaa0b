// All of a message but its body, as JSON. Rows hold it, so it is a stored format.
import type { MessageProperties, WireMessage } from '../message/message.js';
import { restoreTable, storeTable, type StoredTable } from '../message/stored-fields.js';

export interface OutboxMessage extends WireMessage {
  mandatory: boolean;
}

interface Envelope extends Pick<OutboxMessage, 'exchange' | 'routingKey' | 'mandatory'> {
  properties: Omit<MessageProperties, 'headers'> & { headers?: StoredTable };
}

export function toEnvelope({ exchange, routingKey, mandatory, properties }: OutboxMessage): string {
  const stored = properties.headers ? { ...properties, headers: storeTable(properties.headers) } : properties;
  return JSON.stringify({ exchange, routingKey, mandatory, properties: stored });
}

export function fromEnvelope(envelope: string, content: Buffer): OutboxMessage {
  const { exchange, routingKey, mandatory, properties } = JSON.parse(envelope) as Envelope;
  const restored = properties as MessageProperties;
  // Most headers are plain values, which JSON holds as they are. Copying them would slow the relay.
  if (properties.headers && Object.values(properties.headers).some((value) => typeof value === 'object'))
    restored.headers = restoreTable(properties.headers);
  return { exchange, routingKey, mandatory, properties: restored, content };
}
