import { expect, test } from '@jest/globals';
import { warrenProcess } from './warren.js';

const printed = async (command, ...flags) =>
  (await warrenProcess([command, 'test/cli/fixtures/streams.js', ...flags])).stdout;

test('a stream and its group are in the diagram, the definitions and the AsyncAPI document', async () => {
  const [diagram, definitions, document] = await Promise.all([
    printed('topology'),
    printed('topology', '--json', '--delays=known').then(JSON.parse),
    printed('asyncapi').then(JSON.parse),
  ]);

  const [stream, group] = ['history<br>stream', 'analytics<br>group'].map(
    (label) => new RegExp(`(q\\d+)\\(\\["${label}`).exec(diagram)?.[1],
  );
  expect(diagram).toContain(`x0 -->|"paid"| ${stream}`);
  expect(diagram).toContain(`${stream} --> ${group}`);

  const names = definitions.queues.map(({ name }) => name);
  const own = [
    'analytics',
    'analytics.dlq',
    ...['state', 'state-copy', 'waits'].map((kind) => `warren.v2.${kind}.analytics`),
  ];
  const isShielded = (name) => definitions.policies.some(({ pattern }) => new RegExp(pattern).test(name));
  expect(own.filter((name) => !names.includes(name) || !isShielded(name))).toEqual([]);
  expect(definitions.queues.find(({ name }) => name === 'history').arguments['x-queue-type']).toBe('stream');

  expect(Object.values(document.operations)).toMatchObject([{ 'x-stream': 'history', 'x-group': 'analytics' }]);
});
