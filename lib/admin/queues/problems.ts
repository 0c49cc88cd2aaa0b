// What needs a person, judged from counts alone.
import { describeGap } from '../../consuming/stream/position.js';
import { formatDuration } from '../../util/duration.js';
import { quote } from '../../util/errors.js';
import { counted } from '../../util/counted.js';
import { SURVEY } from '../../util/tuning/admin.js';
import type { NamespaceOverview, Overview, QueueOverview } from './overview.js';

export interface Problem {
  /** With `stalled`, messages are not moving. With `dead-letters`, some wait for a person's decision. */
  kind: 'stalled' | 'dead-letters';
  text: string;
  /** The queue that it is about. For dead letters, the one that they left. */
  queue?: string;
}

/** A longer backlog, or more dead letters in one queue, are a problem. */
export interface Thresholds {
  ready: number;
  dead: number;
}

/** The outbox table. `age` is the milliseconds since the oldest message of the backlog was due. */
export interface OutboxOverview {
  backlog: number;
  age: number;
  stuck: number;
}

const messages = (count: number): string => counted(count, 'message');

function* problemsOfQueue(overview: QueueOverview, most: Thresholds): Generator<Problem> {
  const { name: queue, missing, consumers, deadLetterQueue, expectsConsumer } = overview;
  const [ready, deadLetters] = [overview.ready ?? 0, overview.deadLetters ?? 0];
  const stalled = (text: string): Problem => ({ kind: 'stalled', queue, text: `${quote(queue)} ${text}.` });

  if (overview.group?.gap)
    yield { kind: 'stalled', queue, text: describeGap(`The group ${quote(queue)}`, overview.group.gap) };
  if (missing) yield stalled('does not exist');
  if (consumers === 0 && ready > 0) yield stalled(`holds ${messages(ready)} and has no consumer`);
  else if (consumers === 0 && expectsConsumer && !missing) yield stalled('has no consumer');
  if (ready > most.ready) yield stalled(`holds ${messages(ready)}, more than ${most.ready}`);
  if (deadLetterQueue !== null && deadLetters > most.dead)
    yield {
      kind: 'dead-letters',
      queue,
      text: `${quote(deadLetterQueue)} holds ${counted(deadLetters, 'dead letter')}.`,
    };
}

function* problemsOfNamespace(
  { namespace, unrelayed, parked }: NamespaceOverview,
  most: Thresholds,
): Generator<Problem> {
  const queue = `${namespace}.parked`;
  if (unrelayed)
    yield { kind: 'stalled', text: `Nobody relays ${counted(unrelayed, 'due message')} of ${quote(namespace)}.` };
  if (parked && parked > most.dead)
    yield { kind: 'dead-letters', queue, text: `${quote(queue)} holds ${messages(parked)}.` };
}

export function* problemsOfOutbox({ backlog, age, stuck }: OutboxOverview): Generator<Problem> {
  if (age > SURVEY.outboxStuckAfter) {
    const since = formatDuration(Math.floor(age / 60_000) * 60_000);
    yield { kind: 'stalled', text: `The outbox holds ${messages(backlog)}, and the oldest has been due for ${since}.` };
  }
  if (stuck > 0)
    yield { kind: 'stalled', text: `The outbox holds ${messages(stuck)} that the broker would neither take nor park.` };
}

export function problemsOf(
  { queues, namespaces }: Overview,
  most: Thresholds = { ready: Infinity, dead: 0 },
): Problem[] {
  const problems = [
    ...queues.flatMap((queue) => [...problemsOfQueue(queue, most)]),
    ...namespaces.flatMap((namespace) => [...problemsOfNamespace(namespace, most)]),
  ];
  // Queues may share a dead-letter queue.
  return [...new Map(problems.map((problem) => [problem.text, problem])).values()];
}
