// Generates Prisma clients for the tests' schema, without the network.
import { execFile } from 'node:child_process';
import { mkdir, mkdtemp, readFile, realpath, rm, symlink, writeFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { join, resolve } from 'node:path';
import { promisify } from 'node:util';

const require = createRequire(import.meta.url);
const folders: string[] = [];
let newest: Promise<any> | undefined;
let oldest: Promise<any> | undefined;

/** Resolves to the client's folder. `cli` and `client` are the names under which the two packages are installed. */
async function generate(cli: string, client: string, adapt = (schema: string) => schema) {
  await mkdir('.cache', { recursive: true });
  const folder = resolve(await mkdtemp('.cache/prisma-'));
  folders.push(folder);
  await mkdir(join(folder, 'node_modules/@prisma'), { recursive: true });
  await symlink(await realpath(`node_modules/${cli}`), join(folder, 'node_modules/prisma'));
  await symlink(await realpath(`node_modules/${client}`), join(folder, 'node_modules/@prisma/client'));
  await writeFile(join(folder, 'package.json'), '{}');
  await writeFile(join(folder, 'schema.prisma'), adapt(await readFile('test/support/postgres/schema.prisma', 'utf8')));
  // With these it downloads no engine.
  const engines = { PRISMA_SCHEMA_ENGINE_BINARY: '/bin/true', PRISMA_QUERY_ENGINE_LIBRARY: '/bin/true' };
  const env = { ...process.env, CHECKPOINT_DISABLE: '1', ...engines };
  await promisify(execFile)(process.execPath, ['node_modules/prisma/build/index.js', 'generate'], { env, cwd: folder });
  return join(folder, 'client');
}

export const newestPrismaClient = () =>
  (newest ??= generate('prisma', '@prisma/client').then((folder) => require(join(folder, 'index.js')).PrismaClient));

async function replaceIn(file: string, text: string, replacement: string) {
  await writeFile(file, (await readFile(file, 'utf8')).replace(text, replacement));
}

/** Prisma 6 downloads its native engine. The same Rust code comes in its package as WebAssembly, which is used here. */
async function generateOldest() {
  const folder = await generate('prisma-oldest', 'prisma-client-oldest', (schema) =>
    schema
      .replace('generator client {', '$&\n  previewFeatures = ["driverAdapters"]')
      .replace('datasource db {', '$&\n  url = "postgres://unused"'),
  );
  const entry = join(folder, 'wasm.js');
  const engine = "new WebAssembly.Module(require('node:fs').readFileSync(`${__dirname}/query_engine_bg.wasm`))";
  await replaceIn(entry, "(await import('#wasm-engine-loader')).default", `{ default: ${engine} }`);
  // This build is meant for edge runtimes, and its stand-in for Buffer misreads Node's. The native build uses Node's.
  await replaceIn(
    join(folder, 'runtime/wasm.js'),
    'b.isBuffer(e))return{prisma__',
    'Buffer.isBuffer(e))return{prisma__',
  );
  // It never cancels the timer of a transaction's timeout, which would keep the test process alive.
  const unreferenced = 'const setTimeout = (...args) => globalThis.setTimeout(...args).unref();';
  await replaceIn(join(folder, 'query_engine_bg.js'), '"use strict";', `$&${unreferenced}`);
  return require(entry).PrismaClient;
}

export const oldestPrismaClient = () => (oldest ??= generateOldest());

export async function removeGeneratedClients() {
  newest = oldest = undefined;
  await Promise.all(folders.splice(0).map((folder) => rm(folder, { recursive: true })));
}
