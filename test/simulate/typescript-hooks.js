// Lets Node load the library's source as jest does, so that the simulation needs no build.
import { existsSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { transformFile } from '@swc/core';
import jestConfig from '../../jest.config.js';

const [, swcOptions] = jestConfig.transform['\\.ts$'];
const ENTRY_POINTS = { 'nestjs-warren': '../../lib/index.ts', 'nestjs-warren/testing': '../../lib/testing/index.ts' };

export function resolve(specifier, context, next) {
  if (Object.hasOwn(ENTRY_POINTS, specifier)) return next(new URL(ENTRY_POINTS[specifier], import.meta.url).href);
  if (!specifier.startsWith('.') || context.parentURL.includes('/node_modules/')) return next(specifier, context);
  const source = new URL(specifier.replace(/\.js$/, '.ts'), context.parentURL);
  return next(existsSync(source) ? source.href : specifier, context);
}

export async function load(url, context, next) {
  if (!url.endsWith('.ts')) return next(url, context);
  const { code } = await transformFile(fileURLToPath(url), { ...swcOptions, sourceMaps: 'inline' });
  return { format: 'module', source: code, shortCircuit: true };
}
