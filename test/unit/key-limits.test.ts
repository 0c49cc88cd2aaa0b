import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { KeyLimits } from '../../lib/consuming/dispatch/key-limits.js';
import { StartLog } from '../../lib/consuming/dispatch/start-log.js';
import { PER_KEY } from '../../lib/util/tuning/dispatch.js';
import { range } from '../support/handlers.js';
import { manualClock } from '../support/manual-clock.js';

const jobOf = (key: string, takenOverAt = -Infinity): any => ({ key, source: { name: 'q', takenOverAt } });

function run(limits: KeyLimits, job) {
  expect(limits.delayOf(job)).toBe(0);
  limits.started(job);
  limits.enter(job, () => undefined);
}

test('a start log never allows more than its limit in a window, and stays small', () => {
  const gaps = fc.array(fc.nat(40), { minLength: 300, maxLength: 600 });
  const check = (max: number, pauses: number[]) => {
    const log = new StartLog(1000);
    const starts: number[] = [];
    let now = 0;
    for (const pause of pauses) {
      now += pause;
      for (let delay; (delay = log.delay(max, now)) > 0;) now += delay;
      log.add(now);
      starts.push(now);
      expect(log.groups.length).toBeLessThanOrEqual(2 * PER_KEY.exactStarts + 2);
    }
    expect(starts.slice(max).filter((time, index) => time - starts[index] <= 1000)).toEqual([]);
  };
  fc.assert(fc.property(fc.integer({ min: 1, max: 200 }), gaps, check), { seed: 1, numRuns: 25 });
});

test('a start counts from the moment that its method is entered, and holds its place until then', () => {
  const clock = manualClock();
  const limits = new KeyLimits({ rateLimit: () => ({ max: 1, per: 100 }) }, clock);
  const slow = jobOf('a');
  limits.delayOf(slow);
  limits.started(slow);
  clock.pass(500);
  expect([limits.delayOf(jobOf('a')), limits.delayOf(jobOf('b'))]).toEqual([101, 0]);
  limits.enter(slow, () => undefined);
  clock.pass(60);
  expect(limits.delayOf(jobOf('a'))).toBe(41);
});

test('after a takeover a short window is waited out, and a long one goes on from its saved starts', () => {
  const clock = manualClock();
  const rules = { rateLimit: (key) => ({ max: 1, per: key === 'short' ? 1000 : 60_000 }) };
  const next = new KeyLimits(rules, clock);
  const saveStarts = async (_source, key, groups, per) => next.restore(key, structuredClone(groups), per);
  const first = new KeyLimits(rules, clock, { saveStarts });
  ['short', 'long'].forEach((key) => run(first, jobOf(key)));

  expect(['short', 'long', 'unused'].map((key) => next.delayOf(jobOf(key, 0)))).toEqual([
    1001,
    60_001 + PER_KEY.savedAhead,
    0,
  ]);
});

test('idle keys are forgotten', () => {
  const clock = manualClock();
  const limits = new KeyLimits({ rateLimit: () => ({ max: 1, per: 1000 }) }, clock);
  for (const key of range(100).map(String)) {
    run(limits, jobOf(key));
    limits.hold(key, 50);
  }
  expect(limits.size).toBe(200);
  clock.pass(PER_KEY.sweepInterval);
  expect(limits.size).toBe(0);
});
