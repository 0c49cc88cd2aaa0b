// Builds the package, then the sample. With --package: the package alone, from scratch.
import { execFileSync } from 'node:child_process';
import { chmodSync, rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';

const compiler = createRequire(import.meta.url).resolve('typescript/bin/tsc');
const isPackage = process.argv.includes('--package');

/** The record of what is up to date lives with the output, so that deleting one deletes the other. */
function compile(project, outDir, ...flags) {
  const output = ['--outDir', outDir, '--incremental', '--tsBuildInfoFile', `${outDir}/.tsbuildinfo`];
  execFileSync(process.execPath, [compiler, '-p', project, ...output, ...flags], { stdio: 'inherit' });
}

if (isPackage) rmSync('dist', { recursive: true, force: true });

// Both formats ship: ESM alone breaks jest in Nest 11 projects, CommonJS alone crashes Nest 12 on Node 20.
compile('tsconfig.json', 'dist/esm');
compile('scripts/tsconfig.cjs.json', 'dist/cjs');
writeFileSync('dist/cjs/package.json', '{ "type": "commonjs" }\n');
chmodSync('dist/esm/cli/warren.js', 0o755);

if (!isPackage) compile('sample', 'sample/dist');
