import { expect, test } from '@jest/globals';
import { BrokerError } from '../../lib/broker/broker-error.js';
import { ifFound } from '../../lib/cli/lookup.js';

test('the command takes a queue whose node is down for one that it cannot ask about, not for a missing one', async () => {
  const missing = new BrokerError(404, "NOT_FOUND - no queue 'q' in vhost '/'");
  const down = new BrokerError(
    404,
    "NOT_FOUND - home node 'a@b' of durable queue 'q' in vhost '/' is down or inaccessible",
  );

  expect(await ifFound(Promise.reject(missing))).toBeUndefined();
  await expect(ifFound(Promise.reject(down))).rejects.toBe(down);
});
