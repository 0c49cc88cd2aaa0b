import { asCount } from '../../message/headers.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import type { SubscriptionServices } from '../../receiving/subscription.js';
import type { PlannedQueue } from '../../topology/plan/topology.js';
import { quote } from '../../util/errors.js';
import { ThrottledLog } from '../../util/logger.js';
import { CONSUMING } from '../../util/tuning/consuming.js';

/** How often RabbitMQ lets a message of this queue be requeued, as far as its arguments show. */
export function deliveryLimitOf(queue: PlannedQueue | undefined, brokerVersion = '4'): number {
  if (queue?.arguments['x-queue-type'] !== 'quorum') return Infinity;
  const stated = queue.arguments['x-delivery-limit'];
  if (stated === undefined) return brokerVersion.startsWith('3.') ? Infinity : CONSUMING.brokerDeliveryLimit;
  const limit = asCount(stated) ?? Infinity;
  return limit > CONSUMING.unlimitedDeliveries ? Infinity : limit;
}

export const deliveryLimitAdvice = (queue: string, limit: number): string =>
  `${quote(queue)} has a delivery limit of ${limit}, which RabbitMQ cannot change in place. Deploys and long waits count ` +
  'against it, so healthy messages can be dead-lettered. To move to a queue without a limit, give the queue a new name, ' +
  `no deliveryLimit, and replaces: ${quote(queue)}.`;

/** The broker's own limit on requeues. New queues have none, but older ones do, and so may one that a user has stated. */
export class DeliveryLimit {
  private readonly warnings: ThrottledLog;

  constructor(
    private readonly services: SubscriptionServices,
    private readonly source: string,
    private readonly queue: string,
  ) {
    this.warnings = new ThrottledLog(services.logger);
  }

  get value(): number {
    const { topology, connector } = this.services;
    return deliveryLimitOf(topology.queue(this.source), connector.pair?.consuming.version);
  }

  /** Whether one more requeue would use over half of the limit. */
  isNearFor({ deliveryCount }: ReceivedMessage): boolean {
    return (deliveryCount + 1) * 2 > this.value;
  }

  /** Logs a warning first, because RabbitMQ dead-letters silently at the delivery limit. */
  beforeRequeue(messages: readonly ReceivedMessage[]): void {
    const { value } = this;
    if (value === Infinity) return;
    const count = messages.filter(({ deliveryCount }) => deliveryCount >= value).length;
    const advice = deliveryLimitAdvice(this.queue, value);
    if (count > 0)
      this.services.logger.error(`RabbitMQ dead-letters messages that have not failed (${count} now). ${advice}`);
    else if (messages.some((message) => this.isNearFor(message))) this.warnings.report(advice);
  }
}
