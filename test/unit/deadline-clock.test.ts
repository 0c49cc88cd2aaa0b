import { AsyncLocalStorage } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from '@jest/globals';
import { deadlineClock } from '../../lib/util/deadline-clock.js';
import { DEADLINES } from '../../lib/util/defaults.js';

test('a long timer fires once, not early and in no context, unless it is cancelled before or after it is armed', async () => {
  const clock = deadlineClock();
  const context = new AsyncLocalStorage();
  const start = performance.now();
  const fired = [];
  const set = (name) =>
    context.run(name, () =>
      clock.setTimer(DEADLINES.minDelay, () =>
        // Node's timers count whole milliseconds.
        fired.push([name, performance.now() - start >= DEADLINES.minDelay - 2, context.getStore()]),
      ),
    );
  const [first, , middle, late, , last] = ['first', 'kept', 'middle', 'late', 'also kept', 'last'].map(set);
  for (const timer of [first, middle, middle, last]) timer.cancel();
  await sleep(DEADLINES.armAfter + 50);
  late.cancel();
  set('set afterwards');
  while (fired.length < 3) await sleep(20);

  expect(fired.sort()).toEqual(['also kept', 'kept', 'set afterwards'].map((name) => [name, true, undefined]));
});
