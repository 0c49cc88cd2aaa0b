import type { BrokerConnection } from '../../broker/port.js';
import { asTexts } from '../../message/headers.js';
import type { WireMessage } from '../../message/message.js';
import { DEFAULTS } from '../../util/defaults.js';
import { TopologyError } from '../../util/errors.js';
import { realNow } from '../../util/real-time.js';
import { RecentMap } from '../../util/recent-map.js';
import { SENDING } from '../../util/tuning/publishing.js';
import { backoff, Condition, ignore } from '../../util/waiting.js';
import { routeOf, type KnownTopology } from '../plan/routing.js';
import { queueId, type PlannedQueue } from '../plan/topology.js';
import { isMissing, type Declarer } from './declarer.js';

/** Resolves to true once the broker has saved a queue, and to false if the connection ended first. Never rejects. */
export type Saving = Promise<boolean>;

/** The queues that a message reaches, as far as the plan knows. */
export function queuesOf(known: KnownTopology, message: WireMessage): string[] {
  const { CC, BCC } = message.properties.headers ?? {};
  if (message.exchange === '') return [message.routingKey, ...(asTexts(CC) ?? []), ...(asTexts(BCC) ?? [])];
  const { bindings } = routeOf(known, message);
  return bindings.filter(({ destinationType }) => destinationType === 'queue').map(({ destination }) => destination);
}

const addressOf = ({ exchange, routingKey }: WireMessage): string => `${exchange}\n${routingKey}`;

export function allSaved(savings: (Saving | undefined)[]): Saving | undefined {
  const pending = savings.filter((saving) => saving !== undefined);
  return pending.length > 1 ? Promise.all(pending).then((saved) => saved.every(Boolean)) : pending[0];
}

/**
 * The queues that the broker may not have saved yet, as one connection sees them.
 *
 * RabbitMQ confirms messages for a new queue before the queue's own name is on disk. If its nodes are killed in between,
 * the queue comes back empty. AMQP cannot tell a queue's age, and another instance may have just made it. So a queue
 * counts as young from the moment that this connection first knows it to exist, until the connection has outlived the
 * broker's `queueSaveTime`.
 */
export class YoungQueues {
  /** For every queue that existed when the connection opened, including those that the plan does not know. */
  private earlierQueues?: Saving;
  private readonly byName = new Map<string, Saving>();
  /** How many of those have bindings. Following a message through exchanges is slow, and needless without any. */
  private boundCount = 0;
  /** For addresses whose messages were returned. When they are taken again, the queue that takes them may be new. */
  private readonly byAddress = new RecentMap<string, { isUnroutable: boolean; since: number; saving?: Saving }>(
    SENDING.unroutableCacheSize,
  );
  /** The ids of the queues that this connection has declared. */
  private readonly declared = new Set<string>();
  private readonly state = new Condition();
  private hasEnded = false;
  private lastPing = Promise.resolve(true);
  private nextPing?: Promise<boolean>;

  /** With no connection, or a broker that saves at once, no queue is ever young. */
  constructor(
    private readonly known: KnownTopology,
    private readonly connection?: BrokerConnection,
  ) {}

  private get saveTime(): number {
    return this.connection?.queueSaveTime ?? 0;
  }

  /** For a message that the broker has just taken. Returns nothing if the message is safe already. */
  savingFor(message: WireMessage): Saving | undefined {
    if (!this.earlierQueues && this.byName.size + this.byAddress.size === 0) return undefined;
    const ofAddress = this.savingOfAddress(message);
    const ofQueues =
      this.earlierQueues?.then((isSaved) => isSaved && (this.savingOfQueues(message) ?? true)) ??
      this.savingOfQueues(message);
    return allSaved([ofAddress, ofQueues]);
  }

  /** Call it first, with the declaration of the plan on this connection. */
  opened(declaring: Promise<unknown>): void {
    if (this.saveTime > 0) this.earlierQueues = this.waitUntilSaved(declaring, () => (this.earlierQueues = undefined));
  }

  /** Runs `declare`, and notes the queue as young unless this connection has declared it before and it is still there. */
  async declare<T>(queue: PlannedQueue, declarer: Declarer, declare: () => Promise<T>): Promise<T> {
    const { name, durable, exclusive } = queue;
    if (this.saveTime === 0 || !durable || exclusive) return declare();
    const id = queueId(name);
    if (this.declared.has(id) && !(await declarer.isGone(queue))) return declare();
    this.declared.add(id);
    const declaring = declare();
    this.add(name, declaring);
    return declaring.catch((error: unknown) => {
      if (error instanceof TopologyError && isMissing(error.cause)) this.forget(id);
      throw error;
    });
  }

  /** The queue is young from now on, and its time counts from the end of `declaring`. */
  add(name: string, declaring: Promise<unknown>): void {
    if (this.saveTime === 0) return;
    const bound = Number(this.known.planned.bindingsTo(name).length > 0);
    this.boundCount += bound;
    const saving = this.waitUntilSaved(declaring, () => {
      this.boundCount -= bound;
      if (this.byName.get(name) === saving) this.byName.delete(name);
    });
    this.byName.set(name, saving);
  }

  /** The queue is missing, or has left the plan. */
  forget(id: string): void {
    this.declared.delete(id);
  }

  returned(message: WireMessage): void {
    if (this.saveTime === 0) return;
    const address = addressOf(message);
    const earlier = this.byAddress.get(address);
    // An exchange that routes by headers may take and return messages of one address for ever, and must not stay slow.
    if (earlier && message.exchange !== '' && realNow() - earlier.since < DEFAULTS.topologyRefresh) return;
    this.byAddress.set(address, { isUnroutable: true, since: realNow() });
  }

  /** Call it when the connection has closed. Every pending `Saving` then resolves to false. */
  end(): void {
    this.hasEnded = true;
    this.state.changed();
  }

  private savingOfQueues(message: WireMessage): Saving | undefined {
    if ((message.exchange === '' ? this.byName.size : this.boundCount) === 0) return undefined;
    return allSaved(queuesOf(this.known, message).map((name) => this.byName.get(name)));
  }

  private savingOfAddress(message: WireMessage): Saving | undefined {
    const entry = this.byAddress.size > 0 ? this.byAddress.get(addressOf(message)) : undefined;
    if (entry?.isUnroutable) {
      entry.isUnroutable = false;
      entry.since = realNow();
      entry.saving = this.waitUntilSaved(Promise.resolve(), () => (entry.saving = undefined));
    }
    return entry?.saving;
  }

  /**
   * Waits for the save time, and then for a reply from the broker. Waiting alone is not enough, because the loss of a
   * node may not show until the next heartbeat.
   */
  private async waitUntilSaved(declaring: Promise<unknown>, onSaved: () => void): Saving {
    await declaring.catch(ignore);
    let pause = this.saveTime;
    for (let failures = 1; !(await this.state.until(() => this.hasEnded, pause)); failures++) {
      if (await this.ping()) {
        onSaved();
        return true;
      }
      pause = backoff(failures);
    }
    return false;
  }

  /** Checks that the broker answers. Callers that ask before a round trip begins share it. */
  private ping(): Promise<boolean> {
    this.nextPing ??= this.lastPing.then(async () => {
      this.nextPing = undefined;
      const channel = await this.connection?.openChannel().catch(ignore);
      await channel?.close();
      return channel !== undefined;
    });
    return (this.lastPing = this.nextPing);
  }
}
