import { EMPTY_BODY } from '../../message/codecs.js';
import { PERSISTENT, TRANSIENT } from '../../message/message.js';
import { Header } from '../../message/stored-format.js';
import type { Publisher } from '../../publishing/publisher.js';
import { generatedQueue, type PlannedQueue } from '../../topology/plan/topology.js';
import type { Timer } from '../../util/clock.js';
import { RATE_LIMIT } from '../../util/defaults.js';
import { messageOf, printable, PublishError, quote } from '../../util/errors.js';
import { ThrottledLog } from '../../util/logger.js';
import type { Gate } from '../scheduler.js';
import type { SubscriptionServices } from '../../receiving/subscription.js';

export interface RateRule {
  max: number;
  per: number;
  /** Where the starts are counted. */
  queue: string;
}

/** Classic, since a quorum queue overshoots its length. */
export const rateQueue = ({ queue, max }: RateRule): PlannedQueue => {
  const args = { 'x-queue-type': 'classic', 'x-max-length': max, 'x-overflow': 'reject-publish' };
  return { ...generatedQueue(queue, args), arguments: args };
};

/**
 * A rate limit over all instances, which need not know of each other. Before each start, an instance publishes a mark
 * to a queue that holds `max` messages, each for `per`. The broker's confirm is the permit, and a full queue refuses.
 */
export class RateLimit implements Gate<unknown> {
  /** Why no handler can start, if that is not the limit. */
  problem?: string;
  private permits = 0;
  private granted = 0;
  private validUntil = 0;
  /** The most permits to ask for at once, and when that last changed. */
  private round = Infinity;
  private resizedAt = 0;
  private isBusy = false;
  private wasRefused = false;
  private roundTrip = 0;
  private timer?: Timer;
  private isClosed = false;
  private readonly warnings: ThrottledLog;

  constructor(
    private readonly services: SubscriptionServices & { publisher: Publisher },
    private readonly rule: RateRule,
    private readonly wake: () => void,
  ) {
    this.warnings = new ThrottledLog(services.logger);
  }

  admits(_job: unknown, startable: number): boolean {
    if (this.permits > 0 && this.services.connector.clock.now() <= this.validUntil) return true;
    if (!this.isBusy && !this.isClosed) void this.ask(Math.min(startable, this.nextRound()));
    return false;
  }

  started(): void {
    this.permits--;
  }

  close(): void {
    this.isClosed = true;
    this.timer?.cancel();
  }

  /** A permit that lapses is lost for a whole window, so few are asked for at once, and fewer if starts are slow. */
  private nextRound(): number {
    const now = this.services.connector.clock.now();
    const used = this.granted - this.permits;
    if (this.permits > 0 && used > 0) [this.round, this.resizedAt] = [Math.max(used, this.granted >> 1), now];
    else if (now - this.resizedAt >= this.rule.per)
      [this.round, this.resizedAt] = [Math.ceil(this.round * RATE_LIMIT.regrowth), now];
    return this.wasRefused ? 1 : Math.min(this.round, Math.ceil(this.rule.max / RATE_LIMIT.rounds));
  }

  private async ask(count: number): Promise<void> {
    const { clock } = this.services.connector;
    const { per } = this.rule;
    const { margin: share, leastMargin, longestMargin, usableMargin, poll, longestPoll } = RATE_LIMIT;
    this.isBusy = true;
    this.permits = 0;
    this.problem = undefined;
    // A start comes later than its mark, so the mark outstays the window by more than that.
    const margin = Math.ceil(Math.min(longestMargin, Math.max(leastMargin, per * share, 2 * this.roundTrip)));
    const sentAt = clock.now();
    const answers = await Promise.all(Array.from({ length: count }, () => this.mark(per + margin)));
    this.roundTrip += (Math.min(longestMargin, clock.now() - sentAt) - this.roundTrip) / 4;
    this.validUntil = sentAt + margin * usableMargin;
    this.permits = this.granted = answers.filter(Boolean).length;
    this.wasRefused = this.permits < count;
    this.isBusy = this.wasRefused;
    if (this.isClosed) return;
    // At random, so that no instance always comes first.
    const wait = this.problem ? longestMargin : Math.ceil(Math.min(longestPoll, per * poll) * Math.random());
    if (this.wasRefused) this.timer = clock.setTimer(wait, this.resume);
    this.wake();
  }

  private readonly resume = (): void => {
    this.isBusy = false;
    this.wake();
  };

  /** Whether the queue took it. */
  private async mark(ttl: number): Promise<boolean> {
    const { publisher, topology } = this.services;
    const { per, queue } = this.rule;
    // On disk, where a restart of the broker would otherwise open the window early.
    const deliveryMode = per >= RATE_LIMIT.persistentFrom ? PERSISTENT : TRANSIENT;
    const properties = { expiration: String(ttl), deliveryMode, headers: { [Header.rateMark]: true } };
    try {
      await publisher.send(
        { exchange: '', routingKey: queue, content: EMPTY_BODY, properties },
        { mandatory: true, isExpendable: true, isWanted: () => !this.isClosed },
      );
      return true;
    } catch (error) {
      const isFull = error instanceof PublishError && error.outcome === 'refused' && !error.cause;
      if (isFull || this.isClosed) return false;
      this.problem = `No handler starts, as the rate limit cannot be counted in ${quote(queue)}. ${printable(messageOf(error))}`;
      this.warnings.report(this.problem);
      await topology.repair();
      return false;
    }
  }
}
