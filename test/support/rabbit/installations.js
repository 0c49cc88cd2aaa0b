import { existsSync, readdirSync } from 'node:fs';
import { homedir } from 'node:os';
import { join, resolve } from 'node:path';

const cache = process.env.XDG_CACHE_HOME || join(homedir(), '.cache');

const sources = [
  { name: "the system's RabbitMQ", root: '/', remedy: 'run apt-get install rabbitmq-server' },
  {
    name: 'RabbitMQ 4',
    root: resolve(process.env.WARREN_RABBITMQ_4_ROOT || join(cache, 'nestjs-warren/rabbitmq-4')),
    remedy: 'run .ci/install-rabbitmq-4 and the tests as root',
  },
];

/** What hosted brokers run. A third node would make every run too slow, so it counts only when it is asked for by name. */
const hosted = {
  version: '4.0',
  root: resolve(process.env.WARREN_RABBITMQ_4_0_ROOT || join(cache, 'nestjs-warren/rabbitmq-4.0')),
};

/** The names in `WARREN_TEST_BROKERS`. CI ignores them, so that a stray setting cannot narrow it. */
export function requestedBrokers() {
  if (process.env.CI || !process.env.WARREN_TEST_BROKERS) return undefined;
  return process.env.WARREN_TEST_BROKERS.split(',').map((name) => name.trim());
}

function inspect({ root }) {
  const releases = join(root, 'usr/lib/rabbitmq/lib');
  const canEnter = root === '/' || process.getuid?.() === 0;
  if (!canEnter || !existsSync(releases)) return undefined;
  const match = readdirSync(releases)
    .map((name) => /^rabbitmq_server-((\d+\.\d+)\..+)$/.exec(name))
    .find(Boolean);
  return match ? { root, fullVersion: match[1], version: match[2] } : undefined;
}

/** Labels such as '3.10' and '4.3', oldest first. */
export function installedVersions() {
  const wanted = requestedBrokers()?.includes(hosted.version) ? [...sources, hosted] : sources;
  const versions = wanted.flatMap((source) => inspect(source)?.version ?? []);
  return [...new Set(versions)].sort((a, b) => a.localeCompare(b, 'en', { numeric: true }));
}

/** What a full run needs and this machine lacks, each with the way to get it. */
export function missingInstallations() {
  return sources.filter((source) => !inspect(source));
}

export function findInstallation(version = installedVersions().at(-1)) {
  const installation = [...sources, hosted].map(inspect).find((found) => found && found.version === version);
  if (installation) return installation;
  const installed = installedVersions().join(', ') || 'none';
  throw new Error(`RabbitMQ${version ? ` ${version}` : ''} is not installed. Installed versions: ${installed}.`);
}
