// A full quorum queue drops its message without failing a commit. Where the plan knows the limit, it is checked here.
import type { BrokerChannel } from '../broker/port.js';
import { asCount } from '../message/headers.js';
import type { WireMessage } from '../message/message.js';
import type { Reconciler } from '../topology/reconcile/reconciler.js';
import { queuesOf } from '../topology/reconcile/young-queues.js';
import { PublishError, quote } from '../util/errors.js';

export interface BoundedQueue {
  name: string;
  maxLength: number;
  /** How many of the transaction's messages it gets. */
  arriving: number;
}

export function boundedQueuesOf(topology: Reconciler, messages: readonly WireMessage[]): BoundedQueue[] {
  const arrivals = new Map<string, number>();
  for (const message of messages) {
    for (const name of new Set(queuesOf(topology, message))) arrivals.set(name, (arrivals.get(name) ?? 0) + 1);
  }
  return [...arrivals].flatMap(([name, arriving]) => {
    const given = topology.queue(name)?.arguments ?? {};
    const maxLength = asCount(given['x-max-length']);
    const refuses = given['x-queue-type'] === 'quorum' && given['x-overflow'] === 'reject-publish';
    return refuses && maxLength !== undefined ? [{ name, maxLength, arriving }] : [];
  });
}

export async function refuseOverflow(channel: BrokerChannel, queues: readonly BoundedQueue[]): Promise<void> {
  for (const { name, maxLength, arriving } of queues) {
    const { messages } = await channel.checkQueue(name);
    if (messages + arriving <= maxLength) continue;
    throw new PublishError(
      `The transaction was not committed: queue ${quote(name)} is full. It holds ${messages} messages, its maxLength is ${maxLength}, and ${arriving} more would come.`,
      'refused',
    );
  }
}

/** A quorum queue refuses only once it is past its limit, so one that is not has taken everything. */
export async function reportOverflow(channel: BrokerChannel, queues: readonly BoundedQueue[]): Promise<void> {
  for (const { name, maxLength } of queues) {
    if ((await channel.checkQueue(name)).messages <= maxLength) continue;
    throw new PublishError(
      `The transaction committed, but others filled queue ${quote(name)} meanwhile, and it may have dropped its messages.`,
      'unknown',
    );
  }
}
