// One RabbitMQ process in a sandbox, which can be stopped and started again on the same data and ports.
import { once } from 'node:events';
import { readFile } from 'node:fs/promises';
import { connect as connectTcp } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from 'amqplib';
import { ctl, setMemoryAlarm } from './ctl.js';
import { amqpUrl, callManagement } from './management.js';
import { writeNodeFiles } from './node-files.js';
import { spawnOwned } from './owned.js';
import { LOOPBACK, reservePorts } from './ports.js';
import { inSandbox, SCRIPTS } from './sandbox.js';

const START_TIMEOUT_MS = 120_000;
const PROBE_TIMEOUT_MS = 5_000;
const PROBE_INTERVAL_MS = 100;

/** Resolves when the node serves its clients, and rejects with the reason when it does not. */
export async function probe(node) {
  // The TLS listener opens after the plain one.
  if (node.tlsPort) await once(connectTcp(node.tlsPort, LOOPBACK).end().resume(), 'close');
  try {
    const connection = await connect(node.url, { timeout: PROBE_TIMEOUT_MS, noDelay: true });
    await connection.on('error', () => {}).close();
  } catch (error) {
    // A node that is configured to refuse guest is up all the same.
    if (/ACCESS.REFUSED/.test(error.message)) return;
    throw error;
  }
  if (node.managementPort) await callManagement(node, 'GET', ['whoami']);
}

export async function createServer(sandbox, name, options) {
  const { ports, release } = await reservePorts();
  const [port, distributionPort, managementPort, tlsPort] = ports;
  const descriptor = {
    version: sandbox.version,
    fullVersion: sandbox.fullVersion,
    name,
    port,
    url: amqpUrl(port),
    ...(options.management && { managementPort }),
    ...(options.tls && { tlsPort, tlsUrl: `amqps://guest:guest@${LOOPBACK}:${tlsPort}` }),
    sandbox: sandbox.location,
  };
  const env = {
    ...(await writeNodeFiles(descriptor, options)),
    RABBITMQ_NODENAME: name,
    RABBITMQ_DIST_PORT: String(distributionPort),
    // Unbound: by default the first scheduler of every node is pinned to the same core.
    RABBITMQ_SCHEDULER_BIND_TYPE: 'u',
    ...(options.erlangFlags && { RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: options.erlangFlags }),
    // Makes the script replace itself with the Erlang VM, so that the child is the broker.
    RUNNING_UNDER_SYSTEMD: 'true',
  };
  let broker;

  async function waitUntilServing() {
    const deadline = Date.now() + START_TIMEOUT_MS;
    for (;;) {
      try {
        return await probe(descriptor);
      } catch (cause) {
        if (broker.isRunning() && Date.now() < deadline) await sleep(PROBE_INTERVAL_MS);
        else throw new Error(`RabbitMQ ${sandbox.fullVersion} did not start:\n${broker.output()}`, { cause });
      }
    }
  }

  return {
    ...descriptor,
    descriptor,
    get pid() {
      return broker?.isRunning() ? broker.pid : undefined;
    },
    ctl: (...args) => ctl(descriptor, ...args),
    setMemoryAlarm: (on) => setMemoryAlarm(descriptor, on),
    readLog: () => readFile(join(sandbox.location.root, env.RABBITMQ_LOGS), 'utf8'),
    async start() {
      if (!broker?.isRunning()) {
        const launch = inSandbox(sandbox.location, [`${SCRIPTS}/rabbitmq-server`], env);
        broker = spawnOwned(launch.command, launch.options);
      }
      await waitUntilServing();
    },
    stop: async () => broker?.end('SIGTERM'),
    kill: async () => broker?.end('SIGKILL'),
    releasePorts: release,
  };
}
