// Jest suites that run once for each RabbitMQ version. Where there is none, they count as one skipped test.
import { describe, test } from '@jest/globals';
import { selectedVersions, sharedNodes } from './shared.js';

/** Calls `define(node)` for each shared node. `only` filters by version label. */
export function describeOnSharedNodes(title, define, { only = () => true } = {}) {
  const nodes = sharedNodes().filter((node) => only(node.version));
  for (const node of nodes) describe(`${title} on RabbitMQ ${node.version}`, () => void define(node));
  if (nodes.length === 0) leftOut(title);
}

/** Calls `define(version)` for each version, for suites that start their own nodes. */
export function describeOnVersions(title, define, { only = () => true } = {}) {
  const versions = selectedVersions().filter((version) => only(version));
  for (const version of versions) describe(`${title} on RabbitMQ ${version}`, () => void define(version));
  if (versions.length === 0) leftOut(title);
}

/** An `only` filter for suites that are too slow to run on every version. */
export function newest(version) {
  return version === selectedVersions().at(-1);
}

/** Stands in for tests whose broker is not in this run, because jest fails a file without tests. */
export function leftOut(title) {
  test.skip(`${title} (its broker is not in this run)`, () => {});
}
