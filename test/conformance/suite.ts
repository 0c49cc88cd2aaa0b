// Runs each test on the memory broker as each version, and on every real RabbitMQ of this run.
import { afterAll, beforeAll, describe, test } from '@jest/globals';
import { AmqpBroker } from '../../lib/broker/amqp/amqp-broker.js';
import type { Broker, BrokerConnection } from '../../lib/broker/port.js';
import { MemoryServer, type MemoryVersion } from '../../lib/broker/memory/memory-server.js';
import { createVhost } from '../support/rabbit/management.js';
import { sharedNodes, usesMemory } from '../support/rabbit/shared.js';
import { Client, reasonOf, until } from './client.js';

/** The versions that are modelled in full. */
export const MODELLED: MemoryVersion[] = ['3.10', '4.3'];

/** One test's connections and channels. */
export class Rig {
  /** Why connections ended, and when they were blocked. */
  readonly events: string[] = [];
  /** Whether the broker is a 3.10 or stands for one. */
  readonly old: boolean;
  client!: Client;
  connection!: BrokerConnection;
  private readonly connections: BrokerConnection[] = [];
  private readonly declared = { queues: new Set<string>(), exchanges: new Set<string>() };

  constructor(
    private readonly broker: Pick<Broker, 'connect'>,
    version: string,
  ) {
    this.old = version === '3.10';
  }

  async start(): Promise<this> {
    this.connection = await this.connect();
    this.client = await this.open();
    return this;
  }

  connect = async () => {
    const connection = await this.broker.connect(
      { address: 0, name: 'conformance' },
      {
        closed: (error) => error && this.events.push(reasonOf(error)),
        blocked: (reason) => this.events.push(`blocked: ${reason}`),
        unblocked: () => this.events.push('unblocked'),
      },
    );
    this.connections.push(connection);
    return connection;
  };

  open = ({ connection = this.connection, confirms = true } = {}) =>
    new Client(this.declared).open(connection, { confirms });

  /** Does something on a new channel, and resolves to the reason for which the broker closes it. */
  refusal = async (action: (client: Client) => unknown, options = {}) => {
    const client = await this.open(options);
    void Promise.resolve(action(client)).catch(() => undefined);
    await until(() => !client.channel.isOpen);
    return client.closed;
  };

  async disconnect(): Promise<void> {
    for (const connection of this.connections.splice(0)) await connection.close();
  }

  async cleanUp(): Promise<void> {
    await this.disconnect();
    const connection = await this.connect();
    // An exclusive queue may outlast its connection by a moment.
    const deleted = async (name: string) =>
      (await connection.openChannel()).deleteQueue(name).then(
        () => true,
        () => false,
      );
    for (const name of this.declared.queues) await until(() => deleted(name));
    const channel = await connection.openChannel();
    for (const name of this.declared.exchanges) if (!name.startsWith('amq.')) await channel.deleteExchange(name);
    await this.disconnect();
  }
}

type Define = (title: string, body: (rig: Rig) => Promise<void>) => void;
/** `it.versioned` is for what changed during 4.x, which a release between 3.10 and 4.3 cannot vouch for. `it.since43` is for what 3.10 lacks. */
export type It = Define & { versioned: Define; since43: Define };

function testsOn(broker: () => Pick<Broker, 'connect'>, version: string): It {
  const it: Define = (title, body) =>
    test(title, async () => {
      const rig = await new Rig(broker(), version).start();
      try {
        await body(rig);
      } finally {
        await rig.cleanUp();
      }
    });
  const skipped: Define = (title) => test.skip(`${title} (needs RabbitMQ 4.3, and this is ${version})`, () => {});
  const versioned = MODELLED.includes(version as MemoryVersion) ? it : skipped;
  return Object.assign(it, { versioned, since43: version === '3.10' ? () => {} : versioned });
}

export function conformance(title: string, define: (it: It) => void): void {
  for (const version of usesMemory() ? [...MODELLED, '4.0' as const] : []) {
    describe(`${title} in memory as ${version}`, () => define(testsOn(() => new MemoryServer({ version }), version)));
  }
  for (const node of sharedNodes()) {
    describe(`${title} on RabbitMQ ${node.version}`, () => {
      let vhost: Awaited<ReturnType<typeof createVhost>>;
      // A short name, since it counts against the 255 bytes of a reply text.
      beforeAll(async () => void (vhost = await createVhost(node, crypto.randomUUID().slice(0, 6))));
      afterAll(() => vhost.delete());
      define(testsOn(() => new AmqpBroker([vhost.url]), node.version));
    });
  }
}
