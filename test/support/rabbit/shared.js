// Which brokers this run uses. Tests that share a node keep apart through `createVhost`.
import { installedVersions, requestedBrokers } from './installations.js';

function narrowedTo() {
  const names = requestedBrokers();
  if (!names) return undefined;
  const known = ['memory', ...installedVersions()];
  const unknown = names.find((name) => !known.includes(name));
  if (unknown === undefined) return names;
  const remedy = unknown === '4.0' ? ' Run .ci/install-rabbitmq-4 4.0 and the tests as root.' : '';
  throw new Error(`WARREN_TEST_BROKERS names "${unknown}", but the brokers here are: ${known.join(', ')}.${remedy}`);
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
