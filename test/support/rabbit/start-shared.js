import { startNode } from './node.js';
import { selectedVersions } from './shared.js';

export async function startSharedNodes() {
  const nodes = await Promise.all(selectedVersions().map((version) => startNode({ version, management: true })));
  return {
    descriptors: JSON.stringify(nodes.map((node) => node.descriptor)),
    dispose: () => Promise.all(nodes.map((node) => node.dispose())),
  };
}
