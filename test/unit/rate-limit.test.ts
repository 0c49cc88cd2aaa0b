import { expect, test } from '@jest/globals';
import { RateLimit } from '../../lib/consuming/dispatch/rate-limit.js';
import { manualClock, nextTurn } from '../support/manual-clock.js';

test('a rate limit lets few permits lapse when each start keeps the thread busy', async () => {
  const clock = manualClock();
  let marks = 0;
  let starts = 0;

  await new Promise<void>((resolve) => {
    const limit = new RateLimit({ max: 60, per: 1000 }, { add: async () => ++marks > 0 }, clock, wake);
    function wake() {
      if (starts >= 1000) return resolve();
      while (limit.admits(undefined, 100)) {
        limit.started({});
        starts++;
        clock.pass(15);
      }
    }
    wake();
  });

  expect(starts / marks).toBeGreaterThan(0.97);
});

test('a permit is valid only while its start would stay counted for a whole window, and can be renewed', async () => {
  const clock = manualClock();
  const countedUntil: number[] = [];
  const add = async (lifetime) => countedUntil.push(clock.now() + lifetime) > 0;
  const limit = new RateLimit({ max: 1, per: 1000 }, { add }, clock, () => undefined);
  expect(limit.admits(undefined, 1)).toBe(false);
  await nextTurn();
  const job: any = {};
  expect(limit.admits(job, 1)).toBe(true);
  limit.started(job);
  expect(limit.isValid(job.permit)).toBe(true);

  clock.pass(countedUntil[0] - 1000 + 1);
  expect(limit.isValid(job.permit)).toBe(false);
  const renewed: any = await new Promise((resolve) => limit.renew(resolve));
  expect(limit.isValid(renewed)).toBe(true);
  expect(countedUntil[1]).toBeGreaterThanOrEqual(renewed.validUntil + 1000);
});
