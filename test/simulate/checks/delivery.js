// Nothing is lost, and everything is handled soon after the trouble ends.
import { COOL_DOWNS_TO_RECOVER, timePerCall } from '../deadlines.js';
import { countOf, formatTime, idsOf } from '../history.js';
import { isFair, longestWindow, longJobTime, looksLikeOutage, ms, retryDelays } from '../scenario.js';

/** A message that waits for a retry is in one of the library's own queues. */
function idsInBroker({ broker }) {
  const messages = broker.queues().flatMap((queue) => broker.messages(queue));
  return new Set(messages.map(({ properties }) => properties.messageId));
}

export const deliveryChecks = {
  *lost(world) {
    const { scenario, history, overdue } = world;
    if (overdue.length === 0 || history.abortedBy) return;
    if (scenario.consumer?.ack === 'on-delivery' && history.interruptions > 0) return;
    const kept = idsInBroker(world);
    const lost = history.unfinished().filter(({ id }) => !kept.has(id));
    if (lost.length > 0) yield `${idsOf(lost)}: neither handled nor dead-lettered, and in no queue.`;
  },

  *stalled(world) {
    const { history, overdue, calm } = world;
    if (overdue.length === 0) return;
    const kept = idsInBroker(world);
    const waiting = overdue.filter((message) => kept.has(message.id) || countOf(message, 'handled') > 0);
    if (waiting.length > 0 && !history.abortedBy)
      yield `${idsOf(waiting)}: still waiting long after the trouble ended at ${formatTime(calm.since)}.`;
  },

  /** Slow confirms may slow a queue down, but not stop it. Other trouble may stop it, so this looks only where there is none. */
  *'stopped-by-slow-confirms'({ scenario, history }) {
    if (!scenario.events.every((event) => event.do === 'slowConfirms' || (event.do === 'publish' && !event.fault)))
      return;
    const allowed = ms('1m') + longJobTime(scenario) + 2 * (longestWindow(scenario) + timePerCall(scenario));
    for (const { from, to } of history.spellsOf('slowConfirms')) {
      const waiting = [...history.messages.values()].find(({ calls }) => !(calls[0]?.startedAt < to));
      const lastStart = history.calls.findLast(({ startedAt }) => startedAt < to)?.startedAt ?? 0;
      const since = Math.max(from, lastStart, waiting?.publishedAt ?? to);
      if (to - since > allowed)
        yield `No handler started from ${formatTime(since)} to ${formatTime(to)}, while ${waiting.id} waited.`;
    }
  },

  *'handled-twice'({ history, leftInQueue }) {
    if (history.interruptions > 0) return;
    for (const message of history.messages.values()) {
      const times = countOf(message, 'handled');
      if (times > 1) yield `${message.id} was handled ${times} times, with no crash or lost connection.`;
      if (times > 0 && leftInQueue.includes(message.id)) yield `${message.id} was handled, and is still in the queue.`;
    }
  },

  *'breaker-stays-open'({ scenario, history, calm }) {
    const { breaker, prefetch, rateLimit, concurrency } = scenario.consumer ?? {};
    // These decide by themselves how soon a good message is reached.
    if (rateLimit || scenario.limits || (prefetch && !isFair(scenario))) return;
    if (!breaker || !calm?.unfinished.some(looksLikeOutage) || history.abortedBy) return;
    if (calm.unfinished.some(({ fault }) => fault?.startsWith('crashes'))) return;
    const calls = history.calls.filter(({ endedAt }) => endedAt >= calm.since);
    const success = calls.find(({ outcomes }) => outcomes.includes('handled')) ?? calls.at(-1);
    const queuedCalls = concurrency ? calm.unfinished.length * (retryDelays(scenario).length + 2) : 0;
    const allowed =
      COOL_DOWNS_TO_RECOVER * ms(breaker.coolDown) + (COOL_DOWNS_TO_RECOVER + queuedCalls) * timePerCall(scenario);
    // Reconnects and late polls come on top.
    if (success && success.startedAt - calm.since > allowed + longJobTime(scenario) + ms('10s'))
      yield `No good message ran for ${formatTime(success.startedAt - calm.since)} after the trouble ended.`;
  },
};
