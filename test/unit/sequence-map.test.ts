import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { SequenceMap } from '../../lib/util/sequence-map.js';

test('it holds what a Map would, whatever the gaps between numbers and the order in which items leave', () => {
  const check = (steps) => {
    const map = new SequenceMap();
    const model = new Map();
    let last = 0;
    for (const { added, gap, taken, offset, stride } of steps) {
      for (let count = 0; count < added; count++) {
        map.add((last += gap), `item ${last}`);
        model.set(last, `item ${last}`);
      }
      const numbers = Array.from({ length: taken }, (_, index) => Math.min(map.first, last) + offset + index * stride);
      const expected = numbers.map((number) => model.get(number));
      expect(numbers.map((number) => map.get(number))).toEqual(expected);
      expect(numbers.map((number) => map.take(number))).toEqual(expected);
      for (const number of numbers) model.delete(number);
      expect([map.size, map.first, map.values()]).toEqual([
        model.size,
        [...model.keys()][0] ?? Infinity,
        [...model.values()],
      ]);
    }
  };
  const step = fc.record({
    added: fc.nat(1500),
    gap: fc.constantFrom(1, 1, 2),
    taken: fc.nat(1500),
    offset: fc.integer({ min: -3, max: 3 }),
    stride: fc.constantFrom(1, 1, 3),
  });
  fc.assert(fc.property(fc.array(step), check), { seed: 1, numRuns: 40 });
});

test('an item that never leaves does not make it grow', () => {
  const map = new SequenceMap();
  map.add(1, 'stuck');
  for (let number = 2; number < 100_000; number++) {
    map.add(number, 'quick');
    map.take(number);
  }
  expect([map.first, map.values()]).toEqual([1, ['stuck']]);
  expect(map.items.length).toBeLessThan(1000);
});
