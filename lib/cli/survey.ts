// Finds a virtual host's queues, from a module or the management API, and counts what they hold.
import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { BrokerChannel } from '../broker/port.js';
import type { Connector } from '../connection/connector.js';
import { planExclusiveReading } from '../consuming/journal.js';
import { ALL_RUNGS, queuesFor } from '../delay/ladder.js';
import { GeneratedNames } from '../message/stored-format.js';
import type { Runtime } from '../runtime/runtime.js';
import type { PlannedQueue } from '../topology/plan/topology.js';
import { isOutage } from '../topology/reconcile/declarer.js';
import { CLI, DEFAULTS } from '../util/defaults.js';
import { realNow } from '../util/real-time.js';
import type { Flags, Invocation } from './command.js';
import { brokerOptions, CONNECTION_FLAGS, withClient } from './connect.js';
import { possibleV1Queues } from './format-v1.js';
import { MODULE_FLAGS, withApplication } from './load-application.js';
import { ifFound } from './lookup.js';
import { Management, MANAGEMENT_FLAGS, type ListedQueue } from './management.js';

export const SURVEY_FLAGS = { ...MANAGEMENT_FLAGS, ...MODULE_FLAGS, ...CONNECTION_FLAGS } satisfies Flags;

/** Where queues and their counts come from. There is always a connection or the management API. */
export interface Sources {
  application?: Runtime;
  management?: Management;
  connector?: Connector;
}

/** A count that no source could give is absent. */
export interface Census {
  name: string;
  isMissing?: boolean;
  ready?: number;
  unacked?: number;
  consumers?: number;
  listed?: ListedQueue;
}

export function withSources(
  invocation: Invocation<typeof SURVEY_FLAGS>,
  work: (sources: Sources) => Promise<number>,
): Promise<number | void> {
  const connect = async (application?: Runtime): Promise<number> => {
    const { url, tls, credentials } = application?.options ?? {};
    const broker = await brokerOptions(invocation, { url, tls, credentials });
    const management = invocation.flags.management === undefined ? undefined : new Management(invocation.flags, broker);
    if (management && !broker.url) return work({ application, management });
    return withClient(invocation, broker, (_client, { services }) =>
      work({ application, management, connector: services.connector }),
    );
  };
  return invocation.subject === '' ? connect() : withApplication(invocation, connect);
}

/** The module's queues, but for those that come and go with an instance. */
export const lastingQueuesOf = ({ services: { topology } }: Runtime): string[] =>
  topology.plan.queues
    .filter(({ name, exclusive }) => !exclusive && !topology.names.isInstanceQueue(name))
    .map(({ name }) => name);

/** The queues that consumers make on first use, for their counts, waits and locks. */
export function consumerStateOf({ consumers, services }: Runtime): PlannedQueue[] {
  const { names } = services.topology;
  const own = consumers.queues.flatMap((queue) => {
    const { savesWaits, looksAhead, sources } = consumers.get(queue).parts.flow;
    return [
      ...(savesWaits ? [names.waits(queue)] : []),
      ...(looksAhead ? sources.map((source) => names.lock(source)) : []),
    ];
  });
  return (consumers.queues.length > 0 ? [names.crashes, ...own] : []).map(planExclusiveReading);
}

export class Survey {
  /** The broker logs each question about a missing queue as an error, so a watch seldom looks for new delay queues. */
  private lastSearch?: { found: string[]; until: number };

  /** Without the management API, the delay queues of `namespace` are looked for by name. */
  constructor(
    private readonly sources: Sources,
    private readonly namespace = sources.application?.options.namespace ?? DEFAULTS.namespace,
  ) {}

  /** Every queue that the management API lists, and those of the module. */
  async take(): Promise<Census[]> {
    const { application, management, connector } = this.sources;
    const listed = new Map((await management?.list<ListedQueue>('queues'))?.map((queue) => [queue.name, queue]));
    const planned = new Set(application && lastingQueuesOf(application));
    const known = realNow() < (this.lastSearch?.until ?? 0) ? this.lastSearch : undefined;
    const guessed = management ? [] : (known?.found ?? (await this.possibleQueues(connector!)));

    const census = [...new Set([...planned, ...listed.keys(), ...guessed])].map((name): Census => {
      const queue = listed.get(name);
      const { messages_ready: ready, messages_unacknowledged: unacked, consumers } = queue ?? {};
      return { name, isMissing: management && !queue, ready, unacked, consumers, listed: queue };
    });
    await this.count(census.filter((queue) => !queue.isMissing && !this.mustNotAsk(queue)));

    const kept = census.filter(({ name, isMissing }) => !isMissing || planned.has(name));
    if (!known) this.lastSearch = { found: kept.map(({ name }) => name), until: realNow() + CLI.findQueuesEvery };
    return kept;
  }

  /** Another connection's queue is locked, and asking would put off the expiry of one that nobody uses. */
  private mustNotAsk({ listed }: Census): boolean {
    return listed?.exclusive === true || listed?.arguments['x-expires'] !== undefined;
  }

  /** AMQP's counts are exact. A queue that the user may not see keeps those of the management API, if any. */
  private async count(queues: Census[]): Promise<void> {
    await this.sources.connector?.withConnection(
      'count messages',
      async ({ consuming }) => {
        let channel: BrokerChannel | undefined;
        for (const queue of queues) {
          if (!channel?.isOpen) channel = await consuming.openChannel();
          try {
            const status = await ifFound(channel.checkQueue(queue.name));
            Object.assign(queue, { isMissing: !status, ready: status?.messages, consumers: status?.consumers });
          } catch (error) {
            if (!hasReplyCode(error, ReplyCode.accessRefused) && !isOutage(error)) throw error;
          }
        }
        await channel?.close();
      },
      CLI.watchPatience,
    );
  }

  /** The names that the namespace's delay and parking queues would have. */
  private async possibleQueues(connector: Connector): Promise<string[]> {
    const exchanges = this.sources.application?.services.topology.plan.exchanges.map(({ name }) => name) ?? [];
    return [
      ...queuesFor(new GeneratedNames(this.namespace), ALL_RUNGS).map(({ name }) => name),
      ...(await possibleV1Queues({ connector }, this.namespace, exchanges)),
    ];
  }
}
