// What tsconfig.json says about decorators and the target. Types are checked by `npm run typecheck`, not here.
const swc = {
  jsc: {
    target: 'es2023',
    parser: { syntax: 'typescript', decorators: true },
    transform: { legacyDecorator: true, decoratorMetadata: true },
  },
};

export default {
  testMatch: ['<rootDir>/{test,sample}/**/*.test.ts'],
  extensionsToTreatAsEsm: ['.ts'],
  transform: { '\\.ts$': ['@swc/jest', swc] },
  moduleNameMapper: {
    '^nestjs-warren$': '<rootDir>/lib/index.ts',
    '^nestjs-warren/(testing|contracts|postgres|dashboard)$': '<rootDir>/lib/$1/index.ts',
    '^\\./page-bundle\\.js$': '<rootDir>/test/support/page-bundle.ts',
    // Fastify's middleware plugin requires a version that is ESM alone, which jest cannot do on Node 20. Nest's serves.
    '^path-to-regexp$': '<rootDir>/node_modules/path-to-regexp',
    '^(\\.{1,2}/.*)\\.js$': '$1',
  },
  modulePathIgnorePatterns: ['<rootDir>/dist', '<rootDir>/.cache'],
  testEnvironment: '<rootDir>/test/jest/environment.js',
  testSequencer: '<rootDir>/test/jest/sequencer.js',
  setupFilesAfterEnv: ['<rootDir>/test/support/save-time.ts'],
  globalSetup: '<rootDir>/test/support/rabbit/global-setup.js',
  globalTeardown: '<rootDir>/test/support/rabbit/global-teardown.js',
  // Tests mostly wait for a broker, so two workers pay even on two cores, where jest would choose one.
  maxWorkers: 2,
  testTimeout: 30_000,
};
