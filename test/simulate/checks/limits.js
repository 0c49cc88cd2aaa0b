// No limit is exceeded. Every limit is counted where the user sees it: at the entry of the method.
import { formatTime, idsOf } from '../history.js';
import { keyConcurrency, limitOfKey, ms, orderingKey, slotCount } from '../scenario.js';

/** What one instance's open breaker may let through in a cool-down. */
const PROBES_PER_COOL_DOWN = 5;

function groupBy(calls, keyOf) {
  const groups = new Map();
  for (const call of calls) {
    if (!groups.has(keyOf(call))) groups.set(keyOf(call), []);
    groups.get(keyOf(call)).push(call);
  }
  return groups.values();
}

/** The first call that makes more than `max` starts within `per`. */
const firstExcess = (calls, max, per) =>
  calls.find((call, index) => index >= max && call.startedAt - calls[index - max].startedAt < per);

/** The first call that makes more than `limit` run at once. */
function firstOverlap(calls, limit) {
  let running = [];
  return calls.find((call) => {
    running = [...running.filter(({ endedAt }) => endedAt > call.startedAt), call];
    return running.length > limit;
  });
}

const keyOfCall = ({ messages }) => messages[0].key;

/** When enough different keys or messages had failed in a row, in this outage, that the breaker must have opened. */
function openingTime(scenario, calls, outage) {
  const lastOther = calls.filter((call) => call.outage !== outage && call.startedAt <= outage.since);
  const since = Math.max(0, ...lastOther.map(({ endedAt }) => endedAt));
  const failures = calls
    .filter((call) => call.outage === outage && call.startedAt >= since && !call.interruptedBy)
    .filter(({ outcomes }) => outcomes.length > 0 && outcomes.every((outcome) => outcome === 'unavailable'))
    .sort((a, b) => a.endedAt - b.endedAt);
  const failed = new Set();
  return failures.find(({ messages: [message] }) => {
    failed.add(orderingKey(scenario, message) ?? message);
    // One key or message alone is no proof of an outage.
    return failed.size >= Math.max(2, scenario.consumer.breaker.failures);
  })?.endedAt;
}

export const limitChecks = {
  *concurrency({ scenario, history }) {
    const limit = slotCount(scenario);
    for (const calls of groupBy(history.calls, ({ instance }) => instance)) {
      const excess = firstOverlap(calls, limit);
      if (excess) yield `${excess.instance.name} ran more than ${limit} handlers at ${formatTime(excess.startedAt)}.`;
    }
  },

  *'key-concurrency'({ scenario, history }) {
    if (!scenario.consumer?.perKey?.concurrency) return;
    for (const calls of groupBy(history.calls, keyOfCall)) {
      const key = keyOfCall(calls[0]);
      const limit = keyConcurrency(scenario, key);
      const excess = firstOverlap(calls, limit);
      if (excess) yield `More than ${limit} handlers of ${key} ran at ${formatTime(excess.startedAt)}.`;
    }
  },

  *'key-rate-limit'({ scenario, history }) {
    for (const calls of groupBy(history.calls, keyOfCall)) {
      const key = keyOfCall(calls[0]);
      const { max, per } = limitOfKey(scenario, 'rateLimit', key) ?? {};
      const excess = max && firstExcess(calls, max, ms(per));
      if (excess)
        yield `More than ${max} handlers of ${key} started in the ${per} up to ${formatTime(excess.startedAt)}.`;
    }
  },

  *'batch-size'({ scenario, history }) {
    const size = scenario.consumer?.batch?.size ?? 1;
    for (const { messages } of history.calls) if (messages.length > size) yield `${idsOf(messages)} came in one batch.`;
  },

  *'rate-limit'({ scenario, history }) {
    const { max, per } = scenario.consumer?.rateLimit ?? {};
    const excess = max && firstExcess(history.calls, max, ms(per));
    if (excess) yield `More than ${max} handlers started in the ${per} up to ${formatTime(excess.startedAt)}.`;
  },

  *'runs-while-paused'({ history }) {
    for (const { wasPaused, instance, messages, startedAt } of history.calls)
      if (wasPaused) yield `${instance.name} started ${idsOf(messages)} at ${formatTime(startedAt)}, while paused.`;
  },

  *'breaker-lets-calls-through'({ scenario, history }) {
    const { coolDown } = scenario.consumer?.breaker ?? {};
    if (!coolDown) return;
    for (const calls of groupBy(history.calls, ({ instance }) => instance)) {
      for (const outage of new Set(calls.flatMap((call) => call.outage ?? []))) {
        const openedAt = openingTime(scenario, calls, outage);
        const probes = calls.filter(
          (call) => call.outage === outage && call.startedAt > openedAt && call.outcomes.includes('unavailable'),
        );
        const excess = firstExcess(probes, PROBES_PER_COOL_DOWN, ms(coolDown));
        if (excess)
          yield `${excess.instance.name} called the dead provider over ${PROBES_PER_COOL_DOWN} times in the ${coolDown} up to ${formatTime(excess.startedAt)}.`;
      }
    }
  },
};
