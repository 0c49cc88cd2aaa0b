// Earlier releases, compiled from the repository's history.
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

const ROOT = fileURLToPath(new URL('../..', import.meta.url));
/** The commit of each release. 0.1.0 stores broker format v1; 0.2.0 stores broker format v2 and tables version 1. */
const RELEASES = { '0.1.0': '37c101d', '0.2.0': '05f28c8' };

/** Builds it once, and returns the package's folder. It finds its dependencies in the repository's own. */
export function buildReleased(version) {
  const commit = RELEASES[version];
  const folder = join(ROOT, '.cache', `released-${commit}`);
  const built = join(folder, 'built');
  if (existsSync(built)) return folder;
  mkdirSync(folder, { recursive: true });
  const archive = ['archive', commit, 'lib', 'package.json', 'tsconfig.json'];
  execFileSync('tar', ['-x', '-C', folder], {
    input: execFileSync('git', archive, { cwd: ROOT, maxBuffer: Infinity }),
  });
  execFileSync('npx', ['tsc', '-p', folder, '--noCheck'], { cwd: ROOT, stdio: 'inherit' });
  writeFileSync(built, '');
  return folder;
}
