// Both formats ship: ESM alone breaks jest in Nest 11 projects, CommonJS alone crashes Nest 12 on Node 20.
import { execFileSync } from 'node:child_process';
import { rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';

const compiler = createRequire(import.meta.url).resolve('typescript/bin/tsc');
const tsc = (...flags) =>
  execFileSync(process.execPath, [compiler, '-p', 'tsconfig.json', ...flags], { stdio: 'inherit' });

if (process.argv.includes('--clean')) rmSync('dist', { recursive: true, force: true });
tsc();
tsc('--module', 'commonjs', '--moduleResolution', 'bundler', '--outDir', 'dist/cjs', '--noCheck');
writeFileSync('dist/cjs/package.json', '{ "type": "commonjs" }\n');
