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

export type Counts = ReadonlyMap<string, number>;

/**
 * Named counts that outlive a process, kept in one queue for the whole namespace. Each write is a message, and a read
 * deletes the messages that later ones have replaced.
 *
 * No call rejects. While the journal cannot be used, reads find nothing and writes do nothing, so consuming goes on.
 */
export class Journal {
  private lastRead: Promise<unknown> = Promise.resolve();
  private nextRead?: Promise<Counts>;
  private unusableUntil = 0;
  private readonly warnings: ThrottledLog;

  constructor(private readonly services: ForwardingServices) {
    this.warnings = new ThrottledLog(services.logger);
  }

  /** The counts as they are at some moment after the call. Calls that come together share one read. */
  read(): Promise<Counts> {
    this.nextRead ??= this.lastRead.then(async () => {
      await new Promise<void>((resolve) => this.services.connector.clock.defer(resolve));
      this.nextRead = undefined;
      const counts = new Map<string, number>();
      return (await this.attempt(() => this.readInto(counts))) ? counts : new Map();
    });
    return (this.lastRead = this.nextRead);
  }

  /** Resolves when the broker has it. A count of 0 deletes the entry. */
  async write(name: string, count: number): Promise<void> {
    await this.attempt(() => this.publish({ [Header.journalName]: name, [Header.journalCount]: count }));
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

  private publish(headers: FieldTable, lifetime: number = CRASHES.kept): Promise<void> {
    const { publisher, topology } = this.services;
    const properties = { deliveryMode: PERSISTENT, expiration: String(lifetime), headers };
    const message = { exchange: '', routingKey: topology.names.journal, content: EMPTY_BODY, properties };
    return publisher.send(message, { mandatory: true, isExpendable: true });
  }

  /** AMQP does not say when a queue has delivered everything, so it reads up to a marker of its own. */
  private async readInto(counts: Map<string, number>): Promise<void> {
    const { connector, topology } = this.services;
    const marker = randomUUID();
    const progress = new Condition();
    const entries: Delivery[] = [];
    const isMarker = (entry?: Delivery): boolean => entry?.properties.headers?.[Header.journalMarker] === marker;
    const receive = (entry: Delivery): void => {
      if (!isMarker(entries.at(-1))) entries.push(entry);
      progress.changed();
    };
    await connector.withChannel(
      'read the journal of crashes',
      async (channel) => {
        await channel.setPrefetch(LARGEST_PREFETCH);
        await channel.consume(topology.names.journal, {}, receive);
        this.publish({ [Header.journalMarker]: marker }, CRASHES.patience).catch(ignore);
        await progress.until(() => isMarker(entries.at(-1)) || !channel.isOpen, CRASHES.patience, connector.clock);
        if (!isMarker(entries.at(-1))) throw new Error('The queue did not deliver its entries.');
        // The oldest go first, so that a reader that dies half-way brings back no deleted entry.
        for (const { tag } of [...foldInto(counts, entries), ...entries.slice(-1)]) channel.ack(tag, false);
      },
      { events: { closed: () => progress.changed() } },
    );
  }
}

/** Returns the entries that are no longer needed, oldest first. Other readers' markers stay. */
function foldInto(counts: Map<string, number>, entries: readonly Delivery[]): Delivery[] {
  const nameOf = ({ properties }: Delivery): string | undefined => asText(properties.headers?.[Header.journalName]);
  const latest = new Map(entries.map((entry) => [nameOf(entry), entry]));
  for (const [name, { properties }] of latest) {
    const count = asCount(properties.headers?.[Header.journalCount]);
    if (name !== undefined && count) counts.set(name, count);
  }
  return entries.filter((entry) => {
    const name = nameOf(entry);
    return name !== undefined && (latest.get(name) !== entry || !counts.has(name));
  });
}
