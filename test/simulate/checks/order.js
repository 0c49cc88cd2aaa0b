// Each key keeps its order, and runs one message at a time, wherever the manual promises it.
import { formatTime, idsOf } from '../history.js';
import { keyConcurrency, keysHaveOneOwner, orderingKey } from '../scenario.js';

export const orderChecks = {
  /** A message may come twice. But none may start while an earlier one of its key is still to be tried. */
  *'out-of-order'({ scenario, history, fleet }) {
    if (scenario.deadLetter?.keepOrder === false || (fleet.hasOverlapped && !keysHaveOneOwner(scenario))) return;
    for (const call of history.calls) {
      const earlier = call.overtaken.find(({ calls }) => calls.at(-1)?.number >= call.number);
      if (earlier) yield `${idsOf(call.messages)} started at ${formatTime(call.startedAt)}, ahead of ${earlier.id}.`;
    }
  },

  *'key-runs-twice-at-once'({ scenario, history }) {
    const latest = new Map();
    for (const call of history.calls) {
      for (const key of new Set(call.messages.map((message) => orderingKey(scenario, message)))) {
        if (key === undefined || keyConcurrency(scenario, key) > 1) continue;
        const scope = keysHaveOneOwner(scenario) ? key : `${key} in ${call.instance.name}`;
        const other = latest.get(scope);
        if (other?.endedAt > call.startedAt)
          yield `${idsOf(call.messages)} started at ${formatTime(call.startedAt)}, while ${idsOf(other.messages)} of ${scope} ran.`;
        latest.set(scope, call);
      }
    }
  },
};
