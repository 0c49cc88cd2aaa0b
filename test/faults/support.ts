import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { inspect } from 'node:util';
import { afterAll, afterEach, beforeAll, beforeEach, expect } from '@jest/globals';
import { startNode } from '../support/rabbit/node.js';
import { newest } from '../support/rabbit/suites.js';
import { until } from '../support/waiting.js';
import { World } from '../support/world.js';
import { startChild } from './process/child.js';
import { journalReader } from './process/journal.js';

export const NODE_START = 120_000;
/** A process boots in about a second, and in many more on a busy machine. */
export const PATIENCE = 25_000;

export const onRabbit = { only: (world: World): boolean => world.node !== undefined };
export const onNewest = { only: (world: World) => world.node !== undefined && newest(world.version) };

/** One private node for the enclosing suite, with an empty virtual host for each test. */
export function privateWorld(nodeOptions: () => object | Promise<object>) {
  const world = new World();
  beforeAll(async () => {
    Object.assign(world, { node: await startNode({ ...(await nodeOptions()), management: true }) });
  }, NODE_START);
  afterAll(() => world.node?.dispose());
  beforeEach(() => world.open());
  afterEach(() => world.close());
  return world;
}

export const range = (length: number) => Array.from({ length }, (_, index) => index);
export const ascending = (numbers: Iterable<number>) => [...numbers].sort((a, b) => a - b);

/** All that a logger or an error tracker could make of a value: causes, hidden fields and stacks. */
export const everythingIn = (value: unknown) =>
  inspect(value, { depth: null, showHidden: true, maxStringLength: null });

/** Runs a script from process/. A warning or an unhandled rejection in it fails the test, since both go to stderr. */
export function launch(world: World, script: string, settings = {}) {
  const folder = mkdtempSync(join(tmpdir(), 'warren-journal-'));
  const journal = join(folder, 'journal.jsonl');
  const child = startChild(new URL(`process/${script}.js`, import.meta.url), {
    url: world.connection.url,
    journal,
    ...settings,
  });
  world.onClose(async () => {
    const { stderr } = await child.signal('SIGKILL');
    rmSync(folder, { recursive: true });
    expect(stderr).toBe('');
  });

  const read = journalReader(journal);
  let seen: any[] = [];
  const entries = (event?: string) => (seen = seen.concat(read())).filter((each) => !event || each.event === event);
  return {
    ...child,
    entries,
    ids: (event: string) => entries(event).map(({ id }) => id),
    recorded: (event: string, count = 1) =>
      until(() => expect(entries(event).length).toBeGreaterThanOrEqual(count), PATIENCE),
  };
}
