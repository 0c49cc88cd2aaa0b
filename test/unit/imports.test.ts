import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { expect, test } from '@jest/globals';

/** The files that `path` imports, also for types alone. */
function importsOf(path: string, source: string) {
  const statements = source.matchAll(/^(?:import|export)\b(?:[^;']*\bfrom)? '(\.[^']*)\.js'/gm);
  return Array.from(statements, ([, specifier]) => join(dirname(path), `${specifier}.ts`));
}

function circlesIn(sources: [path: string, source: string][]) {
  const unvisited = new Map(sources.map(([path, source]) => [path, importsOf(path, source)]));
  const visit = (path: string, trail: string[]): string[] => {
    if (trail.includes(path)) return [[...trail.slice(trail.indexOf(path)), path].join(' -> ')];
    const imports = unvisited.get(path) ?? [];
    unvisited.delete(path);
    return imports.flatMap((next) => visit(next, [...trail, path]));
  };
  return sources.flatMap(([path]) => visit(path, []));
}

test('a circle is found through every kind of import statement', () => {
  expect(
    circlesIn([
      ['a.ts', "import {\n  b,\n} from './in/b.js';"],
      ['in/b.ts', "export { c } from '../c.js';"],
      ['c.ts', "import type { D } from './d.js';"],
      ['d.ts', "import './a.js';"],
    ]),
  ).toEqual(['a.ts -> in/b.ts -> c.ts -> d.ts -> a.ts']);
});

test('no file of the library imports itself, by any detour', () => {
  const names = readdirSync('lib', { recursive: true, encoding: 'utf8' }).filter((name) => name.endsWith('.ts'));
  expect(names.length).toBeGreaterThan(100);
  expect(circlesIn(names.map((name) => [name, readFileSync(join('lib', name), 'utf8')]))).toEqual([]);
});
