// Under jest, this stands for the module that the build makes, so that the tests need no build. esbuild cannot run
// inside jest's sandbox.
import { execFileSync } from 'node:child_process';

export const { script, styles } = JSON.parse(execFileSync(process.execPath, ['scripts/page.js'], { encoding: 'utf8' }));
