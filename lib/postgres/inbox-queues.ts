import { deadLetterQueueOf, logicalQueueOf } from '../message/stored-format.js';
import type { Topology } from '../topology/plan/topology.js';

/** The names under which the inbox knows a message. */
export interface InboxQueues {
  queue: string;
  /** The queue that `queue` replaces. Instances that have not been upgraded record their messages under this name. */
  replaced?: string;
}

/** `source` is the queue that a message came from. While an ordered queue is taken over, that may be the replaced one. */
export function inboxQueuesOf(source: string, { queues }: Pick<Topology, 'queues'>): InboxQueues {
  const queue = logicalQueueOf(source);
  const replacements = queues.flatMap(({ name, replaces }) =>
    replaces === undefined
      ? []
      : [
          { queue: name, replaced: replaces },
          { queue: deadLetterQueueOf(name), replaced: deadLetterQueueOf(replaces) },
        ],
  );
  return (
    replacements.find((each) => each.queue === queue) ??
    replacements.find((each) => each.replaced === queue) ?? { queue }
  );
}
