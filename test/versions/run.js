// Runs the e2e suites on other versions of Nest than the locked one, as the registry has them today, and then the first
// steps in projects that "nest new" writes. Arguments pick the runs, such as `oldest`, `12` or `new`; those after `--` go to jest.
import { execFileSync } from 'node:child_process';
import { mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

const ROOT = fileURLToPath(new URL('../..', import.meta.url));
const PACKAGES = ['common', 'core', 'microservices', 'platform-express', 'platform-fastify', 'testing'];
/** These are numbered apart from Nest. */
const COMPANIONS = { 11: ['config@4', 'terminus@11'], 12: ['config@12', 'terminus@12'] };

const manifest = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'));
const floors = manifest.peerDependencies['@nestjs/core'].match(/\d+\.\d+\.\d+/g);
const majorOf = (version) => version.split('.')[0];
const RUNS = { oldest: floors[0], ...Object.fromEntries(floors.map(majorOf).map((major) => [major, major])) };

function install(name, version) {
  const folder = join(ROOT, '.cache/nest', name);
  rmSync(folder, { recursive: true, force: true });
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, 'package.json'), '{ "private": true }\n');
  const specs = [...PACKAGES.map((each) => `${each}@${version}`), ...COMPANIONS[majorOf(version)]];
  // Nest's other peers resolve to the checkout's, so that there is one rxjs.
  const flags = ['--legacy-peer-deps', '--prefer-online', '--ignore-scripts', '--no-audit', '--no-fund'];
  execFileSync('npm', ['install', '--prefix', folder, ...flags, ...specs.map((spec) => `@nestjs/${spec}`)], {
    stdio: 'inherit',
  });
  return folder;
}

function jest(config, env, args) {
  const options = {
    cwd: ROOT,
    env: { ...process.env, CI: '', WARREN_TEST_BROKERS: 'memory', ...env },
    stdio: 'inherit',
  };
  execFileSync('npm', ['run', 'jest', '--', '-c', `test/versions/${config}`, ...args], options);
}

function runOnVersion(name, args) {
  const folder = install(name, RUNS[name]);
  const { version } = JSON.parse(readFileSync(join(folder, 'node_modules/@nestjs/core/package.json'), 'utf8'));
  console.log(`Nest ${version}`);
  jest('jest.config.js', { WARREN_TEST_NEST: folder, WARREN_TEST_NEST_RUN: name }, args);
}

const NAMES = [...Object.keys(RUNS), 'new'];
const given = process.argv.slice(2);
const split = given.includes('--') ? given.indexOf('--') : given.length;
const names = split > 0 ? given.slice(0, split) : NAMES;
const args = given.slice(split + 1);

for (const name of names) {
  if (!NAMES.includes(name)) throw new Error(`The runs are ${NAMES.join(', ')}.`);
  if (name === 'new') jest('new-project/jest.config.js', {}, args);
  else runOnVersion(name, args);
}
