import all from '../../../jest.config.js';

export default { ...all, rootDir: '../../..', testMatch: ['<rootDir>/test/versions/new-project/*.spec.ts'] };
