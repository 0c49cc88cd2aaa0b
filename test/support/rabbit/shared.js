// Which brokers this run uses. Tests that share a node keep apart through `createVhost`.
import { installedVersions } from './installations.js';

function narrowedTo() {
  if (process.env.CI || !process.env.WARREN_TEST_BROKERS) return undefined;
  const names = process.env.WARREN_TEST_BROKERS.split(',').map((name) => name.trim());
  const known = ['memory', ...installedVersions()];
  const unknown = names.find((name) => !known.includes(name));
  if (unknown === undefined) return names;
  throw new Error(`WARREN_TEST_BROKERS names "${unknown}", but the brokers here are: ${known.join(', ')}.`);
}

function isSelected(broker) {
  return narrowedTo()?.includes(broker) ?? true;
}

export function usesMemory() {
  return isSelected('memory');
}

/** The installed versions that this run uses, oldest first. */
export function selectedVersions() {
  return installedVersions().filter(isSelected);
}

/** Descriptors of the running shared nodes, oldest version first. */
export function sharedNodes() {
  return JSON.parse(process.env.WARREN_TEST_NODES || '[]').filter((node) => isSelected(node.version));
}
