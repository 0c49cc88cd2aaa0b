// npm run test:transfers -- [--version 4.3] [--seed 1] [--transfers 100000] [--faults 100] [--failovers 0] [--nodes 3] [--leaks]
import { runFromCommandLine } from '../command-line.js';
import { runTransfers } from './transfers.js';

await runFromCommandLine(runTransfers, ['seed', 'transfers', 'faults', 'failovers', 'nodes'], { leaks: 'leaks' });
