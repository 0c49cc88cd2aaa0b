import { startNode } from './node.js';
import { selectedVersions } from './shared.js';

/** No test cuts a shared node's power, and with a sync for each confirm a slow disk would decide whether tests end in time. */
const options = { management: true, advancedConfig: '[{ra, [{wal_sync_method, none}]}].' };

export async function startSharedNodes() {
  const nodes = await Promise.all(selectedVersions().map((version) => startNode({ version, ...options })));
  return {
    descriptors: JSON.stringify(nodes.map((node) => node.descriptor)),
    dispose: () => Promise.all(nodes.map((node) => node.dispose())),
  };
}
