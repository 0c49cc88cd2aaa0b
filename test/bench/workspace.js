// One install for each Nest version, outside the repository's own. The built package is copied into it, as a user
// would have it, so that it and every peer load the same Nest, rxjs and amqplib.
import { execFileSync } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));
export const CACHE = join(ROOT, '.cache/bench');

const { packages } = JSON.parse(readFileSync(join(ROOT, 'package-lock.json'), 'utf8'));
const locked = (...names) => Object.fromEntries(names.map((name) => [name, packages[`node_modules/${name}`].version]));

const SHARED = {
  ...locked(...Object.keys(packages[''].dependencies)),
  ...locked('amqp-connection-manager', 'rxjs', 'reflect-metadata', 'class-validator', 'class-transformer'),
  '@golevelup/nestjs-rabbitmq': '9.3.0',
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

export function prepareWorkspace(nest) {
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

  const copies = {
    'package.json': 'node_modules/nestjs-warren/package.json',
    dist: 'node_modules/nestjs-warren/dist',
    'sample/dist': 'sample',
    'test/bench/child': 'child',
  };
  for (const [from, to] of Object.entries(copies)) {
    rmSync(join(folder, to), { recursive: true, force: true });
    cpSync(join(ROOT, from), join(folder, to), { recursive: true });
  }
  return { entry: join(folder, 'child/main.js'), dependencies };
}
