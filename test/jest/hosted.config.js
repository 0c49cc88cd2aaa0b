// The suites for order, requeues and dead letters. They also run on RabbitMQ 4.0, which counts requeues as the hosted
// versions 4.0 to 4.2 do.
import main from './main.config.js';

const SUITES = [
  'conformance/{consuming,dead-lettering}',
  'e2e/{order,partitions,partition-handover,deploys,flow,slow-handlers,retries,dead-letters}',
  'e2e/healthy-messages*',
];

export default { ...main, testMatch: SUITES.map((suite) => `<rootDir>/test/${suite}.test.ts`) };
