import { PERSISTENT, type WireMessage } from '../message/message.js';
import { Header } from '../message/stored-format.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { RecentMap } from '../util/recent-map.js';
import { SCHEDULES } from '../util/tuning/delays.js';

/** The payload of a `@CronConsumer`. */
export interface CronTick {
  /** When the tick was due, in ISO 8601 and UTC. A retry or a late run keeps it. */
  scheduledFor: string;
}

export const tickId = (queue: string, time: number): string => `${queue}:${new Date(time).toISOString()}`;

export function tickMessage(queue: string, time: number, isResent = false): WireMessage {
  const tick: CronTick = { scheduledFor: new Date(time).toISOString() };
  return {
    exchange: '',
    routingKey: queue,
    content: Buffer.from(JSON.stringify(tick)),
    properties: {
      messageId: tickId(queue, time),
      contentType: 'application/json',
      deliveryMode: PERSISTENT,
      timestamp: Math.floor(time / 1000),
      headers: isResent ? { [Header.tickResent]: true } : {},
    },
  };
}

/** Finds the second copy of a tick that was sent again because its transaction had an unknown outcome. */
export class SeenTicks {
  /** By id, whether it came as a resent copy. */
  private readonly seen = new RecentMap<string | undefined, boolean>(SCHEDULES.tickCacheSize);

  /** Only a first delivery can be one. A redelivery, retry or replay may be the very copy that was seen. */
  isDuplicate({ delivery, wireHeaders, death }: ReceivedMessage): boolean {
    const { messageId } = delivery.properties;
    const isResent = wireHeaders[Header.tickResent] === true;
    const wasResent = this.seen.get(messageId);
    if (wasResent === undefined) {
      this.seen.set(messageId, isResent);
      return false;
    }
    return (isResent || wasResent) && !delivery.redelivered && wireHeaders[Header.attempt] === undefined && !death;
  }
}
