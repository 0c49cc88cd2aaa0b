import type { RelayServices } from '../../delay/relay.js';
import { Header } from '../../message/stored-format.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { DEFAULTS } from '../../util/defaults.js';
import { quote, TopologyError } from '../../util/errors.js';
import { ignore } from '../../util/waiting.js';
import { Copier, copyOf, countsNacks, memorySizeOf } from './copier.js';
import { byDeath, Identifier, identityHeaders, type Identity } from './identity.js';
import { BROWSING } from './limits.js';
import { unlocked, type Lease } from './lock.js';
import { QueueReader } from './queue-reader.js';

/** A dead letter that this process holds. */
export interface Letter {
  message: ReceivedMessage;
  identity: Identity;
}

/** The callbacks through which one call selects and handles the messages of a dead-letter queue. */
export interface Visitor {
  /** Sees each dead letter once, in the queue's order, and says whether `visit` should get it. */
  wants(letter: Letter, total: number): boolean;
  /** Receives the selected messages, oldest first, and acks those that it removes. It returns false to stop. */
  visit?(letters: Letter[]): Promise<boolean>;
  /** Called after each page and each visit. */
  report(seen: number, total: number): void;
  /** Set if there is no filter, and only this many of the oldest messages are needed. */
  oldest?: number;
  /** Whether `visit` may remove any. */
  removes?: boolean;
}

interface Pass {
  reader: QueueReader;
  /** Absent where dead letters can simply be requeued. */
  copier?: Copier;
  /** The wanted ones that are in memory, by id. */
  buffer: Map<string, Letter & { bytes: number }>;
  /** The ids of those that were removed. */
  removed: Set<string>;
}

/** Its priority or an earlier copy may have put it ahead of older dead letters, or behind newer ones. */
const mayBeOutOfOrder = ({ delivery, wireHeaders }: ReceivedMessage): boolean =>
  delivery.properties.priority !== undefined || wireHeaders[Header.scan] !== undefined;

/**
 * Runs a visitor over a locked dead-letter queue, oldest message first. The first pass learns the order in which the
 * messages were dead-lettered, and buffers as many of the oldest as fit in memory. Further passes fetch the rest.
 * Messages that the visitor does not remove go back to the queue.
 */
export class Browser {
  /** The selected messages, oldest first, once the first pass has read them. Those before `next` have been visited. */
  private wanted: Identity[] = [];
  private next = 0;
  private seen = 0;
  private total = 0;
  private isFinished = false;
  /** A failure stops the visits at once, but is thrown only after every dead letter is back in the queue. */
  private failure?: { error: unknown };

  constructor(
    private readonly services: RelayServices,
    private readonly lease: Lease,
    private readonly queue: string,
    /** Completes "Cannot …". */
    private readonly action: string,
    private readonly visitor: Visitor,
  ) {}

  async run(): Promise<void> {
    await this.pass();
    while (!this.isFinished && this.next < this.wanted.length)
      await this.pass(new Map(this.wanted.map(({ id }, rank) => [id, rank])));
    if (this.failure) throw this.failure.error;
  }

  /** Every pass but the first has the `ranks` of the wanted ids. */
  private async pass(ranks?: Map<string, number>): Promise<void> {
    const { services, queue, action } = this;
    const { channel, pair } = this.lease;
    const reader = await QueueReader.open(channel, pair, services.connector.clock, queue);
    if (reader.total === 0) return void (this.isFinished = true);
    const copier = await Copier.ifNeeded(services, pair, queue, action);
    const pass: Pass = { reader, copier, buffer: new Map(), removed: new Set() };
    try {
      const found = await this.read(pass, ranks);
      // One that is missing now has expired or been consumed.
      this.wanted = ranks ? this.wanted.slice(this.next).filter(({ id }) => found.has(id)) : this.wanted.sort(byDeath);
      this.next = 0;
      await this.visitBuffered(pass);
      await this.release(pass, [...pass.buffer.values()]);
      await copier?.finish(reader);
    } catch (error) {
      await this.requeue(reader).catch(ignore);
      throw error;
    }
    await this.requeue(reader);
  }

  private async requeue(reader: QueueReader): Promise<void> {
    const { lease, queue } = this;
    const fullCount = await reader.requeue();
    if (fullCount === undefined || countsNacks(lease.pair)) return;
    lease.keepUntilCount = fullCount;
    throw new TopologyError(
      `The dead letters that this call left in ${quote(queue)} have not reappeared. If a policy sets ` +
        '"delayed-retry-type" on that queue, they are hidden until its delay ends, and other calls must wait until ' +
        'then. Take the queue out of that policy.',
    );
  }

  /** Reads the dead letters that the queue holds now. After the first pass, resolves to the wanted ids among them. */
  private async read(pass: Pass, ranks?: Map<string, number>): Promise<Set<string>> {
    const { reader, copier, buffer } = pass;
    const { visitor } = this;
    const identifier = new Identifier();
    const found = new Set<string>();
    // A copy goes to the back, so once one is made, the oldest can be anywhere.
    let enough = copier || ranks ? Infinity : (visitor.oldest ?? Infinity) + BROWSING.readAhead;
    // A quorum queue keeps requeued messages in the order of their last requeue, ahead of those that were never read.
    let isAmongRequeued = false;
    if (!ranks) this.total = reader.total;

    for (let seen = 0; seen < reader.total && (seen < enough || isAmongRequeued);) {
      const most = seen < enough ? enough - seen : Math.ceil(seen / 8);
      const page = await reader.take(Math.min(reader.total - seen, most));
      if (page.length === 0 && !this.lease.isExclusive) this.fail(unlocked(this.queue, this.action));
      if (page.length === 0) break;
      const unwanted: Letter[] = [];
      for (const message of page) {
        isAmongRequeued = message.delivery.redelivered;
        if (mayBeOutOfOrder(message)) enough = Infinity;
        if (!copier?.hasOvertaken(message)) seen++;
        if (copier?.isOwnCopy(message)) {
          copier.add(message);
          continue;
        }
        const identity = identifier.identify(message);
        const letter = { message, identity };
        const isWanted = ranks
          ? (ranks.get(identity.id) ?? -1) >= this.next
          : this.guarded(() => visitor.wants(letter, reader.total));
        if (!isWanted) unwanted.push(letter);
        else {
          buffer.set(identity.id, { message, identity, bytes: memorySizeOf(message) });
          if (ranks) found.add(identity.id);
          else this.wanted.push(identity);
        }
      }
      if (ranks) await this.visitBuffered(pass);
      else this.report((this.seen = seen));
      await this.release(pass, [...unwanted, ...this.overflowOf(pass, ranks)]);
    }
    return found;
  }

  /**
   * The newest buffered messages that exceed the memory limit. The oldest always stays, so every pass makes progress.
   */
  private overflowOf({ buffer }: Pass, ranks?: Map<string, number>): Letter[] {
    let bytes = 0;
    for (const letter of buffer.values()) bytes += letter.bytes;
    if (bytes <= BROWSING.sortBytes) return [];
    const rankOf = ({ id }: Identity): number => ranks?.get(id) ?? 0;
    const letters = [...buffer.values()].sort(
      ({ identity: one }, { identity: other }) => rankOf(one) - rankOf(other) || byDeath(one, other),
    );
    let kept = 0;
    return letters.filter((letter, index) => (kept += letter.bytes) > BROWSING.sortBytes && index > 0);
  }

  /** Visits the next ones in the order, for as long as they are in memory. */
  private async visitBuffered(pass: Pass): Promise<void> {
    const { reader, buffer, removed } = pass;
    while (!this.isFinished) {
      const batch: Letter[] = [];
      for (const { id } of this.wanted.slice(this.next, this.next + BROWSING.largestPage)) {
        const letter = buffer.get(id);
        if (!letter) break;
        batch.push(letter);
      }
      if (batch.length === 0) return;
      this.next += batch.length;
      this.lease.count = async () => reader.held + (await reader.ready());
      try {
        this.isFinished = !(await this.visitor.visit?.(batch));
      } catch (error) {
        this.fail(error);
      }
      this.lease.count = undefined;
      await reader.confirmAcks();
      for (const { message, identity } of batch) if (message.outcome) removed.add(identity.twinOf ?? identity.id);
      await this.release(pass, batch);
      this.report(this.seen);
    }
  }

  /**
   * Drops these messages from the buffer. Those that are not republished stay unacked until the reader requeues them.
   */
  private async release({ copier, buffer, removed }: Pass, letters: Letter[]): Promise<void> {
    for (const { identity } of letters) buffer.delete(identity.id);
    const left = letters.filter(({ message }) => message.outcome === undefined);
    if (copier) {
      for (const { message, identity } of left) copier.add(message, identityHeaders(identity));
      return copier.flush();
    }
    if (!this.visitor.removes || !left.some(({ identity }) => identity.twinOf)) return;
    // Identical dead letters are told apart by their order, so removing one would pass its id on to the next.
    const atRisk = new Set(Array.from(buffer.values(), ({ identity }) => identity.twinOf ?? identity.id));
    const twins = left.filter(({ identity: { twinOf } }) => twinOf && (removed.has(twinOf) || atRisk.has(twinOf)));
    await Promise.all(twins.map((twin) => this.saveIdentity(twin)));
  }

  /** Replaces it with a copy that carries its id. If the queue takes no copy, it is requeued like any other. */
  private async saveIdentity({ message, identity }: Letter): Promise<void> {
    const { publisher, republisher } = this.services;
    const copy = copyOf(message, republisher, { [Header.scan]: identity.id, ...identityHeaders(identity) });
    const terms = { mandatory: true, timeout: DEFAULTS.publishTimeout, isWanted: () => message.channel.isOpen };
    if (copy) await publisher.send(copy, terms).then(() => message.ack(), ignore);
  }

  private report(seen: number): void {
    this.guarded(() => this.visitor.report(seen, this.total));
  }

  private guarded<T>(step: () => T): T | undefined {
    try {
      if (!this.failure) return step();
    } catch (error) {
      this.fail(error);
    }
    return undefined;
  }

  private fail(error: unknown): void {
    this.failure ??= { error };
    this.isFinished = true;
  }
}
