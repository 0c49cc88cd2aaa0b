import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import { asCount } from '../../message/headers.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import type { PlannedQueue } from '../../topology/plan/topology.js';
import { formatDuration } from '../../util/duration.js';
import { HandlerTimeoutError } from '../../util/errors.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import { ConsumerCancelled } from '../../receiving/subscription.js';

/**
 * Tracks the broker's ack timeout for a queue. AMQP does not report it, so a consumer learns it when it is enforced.
 */
export class AckTimeout {
  /** The queue's `x-consumer-timeout` argument, or 0 if it has none. */
  private stated?: number;
  private learned?: number;
  /** A timeout that may have ended the last consumer. It is confirmed if the next delivery is a redelivery. */
  private suspected?: number;

  constructor(private readonly queue: () => PlannedQueue | undefined) {}

  get value(): number {
    this.stated ??= asCount(this.queue()?.arguments['x-consumer-timeout']) ?? 0;
    return this.stated || (this.learned ?? CONSUMING.ackTimeout);
  }

  /** How long a message may wait here, and still leave its handler as long again. */
  get longestWait(): number {
    return this.value / 2;
  }

  /** Returns the timeout, if that may be why the broker ended a consumer whose oldest message had been here for `held`. */
  suspect(cause: Error, held: number): number | undefined {
    if (hasReplyCode(cause, ReplyCode.preconditionFailed) && cause.message.includes('timed out'))
      return (this.suspected = Number(/(\d+) ?ms/.exec(cause.message)?.[1] ?? held));
    // RabbitMQ 4.3 cancels, as it does for a deleted queue. But a deleted queue's messages never come again.
    const isCancelled = cause instanceof ConsumerCancelled && this.queue()?.arguments['x-queue-type'] === 'quorum';
    return (this.suspected = isCancelled ? held : undefined);
  }

  /** Call it for each delivery. Returns whether `longestWait` has changed. */
  isConfirmedBy({ delivery }: ReceivedMessage): boolean {
    const { suspected } = this;
    if (suspected === undefined) return false;
    this.suspected = undefined;
    if (delivery.redelivered) this.learned = Math.max(suspected, CONSUMING.minAckTimeout);
    return delivery.redelivered;
  }

  errorFor(handler: string, timeout: number): HandlerTimeoutError {
    return new HandlerTimeoutError(
      `${handler} outlasted RabbitMQ's ack timeout of about ${formatDuration(Math.round(timeout))}. ` +
        "Shorten the job, or raise consumer_timeout on the broker or the queue's consumer-timeout policy.",
    );
  }
}
