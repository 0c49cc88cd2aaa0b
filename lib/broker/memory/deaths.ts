import type { FieldTable } from '../../message/message.js';
import { isTable } from './encoding.js';
import { keysInHeader, withoutHeader, type QueuedMessage } from './queued-message.js';
import type { Traits } from './versions.js';

export type DeathReason = 'rejected' | 'expired' | 'maxlen' | 'delivery_limit';

export interface DeadLetterRoute {
  readonly exchange: string;
  readonly routingKey: string | undefined;
}

export interface Death {
  readonly queue: string;
  readonly reason: DeathReason;
  readonly failures: number;
  /** Milliseconds since 1970. */
  readonly time: number;
}

function historyOf(message: QueuedMessage, traits: Traits): readonly FieldTable[] | undefined {
  if (traits.ownsDeathHistory) return message.deaths.length > 0 ? message.deaths : undefined;
  const header = message.properties.headers?.['x-death'];
  if (header === undefined) return undefined;
  // RabbitMQ 3.10 reverses the header when it reads it, so only the first entry is sure to be the newest.
  return Array.isArray(header) ? header.filter(isTable).reverse() : [];
}

function visibleKeys({ routingKeys, blindKeys, properties }: QueuedMessage, traits: Traits): string[] {
  if (!traits.ownsDeathHistory) return [routingKeys[0], ...keysInHeader(properties.headers, 'CC')];
  const keys = [...routingKeys];
  for (const blind of blindKeys) if (keys.includes(blind)) keys.splice(keys.indexOf(blind), 1);
  return keys;
}

function firstEntry(message: QueuedMessage, { queue, reason, time }: Death, traits: Traits): FieldTable {
  const { expiration } = message.properties;
  return {
    count: 1,
    reason,
    queue,
    time: { '!': 'timestamp', value: Math.floor(time / 1000) },
    exchange: message.exchange,
    'routing-keys': visibleKeys(message, traits),
    ...(expiration !== undefined && { 'original-expiration': expiration }),
  };
}

/** The message as it leaves for the dead-letter exchange. */
export function toDeadLetter(
  message: QueuedMessage,
  death: Death,
  route: DeadLetterRoute,
  traits: Traits,
): QueuedMessage {
  const history = historyOf(message, traits);
  const isRepeat = (entry: FieldTable): boolean => entry.queue === death.queue && entry.reason === death.reason;
  const earlier = history?.find(isRepeat);
  const deaths = [
    earlier ? { ...earlier, count: Number(earlier.count ?? 1) + 1 } : firstEntry(message, death, traits),
    ...(history?.filter((entry) => !isRepeat(entry)) ?? []),
  ];

  const dropsCopyKeys = route.routingKey !== undefined && !traits.ownsDeathHistory;
  const headers = dropsCopyKeys ? withoutHeader(message.properties.headers, 'CC') : { ...message.properties.headers };
  headers['x-death'] = deaths;
  const summarise = (which: 'first' | 'last'): void => {
    headers[`x-${which}-death-reason`] = death.reason;
    headers[`x-${which}-death-queue`] = death.queue;
    headers[`x-${which}-death-exchange`] = message.exchange;
  };
  if (!history) summarise('first');
  if (traits.ownsDeathHistory) summarise('last');

  return {
    ...message,
    exchange: route.exchange,
    routingKeys: route.routingKey === undefined ? message.routingKeys : [route.routingKey],
    properties: { ...message.properties, headers, expiration: undefined },
    ttl: Infinity,
    failures: traits.tellsFailuresFromReturns ? death.failures : 0,
    deaths,
  };
}

/** Whether the dead letter has been in the queue before, and no client has rejected it since. */
export function wouldCycle({ deaths }: QueuedMessage, queue: string): boolean {
  for (const death of deaths) {
    if (death.reason === 'rejected') return false;
    if (death.queue === queue) return true;
  }
  return false;
}
