import { expect, test } from '@jest/globals';
import { Dispatcher } from '../../lib/consuming/dispatch/dispatcher.js';
import { range } from '../support/handlers.js';
import { manualClock } from '../support/manual-clock.js';

function dispatching(concurrency: number, rules = {}) {
  const clock = manualClock();
  const dispatcher = new Dispatcher<any>({ concurrency, gates: [], ...rules }, clock);
  const started: string[] = [];
  let sequence = 0;
  return {
    dispatcher,
    started,
    pass: clock.pass,
    /** A name's letter is its key. */
    add(name: string, more = {}) {
      const key = /^[a-z]/.exec(name)?.[0];
      dispatcher.add({
        name,
        key,
        sequence: ++sequence,
        notBefore: 0,
        keyConcurrency: 1,
        start: () => started.push(name),
        ...more,
      });
    },
    end: (name: string) => dispatcher.release(dispatcher.running.find((job) => job.name === name)),
  };
}

test('where it follows arrival, jobs start in that order whatever their keys', () => {
  const { add, end, started } = dispatching(1, { followsArrival: true });
  const names = ['a1', 'a2', 'b1', '1', 'a3'];
  names.forEach((name) => add(name));
  names.forEach(end);
  expect(started).toEqual(names);
});

test('otherwise keys take turns', () => {
  const { add, end, started } = dispatching(1);
  ['a1', 'a2', 'a3', 'b1', 'b2'].forEach((name) => add(name));
  range(5).forEach(() => end(started.at(-1)!));
  expect(started).toEqual(['a1', 'b1', 'a2', 'b2', 'a3']);
});

test('a retry waits at the head of its key, and holds no slot', () => {
  const { add, end, pass, started } = dispatching(1);
  ['a1', 'a2', 'b1'].forEach((name) => add(name));
  add('a1 again', { sequence: 1, notBefore: 10 });
  end('a1');
  end('b1');
  pass(9);
  expect(started).toEqual(['a1', 'b1']);
  pass(1);
  end('a1 again');
  expect(started).toEqual(['a1', 'b1', 'a1 again', 'a2']);
});

test('the retries of a batch keep their order when the first fails again', () => {
  const { add, end, started } = dispatching(1);
  add('a batch', { sequence: 1 });
  add('a later', { sequence: 3 });
  add('a1', { sequence: 1 });
  add('a2', { sequence: 2 });
  end('a batch');
  add('a1 again', { sequence: 1 });
  range(4).forEach(() => end(started.at(-1)!));
  expect(started).toEqual(['a batch', 'a1', 'a1 again', 'a2', 'a later']);
});

function gate(isOpen: boolean) {
  const state = { isOpen, asked: 0, starts: 0 };
  return Object.assign(state, { admits: () => (state.asked++, state.isOpen), started: () => state.starts++ });
}

test('a job starts only past every gate, and no gate is charged for one that another holds', () => {
  const gates = [gate(true), gate(false)];
  const { add, dispatcher, started } = dispatching(2, { gates });
  ['1', '2', '3'].forEach((name) => add(name));
  expect([started, gates[0].starts]).toEqual([[], 0]);

  gates[1].isOpen = true;
  dispatcher.wake();
  expect([started, gates.map(({ starts }) => starts)]).toEqual([
    ['1', '2'],
    [2, 2],
  ]);
});

test('a closed gate is asked once for each of 20,000 arrivals', () => {
  const closed = gate(false);
  const { add } = dispatching(100, { gates: [closed] });
  range(20_000).forEach((number) => add(String(number)));
  expect(closed.asked).toBe(20_000);
});

test('a promoted job starts next', () => {
  const closed = gate(false);
  const { add, dispatcher, started } = dispatching(1, { gates: [closed] });
  ['1', '2', '3', '4'].forEach((name) => add(name));
  expect(dispatcher.promote(({ name }) => name === '5', 'newest')).toBe(false);
  expect(dispatcher.promote(({ name }) => name < '4', 'newest')).toBe(true);
  closed.isOpen = true;
  dispatcher.wake();
  expect(started).toEqual(['3']);
});

test('withdrawing what waits frees its keys, but not those that run', () => {
  const { add, end, pass, dispatcher, started } = dispatching(5);
  ['a1', 'a2'].forEach((name) => add(name));
  add('b1', { notBefore: 10 });
  const names = dispatcher.withdraw(() => true).map(({ name }) => name);
  expect([names.sort(), dispatcher.hasWaiting]).toEqual([['a2', 'b1'], false]);

  ['a3', 'b2'].forEach((name) => add(name));
  pass(10);
  expect(started).toEqual(['a1', 'b2']);
  end('a1');
  expect(started).toEqual(['a1', 'b2', 'a3']);
});
