import { createHash } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { mustRun, ROOT } from './processes.js';
import { copyRepository, createProject, LONG, npm, pack } from './project.js';

let folder: string;
let tarball: string;
let gitUrl: string;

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
    expect(files.filter((file) => /^(lib|scripts)|tsbuildinfo/.test(file))).toEqual([]);
    expect(existsSync(join(cwd, 'node_modules/@opentelemetry/api'))).toBe(false);
  });

  slowTest("type-checks, its declarations included, and runs the README's example", async () => {
    await tool(cwd, 'tsc');
    const { stdout } = await node('dist/readme.js');

    expect(stdout).toContain('charged order 7');
    expect(stdout).toContain("reserved: 'tea'");
  });

  slowTest('passes an e2e test on the memory broker', async () => {
    const { stdout, stderr } = await npm(cwd, 'test');

    expect(stdout + stderr).toMatch(/Tests:? +2 passed/);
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
