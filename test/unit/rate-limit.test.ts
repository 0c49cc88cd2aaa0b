import { expect, test } from '@jest/globals';
import { RateLimit } from '../../lib/consuming/dispatch/rate-limit.js';

test('a rate limit lets few permits lapse when each start keeps the thread busy', async () => {
  let now = 0;
  let marks = 0;
  let starts = 0;
  const services: any = { connector: { clock: { now: () => now } }, publisher: { send: async () => marks++ } };

  await new Promise<void>((resolve) => {
    const limit = new RateLimit(services, { max: 60, per: 1000, queue: 'marks' }, wake);
    function wake() {
      if (starts >= 1000) return resolve();
      while (limit.admits(undefined, 100)) {
        limit.started();
        starts++;
        now += 15;
      }
    }
    wake();
  });

  expect(starts / marks).toBeGreaterThan(0.97);
});
