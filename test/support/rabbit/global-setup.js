import { missingInstallations } from './installations.js';
import { probe } from './server.js';
import { selectedVersions, sharedNodes } from './shared.js';
import { startSharedNodes } from './start-shared.js';

export default async function globalSetup() {
  const missing = missingInstallations().map(({ name, remedy }) => `${name} (${remedy})`);
  if (process.env.CI && missing.length > 0) throw new Error(`CI needs every broker. Missing: ${missing.join('; ')}.`);

  if (process.env.WARREN_TEST_NODES) return checkReusedNodes();
  globalThis.warrenSharedNodes = await startSharedNodes();
  process.env.WARREN_TEST_NODES = globalThis.warrenSharedNodes.descriptors;
}

async function checkReusedNodes() {
  for (const version of selectedVersions()) {
    const node = sharedNodes().find((candidate) => candidate.version === version);
    const problem = node ? await probe(node).catch((error) => error.message) : 'it is not listed';
    if (problem) {
      throw new Error(
        `WARREN_TEST_NODES has no running RabbitMQ ${version}: ${problem}. Unset it, or run "npm run brokers" again.`,
      );
    }
  }
}
