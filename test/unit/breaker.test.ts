import { expect, test } from '@jest/globals';
import { Breaker } from '../../lib/consuming/dispatch/breaker.js';
import { manualClock } from '../support/manual-clock.js';

const COOL_DOWN = 30_000;

/** `waiting` holds the names of the messages that could be probes. A name's letter is its key. */
function breaking(countsKeys = false, waiting: string[] = []) {
  const clock = manualClock();
  const events: string[] = [];
  const runOf = (name: string) => ({ key: name[0], messages: [{ identity: name, attempt: 1 }] });
  const breaker = new Breaker(
    { failures: 3, coolDown: COOL_DOWN, countsKeys },
    {
      clock,
      promote(matches) {
        const probe = waiting.findLast((name) => matches(runOf(name)));
        return probe !== undefined && events.push(`probe ${probe}`) > 0;
      },
      wake() {},
      hasOtherWork: () => waiting.length > 0,
      opened: () => events.push('opened'),
      stayedOpen: () => events.push('stayed open'),
      closed: () => events.push('closed'),
    },
  );
  const run = (name: string, succeeds: boolean) => {
    const job = runOf(name);
    expect(breaker.admits()).toBe(true);
    breaker.started(job);
    const counts = !succeeds && breaker.countsAsAttempt(job, new Error('boom'));
    breaker.ended(job, succeeds);
    return counts;
  };
  return { breaker, events, pass: clock.pass, fail: (name) => run(name, false), succeed: (name) => run(name, true) };
}

test('an outage opens it after one check, uses no attempt, and gets one call in each cool-down', () => {
  const { breaker, events, fail, succeed, pass } = breaking(false, ['a', 'b', 'c', 'd', 'e']);
  expect(['a', 'b', 'c', 'e'].map(fail)).toEqual([false, false, false, false]);
  expect([events.splice(0), breaker.admits()]).toEqual([['probe e', 'opened'], false]);

  pass(COOL_DOWN);
  expect([fail('d'), breaker.admits()]).toEqual([false, false]);
  pass(COOL_DOWN);
  succeed('e');
  expect(events).toEqual(['probe d', 'stayed open', 'probe e', 'closed']);
});

test('a check that succeeds shows that the failed messages are bad, and their next failures count', () => {
  const { breaker, events, fail, succeed } = breaking(false, ['good']);
  ['a', 'b', 'c'].forEach(fail);
  succeed('good');
  expect(['a', 'b', 'c', 'a', 'b', 'c'].map(fail)).toEqual(Array(6).fill(true));
  expect([events, breaker.isOpen]).toEqual([['probe good'], false]);
});

test('one success in an outage lets only a message that fails alone use its attempts', () => {
  const { fail, succeed, pass } = breaking();
  ['a', 'b', 'c'].forEach(fail);
  pass(COOL_DOWN);
  succeed('d');
  expect(['a', 'a', 'b', 'a'].map(fail)).toEqual([true, true, false, false]);
});

test('where it counts keys, one key never opens it, and is tried once in a cool-down', () => {
  const { breaker, fail } = breaking(true);
  ['a1', 'a1', 'a1', 'a1', 'b1'].forEach(fail);
  expect([breaker.isOpen, breaker.delayAfterFailure(1000)]).toEqual([false, COOL_DOWN]);
  fail('c1');
  expect(breaker.isOpen).toBe(true);
});
