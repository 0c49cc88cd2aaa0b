// Queues from release 0.2.0 have a delivery limit. It matters only where order forces a waiting message to be requeued.
import type { ListedQueue } from '../admin/queues/management.js';
import type { Census } from '../admin/queues/survey.js';
import { asCount } from '../message/headers.js';
import { logicalQueueOf } from '../message/stored-format.js';
import type { Runtime } from '../runtime/runtime.js';
import { quote } from '../util/errors.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import type { Finding } from './finding.js';

/** The limit of an ordered queue, unless its user chose that limit. */
function unwantedLimitOf({ name, arguments: args }: ListedQueue, application?: Runtime): number | undefined {
  const limit = asCount(args['x-delivery-limit']) ?? Infinity;
  if (limit > CONSUMING.unlimitedDeliveries) return undefined;
  const hasSingleConsumer = args['x-single-active-consumer'] === true;
  // Without the module, only the number tells a default from a choice.
  if (!application) return hasSingleConsumer && limit === CONSUMING.brokerDeliveryLimit ? limit : undefined;

  const { consumers, services } = application;
  const queue = logicalQueueOf(name);
  if (!consumers.queues.includes(queue) || services.topology.planned.queue(name)?.stated.includes('x-delivery-limit'))
    return undefined;
  const { isOrdered } = consumers.get(queue);
  return hasSingleConsumer || isOrdered ? limit : undefined;
}

/** A partitioned queue gets one finding, under its one name. */
export function deliveryLimitFindings(census: Census[], application?: Runtime): Finding[] {
  const limits = new Map<string, number>();
  for (const { name, listed } of census) {
    const limit = listed && unwantedLimitOf(listed, application);
    if (limit !== undefined) limits.set(logicalQueueOf(name), limit);
  }
  return Array.from(limits, ([queue, limit]) => ({
    check: 'delivery-limit',
    subject: queue,
    problem: `${quote(queue)} keeps an order and has a delivery limit of ${limit}. Deploys and long waits count against it, so healthy messages can be dead-lettered.`,
    cure: `RabbitMQ cannot change it in place. Give the queue a new name, no deliveryLimit, and replaces: ${quote(queue)}.`,
  }));
}
