import { expect, test } from '@jest/globals';
import { Prefetch } from '../../lib/consuming/source/prefetch.js';
import { Scheduler } from '../../lib/consuming/scheduler.js';
import { range } from '../support/handlers.js';

function scheduling(concurrency: number, gates: any[] = []) {
  let now = 0;
  let timers: { at: number; fire(): void }[] = [];
  const clock: any = {
    now: () => now,
    setTimer(delay, fire) {
      const timer = { at: now + delay, fire };
      timers.push(timer);
      return { cancel: () => (timers = timers.filter((each) => each !== timer)) };
    },
  };
  const scheduler = new Scheduler<any>(concurrency, gates, clock);
  const started: string[] = [];
  return {
    scheduler,
    started,
    /** A name's letter is its key. */
    add(name: string, more = {}) {
      const key = /^[a-z]/.exec(name)?.[0];
      scheduler.add({ name, key, notBefore: 0, isRepeat: false, start: () => started.push(name), ...more });
    },
    end(name: string) {
      const job = scheduler.running.find((each) => each.name === name);
      scheduler.ended(job);
      scheduler.release(job);
    },
    pass(time: number) {
      now += time;
      const due = timers.filter(({ at }) => at <= now);
      timers = timers.filter(({ at }) => at > now);
      for (const timer of due) timer.fire();
    },
  };
}

test('with one slot, jobs start in order of arrival whatever their keys', () => {
  const { add, end, started } = scheduling(1);
  const names = ['a1', 'a2', 'b1', '1', 'a3'];
  names.forEach((name) => add(name));
  names.forEach(end);
  expect(started).toEqual(names);
});

test('a repeat rests at the head of its key, and holds no slot', () => {
  const { add, end, pass, started } = scheduling(1);
  ['a1', 'a2', 'b1'].forEach((name) => add(name));
  add('a1 again', { isRepeat: true, notBefore: 10 });
  end('a1');
  end('b1');
  pass(9);
  expect(started).toEqual(['a1', 'b1']);
  pass(1);
  end('a1 again');
  expect(started).toEqual(['a1', 'b1', 'a1 again', 'a2']);
});

test('a job starts only past every gate, and no gate is charged for one that another holds', () => {
  const gate = (isOpen: boolean) => ({
    isOpen,
    starts: 0,
    admits() {
      return this.isOpen;
    },
    started() {
      this.starts++;
    },
  });
  const gates = [gate(true), gate(false)];
  const { add, scheduler, started } = scheduling(2, gates);
  ['1', '2', '3'].forEach((name) => add(name));
  expect([started, gates[0].starts]).toEqual([[], 0]);

  gates[1].isOpen = true;
  scheduler.wake();
  expect([started, gates.map(({ starts }) => starts)]).toEqual([
    ['1', '2'],
    [2, 2],
  ]);
});

test('removing what waits frees its keys, but not those that run', () => {
  const { add, end, pass, scheduler, started } = scheduling(5);
  ['a1', 'a2'].forEach((name) => add(name));
  add('b1', { notBefore: 10 });
  expect(
    scheduler
      .remove(() => true)
      .map(({ name }) => name)
      .sort(),
  ).toEqual(['a2', 'b1']);
  expect(scheduler.hasWaiting).toBe(false);

  ['a3', 'b2'].forEach((name) => add(name));
  pass(10);
  expect(started).toEqual(['a1', 'b2']);
  end('a1');
  expect(started).toEqual(['a1', 'b2', 'a3']);
});

test.each([
  [0, 100],
  [25, 11],
  [500, 1],
])('handlers of %s ms get a prefetch of %s', (time, size) => {
  const prefetch = new Prefetch({ least: 1, most: 100 }, () => true);
  range(20).forEach(() => prefetch.handled(time));
  expect(prefetch.size).toBe(size);
});

test('a prefetch does not grow on returned messages, and is 1 while they keep coming back', () => {
  const prefetch = new Prefetch({ least: 4, most: 100 }, () => true);
  prefetch.received(true, 1, 0);
  range(20).forEach(() => prefetch.handled(0));
  expect(prefetch.size).toBe(4);
  prefetch.received(true, 5, 0);
  expect(prefetch.size).toBe(1);
  prefetch.received(false, 0, 1000);
  prefetch.handled(0);
  expect(prefetch.size).toBe(100);
});
