import { expect, test } from '@jest/globals';
import { TickLedger } from './ticks.js';

test.each([
  [[], [[1000], [2000], [2000, 2500, true], [3000]], 4000],
  [['tick missed'], [[1000], [3000]], 4000],
  [['tick missed'], [[1000], [2000]], 100_000],
  [['tick doubled'], [[1000], [1000, 1500]], 4000],
  [['tick run early'], [[1000, 999]], 4000],
  [['ticks overlapped'], [[1000, 1990], [2000]], 4000],
] as [string[], any[][], number][])('the ledger of ticks finds %j in %j', (expected, runs, now) => {
  const ledger = new TickLedger();
  for (const [tick, at = tick, isRepeat = false] of runs) {
    ledger.add('consumer', 'tick started', { tick, at, isRepeat });
    ledger.add('consumer', 'tick handled', { tick, since: at, at: at + 50 });
  }
  expect(ledger.violations(now).map(({ what }) => what)).toEqual(expected);
});
