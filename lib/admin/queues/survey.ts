// Finds a virtual host's queues, from an application or the management API, and counts what they hold.
import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import type { BrokerChannel } from '../../broker/port.js';
import type { Connector } from '../../connection/connector.js';
import { ALL_RUNGS, queuesFor } from '../../delay/ladder.js';
import { GeneratedNames } from '../../message/stored-format.js';
import { isGroupQueue } from '../../topology/plan/topology.js';
import { isMissing, isOutage } from '../../topology/reconcile/declarer.js';
import { TopologyError } from '../../util/errors.js';
import { realNow } from '../../util/real-time.js';
import { SURVEY } from '../../util/tuning/admin.js';
import { lastingQueuesOf, type Application } from './application.js';
import { progressOf, type GroupProgress } from './groups.js';
import type { ListedQueue, Management } from './management.js';

/** Where queues and their counts come from. There is always a connection or the management API. */
export interface SurveySources {
  application?: Application;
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
  isStream?: boolean;
  /** For the queue of a stream's group. */
  group?: GroupProgress;
}

/** The broker logs each question about a missing queue as an error, so a survey that is taken again seldom repeats one. */
export class Survey {
  private lastSearch?: { found: string[]; until: number };
  /** The application's queues that were missing, and when to ask about each again. */
  private readonly missingUntil = new Map<string, number>();

  /** Without the management API, the delay queues of `namespace` are looked for by name, and so are `otherNames`. */
  constructor(
    private readonly sources: SurveySources,
    private readonly namespace: string,
    private readonly otherNames?: (connector: Connector) => Promise<string[]>,
  ) {}

  /** Every queue that the management API lists, and those of the application. */
  async take(): Promise<Census[]> {
    const { application, management } = this.sources;
    const listed = new Map((await management?.list<ListedQueue>('queues'))?.map((queue) => [queue.name, queue]));
    const planned = new Set(application && lastingQueuesOf(application));
    const known = realNow() < (this.lastSearch?.until ?? 0) ? this.lastSearch : undefined;
    const guessed = management ? [] : (known?.found ?? (await this.possibleQueues()));

    const census = [...new Set([...planned, ...listed.keys(), ...guessed])].map((name): Census => {
      const queue = listed.get(name);
      const { messages_ready: ready, messages_unacknowledged: unacked, consumers } = queue ?? {};
      const isMissing = management ? !queue : realNow() < (this.missingUntil.get(name) ?? 0);
      return { name, isMissing, ready, unacked, consumers, listed: queue };
    });
    const asked = census.filter((queue) => !queue.isMissing && !this.mustNotAsk(queue));
    await this.count(asked);
    await this.followStreams(asked, census);
    for (const { name, isMissing } of asked)
      if (isMissing && planned.has(name)) this.missingUntil.set(name, realNow() + SURVEY.missingQueueTtl);

    const found = census.filter(({ isMissing }) => !isMissing).map(({ name }) => name);
    this.lastSearch = { found, until: known?.until ?? realNow() + SURVEY.searchEvery };
    return census.filter(({ name, isMissing }) => !isMissing || planned.has(name));
  }

  /** Marks the streams, and finds how far each group has read. A group's position is in a queue that names its namespace. */
  private async followStreams(asked: Census[], census: Census[]): Promise<void> {
    const { application, connector } = this.sources;
    const planned = new Map(application?.services.topology.plan.queues.map((queue) => [queue.name, queue]));
    for (const queue of asked) {
      const known = queue.listed ?? planned.get(queue.name);
      queue.isStream = known?.arguments['x-queue-type'] === 'stream';
      if (!connector || queue.isMissing || !isGroupQueue(known)) continue;
      const suffix = new GeneratedNames('').stateCopy(queue.name);
      const namespace = census.find(({ name }) => name.endsWith(suffix))?.name.slice(0, -suffix.length);
      const names = new GeneratedNames(planned.has(queue.name) ? this.namespace : (namespace ?? this.namespace));
      queue.group = await progressOf(connector, names, queue.name).catch((error: unknown) => {
        // The stream may be missing, or forbidden to this user.
        if (!(error instanceof TopologyError)) throw error;
        return undefined;
      });
    }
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
            const { messages, consumers } = await channel.checkQueue(queue.name);
            Object.assign(queue, { ready: messages, consumers });
          } catch (error) {
            if (isMissing(error)) Object.assign(queue, { isMissing: true, ready: undefined, consumers: undefined });
            else if (!hasReplyCode(error, ReplyCode.accessRefused) && !isOutage(error)) throw error;
          }
        }
        await channel?.close();
      },
      SURVEY.timeout,
    );
  }

  /** The names that the namespace's delay and parking queues would have. */
  private async possibleQueues(): Promise<string[]> {
    const { connector } = this.sources;
    return [
      ...queuesFor(new GeneratedNames(this.namespace), ALL_RUNGS).map(({ name }) => name),
      ...((connector && (await this.otherNames?.(connector))) ?? []),
    ];
  }
}
