import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import { destinationOf } from '../message/compose.js';
import type { WireMessage } from '../message/message.js';
import type { Clock } from '../util/clock.js';
import { OUTBOX } from '../util/defaults.js';
import { PublishError, TopologyError, UnroutableError } from '../util/errors.js';
import { RecentMap } from '../util/recent-map.js';

export const isNack = (error: unknown): boolean =>
  error instanceof PublishError && error.outcome === 'refused' && error.cause === undefined;

export const isUnroutable = (error: unknown): boolean =>
  error instanceof UnroutableError || (error instanceof TopologyError && hasReplyCode(error.cause, ReplyCode.notFound));

/** Tells a refusal of the message from a sign of an outage, which can look the same for a while. */
export class Refusals {
  private reconnectedAt = -Infinity;
  /** By destination, so that a queue that stays full costs one wait, and not one for each message. */
  private readonly nacks = new RecentMap<string, { first: number; last: number }>(OUTBOX.window);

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
    const run = this.nacks.get(destination);
    const first = run && now - run.last < OUTBOX.refusalGrace ? run.first : now;
    // Reinserted, so that the map forgets the one that was quiet longest.
    this.nacks.delete(destination);
    this.nacks.set(destination, { first, last: now });
    return now - first;
  }
}
