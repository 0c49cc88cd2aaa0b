import { isDeadLetterQueue, SHARED_QUEUES, type GeneratedNames } from '../message/stored-format.js';
import { isGroupQueue, type PlannedQueue, type Topology } from '../topology/plan/topology.js';

/** Higher than any priority that an operator is likely to have set. */
const PRIORITY = 1000;

const escaped = (name: string): string => name.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&');

/** A quorum queue that refuses when it is full, and has nowhere to send what it would drop. */
const holdsDeadLetters = ({ name, arguments: args }: PlannedQueue, targets: ReadonlySet<string>): boolean =>
  (isDeadLetterQueue(name) || targets.has(name)) &&
  args['x-queue-type'] === 'quorum' &&
  args['x-overflow'] === 'reject-publish';

/**
 * Policies that protect generated queues. Only the policy with the highest priority applies to a queue, so these stop a
 * broad policy from expiring or dropping their messages. `targets` are the dead-letter queues that have custom names.
 */
export function shieldsOf({ queues }: Topology, names: GeneratedNames, targets: ReadonlySet<string>): object[] {
  const shield = (subject: string, pattern: string): object => ({
    name: `warren-shield:${subject}`,
    pattern,
    'apply-to': 'queues',
    priority: PRIORITY,
    definition: { overflow: 'reject-publish' },
  });
  // A new copy of a lock's state must replace the old one, and an `overflow` policy would prevent that. This policy
  // therefore only restates a default.
  const copies = {
    ...shield(`${names.namespace}:state-copy`, `^${escaped(names.stateCopy(''))}`),
    priority: PRIORITY + 1,
    definition: { 'dead-letter-strategy': 'at-most-once' },
  };
  return [
    shield(names.namespace, `^${escaped(names.namespace)}\\.${SHARED_QUEUES}`),
    ...(queues.some(({ name }) => name.startsWith(names.stateCopy(''))) ? [copies] : []),
    ...queues
      .filter((queue) => queue.name !== names.parked && (holdsDeadLetters(queue, targets) || isGroupQueue(queue)))
      .map(({ name }) => shield(name, `^${escaped(name)}$`)),
  ];
}
