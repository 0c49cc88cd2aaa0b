// Only a message's own failures, or its own crashing of the process, may dead-letter it.
import { countOf } from '../history.js';
import { retryDelays } from '../scenario.js';

/** A message that was alone in a process that vanished this often cannot be told from one that crashes it. */
const SUSPICIOUS_DEATHS = 2;

function looksLikeCrasher({ calls }) {
  const deaths = calls.filter(({ wasAlone, interruptedBy }) => wasAlone && interruptedBy !== 'shutdown');
  return deaths.length >= SUSPICIOUS_DEATHS;
}

/** If the provider served another message between two failures of this one, no breaker can know that it was down again. */
function failedAroundASuccess(message, { calls }) {
  const failures = message.calls.filter((call) => ['failed', 'unavailable'].includes(call.outcomeOf(message)));
  if (failures.length < 2) return false;
  return calls.slice(failures[0].number, failures.at(-1).number).some(({ outcomes }) => outcomes.includes('handled'));
}

function deservesDeadLetter(message, { scenario, history }) {
  if (countOf(message, 'refused', 'crashed') > 0 || looksLikeCrasher(message)) return true;
  const outageCounts = !scenario.consumer?.breaker || failedAroundASuccess(message, history);
  const failures = outageCounts ? countOf(message, 'failed', 'unavailable') : countOf(message, 'failed');
  return failures > retryDelays(scenario).length;
}

const deadLetters = ({ messages }) => [...messages.values()].filter(({ deadLetter }) => deadLetter);

export const deadLetterChecks = {
  *'healthy-dead-lettered'(world) {
    const wronged = deadLetters(world.history).filter((message) => !deservesDeadLetter(message, world));
    if (wronged.length === 0) return;
    const [{ id, calls, deadLetter }] = wronged;
    const others = wronged.length > 1 ? `, and so were ${wronged.length - 1} more` : '';
    yield `${id} was dead-lettered (${deadLetter}) after ${calls.length} calls through no fault of its own${others}.`;
  },

  *'dead-letter-not-logged'({ history }) {
    const lines = history.logLines.filter((line) => /dead-letter/i.test(line));
    const named = new Set(lines.flatMap((line) => line.match(/\bm\d+\b/g) ?? []));
    for (const message of deadLetters(history)) {
      if (!named.has(message.id))
        yield `${message.id} was dead-lettered (${message.deadLetter}), and no warning or error says so.`;
    }
  },
};
