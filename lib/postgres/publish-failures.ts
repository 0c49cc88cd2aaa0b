import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import { destinationOf } from '../message/compose.js';
import type { WireMessage } from '../message/message.js';
import type { Clock } from '../util/clock.js';
import { PublishError, TopologyError, UnroutableError } from '../util/errors.js';
import { RecentMap } from '../util/recent-map.js';
import { OUTBOX } from '../util/tuning/postgres.js';

export const isNack = (error: unknown): boolean =>
  error instanceof PublishError && error.outcome === 'refused' && error.cause === undefined;

export const isUnroutable = (error: unknown): boolean =>
  error instanceof UnroutableError || (error instanceof TopologyError && hasReplyCode(error.cause, ReplyCode.notFound));

/** Decides whether a failed publish is final. For a while, a broker outage can look like a rejection of the message. */
export class PublishFailures {
  private reconnectedAt = -Infinity;
  /** Tracked by destination, so that a full queue causes one grace period in total, not one for each message. */
  private readonly nacks = new RecentMap<string, { first: number; last: number }>(OUTBOX.maxRowsInFlight);

  constructor(private readonly clock: Clock) {}

  reconnected(): void {
    this.reconnectedAt = this.clock.now();
    this.nacks.clear();
  }

  isFinal(message: WireMessage, error: unknown): boolean {
    const now = this.clock.now();
    const connectedFor = now - this.reconnectedAt;
    // Other applications may still be declaring their queues again.
    if (isUnroutable(error)) return connectedFor >= OUTBOX.refusalGrace;
    // A queue that is choosing a leader nacks like one that is full.
    if (isNack(error))
      return this.nackedFor(destinationOf(message), now) >= OUTBOX.refusalGrace && connectedFor >= OUTBOX.restartGrace;
    return error instanceof PublishError && error.outcome !== 'unknown';
  }

  private nackedFor(destination: string, now: number): number {
    const streak = this.nacks.get(destination);
    const first = streak && now - streak.last < OUTBOX.refusalGrace ? streak.first : now;
    // Reinsert the entry, so that the map evicts the destination whose last nack is oldest.
    this.nacks.delete(destination);
    this.nacks.set(destination, { first, last: now });
    return now - first;
  }
}
