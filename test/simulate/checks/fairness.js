// A message waits for its own key, and for one turn of each other key. It never waits for another key's backlog.
import { timePerTurn } from '../deadlines.js';
import { formatTime } from '../history.js';
import { isFair, limitOfKey, longestWindow, ms, slotCount } from '../scenario.js';
import { pollLateness } from '../virtual-time.js';

/** Time for the look-ahead to grow. */
const SLACK = ms('15s');

/** Time for reconnects and for the crash guard, after trouble that stops every key. */
const RECOVERY = ms('5m');

/** A rate limit keeps a margin on top of its window. */
const WINDOW_MARGIN = 1.2;

/** With any of these, the queue may rightly stop for all keys. */
function mayStopAllKeys({ scenario, history, fleet }) {
  const { breaker, rateLimit } = scenario.consumer ?? {};
  const hasCrashes = history.calls.some(({ outcomes }) => outcomes.includes('crashed'));
  // Instances do not take turns for the rate limit that they share.
  return breaker || scenario.limits || hasCrashes || (rateLimit && fleet.hasOverlapped);
}

function allowedWait({ scenario, history }) {
  const { concurrency, prefetch, rateLimit } = scenario.consumer ?? {};
  const keys = new Set([...history.messages.values()].map(({ key }) => key));
  // A handover waits for the running handlers, and so costs a turn even where slots are plenty.
  const turns = 2 + (concurrency || prefetch || rateLimit ? keys.size : 0);
  // A rate limit polls for the end of each window, and the simulation makes that poll late.
  const lateness = rateLimit ? Math.ceil(turns / rateLimit.max) * pollLateness(ms(rateLimit.per)) : 0;
  return SLACK + WINDOW_MARGIN * (turns * timePerTurn(scenario) + ms(rateLimit?.per)) + lateness;
}

/** The spans of time in which all keys may have to wait, by their start. */
function troublesOf({ scenario, history, fleet }) {
  const recovery = RECOVERY + WINDOW_MARGIN * longestWindow(scenario);
  const troubles = history.spells
    .filter(({ event }) => event.do !== 'publish' && event.do !== 'outage')
    .map(({ from, to }) => ({ from, to: to + recovery }));
  // A long job stops other keys only if it has the only slot, or if a handover or a pause has to wait for it.
  const mayBeAwaited = slotCount(scenario) === 1 || (fleet.hasOverlapped && scenario.queue.partitions > 1);
  const longJobs = history.calls
    .flatMap(({ startedAt, busyUntil }) => (busyUntil ? { from: startedAt, to: busyUntil } : []))
    .filter((job) => mayBeAwaited || troubles.some(({ from, to }) => from <= job.to && job.from <= to));
  return [...troubles, ...longJobs].sort((a, b) => a.from - b.from);
}

/** The longest part of this time that lies outside all trouble. */
function longestCalm(from, to, troubles) {
  let longest = 0;
  for (const trouble of troubles) {
    longest = Math.max(longest, Math.min(trouble.from, to) - from);
    from = Math.max(from, trouble.to);
  }
  return Math.max(longest, to - from);
}

export const fairnessChecks = {
  *'key-holds-up-others'(world) {
    const { scenario, history } = world;
    if (!isFair(scenario) || mayStopAllKeys(world)) return;
    const allowed = allowedWait(world);
    const troubles = troublesOf(world);
    const keysFreeAt = new Map();
    for (const call of history.calls) {
      const [message] = call.messages;
      const keyFreeAt = keysFreeAt.get(message.key) ?? 0;
      const readyAt = Math.max(message.publishedAt, keyFreeAt);
      if (call === message.calls[0] && longestCalm(readyAt, call.startedAt, troubles) > allowed)
        yield `${message.id} (${message.key}) could have run at ${formatTime(readyAt)}, but waited until ${formatTime(call.startedAt)}.`;
      const window = WINDOW_MARGIN * ms(limitOfKey(scenario, 'rateLimit', message.key)?.per);
      const deferral = call.outcomes[0] === 'deferred' ? ms(scenario.handler.defersFor) : 0;
      keysFreeAt.set(message.key, Math.max(keyFreeAt, call.startedAt + window, call.endedAt + deferral));
    }
  },
};
