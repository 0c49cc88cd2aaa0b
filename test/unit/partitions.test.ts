import { expect, test } from '@jest/globals';
import { headersMatcher } from '../../lib/broker/headers-match.js';
import { partitionHeaders } from '../../lib/message/partition-key.js';
import { GeneratedNames } from '../../lib/message/stored-format.js';
import { basesFor, partitionOf } from '../../lib/topology/plan/partitions.js';
import { Plan } from '../../lib/topology/plan/plan-topology.js';
import { toDefinitions } from '../../lib/cli/definitions.js';
import { toMermaid } from '../../lib/cli/mermaid.js';
import { range } from '../support/handlers.js';

const names = new GeneratedNames('warren');

function planOf(partitions: number) {
  const plan = new Plan(names);
  plan.add([{ origin: 'test', queues: [{ name: 'q', partitions, bindings: [{ exchange: 'e', routingKey: 'k' }] }] }]);
  return plan;
}

test('the hash is stored format', () => {
  // The CRC-32 of this text is the check value of its standard, 0xCBF43926.
  const headers = partitionHeaders('123456789');

  expect(headers).toEqual({
    'warren-partition-key': '123456789',
    'warren-partition-2': '0',
    'warren-partition-3': '1',
    'warren-partition-4': '2',
    'warren-partition-5': '2',
    'warren-partition-8': '3',
  });
  expect([1, 7, 8, 16, 24, 100, 256].map(basesFor)).toEqual([[], [3, 4], [8], [2, 8], [3, 8], [4, 5, 8], [3, 4, 5, 8]]);
});

test('every count has bases', () => {
  for (const index of range(256)) expect(basesFor(index + 1)).toBeDefined();
});

test.each([1, 2, 7, 24, 50])('with %i partitions, one binding takes each key, and the keys spread', (count) => {
  const bindings = planOf(count)
    .bindingsFrom('q.v1.partitions')
    .map(({ destination, arguments: criteria }) => ({ destination, matches: headersMatcher(criteria) }));
  const loads = Array(count).fill(0);
  const strays: number[] = [];

  for (const key of range(count * 200)) {
    const headers = partitionHeaders(`order-${key}`);
    const index = partitionOf(headers, count);
    const reached = bindings.filter(({ matches }) => matches(headers)).map(({ destination }) => destination);
    if (reached.join() !== `q.v1.part.${index}-of-${count}`) strays.push(key);
    loads[index]++;
  }

  expect(strays).toEqual([]);
  expect(Math.max(...loads)).toBeLessThan(200 * 1.5);
});

test('a diagram shows the one name, and the definitions all that is behind it', () => {
  const plan = planOf(2).index.snapshot();

  expect(toMermaid(plan, names)).toEqual([
    'flowchart LR',
    '  x0{{"e<br>topic"}}',
    '  q0(["q<br>partitions: 2"])',
    '  q1(["q.dlq"])',
    '  x0 -->|"k"| q0',
    '  q0 -.->|"dead letters"| q1',
  ]);
  const { queues, exchanges, bindings } = toDefinitions(plan, '/') as Record<string, Record<string, unknown>[]>;
  expect(queues.map(({ name }) => name)).toEqual([
    'q',
    'q.dlq',
    'q.v1.part.0-of-2',
    'q.v1.part.1-of-2',
    'q.v1.instances',
  ]);
  expect(exchanges.map(({ name }) => name).sort()).toEqual(['e', 'q.v1.partitions', 'q.v1.unhashed']);
  expect(bindings).toContainEqual(
    expect.objectContaining({ source: 'e', destination: 'q.v1.partitions', destination_type: 'exchange' }),
  );
});
