import { expect, test } from '@jest/globals';
import { Cron } from 'croner';
import fc from 'fast-check';
import { dueTicks, type Missed } from '../../lib/schedules/due-ticks.js';
import { Timetable } from '../../lib/schedules/timetable.js';

const at = (time: string) => Date.parse(`2030-${time}Z`);
const shown = (ticks: number[]) => ticks.map((tick) => new Date(tick).toISOString().slice(5, 19));

test.each([
  ['keeps local time', '0 3 * * *', '03-29T12:00', ['03-30T02:00:00', '03-31T01:00:00', '04-01T01:00:00']],
  ['runs a skipped time at the change', '30 2 * * *', '03-30T12:00', ['03-31T01:00:00', '04-01T00:30:00']],
  ['runs a repeated time once', '30 2 * * *', '10-26T12:00', ['10-27T00:30:00', '10-28T01:30:00']],
  ['runs hourly in both hours', '0 * * * *', '10-26T23:30', ['10-27T00:00:00', '10-27T01:00:00', '10-27T02:00:00']],
])('daylight saving in Berlin: %s', (_title, cron, from, expected) => {
  const timetable = new Timetable(Cron, cron, 'Europe/Berlin');
  expect(shown(timetable.between(at(from), Infinity, expected.length))).toEqual(expected);
});

test('the last tick of a span is that which counting finds, also across a change of the clocks', () => {
  const crons = fc.constantFrom('*/20 * * * *', '30 2 * * *', '0 * * * *', '7 15 1-3 * * *', '30 2,3 * * *');
  const hours = fc.integer({ min: 0, max: 8 * 3_600_000 });
  const day = fc.constantFrom(at('03-30T22:00'), at('10-26T22:00'));
  fc.assert(
    fc.property(crons, day, hours, hours, (cron, start, offset, length) => {
      const timetable = new Timetable(Cron, cron, 'Europe/Berlin');
      const [from, to] = [start + offset / 2, start + offset / 2 + length].map(Math.floor);
      expect(timetable.lastBetween(from, to)).toBe(timetable.between(from, to, Infinity).at(-1));
    }),
    { seed: 1, numRuns: 200 },
  );
});

const SECONDLY = '* * * * * *';
const HOURLY = '0 * * * *';

test.each<[string, string, string, Missed, string, string[]]>([
  ['a short gap loses nothing', SECONDLY, SECONDLY, 'skip', '03:00:01', ['02:59:59', '03:00:00', '03:00:01']],
  ['downtime leaves the latest', SECONDLY, SECONDLY, 'latest', '09:00:01', ['09:00:01']],
  ['downtime leaves none', HOURLY, HOURLY, 'skip', '05:30:00', []],
  ['downtime leaves all', HOURLY, HOURLY, 'all', '05:30:00', ['03:00:00', '04:00:00', '05:00:00']],
  ['a denser expression fires no burst', HOURLY, SECONDLY, 'all', '02:59:59', []],
  ['a denser expression keeps a shared tick', HOURLY, SECONDLY, 'skip', '03:00:05', ['03:00:00']],
  ['the old expression holds until then', SECONDLY, HOURLY, 'skip', '03:00:00', ['02:59:59', '03:00:00']],
  ['a change after downtime fires one tick', SECONDLY, HOURLY, 'all', '09:30:00', ['09:00:00']],
  ['a change to another time fires none', HOURLY, '10 * * * *', 'all', '09:30:00', []],
  ['a stored expression that is not valid fires none', 'nonsense', HOURLY, 'all', '09:30:00', []],
])('%s', (_title, stored, cron, missed, now, expected) => {
  const earlier = { cron: stored, timeZone: 'UTC', through: at('01-01T02:59:58') };
  const rule = { timetable: new Timetable(Cron, cron, 'UTC'), missed };
  const due = dueTicks(rule, earlier, at(`01-01T${now}`))!;
  expect(shown(due.ticks)).toEqual(expected.map((time) => `01-01T${time}`));
  expect(dueTicks(rule, due.state, at(`01-01T${now}`))).toBeUndefined();
});
