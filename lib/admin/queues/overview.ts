// A census as people think of it: one line for each queue they named, and one for each namespace.
import {
  deadLetterQueueOf,
  isBrowseLock,
  isCounterQueue,
  isDeadLetterQueue,
  isDelayQueue,
  isDueQueue,
  logicalQueueOf,
} from '../../message/stored-format.js';
import { DEFAULTS } from '../../util/defaults.js';
import { lastingQueuesOf, type Application } from './application.js';
import type { GroupProgress } from './groups.js';
import type { Census } from './survey.js';
import type { NonEmpty } from '../../util/non-empty.js';

/** `null` is a count that could not be had. */
type Count = number | null;

export interface QueueOverview {
  name: string;
  missing: boolean;
  ready: Count;
  unacked: Count;
  /** With partitions, those of the one that has the fewest. */
  consumers: Count;
  deadLetters: Count;
  deadLetterQueue: string | null;
  /** Whether something should be consuming it at all times. */
  expectsConsumer: boolean;
  /** Present for a stream. It keeps what has been read, so these messages are no backlog, and `ready` is `null`. */
  retained?: Count;
  /** Present for the group of a stream. `ready` includes its lag. */
  group?: GroupProgress;
}

export interface NamespaceOverview {
  namespace: string;
  waiting: Count;
  due: Count;
  /** Those of the due messages that are in a queue with no consumer. */
  unrelayed: Count;
  relays: Count;
  parked: Count;
}

export interface Overview {
  queues: QueueOverview[];
  namespaces: NamespaceOverview[];
}

function total(queues: Census[], field: 'ready' | 'unacked' | 'consumers'): Count {
  const counts = queues.filter(({ isMissing }) => !isMissing).map((queue) => queue[field]);
  return counts.every((count) => count !== undefined) ? counts.reduce((sum, count) => sum + count, 0) : null;
}

export function groupBy<T, Key>(items: T[], keyOf: (item: T) => Key): Map<Key, NonEmpty<T>> {
  const groups = new Map<Key, NonEmpty<T>>();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}

/** The namespace of a delay or parking queue. */
export function namespaceOf(queue: string): string | undefined {
  return (isDelayQueue(queue) ? /^(.*?)\.v\d\.(?:delay|due)\b/ : /^(.+)\.parked$/).exec(queue)?.[1];
}

/** Where a queue's dead letters would be. Without the module, only its name and arguments tell. */
function deadLetterQueueFor({ name, listed }: Census, application?: Application): string {
  const source = logicalQueueOf(name);
  if (application?.services.topology.plan.queues.some((queue) => queue.name === source))
    return application.consumers.deadLetterQueueOf(source);
  const { 'x-dead-letter-exchange': exchange, 'x-dead-letter-routing-key': key } = listed?.arguments ?? {};
  return exchange === '' && typeof key === 'string' ? key : deadLetterQueueOf(source);
}

/** Without the application, the sign is a dead-letter route like those that the library gives to the queues of handlers. */
function expectsConsumer(name: string, parts: Census[], application?: Application): boolean {
  if (application) return application.consumers.queues.includes(name);
  return parts.some(
    ({ listed, group }) => group ?? (!listed?.exclusive && listed?.arguments['x-dead-letter-exchange'] === ''),
  );
}

function queuesOf(census: Census[], application?: Application): QueueOverview[] {
  const byName = groupBy(census, ({ name }) => logicalQueueOf(name));
  const targets = new Map(Array.from(byName, ([name, [first]]) => [name, deadLetterQueueFor(first, application)]));
  const allTargets = new Set(targets.values());
  // A dead-letter queue is shown in the line of its source.
  const shownBeside = new Set(Array.from(targets, ([name, target]) => !allTargets.has(name) && target));

  return [...byName].flatMap(([name, parts]): QueueOverview[] => {
    if (shownBeside.has(name)) return [];
    const missing = parts.some(({ isMissing }) => isMissing);
    const unknown = { ready: null, unacked: null, consumers: null, expectsConsumer: false };
    const { isStream, group } = parts[0];
    const ready = total(parts, 'ready');
    if (isStream) return [{ name, missing, ...unknown, deadLetters: null, deadLetterQueue: null, retained: ready }];
    // Its source is gone, or is itself a dead-letter queue.
    if (isDeadLetterQueue(name) || allTargets.has(name)) {
      return ready ? [{ name, missing, ...unknown, deadLetters: ready, deadLetterQueue: name }] : [];
    }
    const target = byName.get(deadLetterQueueFor(parts[0], application))?.filter(({ isMissing }) => !isMissing) ?? [];
    // Dead letters that go to the queue's own dead-letter exchange are not counted here, so a count of zero is unknown.
    const hasOwnRoute = Boolean(parts[0].listed?.arguments['x-dead-letter-exchange']);
    const letters = total(target, 'ready');
    const consumers = Math.min(...parts.map((part) => part.consumers ?? NaN));
    return [
      {
        name,
        missing,
        ready: group ? (ready ?? 0) + group.lag : ready,
        unacked: total(parts, 'unacked'),
        consumers: Number.isNaN(consumers) ? null : consumers,
        deadLetters: hasOwnRoute && letters === 0 ? null : letters,
        deadLetterQueue: target[0]?.name ?? null,
        expectsConsumer: expectsConsumer(name, parts, application),
        ...(group && { group }),
      },
    ];
  });
}

function namespaceOverview(namespace: string, queues: Census[]): NamespaceOverview {
  const kinds = groupBy(queues, ({ name }) => /\.(delay|parked)(\.\d+ms)?$/.exec(name)?.[1] ?? 'due');
  const due = kinds.get('due') ?? [];
  // The broker itself empties a due queue of format v1.
  const relayed = due.filter(({ name }) => isDueQueue(name));
  const isCounted = total(relayed, 'consumers') !== null;
  return {
    namespace,
    waiting: total(kinds.get('delay') ?? [], 'ready'),
    due: total(due, 'ready'),
    unrelayed: isCounted
      ? total(
          relayed.filter(({ consumers }) => consumers === 0),
          'ready',
        )
      : null,
    relays: isCounted ? Math.max(0, ...relayed.map(({ consumers = 0 }) => consumers)) : null,
    parked: total(kinds.get('parked') ?? [], 'ready'),
  };
}

/** What the library counts in queues is no backlog, and is left out. */
export function overviewOf(
  census: Census[],
  application?: Application,
  scope: 'application' | 'virtual host' = 'application',
): Overview {
  const own = application && scope === 'application' ? new Set(lastingQueuesOf(application)) : undefined;
  const shared = groupBy(
    census.filter(({ name }) => !isCounterQueue(name) && !isBrowseLock(name)),
    ({ name }) => namespaceOf(name),
  );
  const named = (shared.get(undefined) ?? []).filter(({ name }) => own?.has(name) ?? true);
  const found = [...shared.keys()].filter((namespace) => namespace !== undefined).sort();
  const namespaces =
    own || found.length === 0 ? [application?.services.topology.names.namespace ?? DEFAULTS.namespace] : found;
  return {
    queues: queuesOf(named, application).sort((one, other) => one.name.localeCompare(other.name, 'en')),
    namespaces: namespaces.map((namespace) => namespaceOverview(namespace, shared.get(namespace) ?? [])),
  };
}
