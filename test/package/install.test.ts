import { createHash } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { mkdir, mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { delimiter, dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import webpack from 'webpack';
import { mustRun, ROOT } from './processes.js';
import { copyRepository, createProject, LONG, npm, pack } from './project.js';

let folder: string;
let tarball: string;
let gitUrl: string;
let node24: string;

const tool = (cwd: string, name: string, ...args: string[]) =>
  mustRun(join(cwd, 'node_modules/.bin', name), args, { cwd, timeout: LONG });

/** The hash of each file of the installed package. */
function installedIn(project: string) {
  const home = join(project, 'node_modules/nestjs-warren');
  const files = (readdirSync(home, { recursive: true }) as string[]).filter((file) =>
    statSync(join(home, file)).isFile(),
  );
  return Object.fromEntries(
    files.map((file) => [
      file,
      createHash('sha256')
        .update(readFileSync(join(home, file)))
        .digest('hex'),
    ]),
  );
}

beforeAll(async () => {
  folder = await mkdtemp(join(tmpdir(), 'warren-package-'));
  const repository = join(folder, 'repository');
  await copyRepository(repository);
  gitUrl = `git+${pathToFileURL(repository)}`;
  tarball = await pack(repository);
  const runtime = join(folder, 'node24');
  await mkdir(runtime);
  await npm(runtime, 'install', '--prefix', runtime, 'node@24');
  node24 = join(runtime, 'node_modules/.bin/node');
}, LONG);

afterAll(() => rm(folder, { recursive: true, force: true }), LONG);

const slowTest = (name: string, body: () => Promise<void>) => test(name, body, LONG);

slowTest('publint and Are the Types Wrong find nothing', async () => {
  const [publint, types] = await Promise.all([
    tool(ROOT, 'publint', 'run', tarball, '--strict'),
    tool(ROOT, 'attw', tarball),
  ]);

  expect(publint.stdout).toContain('All good!');
  expect(types.stdout).toContain('No problems found');
});

describe.each(['nest11-cjs', 'nest12-esm'])('in the project %s, the packed package', (name) => {
  let cwd: string;
  const node = (...args: string[]) => mustRun(process.execPath, args, { cwd, timeout: LONG });

  beforeAll(async () => {
    cwd = join(folder, name);
    await createProject(name, cwd);
    await npm(cwd, 'install', tarball);
  }, LONG);

  test('has the build and the manual, and brings no optional peer', () => {
    const files = Object.keys(installedIn(cwd));

    expect(files).toEqual(expect.arrayContaining(['dist/esm/index.js', 'dist/cjs/index.js', 'docs/cli.md']));
    expect(files.filter((file) => /^(lib|scripts|dist\/modules)|tsbuildinfo/.test(file))).toEqual([]);
    expect(existsSync(join(cwd, 'node_modules/@opentelemetry/api'))).toBe(false);
  });

  slowTest("type-checks, its declarations included, and runs the README's example", async () => {
    await tool(cwd, 'tsc');
    const { stdout } = await node('dist/readme.js');

    expect(stdout).toContain('charged order 7');
    expect(stdout).toContain("reserved: 'tea'");
  });

  slowTest('runs the example and the command on Node 24', async () => {
    const run = (...args: string[]) => mustRun(node24, args, { cwd, timeout: LONG });

    expect((await run('--version')).stdout).toMatch(/^v24\./);
    expect((await run('dist/readme.js')).stdout).toContain('charged order 7');
    expect((await run('node_modules/.bin/warren', 'topology', 'dist/app.module.js')).stdout).toContain('book.lent');
    const env = { PATH: `${dirname(node24)}${delimiter}${process.env.PATH}` };
    const { stdout, stderr } = await mustRun('npm', ['test'], { cwd, env, timeout: LONG });
    expect(stdout + stderr).toMatch(/Tests:? +3 passed/);
  });

  slowTest('is bundled by webpack without a complaint, and runs from the bundle', async () => {
    const stats = await promisify(webpack)({
      mode: 'none',
      target: 'node',
      context: cwd,
      entry: './dist/readme.js',
      output: { path: join(cwd, 'bundle'), filename: 'main.cjs' },
      // Nest's own optional packages are every bundler's concern, and not this one's.
      externals: [
        { 'reflect-metadata': 'commonjs reflect-metadata' },
        ({ request }, done) => done(null, request.startsWith('@nestjs/') ? `commonjs ${request}` : undefined),
      ],
    } as never);
    const { errors, warnings } = (stats as any).toJson({ all: false, errors: true, warnings: true });

    expect([errors, warnings, readdirSync(join(cwd, 'bundle'))]).toEqual([[], [], ['main.cjs']]);
    expect((await node('bundle/main.cjs')).stdout).toContain('charged order 7');
  });

  slowTest('has a dashboard that webpack bundles, page and all, into one file', async () => {
    await writeFile(join(cwd, 'dashboard.cjs'), "module.exports = require('nestjs-warren/dashboard');");
    const stats = await promisify(webpack)({
      mode: 'none',
      target: 'node',
      context: cwd,
      entry: './dashboard.cjs',
      output: { path: join(cwd, 'dashboard-bundle'), filename: 'main.cjs' },
      externals: [/^@nestjs\//],
    } as never);
    const { errors, warnings } = (stats as any).toJson({ all: false, errors: true, warnings: true });

    expect([errors, warnings, readdirSync(join(cwd, 'dashboard-bundle'))]).toEqual([[], [], ['main.cjs']]);
    expect(readFileSync(join(cwd, 'dashboard-bundle/main.cjs'), 'utf8')).toContain('Needs attention');
  });

  slowTest('passes an e2e test on the memory broker', async () => {
    const { stdout, stderr } = await npm(cwd, 'test');

    expect(stdout + stderr).toMatch(/Tests:? +3 passed/);
    expect(stdout + stderr).not.toMatch(/open handle|did not exit|close timed out/);
  });

  slowTest("runs the command, and another copy's command hands over to it", async () => {
    const own = await tool(cwd, 'warren', 'topology', 'dist/app.module.js');

    expect(own.stdout).toContain('-->|"book.lent"|');
    expect(await node(join(ROOT, 'dist/esm/cli/warren.js'), 'topology', 'dist/app.module.js')).toEqual(own);
  });
});

// Once: npm installs every development dependency to build it, and equal bytes need no second round of the tests above.
slowTest('a git URL installs, byte for byte, what was packed', async () => {
  const cwd = join(folder, 'nest11-cjs');
  await rm(join(cwd, 'node_modules/nestjs-warren'), { recursive: true });
  await npm(cwd, 'install', `nestjs-warren@${gitUrl}`);

  expect(readFileSync(join(cwd, 'package-lock.json'), 'utf8')).toContain(`"resolved": "${gitUrl}#`);
  expect(installedIn(cwd)).toEqual(installedIn(join(folder, 'nest12-esm')));
  expect((await tool(cwd, 'warren', 'topology', 'dist/app.module.js')).stdout).toContain('flowchart');
});
