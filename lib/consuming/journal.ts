import { randomUUID } from 'node:crypto';
import type { BrokerChannel, Delivery } from '../broker/port.js';
import type { ForwardingServices } from '../forwarding/forwarder.js';
import { EMPTY_BODY } from '../message/codecs.js';
import { asCount, asText } from '../message/headers.js';
import { PERSISTENT, type FieldTable } from '../message/message.js';
import { Header } from '../message/stored-format.js';
import { generatedQueue, type PlannedQueue } from '../topology/plan/topology.js';
import { detached } from '../util/async-context.js';
import { LARGEST_PREFETCH } from '../util/limits.js';
import { formatDuration } from '../util/duration.js';
import { messageOf, printable, quote, UnroutableError } from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
import { Mutex } from '../util/mutex.js';
import { JOURNAL } from '../util/tuning/consuming.js';
import { Condition, ignore, settlesWithin, sleep } from '../util/waiting.js';

/** Its single active consumer makes its readers take turns. */
export const planExclusiveReading = (queue: string): PlannedQueue =>
  generatedQueue(queue, { 'x-single-active-consumer': true });

export type Entries = ReadonlyMap<string, FieldTable>;

/**
 * Named entries that outlive a process, kept in a queue that is made on first use. Each write is a message with the
 * entry in its headers, and a read deletes the messages that later ones have replaced.
 *
 * No call rejects. While the journal cannot be used, reads find nothing and writes do nothing, so consuming goes on.
 */
export class Journal {
  private readonly reads = new Mutex();
  private nextRead?: Promise<Entries>;
  private lastWrite: Promise<unknown> = Promise.resolve();
  private writesUntilRead: number = JOURNAL.minWritesBetweenReads;
  private unusableUntil = 0;
  private readonly warnings: ThrottledLog;

  constructor(
    private readonly services: ForwardingServices,
    private readonly queue: string,
    /** What goes wrong while it cannot be used, for the log. */
    private readonly consequence: string,
  ) {
    this.warnings = new ThrottledLog(services.logger);
  }

  /** Whether the broker blocks publishes, so that writes do nothing. */
  get isBlocked(): boolean {
    return this.services.connector.status === 'blocked';
  }

  /** The entries as they are at some moment after the call. Calls that come together share one read. */
  read(): Promise<Entries> {
    return (this.nextRead ??= this.reads.run(async () => {
      await new Promise<void>((resolve) => this.services.connector.clock.defer(resolve));
      this.nextRead = undefined;
      const entries = (await this.attempt(() => this.readAll())) ?? new Map<string, FieldTable>();
      this.writesUntilRead = Math.min(
        JOURNAL.maxWritesBetweenReads,
        Math.max(JOURNAL.minWritesBetweenReads, entries.size),
      );
      return entries;
    }));
  }

  /** Resolves when the broker has the entry, which it keeps for `lifetime`. */
  write(name: string, fields: FieldTable, lifetime: number): Promise<unknown> {
    const until = Math.ceil(this.services.connector.clock.now() + lifetime);
    return this.append({ ...fields, [Header.journalName]: name, [Header.journalUntil]: until });
  }

  delete(name: string): Promise<unknown> {
    return this.append({ [Header.journalName]: name });
  }

  /** Resolves when the writes so far have ended. */
  flushed(): Promise<unknown> {
    return this.lastWrite;
  }

  private append(headers: FieldTable): Promise<unknown> {
    // A promise that is kept would keep the context of the handler that made it, and with that a closed connection.
    return detached(() => {
      // A broker that blocks publishes still delivers, and its consumers must be able to relieve it.
      if (this.isBlocked) return Promise.resolve();
      if (--this.writesUntilRead === 0) void this.read();
      return (this.lastWrite = this.attempt(() => this.publish(headers)));
    });
  }

  private async attempt<T>(step: () => Promise<T>): Promise<T | undefined> {
    const { connector, topology } = this.services;
    const { clock } = connector;
    if (connector.isClosed || clock.now() < this.unusableUntil) return undefined;
    const declared = topology.use(this.queue, () => ({ queues: [planExclusiveReading(this.queue)] }));
    const done = Promise.resolve(declared).then(step);
    const { pair } = connector;
    try {
      if (await settlesWithin(JOURNAL.timeout, done, clock)) return await done;
      throw new Error(`RabbitMQ did not answer within ${formatDuration(JOURNAL.timeout)}.`);
    } catch (error) {
      if (!pair?.isOpen || connector.isClosed || this.isBlocked) return undefined;
      this.unusableUntil = clock.now() + JOURNAL.timeout;
      this.warnings.report(`Cannot use ${quote(this.queue)}, so ${this.consequence}. ${printable(messageOf(error))}`);
      void topology.repair();
      return undefined;
    }
  }

  private async publish(headers: FieldTable, expiration?: number): Promise<void> {
    const { publisher, topology } = this.services;
    const properties = { deliveryMode: PERSISTENT, headers, expiration: expiration?.toString() };
    const message = { exchange: '', routingKey: this.queue, content: EMPTY_BODY, properties };
    const send = (): Promise<void> => publisher.send(message, { mandatory: true, isExpendable: true });
    await send().catch((error: unknown) => {
      if (error instanceof UnroutableError) return topology.repair().then(send);
      throw error;
    });
  }

  /**
   * AMQP does not say when a queue has delivered everything, so it reads up to a marker of its own. While the broker blocks
   * that marker, it reads until the queue is empty and has been silent for a moment.
   */
  private readAll(): Promise<Entries> {
    const { connector } = this.services;
    const { clock } = connector;
    const marker = randomUUID();
    const progress = new Condition();
    const latest = new Map<string, Delivery>();
    let isComplete = false;
    let count = 0;
    const receive = (channel: BrokerChannel, delivery: Delivery): void => {
      const { headers = {} } = delivery.properties;
      const name = asText(headers[Header.journalName]);
      if (isComplete) return;
      count++;
      if (name !== undefined) return fold(channel, latest, name, delivery, clock.now());
      if (headers[Header.journalMarker] !== marker) return;
      isComplete = true;
      channel.ack(delivery.tag, false);
      progress.changed();
    };
    const read = async (channel: BrokerChannel): Promise<Entries> => {
      const deadline = clock.now() + JOURNAL.timeout;
      const wasEmpty = await this.isEmpty(channel, deadline);
      await channel.setPrefetch(LARGEST_PREFETCH);
      await channel.consume(this.queue, {}, (delivery) => receive(channel, delivery));
      const hasMarker = !this.isBlocked;
      if (hasMarker) this.publish({ [Header.journalMarker]: marker }, JOURNAL.timeout).catch(ignore);
      const hasEnded = (): boolean => isComplete || !channel.isOpen;
      let countWhenEmpty: number | undefined;
      while (!(await progress.until(hasEnded, JOURNAL.endOfReadSilence, clock)) && clock.now() < deadline) {
        if (hasMarker && !this.isBlocked) continue;
        isComplete = count === countWhenEmpty;
        const { messages } = await channel.checkQueue(this.queue);
        // The queue looks just as empty while another reader holds its entries. Only a delivery shows whose turn it is.
        countWhenEmpty = messages === 0 && (count > 0 || wasEmpty) ? count : undefined;
      }
      if (!isComplete) throw new Error('The queue did not deliver all its entries.');
      return new Map(Array.from(latest, ([name, { properties }]) => [name, properties.headers ?? {}]));
    };
    return connector.withChannel(`read ${quote(this.queue)}`, read, { events: { closed: () => progress.changed() } });
  }

  /** False if another reader may be holding entries. While publishes are blocked, it waits for that reader to end. */
  private async isEmpty(channel: BrokerChannel, deadline: number): Promise<boolean> {
    const { clock } = this.services.connector;
    for (;;) {
      const { messages, consumers } = await channel.checkQueue(this.queue);
      if (consumers === 0) return messages === 0;
      if (!this.isBlocked || clock.now() >= deadline) return false;
      await sleep(JOURNAL.endOfReadSilence, clock);
    }
  }
}

/** The older message is deleted first, so that a reader that dies half-way brings back no deleted entry. */
function fold(
  channel: BrokerChannel,
  latest: Map<string, Delivery>,
  name: string,
  delivery: Delivery,
  now: number,
): void {
  const older = latest.get(name);
  if (older) channel.ack(older.tag, false);
  latest.delete(name);
  if ((asCount(delivery.properties.headers?.[Header.journalUntil]) ?? 0) > now) latest.set(name, delivery);
  else channel.ack(delivery.tag, false);
}
