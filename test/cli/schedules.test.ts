import { expect, test } from '@jest/globals';
import { warrenProcess } from './warren.js';

const printed = async (command, ...flags) =>
  (await warrenProcess([command, 'test/cli/fixtures/schedules.js', ...flags])).stdout;

test('a schedule is in the diagram, the definitions and the AsyncAPI document', async () => {
  const [diagram, definitions, document] = await Promise.all([
    printed('topology'),
    printed('topology', '--json', '--delays=known').then(JSON.parse),
    printed('asyncapi').then(JSON.parse),
  ]);

  const shown = diagram.replace(/#(\d+);/g, (_entity, code) => String.fromCodePoint(Number(code)));
  expect(shown).toContain('"report<br>0 3 * * * (Europe/Berlin)"');

  const argumentsOf = (queue) => definitions.queues.find(({ name }) => name === queue)?.arguments;
  expect(['report', 'warren.v2.state.report', 'warren.v2.state-copy.report'].map(argumentsOf)).toMatchObject([
    { 'x-single-active-consumer': true },
    { 'x-single-active-consumer': true },
    { 'x-max-length': 1 },
  ]);

  expect(Object.values(document.operations)).toMatchObject([
    { 'x-queue': 'report', 'x-schedule': { cron: '0 3 * * *', timeZone: 'Europe/Berlin', missed: 'latest' } },
  ]);
  expect(JSON.stringify(document)).toContain('scheduledFor');
});
