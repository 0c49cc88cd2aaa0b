import { mkdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { LOOPBACK } from './ports.js';

export const MEMORY_WATERMARK = 0.6;

/** Writes a node's configuration, and returns the environment that points RabbitMQ at it. */
export async function writeNodeFiles(node, { config = [], advancedConfig = '[].', plugins = [], tls }) {
  const folder = join(node.sandbox.home, node.name);
  const path = (name) => join(folder, name);

  const settings = [
    `listeners.tcp.default = ${LOOPBACK}:${node.port}`,
    // Under chroot there is no /proc to read these from.
    'total_memory_available_override_value = 4GB',
    'vm_memory_calculation_strategy = allocated',
    `vm_memory_high_watermark.relative = ${MEMORY_WATERMARK}`,
    ...(node.managementPort ? managementSettings(node) : []),
    ...(tls ? tlsSettings(node, tls, path) : []),
    ...[config].flat(),
  ];
  const files = {
    'rabbitmq.conf': settings.join('\n'),
    'advanced.config': advancedConfig,
    enabled_plugins: `[${[...plugins, ...(node.managementPort ? ['rabbitmq_management'] : [])].join(',')}].`,
    ...(tls && {
      'ca.pem': tls.certificates.ca,
      'cert.pem': tls.certificates.server.cert,
      'key.pem': tls.certificates.server.key,
    }),
  };

  await mkdir(join(node.sandbox.root, folder));
  for (const [name, text] of Object.entries(files)) await writeFile(join(node.sandbox.root, path(name)), `${text}\n`);

  return {
    RABBITMQ_CONFIG_FILE: path('rabbitmq.conf'),
    RABBITMQ_ADVANCED_CONFIG_FILE: path('advanced.config'),
    RABBITMQ_ENABLED_PLUGINS_FILE: path('enabled_plugins'),
    RABBITMQ_MNESIA_BASE: path('data'),
    RABBITMQ_LOG_BASE: folder,
    RABBITMQ_LOGS: path('rabbitmq.log'),
  };
}

function managementSettings({ managementPort }) {
  return [
    `management.tcp.ip = ${LOOPBACK}`,
    `management.tcp.port = ${managementPort}`,
    'management.disable_stats = true',
    'management.enable_queue_totals = true',
    'management_agent.disable_metrics_collector = true',
  ];
}

function tlsSettings({ tlsPort }, { requireClientCertificate = false }, path) {
  return [
    `listeners.ssl.default = ${LOOPBACK}:${tlsPort}`,
    `ssl_options.cacertfile = ${path('ca.pem')}`,
    `ssl_options.certfile = ${path('cert.pem')}`,
    `ssl_options.keyfile = ${path('key.pem')}`,
    'ssl_options.verify = verify_peer',
    `ssl_options.fail_if_no_peer_cert = ${requireClientCertificate}`,
  ];
}
