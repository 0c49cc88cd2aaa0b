// What a running application knows of a queue, beyond the broker's counts.
import type { QueueOverview } from '../admin/queues/overview.js';
import type { ConsumedQueue } from '../runtime/consumed-queue.js';
import { counted } from '../util/counted.js';
import { quote } from '../util/errors.js';
import { DASHBOARD } from '../util/tuning/admin.js';
import type { QueueNote } from './api.js';

type Noter = (queue: ConsumedQueue) => QueueNote | undefined;

const local = (tone: QueueNote['tone'], label: string, detail: string): QueueNote => ({
  tone,
  label,
  detail,
  isLocal: true,
});

const state: Noter = ({ state, problem, consumer }) => {
  if (state === 'paused') return local('warning', 'Paused', 'The application has paused its consumer.');
  if (state !== 'consuming') return local('problem', 'Not consuming', problem?.message ?? `Its consumer is ${state}.`);
  return consumer.blockedReason ? local('problem', 'Blocked', consumer.blockedReason) : undefined;
};

const breaker: Noter = ({ consumer }) =>
  consumer.breaker?.isOpen
    ? local('problem', 'Breaker open', 'Its breaker is open, so messages wait until a trial succeeds.')
    : undefined;

const waitingKeys: Noter = ({ consumer }) => {
  const keys = consumer.waitingKeys
    .sort((one, other) => other.messages - one.messages)
    .slice(0, DASHBOARD.keysReported);
  if (keys.length === 0) return undefined;
  const list = keys.map(({ key, messages }) => `${quote(key)} (${counted(messages, 'message')})`).join(', ');
  return consumer.blockingKeys.length > 0
    ? local('problem', 'Keys blocking', `These keys fill its look-ahead, so others may wait: ${list}.`)
    : local('neutral', 'Keys waiting', `The keys with the most waiting: ${list}.`);
};

const nextTick: Noter = ({ schedule }) => {
  if (!schedule) return undefined;
  const next = new Date(schedule.nextTick).toISOString();
  const label = `Next tick ${next.replace('T', ' ').replace(/(:00)?\.000Z$/, '')} UTC`;
  return { tone: 'neutral', label, detail: `It runs at ${schedule.rule.timetable.description}.`, isLocal: false };
};

/** The page shows whatever these return, so a new kind of note needs only a function here. */
const NOTERS = [state, breaker, waitingKeys, nextTick];

export const notesOn = (queue: ConsumedQueue): QueueNote[] => NOTERS.flatMap((noter) => noter(queue) ?? []);

/** These come from the broker, so they hold for every instance. */
export function streamNotesOn({ retained, group }: QueueOverview): QueueNote[] {
  const note = (label: string, detail: string): QueueNote[] => [{ tone: 'neutral', label, detail, isLocal: false }];
  if (group)
    return note(
      `Lag ${group.lag}`,
      `It has yet to finish ${counted(group.lag, 'message')} of the stream ${quote(group.stream)}.`,
    );
  if (retained === undefined) return [];
  return note('Stream', `It keeps ${retained === null ? 'its messages' : counted(retained, 'message')}, read or not.`);
}
