import { expect, test } from '@jest/globals';
import { Ledger } from './ledger.js';

const called = (details = {}) => ({ event: 'called', at: 0, kind: 'event', ...details });
const settled = (outcome: string, at = 1) => ({ event: 'settled', at, outcome });
const started = (at: number, attempt = 1) => ({ event: 'started', at, attempt });
const threw = (at: number) => ({ event: 'threw', at, attempt: 1 });
const handled = { event: 'handled', at: 9999 };
const confirmed = settled('confirmed');

function ledgerOf(entries: object[]) {
  const ledger = new Ledger();
  for (const entry of entries) ledger.add('process', { id: 'm', ...entry });
  return ledger;
}

const verdictOf = (ledger: Ledger) => ledger.violations(60_000).map(({ what }) => what);

test.each([
  ['lost', [called(), confirmed, started(2)]],
  ['arrived although reported as not sent', [called(), settled('not-sent'), started(2)]],
  ['arrived although never published', [started(2), handled]],
  ['delayed too little', [called({ delay: 300 }), confirmed, started(299), handled]],
  ['retried too soon', [called(), confirmed, started(2), threw(3), started(202, 2), handled]],
  ['not settled by its deadline', [called()]],
  ['not settled by its deadline', [called({ timeout: 1000 }), settled('unknown', 10_000)]],
  ['answered with the wrong reply', [called({ kind: 'rpc' }), settled('wrong reply')]],
])('the ledger reports a message that was %s', (what, entries) => {
  expect(verdictOf(ledgerOf(entries))).toEqual([what]);
});

test('the ledger reports a healthy message that is parked, and a second run that no fault explains', () => {
  const verdicts = ['event', 'doomed', 'stray'].map((kind) => {
    const ledger = ledgerOf([called({ kind }), confirmed]);
    ledger.parked('m', 'unroutable');
    return verdictOf(ledger);
  });
  expect(verdicts).toEqual([['parked although healthy'], [], []]);

  const twice = ledgerOf([called(), confirmed, started(2), started(3), handled]);
  twice.mustRunOnce(['m']);
  expect(verdictOf(twice)).toEqual(['run twice with no fault']);
});

test.each([
  ['a', 'confirmed', ['started before an earlier one of its key had ended']],
  ['a', 'unknown', []],
  ['b', 'confirmed', []],
])('the ledger judges one of key a that overtakes one of key %s that was %s', (partitionKey, outcome, verdict) => {
  const ledger = ledgerOf([called({ partitionKey }), settled(outcome), started(2), handled]);
  for (const entry of [called({ partitionKey: 'a' }), confirmed, started(3), handled])
    ledger.add('process', { id: 'next', ...entry });
  expect(verdictOf(ledger)).toEqual(verdict);
});

test.each([
  [9998, []],
  [10_000, ['held up by another key']],
])('the ledger judges a message that starts at %d, behind a key that ends at 9999', (at, verdict) => {
  const ledger = ledgerOf([called(), confirmed, started(2), handled]);
  for (const entry of [called(), confirmed, started(at), handled]) ledger.add('process', { id: 'next', ...entry });
  ledger.mustPass(['next'], ['m']);
  expect(verdictOf(ledger)).toEqual(verdict);
});

test.each([
  [100, 300, []],
  [100, 301, ['started past the concurrency of its key']],
  [90, 10, ['started past the rate limit of its key']],
])('the ledger judges a limited key that starts every %d ms and runs for %d ms', (interval, duration, verdict) => {
  const ledger = new Ledger();
  for (let index = 0; index < 12; index++) {
    const at = index * interval;
    for (const entry of [
      called({ partitionKey: 'limited' }),
      confirmed,
      started(at),
      { ...handled, at: at + duration },
    ])
      ledger.add(`process ${index % 2}`, { id: `m${index}`, ...entry });
  }
  expect(verdictOf(ledger)).toEqual(verdict);
});

test('the ledger reports a repeated attempt only once the failure should have been recorded', () => {
  const verdicts = [9500, 8000].map((since) => {
    const ledger = ledgerOf([called({ partitionKey: 'a' }), confirmed, started(2), threw(3), started(9000), handled]);
    ledger.mustKeepAttempt('m', since);
    return verdictOf(ledger);
  });
  expect(verdicts).toEqual([[], ['retried in place with an attempt that it had used']]);
});

test('the ledger accepts a delay and a retry that are exactly on time, and counts a second handling', () => {
  const ledger = ledgerOf([
    called({ delay: 300 }),
    confirmed,
    started(300),
    threw(301),
    started(501, 2),
    handled,
    handled,
  ]);
  expect(verdictOf(ledger)).toEqual([]);
  expect(ledger.figures()).toMatchObject({ lost: 0, duplicates: 1 });
});

test('the ledger excuses an unsettled call only if its process was killed before the deadline', () => {
  const verdicts = [100, 50_000].map((killedAt) => {
    const ledger = ledgerOf([called()]);
    ledger.killed('process', killedAt);
    return verdictOf(ledger);
  });
  expect(verdicts).toEqual([[], ['not settled by its deadline']]);
});
