// A check is a generator that gets the finished scenario's world, and yields a sentence for each fault that it sees.
import { streamChecks } from '../streams.js';
import { scheduleChecks } from '../schedules.js';
import { deadLetterChecks } from './dead-letters.js';
import { deliveryChecks } from './delivery.js';
import { fairnessChecks } from './fairness.js';
import { limitChecks } from './limits.js';
import { orderChecks } from './order.js';
import { retryChecks } from './retries.js';

const CHECKS = {
  ...deliveryChecks,
  ...deadLetterChecks,
  ...orderChecks,
  ...limitChecks,
  ...retryChecks,
  ...scheduleChecks,
  ...fairnessChecks,
  ...streamChecks,
};

/** The first fault that each check finds. */
export function judge(world) {
  const violations = Object.entries(CHECKS).flatMap(([check, find]) => {
    const [text] = find(world);
    return text ? [{ check, text }] : [];
  });
  return world.history.abortedBy ? [world.history.abortedBy, ...violations] : violations;
}
