// A retry that keeps its place is never early and keeps its attempt, whichever instance runs it.
import { formatTime } from '../history.js';
import { ms, retriesInPlace, retryDelays } from '../scenario.js';

/** Recording a failure takes a few round trips, each of which may wait for a slow confirm. */
const ROUND_TRIPS = 3;
const LEAST_TIME_TO_RECORD = 10;

/** Whether the instance had the chance to tell the broker how this call ended. */
function couldBeRecorded({ instance, startedAt, endedAt, interruptedBy }, history) {
  const isUnderWay = ({ from, to }) => from <= endedAt + LEAST_TIME_TO_RECORD && endedAt <= to;
  if (interruptedBy || history.spellsOf('memoryAlarm', 'stopBroker').some(isUnderWay)) return false;
  const confirmDelays = history
    .spellsOf('slowConfirms')
    .filter(isUnderWay)
    .map(({ event }) => ms(event.by));
  const recordedAt = endedAt + LEAST_TIME_TO_RECORD + ROUND_TRIPS * Math.max(0, ...confirmDelays);
  // A call can start at the very moment of a cut, before its channel has heard of it.
  return !history.cuts.some((cut) => cut.instance === instance && cut.at >= startedAt && cut.at <= recordedAt);
}

/** Each call of each message, with what its earlier calls demand of it: a due time, and a range for its attempt. */
function* expectations({ scenario, history }) {
  if (!retriesInPlace(scenario)) return;
  const delays = retryDelays(scenario);
  for (const message of history.messages.values()) {
    const expected = { dueAt: 0, least: 1, most: 1 };
    for (const call of message.calls) {
      const [attempt, outcome] = [call.attemptOf(message), call.outcomeOf(message)];
      yield { message, call, attempt, ...expected };
      const hasFailed = outcome === 'failed' || outcome === 'unavailable';
      // After its last attempt, it comes again only if its ack was lost.
      if (outcome === 'handled' || outcome === 'refused' || (hasFailed && attempt > delays.length)) break;
      if (hasFailed) expected.most++;
      if (!couldBeRecorded(call, history)) continue;
      if (outcome === 'deferred') expected.dueAt = call.endedAt + ms(scenario.handler.defersFor);
      // With a breaker, a failure may be part of an outage, and then it uses no attempt.
      if (scenario.consumer?.breaker) expected.least = attempt;
      else if (hasFailed) Object.assign(expected, { least: attempt + 1, dueAt: call.endedAt + delays[attempt - 1] });
    }
  }
}

export const retryChecks = {
  *'retry-too-early'(world) {
    for (const { message, call, dueAt } of expectations(world))
      if (call.startedAt < dueAt)
        yield `${message.id} ran again at ${formatTime(call.startedAt)}, but was due at ${formatTime(dueAt)}.`;
  },

  *'wrong-attempt'(world) {
    for (const { message, call, attempt, least, most } of expectations(world))
      if (attempt < least || attempt > most)
        yield `${message.id} ran as attempt ${attempt} at ${formatTime(call.startedAt)}, and not as ${attempt < least ? least : most}.`;
  },
};
