import main, { NOT_SLOW } from '../jest/main.config.js';

/** These test what happens between the library and the broker, so the oldest Nest and the locked one are enough. */
const APART_FROM_NEST = [
  ['dead-letters', 'existing-topology', 'fair-keys', 'flow', 'healthy-messages', 'healthy-messages-rate-limit'],
  ['look-ahead', 'order', 'ordered-retries', 'partition-handover', 'partitions', 'per-key-limits', 'refused-topology'],
  ['relay', 'replacing', 'reply-bundles', 'returns', 'stored-format', 'topology', 'young-queues'],
].flat();
const leftOut = process.env.WARREN_TEST_NEST_RUN === 'oldest' ? [] : APART_FROM_NEST;

export default {
  ...main,
  testMatch: [
    '<rootDir>/test/e2e/**/*.test.ts',
    '<rootDir>/test/versions/*.spec.ts',
    ...NOT_SLOW,
    ...leftOut.map((name) => `!**/test/e2e/${name}.test.ts`),
  ],
  modulePathIgnorePatterns: ['<rootDir>/dist', '<rootDir>/.cache/(?!nest/)'],
  moduleNameMapper: {
    '^@nestjs/(.*)$': `${process.env.WARREN_TEST_NEST}/node_modules/@nestjs/$1`,
    ...main.moduleNameMapper,
  },
};
