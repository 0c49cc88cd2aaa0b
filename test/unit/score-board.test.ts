import { afterEach, expect, jest, test } from '@jest/globals';
import { ScoreBoard } from '../../lib/consuming/crashes/score-board.js';
import { Journal } from '../../lib/consuming/journal.js';
import { systemClock } from '../../lib/util/clock.js';
import { deferred, sleep } from '../support/waiting.js';

afterEach(() => void jest.restoreAllMocks());

test('asks all writers at once whether they are alive, and adds the weight of those that have died', async () => {
  const entries = new Map([
    ['running', { score: 1, weightIfDead: 2, writer: 'alive' }],
    ['crashed', { score: 1, weightIfDead: 2, writer: 'dead' }],
    ['also crashed', { score: 0, weightIfDead: 1, writer: 'dead' }],
    ['ended', { score: 4, weightIfDead: 0, writer: 'stopped' }],
  ]);
  jest.spyOn(Journal.prototype, 'read').mockResolvedValue(entries);
  const [asked, answers] = [[], deferred()];
  const send = async ({ routingKey }) => {
    asked.push(routingKey);
    await answers.promise;
    if (routingKey === 'dead') throw new Error('No queue takes it.');
  };
  const names = { newInstanceQueue: () => 'own', isInstanceQueue: () => true };
  const board = new ScoreBoard({ topology: { names }, publisher: { send }, connector: { clock: systemClock } });

  const scores = board.read();
  await sleep(0);
  expect(asked).toEqual(['alive', 'dead']);
  answers.resolve();

  expect(Object.fromEntries(await scores)).toEqual({
    running: { points: 1, isFinal: false },
    crashed: { points: 3, isFinal: true },
    'also crashed': { points: 1, isFinal: true },
    ended: { points: 4, isFinal: true },
  });
});
