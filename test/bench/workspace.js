// One install for each Nest version, outside the repository's own. The built package is copied into it, as a user
// would have it, so that it and every peer load the same Nest, rxjs and amqplib.
import { execFileSync } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { buildReleased } from '../support/released.js';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));
export const CACHE = join(ROOT, '.cache/bench');

const { packages } = JSON.parse(readFileSync(join(ROOT, 'package-lock.json'), 'utf8'));
const locked = (...names) => Object.fromEntries(names.map((name) => [name, packages[`node_modules/${name}`].version]));

const SHARED = {
  ...locked(...Object.keys(packages[''].dependencies)),
  ...locked('amqp-connection-manager', 'rxjs', 'reflect-metadata', 'class-validator', 'class-transformer', 'zod'),
  ...locked('@golevelup/nestjs-rabbitmq'),
};

export const NEST_VERSIONS = {
  11: {
    '@nestjs/common': '11.2.16',
    '@nestjs/core': '11.2.16',
    '@nestjs/microservices': '11.2.12',
    '@nestjs/testing': '^11.2.0',
    '@nestjs/config': '^4.0.0',
  },
  12: locked('@nestjs/common', '@nestjs/core', '@nestjs/microservices', '@nestjs/testing', '@nestjs/config'),
};

function replace(to, from) {
  rmSync(to, { recursive: true, force: true });
  cpSync(from, to, { recursive: true });
}

/** Puts a built package into `folder`, beside the trials that import it. */
function place(folder, built) {
  for (const part of ['package.json', 'dist'])
    replace(join(folder, 'node_modules/nestjs-warren', part), join(built, part));
  replace(join(folder, 'child'), join(ROOT, 'test/bench/child'));
}

export function prepareWorkspace(nest, needsReleased) {
  const folder = join(CACHE, `nest-${nest}`);
  const dependencies = { ...SHARED, ...NEST_VERSIONS[nest] };
  const manifest = JSON.stringify({ private: true, type: 'module', dependencies });
  const installed = join(folder, 'installed.json');
  if (!existsSync(installed) || readFileSync(installed, 'utf8') !== manifest) {
    console.log(`Installing the peers for Nest ${nest}`);
    rmSync(folder, { recursive: true, force: true });
    mkdirSync(folder, { recursive: true });
    writeFileSync(join(folder, 'package.json'), manifest);
    execFileSync('npm', ['install', '--ignore-scripts', '--no-audit', '--no-fund'], { cwd: folder, stdio: 'inherit' });
    writeFileSync(installed, manifest);
  }

  place(folder, ROOT);
  replace(join(folder, 'sample'), join(ROOT, 'sample/dist'));
  // One folder down, so that it finds its own package first and the same Nest after it.
  if (needsReleased) place(join(folder, 'released'), buildReleased('0.2.0'));
  return { entryOf: ({ isReleased }) => join(folder, isReleased ? 'released' : '', 'child/main.js'), dependencies };
}
