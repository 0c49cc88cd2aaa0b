export default {
  testMatch: ['<rootDir>/{test,sample}/**/*.test.ts'],
  extensionsToTreatAsEsm: ['.ts'],
  transform: { '\\.ts$': ['ts-jest', { useESM: true, tsconfig: 'test/tsconfig.json' }] },
  moduleNameMapper: {
    '^nestjs-warren$': '<rootDir>/lib/index.ts',
    '^nestjs-warren/testing$': '<rootDir>/lib/testing/index.ts',
    '^(\\.{1,2}/.*)\\.js$': '$1',
  },
  modulePathIgnorePatterns: ['<rootDir>/dist', '<rootDir>/.cache'],
  globalSetup: '<rootDir>/test/support/rabbit/global-setup.js',
  globalTeardown: '<rootDir>/test/support/rabbit/global-teardown.js',
  // Tests mostly wait for a broker, so two workers pay even on two cores, where jest would choose one.
  maxWorkers: 2,
  testTimeout: 30_000,
};
