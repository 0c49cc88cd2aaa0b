// How soon after the trouble everything must be done. The bounds assume the worst: that all work runs one by one.
import {
  keyRateLimits,
  longestWindow,
  longJobTime,
  looksLikeOutage,
  ms,
  retryDelays,
  sum,
  RESTART_DELAY,
} from './scenario.js';

/** For reconnects, handovers and late polls. It is well below an ack timeout, which must not be what ends a stall. */
const GRACE = ms('5m');

/** Good messages flow within this many cool-downs, however many bad ones came first. */
export const COOL_DOWNS_TO_RECOVER = 10;

/** How often a message may crash a process before it is dead-lettered. */
const CRASHES = 25;

const intervalOf = (rateLimit) => (rateLimit ? ms(rateLimit.per) / rateLimit.max : 0);

/** The longest that one call takes from what all keys share: a slot, a batch and the queue's rate limit. */
export function timePerTurn({ consumer = {}, handler }) {
  return ms(consumer.timeout ?? handler.takes) + ms(consumer.batch?.wait) + intervalOf(consumer.rateLimit);
}

/** The same, with the wait for its key's rate limit. */
export const timePerCall = (scenario) =>
  timePerTurn(scenario) + Math.max(0, ...keyRateLimits(scenario).map(intervalOf));

/** The simulation's late polls can double each wait for a rate limit. */
export const timeForGoodMessages = (scenario, count) => 2 * count * timePerCall(scenario);

export function timeToFinish(scenario, messages) {
  const { consumer = {}, handler } = scenario;
  const retries = retryDelays(scenario);
  const call = timePerCall(scenario);
  const coolDown = ms(consumer.breaker?.coolDown);
  const window = longestWindow(scenario);
  const timeFor = (message) => {
    // A crash wastes the permits that the process had taken.
    if (message.fault?.startsWith('crashes')) return CRASHES * (call + window + coolDown + RESTART_DELAY);
    if (looksLikeOutage(message)) return sum(retries) + (retries.length + 2) * 2 * (call + coolDown);
    return message.fault === 'failsOnce' ? sum(retries) + 2 * call + coolDown : call;
  };
  const waitsUnderWay = Math.max(0, ...retries) + ms(handler.defersFor) + window + longJobTime(scenario);
  return (
    GRACE + COOL_DOWNS_TO_RECOVER * (coolDown && coolDown + call) + 2 * (waitsUnderWay + sum(messages.map(timeFor)))
  );
}
