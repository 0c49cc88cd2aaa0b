import type { ForwardingServices } from '../../forwarding/forwarder.js';
import { EMPTY_BODY } from '../../message/codecs.js';
import { PERSISTENT, TRANSIENT } from '../../message/message.js';
import { Header } from '../../message/stored-format.js';
import { generatedQueue, type PlannedQueue } from '../../topology/plan/topology.js';
import { formatDuration } from '../../util/duration.js';
import { messageOf, printable, PublishError, quote } from '../../util/errors.js';
import { ThrottledLog } from '../../util/logger.js';
import { RATE_LIMIT } from '../../util/tuning/dispatch.js';
import type { RateRule, StartCounter } from './rate-limit.js';

export interface SharedRateRule extends RateRule {
  /** Where the starts are counted. */
  queue: string;
}

/** It is a classic queue, since a quorum queue overshoots its length. */
export const planRateQueue = ({ queue, max }: SharedRateRule): PlannedQueue => {
  const args = { 'x-queue-type': 'classic', 'x-max-length': max, 'x-overflow': 'reject-publish' };
  return { ...generatedQueue(queue, args), arguments: args };
};

/** Counts starts as empty messages that expire, in a queue that refuses a message when it holds `max`. */
export class RateQueue implements StartCounter {
  private failure?: string;
  private unconfirmedSince?: number;
  private isClosed = false;
  private readonly warnings: ThrottledLog;

  constructor(
    private readonly services: ForwardingServices,
    private readonly rule: SharedRateRule,
  ) {
    this.warnings = new ThrottledLog(services.logger);
  }

  get problem(): string | undefined {
    const waited = this.services.connector.clock.now() - (this.unconfirmedSince ?? Infinity);
    if (waited < RATE_LIMIT.notableWait) return this.failure;
    return this.describe(`RabbitMQ has not confirmed a publish for ${formatDuration(Math.round(waited))}.`);
  }

  async add(lifetime: number): Promise<boolean> {
    const { publisher, topology, connector } = this.services;
    const { per, queue } = this.rule;
    // A long window is kept on disk, or a restart of the broker would end it early.
    const deliveryMode = per >= RATE_LIMIT.persistentFrom ? PERSISTENT : TRANSIENT;
    const properties = { expiration: String(lifetime), deliveryMode, headers: { [Header.rateMark]: true } };
    this.unconfirmedSince ??= connector.clock.now();
    try {
      await publisher.send(
        { exchange: '', routingKey: queue, content: EMPTY_BODY, properties },
        { mandatory: true, isExpendable: true, isWanted: () => !this.isClosed },
      );
      this.failure = undefined;
      return true;
    } catch (error) {
      const isFull = error instanceof PublishError && error.outcome === 'refused' && !error.cause;
      this.failure = isFull || this.isClosed ? undefined : this.describe(printable(messageOf(error)));
      if (!this.failure) return false;
      this.warnings.report(this.failure);
      await topology.repair();
      return false;
    } finally {
      this.unconfirmedSince = undefined;
    }
  }

  close(): void {
    this.isClosed = true;
  }

  private describe(reason: string): string {
    return `No handler starts, because the rate limit cannot be counted in ${quote(this.rule.queue)}. ${reason}`;
  }
}
