import { createSandbox } from './sandbox.js';
import { createServer } from './server.js';

/** Starts `size` clustered nodes. The other options are those of `startNode`, and apply to each. */
export async function startCluster({ version, size = 3, config = [], ...options } = {}) {
  const sandbox = await createSandbox(version);
  const names = Array.from({ length: size }, (_, index) => `rabbit${index + 1}@localhost`);
  const settings = [...(size > 1 ? discoverySettings(names) : []), ...[config].flat()];
  const nodes = [];
  const onAll = (action) => async () => void (await Promise.all(nodes.map((node) => node[action]())));
  const cluster = {
    nodes,
    // After a full outage a node waits for its peers, so they must start together.
    start: onAll('start'),
    stop: onAll('stop'),
    kill: onAll('kill'),
    async dispose() {
      await cluster.kill();
      await Promise.all(nodes.map((node) => node.releasePorts()));
      await sandbox.dispose();
    },
  };

  try {
    for (const name of names) nodes.push(await createServer(sandbox, name, { ...options, config: settings }));
    await cluster.start();
    if (size > 1) await checkFormed(nodes);
  } catch (error) {
    await cluster.dispose();
    throw error;
  }
  return cluster;
}

/** A node that fails to join its peers starts alone, and serves clients as if all were well. */
async function checkFormed(nodes) {
  const members = JSON.parse(await nodes[0].ctl('cluster_status', '--formatter', 'json')).running_nodes;
  if (members.length !== nodes.length) throw new Error(`Of ${nodes.length} nodes, only ${members} formed a cluster.`);
}

function discoverySettings(names) {
  return [
    'cluster_formation.peer_discovery_backend = classic_config',
    ...names.map((name, index) => `cluster_formation.classic_config.nodes.${index + 1} = ${name}`),
  ];
}
