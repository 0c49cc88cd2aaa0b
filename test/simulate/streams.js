// A stream is one more kind of queue in a scenario: `queue: { type: 'stream' }`. Its group has the queue's name.
import { StreamConsumer } from 'nestjs-warren';
import { formatTime, idsOf } from './history.js';
import { isStream, QUEUE } from './scenario.js';

export const streamConsumer = ({ queue, perKey: _perKey, ...options }) =>
  StreamConsumer({ ...options, stream: { ...queue, name: 'history' }, group: QUEUE });

export const streamChecks = {
  *'group-runs-on-two-instances'({ scenario, history }) {
    if (!isStream(scenario)) return;
    for (const call of history.calls) {
      const isBeside = ({ instance, endedAt }) => instance !== call.instance && endedAt > call.startedAt;
      const other = history.calls.slice(0, call.number).find(isBeside);
      if (other)
        yield `${idsOf(call.messages)} started at ${formatTime(call.startedAt)}, while ${other.instance.name} ran ${idsOf(other.messages)}.`;
    }
  },

  /** No stream of a scenario has retention. */
  *'gap-without-cause'({ scenario, history }) {
    if (isStream(scenario)) yield* history.logLines.filter((line) => /has skipped up to|has lost its place/.test(line));
  },
};
