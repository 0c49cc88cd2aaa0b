// npm run test:chaos -- [--version 4.3] [--seed 1] [--messages 200000] [--faults 100] [--ack-first] [--ignore-keys] [--no-stream]
import { runChaos } from './chaos.js';
import { runFromCommandLine } from './command-line.js';

const switches = { 'ack-first': 'ackFirst', 'ignore-keys': 'ignoreKeys', 'no-stream': 'noStream' };
await runFromCommandLine(runChaos, ['seed', 'messages', 'faults'], switches);
