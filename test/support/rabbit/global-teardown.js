import { installedVersions, missingInstallations } from './installations.js';
import { selectedVersions, usesMemory } from './shared.js';

export default async function globalTeardown() {
  if (globalThis.warrenSharedNodes) {
    await globalThis.warrenSharedNodes.dispose();
    // In watch mode the next run starts in this same process.
    delete globalThis.warrenSharedNodes;
    delete process.env.WARREN_TEST_NODES;
  }

  const unselected = installedVersions()
    .filter((version) => !selectedVersions().includes(version))
    .map((version) => `RabbitMQ ${version}`)
    .concat(usesMemory() ? [] : 'the memory broker');
  for (const name of unselected) console.error(`Not tested on ${name}: WARREN_TEST_BROKERS leaves it out.`);
  for (const { name, remedy } of missingInstallations()) {
    console.error(`Not tested on ${name}: it is not available. To get it, ${remedy}.`);
  }
}
