// Users' projects, outside the checkout.
import { cp, readFile, stat, symlink, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { mustRun, ROOT } from './processes.js';

export const LONG = 480_000;

export const npm = (cwd: string, ...args: string[]) =>
  mustRun('npm', args, {
    cwd,
    timeout: LONG,
    env: { npm_config_prefer_offline: 'true', npm_config_audit: 'false', npm_config_fund: 'false' },
  });

const SOURCES = [
  'package.json',
  'package-lock.json',
  'tsconfig.json',
  '.gitignore',
  'README.md',
  'CHANGELOG.md',
  'LICENSE',
  'lib',
  'scripts',
  'docs',
];

/** A git repository of the package's sources as they are now. Packing rebuilds dist/, which other tests are using. */
export async function copyRepository(folder: string) {
  for (const source of SOURCES) {
    if (await stat(join(ROOT, source)).catch(() => false))
      await cp(join(ROOT, source), join(folder, source), { recursive: true });
  }
  const git = (...args: string[]) => mustRun('git', args, { cwd: folder });
  await git('init');
  await git('add', '.');
  await git(
    '-c',
    'user.name=test',
    '-c',
    'user.email=test@localhost',
    '-c',
    'commit.gpgsign=false',
    'commit',
    '--no-verify',
    '-m',
    'Copy',
  );
}

export async function pack(repository: string) {
  await symlink(join(ROOT, 'node_modules'), join(repository, 'node_modules'));
  const { stdout } = await npm(repository, 'pack', '--silent');
  return join(repository, stdout.trim().split('\n').at(-1)!);
}

/** One of `projects/`, with the README's first example as readme.ts. */
export async function createProject(name: string, folder: string) {
  for (const part of ['common', name]) await cp(join(ROOT, 'test/package/projects', part), folder, { recursive: true });
  const readme = await readFile(join(ROOT, 'README.md'), 'utf8');
  await writeFile(join(folder, 'readme.ts'), /^```ts\n(.*?)^```$/ms.exec(readme)![1]!);
}
