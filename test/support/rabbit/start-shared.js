import { startNode } from './node.js';
import { selectedVersions } from './shared.js';

const options = {
  management: true,
  // Nobody can read a shared node's log, and each test would add some fifty lines to it.
  config: ['log.file.level = critical'],
  // No test cuts a shared node's power, and with a sync for each confirm a slow disk would decide whether tests end in time.
  advancedConfig: '[{ra, [{wal_sync_method, none}]}].',
  // The tests share the cores with two nodes, so more schedulers would only spend time on waking each other.
  erlangFlags: '+S 1 +SDcpu 1 +SDio 4',
};

export async function startSharedNodes() {
  const nodes = await Promise.all(selectedVersions().map((version) => startNode({ version, ...options })));
  return {
    descriptors: JSON.stringify(nodes.map((node) => node.descriptor)),
    dispose: () => Promise.all(nodes.map((node) => node.dispose())),
  };
}
