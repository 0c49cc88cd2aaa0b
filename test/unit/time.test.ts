import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { formatDuration, toMilliseconds } from '../../lib/util/duration.js';
import { GeneratedNames } from '../../lib/message/stored-format.js';
import { RetrySchedule } from '../../lib/consuming/outcome/retry-schedule.js';
import { ALL_RUNGS, DUE, queueOf, rungFor } from '../../lib/delay/ladder.js';

const names = new GeneratedNames('warren');

test.each([
  [250, 250],
  [0.2, 1],
  ['250', 250],
  ['1.1s', 1100],
  ['30 m', 1_800_000],
  ['7d', 604_800_000],
])('the duration %j is %i ms', (duration, milliseconds) => {
  expect(toMilliseconds(duration, 'delay')).toBe(milliseconds);
  expect(toMilliseconds(formatDuration(milliseconds), 'delay')).toBe(milliseconds);
});

test('waits never outlast a delay, and leave under a second of it, in few hops through known queues', () => {
  const check = (delay: number, hopTime: number) => {
    let left = delay;
    for (let rung, hops = 1; (rung = rungFor(left)) !== DUE; hops++) {
      expect([ALL_RUNGS.includes(rung), hops <= 9]).toEqual([true, true]);
      left -= Number(queueOf(names, rung).arguments['x-message-ttl']);
      expect(left).toBeGreaterThanOrEqual(0);
      left -= hopTime;
    }
    expect(left).toBeLessThan(1000);
  };
  fc.assert(fc.property(fc.integer({ min: 1, max: 10 ** 11 - 1 }), fc.integer({ min: 0, max: 50 }), check), {
    seed: 1,
  });
  expect(ALL_RUNGS).toHaveLength(81);
});

test('a jittered delay stays within its range, and is one that start-up has prepared for', () => {
  const check = (delay: number, jitter: number) => {
    const schedule = new RetrySchedule({ retries: 4, delay, factor: 3, maxDelay: delay * 10, jitter });
    const possible = schedule.possibleDelays();
    [1, 3, 9, 10].forEach((factor, index) => {
      const chosen = schedule.delayAfter(index + 1)!;
      expect([
        chosen >= Math.floor(delay * factor * (1 - jitter)),
        chosen <= delay * factor,
        possible.has(chosen),
      ]).toEqual([true, true, true]);
    });
    expect(schedule.delayAfter(5)).toBeUndefined();
  };
  fc.assert(fc.property(fc.integer({ min: 1, max: 1e6 }), fc.double({ min: 0, max: 1, noNaN: true }), check), {
    seed: 1,
    numRuns: 300,
  });
  const schedule = new RetrySchedule({ delay: '10s', jitter: true });
  expect(new Set(Array.from({ length: 100 }, () => schedule.delayAfter(1))).size).toBeGreaterThan(5);
});
