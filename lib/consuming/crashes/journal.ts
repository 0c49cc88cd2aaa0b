import { randomUUID } from 'node:crypto';
import type { Delivery } from '../../broker/port.js';
import type { ForwardingServices } from '../../forwarding/forwarder.js';
import { EMPTY_BODY } from '../../message/codecs.js';
import { asCount, asText } from '../../message/headers.js';
import { PERSISTENT, type FieldTable } from '../../message/message.js';
import { Header, type GeneratedNames } from '../../message/stored-format.js';
import { generatedQueue, type PlannedQueue } from '../../topology/plan/topology.js';
import { CRASHES, LARGEST_PREFETCH } from '../../util/defaults.js';
import { formatDuration } from '../../util/duration.js';
import { messageOf, printable, quote } from '../../util/errors.js';
import { ThrottledLog } from '../../util/logger.js';
import { Condition, ignore, settlesWithin } from '../../util/waiting.js';

/** Its single active consumer makes readers take turns, so that each sees every entry. */
export const planJournal = ({ journal }: GeneratedNames): PlannedQueue =>
  generatedQueue(journal, { 'x-single-active-consumer': true });

interface Entry {
  tag: number;
  name: string;
  score: number;
  weight: number;
  writer?: string;
}

export type Scores = ReadonlyMap<string, number>;

/**
 * Named scores that outlive a process, kept in one queue for the whole namespace. Each write is a message, and a read
 * deletes the messages that later ones have replaced. A write can add a weight that counts only if its writer has died.
 * Readers tell that by an exclusive queue, which the broker deletes with the writer's connection.
 *
 * No call rejects. While the journal cannot be used, reads find nothing and writes do nothing, so consuming goes on.
 */
export class Journal {
  private lastRead: Promise<unknown> = Promise.resolve();
  private nextRead?: Promise<Scores>;
  private unusableUntil = 0;
  private readonly presenceQueue: string;
  private presence?: Promise<void>;
  private readonly warnings: ThrottledLog;

  constructor(private readonly services: ForwardingServices) {
    this.warnings = new ThrottledLog(services.logger);
    this.presenceQueue = services.topology.names.newInstanceQueue();
  }

  /** The scores as they are at some moment after the call. Calls that come together share one read. */
  read(): Promise<Scores> {
    this.nextRead ??= this.lastRead.then(async () => {
      await new Promise<void>((resolve) => this.services.connector.clock.defer(resolve));
      this.nextRead = undefined;
      const scores = new Map<string, number>();
      return (await this.attempt(() => this.readInto(scores))) ? scores : new Map();
    });
    return (this.lastRead = this.nextRead);
  }

  /** Resolves when the broker has it. A score of 0 with no weight deletes the entry. */
  async write(name: string, score: number, weightIfDead = 0): Promise<void> {
    const ifDead = weightIfDead > 0 && {
      [Header.journalWeight]: weightIfDead,
      [Header.journalWriter]: this.presenceQueue,
    };
    await this.attempt(async () => {
      await (this.presence ??= this.announcePresence());
      await this.publish({ [Header.journalName]: name, [Header.journalScore]: score, ...ifDead });
    });
  }

  /** Without the right to declare it, this process looks dead to the others. That only makes them more careful. */
  private async announcePresence(): Promise<void> {
    const queue = { ...generatedQueue(this.presenceQueue), durable: false, exclusive: true };
    const { topology, connector } = this.services;
    await topology.ensure({ queues: [{ ...queue, arguments: { 'x-queue-type': 'classic' } }] }).catch(() => {
      if (!connector.pair) this.presence = undefined;
    });
  }

  private async hasDied(writer: string | undefined): Promise<boolean> {
    if (writer === this.presenceQueue || !this.services.topology.names.isInstanceQueue(writer ?? '')) return false;
    return this.publish({ [Header.journalMarker]: '' }, 0, writer).then(
      () => false,
      () => true,
    );
  }

  private async attempt(step: () => Promise<void>): Promise<boolean> {
    const { connector, topology } = this.services;
    const { clock } = connector;
    // A broker that blocks publishes still delivers, and its consumers must be able to relieve it.
    if (connector.status === 'blocked' || connector.isClosed || clock.now() < this.unusableUntil) return false;
    const done = Promise.resolve(topology.use('journal', () => ({ queues: [planJournal(topology.names)] }))).then(step);
    try {
      if (!(await settlesWithin(CRASHES.patience, done, clock)))
        throw new Error(`RabbitMQ did not answer within ${formatDuration(CRASHES.patience)}.`);
      await done;
      return true;
    } catch (error) {
      if (!connector.pair) return false;
      this.unusableUntil = clock.now() + CRASHES.patience;
      this.warnings.report(
        `Crashes cannot be counted in ${quote(topology.names.journal)}, so a message that crashes this process is not dead-lettered. ${printable(messageOf(error))}`,
      );
      void topology.repair();
      return false;
    }
  }

  private publish(headers: FieldTable, lifetime: number = CRASHES.kept, queue?: string): Promise<void> {
    const { publisher, topology } = this.services;
    const properties = { deliveryMode: PERSISTENT, expiration: String(lifetime), headers };
    const message = { exchange: '', routingKey: queue ?? topology.names.journal, content: EMPTY_BODY, properties };
    return publisher.send(message, { mandatory: true, isExpendable: true });
  }

  private async readInto(scores: Map<string, number>): Promise<void> {
    const deaths = new Map<string | undefined, Promise<boolean>>();
    for (const { name, score, weight, writer } of await this.readEntries()) {
      const hasDied = deaths.get(writer) ?? this.hasDied(writer);
      deaths.set(writer, hasDied);
      scores.set(name, score + ((await hasDied) ? weight : 0));
    }
  }

  /** AMQP does not say when a queue has delivered everything, so it reads up to a marker of its own. */
  private readEntries(): Promise<Entry[]> {
    const { connector, topology } = this.services;
    const marker = randomUUID();
    const progress = new Condition();
    const entries: Delivery[] = [];
    const isMarker = (entry?: Delivery): boolean => entry?.properties.headers?.[Header.journalMarker] === marker;
    const receive = (entry: Delivery): void => {
      if (!isMarker(entries.at(-1))) entries.push(entry);
      progress.changed();
    };
    return connector.withChannel(
      'read the journal of crashes',
      async (channel) => {
        await channel.setPrefetch(LARGEST_PREFETCH);
        await channel.consume(topology.names.journal, {}, receive);
        this.publish({ [Header.journalMarker]: marker }, CRASHES.patience).catch(ignore);
        await progress.until(() => isMarker(entries.at(-1)) || !channel.isOpen, CRASHES.patience, connector.clock);
        if (!isMarker(entries.at(-1))) throw new Error('The queue did not deliver its entries.');
        const { current, outdated } = sortOut(entries);
        // The oldest go first, so that a reader that dies half-way brings back no deleted entry.
        for (const { tag } of [...outdated, ...entries.slice(-1)]) channel.ack(tag, false);
        return current;
      },
      { events: { closed: () => progress.changed() } },
    );
  }
}

function toEntry({ tag, properties: { headers = {} } }: Delivery): Entry[] {
  const name = asText(headers[Header.journalName]);
  const [score = 0, weight = 0] = [Header.journalScore, Header.journalWeight].map((header) => asCount(headers[header]));
  return name === undefined ? [] : [{ tag, name, score, weight, writer: asText(headers[Header.journalWriter]) }];
}

/** Other readers' markers are in neither list. */
function sortOut(deliveries: readonly Delivery[]): { current: Entry[]; outdated: Entry[] } {
  const entries = deliveries.flatMap(toEntry);
  const latest = new Map(entries.map((entry) => [entry.name, entry]));
  const isCurrent = (entry: Entry): boolean => latest.get(entry.name) === entry && entry.score + entry.weight > 0;
  return { current: entries.filter(isCurrent), outdated: entries.filter((entry) => !isCurrent(entry)) };
}
