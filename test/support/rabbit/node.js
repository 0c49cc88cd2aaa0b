import { startCluster } from './cluster.js';

export { ctl, setMemoryAlarm } from './ctl.js';
export { installedVersions } from './installations.js';
export * from './management.js';

/**
 * Starts a private RabbitMQ node on free loopback ports. It dies with this process at the latest.
 *
 * @param {object} [options]
 * @param {string} [options.version] One of `installedVersions()`; the newest by default.
 * @param {string | string[]} [options.config] More lines for rabbitmq.conf.
 * @param {string} [options.advancedConfig] The text of advanced.config.
 * @param {string} [options.erlangFlags] More flags for the Erlang VM.
 * @param {string[]} [options.plugins]
 * @param {boolean} [options.management] Needed by `createVhost` and its kin.
 * @param {{ certificates: object, requireClientCertificate?: boolean }} [options.tls] Adds `tlsPort` and `tlsUrl`.
 */
export async function startNode(options = {}) {
  const cluster = await startCluster({ ...options, size: 1 });
  return Object.assign(cluster.nodes[0], { dispose: cluster.dispose });
}
