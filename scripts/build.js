// Builds the package, then the sample. With --package: the package alone, from scratch.
import { execFileSync } from 'node:child_process';
import { chmodSync, rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { isAbsolute } from 'node:path';
import { rollup } from 'rollup';
import { bundlePage } from './page.js';

const compiler = createRequire(import.meta.url).resolve('typescript/bin/tsc');
const isPackage = process.argv.includes('--package');
const page = bundlePage();
const ENTRY_POINTS = ['index', 'contracts/index', 'dashboard/index', 'postgres/index', 'testing/index', 'cli/warren'];

/** The record of what is up to date lives with the output, so that deleting one deletes the other. */
function compile(project, outDir, ...flags) {
  const output = ['--outDir', outDir, '--incremental', '--tsBuildInfoFile', `${outDir}/.tsbuildinfo`];
  execFileSync(process.execPath, [compiler, '-p', project, ...output, ...flags], { stdio: 'inherit' });
}

/** Node takes half a millisecond to load each module, which came to a seventh of an application's start-up. */
async function join(from, to) {
  const bundle = await rollup({
    input: Object.fromEntries(ENTRY_POINTS.map((name) => [name, `${from}/${name}.js`])),
    external: (id) => !id.startsWith('.') && !isAbsolute(id),
    onLog: (level, log, handle) => log.code !== 'THIS_IS_UNDEFINED' && handle(level, log),
    treeshake: false,
  });
  rmSync(`${to}/chunks`, { recursive: true, force: true });
  await bundle.write({ dir: to, chunkFileNames: 'chunks/shared-[hash].js', minifyInternalExports: false });
}

function writePage(outDir, exporting) {
  const statements = Object.entries(page).map(([name, text]) => `${exporting}${name} = ${JSON.stringify(text)};\n`);
  writeFileSync(`${outDir}/dashboard/page-bundle.js`, statements.join(''));
}

if (isPackage) rmSync('dist', { recursive: true, force: true });

// Both formats ship: ESM alone breaks jest in Nest 11 projects, CommonJS alone crashes Nest 12 on Node 20.
compile('tsconfig.json', 'dist/modules', '--declarationDir', 'dist/esm');
writePage('dist/modules', 'export const ');
await join('dist/modules', 'dist/esm');
compile('scripts/tsconfig.cjs.json', 'dist/cjs');
writePage('dist/cjs', 'exports.');
writeFileSync('dist/cjs/package.json', '{ "type": "commonjs" }\n');
chmodSync('dist/esm/cli/warren.js', 0o755);

if (!isPackage) compile('sample', 'sample/dist');
