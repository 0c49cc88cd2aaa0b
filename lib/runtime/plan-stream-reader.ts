// What a `QueuePlan` needs and does when its methods read a stream.
import type { ConsumerSettings } from '../consuming/consumer.js';
import { planStateLock } from '../consuming/lock/state-queues.js';
import type { StreamSettings } from '../consuming/stream/stream-source.js';
import { deadLetterQueueOf, type GeneratedNames } from '../message/stored-format.js';
import type { BindingOptions } from '../topology/plan/options.js';
import type { TopologyNeed } from '../topology/plan/plan-topology.js';
import { GROUP_DELIVERY_LIMIT } from '../topology/plan/topology.js';
import { aName, refuse, within } from '../util/checks.js';
import { quote } from '../util/errors.js';
import { STREAMS } from '../util/tuning/streams.js';
import type { PlannedHandler, StreamUse } from './planned-handler.js';

/** The part of a `QueuePlan` that is needed here. */
interface ReaderPlan {
  queue: string;
  handlers: readonly PlannedHandler[];
  agreed<Value>(what: string, read: (handler: PlannedHandler) => Value | undefined): Value | undefined;
}

/** The stream gets the handler's bindings. A group has a queue under its name for replays, and a lock with its position. */
export function streamNeeds(
  origin: string,
  { queue, isNameOnly, group }: StreamUse,
  bindings: BindingOptions[],
  names: GeneratedNames,
): Required<Pick<TopologyNeed, 'queues' | 'generated'>> {
  const isOnlyRead = (isNameOnly && bindings.length === 0) || undefined;
  const stream = { ...queue, bindings: [...(queue.bindings ?? []), ...bindings], isOnlyRead };
  if (group === undefined) return { queues: [stream], generated: {} };
  if (group === queue.name) refuse(`${origin}: a group cannot have the name of its stream, ${quote(group)}.`);
  for (const name of [names.stateCopy(group), deadLetterQueueOf(group)])
    within(origin, () => aName(name, "The name of its group's queues"));
  // Like a dead-letter queue, it refuses what it has no room for, and has no dead-letter route of the broker's.
  const replays = { name: group, deliveryLimit: GROUP_DELIVERY_LIMIT, role: 'dead-letter' } as const;
  return { queues: [stream, replays], generated: { queues: planStateLock(names, group) } };
}

/** What the plan's methods agree on. */
export function streamSettingsOf(plan: ReaderPlan): StreamSettings | undefined {
  const stream = plan.agreed('stream', (handler) => handler.stream?.queue.name);
  if (stream === undefined) return undefined;
  const group = plan.agreed('group', (handler) => handler.stream?.group);
  const from = plan.agreed('from', (handler) => handler.stream?.from) ?? (group === undefined ? 'next' : 'first');
  for (const { name, inbox, deadLetter } of group === undefined ? plan.handlers : []) {
    if (inbox) refuse(`${name}: @Inbox keeps its records for a group. Give @StreamConsumer one.`);
    if (deadLetter.keepOrder === false)
      refuse(`${name}: with keepOrder: false a retry waits in its group's queue. Give @StreamConsumer a group.`);
  }
  return { stream, group, from };
}

export function planStreamFlow(plan: ReaderPlan, stream: StreamSettings): ConsumerSettings {
  const { queue, handlers } = plan;
  const concurrency = plan.agreed('concurrency', ({ stated }) => stated.concurrency) ?? 1;
  const batch = Math.max(1, ...handlers.map(({ options }) => options.batch?.size ?? 1));
  const held = Math.max(STREAMS.maxUnfinished, (concurrency + 1) * batch);
  const isKeyed = handlers.some(({ options }) => options.orderBy);
  const hasGroup = stream.group !== undefined;
  return {
    queue,
    // Groups share a stream, so its name alone would not tell their sources apart.
    sources: [`${queue} on ${stream.stream}`, ...(hasGroup ? [queue] : [])],
    stream,
    prefetch: { least: held, most: held },
    concurrency,
    order: 'keys',
    isKeyed,
    looksAhead: false,
    savesWaits: hasGroup,
    isManual: false,
    keyOf: concurrency === 1 && !isKeyed ? () => '' : undefined,
  };
}
