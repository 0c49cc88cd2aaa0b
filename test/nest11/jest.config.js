import base from '../../jest.config.js';

export default {
  ...base,
  rootDir: '../..',
  testMatch: ['<rootDir>/{test/e2e,sample}/**/*.test.ts', '<rootDir>/test/nest11/*.spec.ts'],
  moduleNameMapper: { '^@nestjs/(.*)$': '<rootDir>/test/nest11/node_modules/@nestjs/$1', ...base.moduleNameMapper },
};
