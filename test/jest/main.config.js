// Every test that is not slow, without the extended suites.
import slow from './slow.config.js';
import all from '../../jest.config.js';

export const NOT_SLOW = slow.testMatch.map((pattern) => `!${pattern}`);

/** Each of these takes long because it has many cases on each server. With them, `npm test` would take over five minutes. */
export const EXTENDED = [
  'e2e/{deploys,healthy-messages,look-ahead,ordered-retries,partition-handover,per-key-limits,recovery}',
  'e2e/{refused-topology,relay,replacing,slow-handlers,young-queues}',
  'interop/tenant',
  'postgres/{adapters,dashboard,operation,setups,streams}',
].map((suites) => `**/test/${suites}.test.ts`);

export default {
  ...all,
  rootDir: '../..',
  testMatch: [...all.testMatch, ...NOT_SLOW, ...EXTENDED.map((pattern) => `!${pattern}`)],
  // These start no nodes, and a worker spends most of its time waiting.
  maxWorkers: 5,
};
