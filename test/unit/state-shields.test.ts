import { expect, test } from '@jest/globals';
import { shieldsOf } from '../../lib/cli/shields.js';
import { planStateLock } from '../../lib/consuming/lock/state-queues.js';
import { GeneratedNames } from '../../lib/message/stored-format.js';

test("a lock's queues are shielded, and the copy of its state still drops the one before it", () => {
  const names = new GeneratedNames('warren');
  const queues = planStateLock(names, 'report');
  const shields: any[] = shieldsOf({ queues, exchanges: [], bindings: [] }, names, new Set());
  const applying = ({ name }) =>
    shields.filter(({ pattern }) => new RegExp(pattern).test(name)).sort((a, b) => b.priority - a.priority)[0];

  expect(queues.map((queue) => applying(queue).definition.overflow)).toEqual(['reject-publish', undefined]);
});
