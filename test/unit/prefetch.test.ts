import { expect, test } from '@jest/globals';
import { Prefetch } from '../../lib/consuming/source/prefetch.js';
import { range } from '../support/handlers.js';

function afterHandlersOf(time: number, least: number, most: number) {
  const prefetch = new Prefetch({ least, most });
  range(100).forEach(() => prefetch.handled(time));
  return prefetch;
}

test.each([
  [0, 1, 100, 100],
  [25, 1, 100, 100],
  [125, 1, 100, 3],
  [500, 1, 100, 1],
  [0, 100, 1000, 1000],
  [1000, 100, 1000, 100],
])('handlers of %s ms, %s at a time, take a prefetch of at most %s to %s', (time, least, most, size) => {
  expect(afterHandlersOf(time, least, most).size).toBe(size);
});

test('a prefetch falls back when messages have waited for a slot', () => {
  const prefetch = afterHandlersOf(0, 4, 1000);
  prefetch.slowDown();
  expect(prefetch.size).toBe(4);
});

test('a look-ahead goes past the range, but not past a limit for bytes', () => {
  const prefetch = new Prefetch({ least: 2, most: 2 });
  expect(range(6).map(() => (prefetch.lookFurther(), prefetch.size))).toEqual([100, 400, 1600, 6400, 16_384, 16_384]);
  prefetch.limit(7.5, 1000);
  expect([prefetch.expire(999), prefetch.size]).toEqual([false, 7]);
  prefetch.lookAheadTo(0);
  expect([prefetch.expire(1000), prefetch.size]).toEqual([true, 2]);
});
