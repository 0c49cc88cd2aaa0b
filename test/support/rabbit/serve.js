// Keeps the shared nodes up between test runs: `npm run brokers`.
import { once } from 'node:events';
import { selectedVersions } from './shared.js';
import { startSharedNodes } from './start-shared.js';

if (selectedVersions().length === 0) {
  console.error('No RabbitMQ to start: none is installed, or WARREN_TEST_BROKERS leaves them all out.');
  process.exit(1);
}

const { descriptors, dispose } = await startSharedNodes();
console.error(`RabbitMQ ${selectedVersions().join(' and ')} will run until Ctrl-C. In the shell that runs the tests:`);
console.log(`export WARREN_TEST_NODES='${descriptors.replaceAll("'", "'\\''")}'`);

// Neither the nodes nor signal listeners keep a process alive.
const keepAlive = setInterval(() => {}, 3_600_000);
await Promise.race([once(process, 'SIGINT'), once(process, 'SIGTERM')]);
clearInterval(keepAlive);
await dispose();
