import { expect, test } from '@jest/globals';
import { Mutex } from '../../lib/util/mutex.js';
import { nextTurn } from '../support/manual-clock.js';
import { deferred } from '../support/waiting.js';

test('a task waits for the one before it, and runs although that one fails', async () => {
  const mutex = new Mutex();
  const first = deferred();
  const started: string[] = [];
  const results = Promise.allSettled([
    mutex.run(() => (started.push('first'), first.promise)),
    mutex.run(() => started.push('second')),
  ]);
  await nextTurn();
  expect(started).toEqual(['first']);

  const reason = new Error('boom');
  first.reject(reason);

  expect(await results).toEqual([
    { status: 'rejected', reason },
    { status: 'fulfilled', value: 2 },
  ]);
});
