// `npm run test:simulate`. docs/simulation.md has its options.
import { register } from 'node:module';

register('./typescript-hooks.js', import.meta.url);

// The library keeps the timer functions that it finds when it loads, so they are replaced first.
const { takeOverProcess } = await import('./virtual-time.js');
takeOverProcess();

const { main } = await import('./command-line.js');
process.exitCode = await main(process.argv.slice(2));
