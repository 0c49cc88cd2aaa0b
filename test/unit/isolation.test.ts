import { expect, test } from '@jest/globals';
import { Isolation } from '../../lib/consuming/crashes/isolation.js';
import { CRASHES } from '../../lib/util/tuning/consuming.js';
import { manualClock, nextTurn } from '../support/manual-clock.js';

function isolating() {
  const clock = manualClock();
  const isolation = new Isolation(clock);
  const alone = new Map<string, () => void>();
  const ask = (name: string, score = 10) => {
    isolation.started();
    const turn = isolation.takeTurn({ score, isAlone: score >= 10, isRunning: true });
    void turn.then((end) => alone.set(name, () => (isolation.ended(), end())));
  };
  const entered = () =>
    nextTurn()
      .then(nextTurn)
      .then(() => [...alone.keys()]);
  return { isolation, clock, alone, ask, entered };
}

test('suspects run one by one, after the work that runs and before any other', async () => {
  const { isolation, alone, ask, entered } = isolating();
  let wakes = 0;
  isolation.listeners.add(() => wakes++);
  isolation.started();
  ['a', 'b'].forEach((name) => ask(name));
  expect([await entered(), isolation.isWanted]).toEqual([[], true]);

  isolation.ended();
  expect(await entered()).toEqual(['a']);
  alone.get('a')!();
  expect([await entered(), wakes]).toEqual([['a', 'b'], 0]);
  alone.get('b')!();
  await nextTurn();
  expect([isolation.isWanted, wakes]).toEqual([false, 1]);
});

test('a handler that hangs holds up a suspect only for a while', async () => {
  const { isolation, clock, ask, entered } = isolating();
  isolation.started();
  ask('a');
  expect(await entered()).toEqual([]);
  clock.pass(CRASHES.waitForOthers);
  expect(await entered()).toEqual(['a']);
});

test('a turn that is not alone holds up only other suspects, and the highest score goes first', async () => {
  const { isolation, alone, ask, entered } = isolating();
  isolation.started();
  ask('low', 5);
  ask('high', 7);
  expect([await entered(), isolation.isWanted]).toEqual([['high'], false]);
  alone.get('high')!();
  expect(await entered()).toEqual(['high', 'low']);
});
