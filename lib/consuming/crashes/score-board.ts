import type { ForwardingServices } from '../../forwarding/forwarder.js';
import { EMPTY_BODY } from '../../message/codecs.js';
import { asCount, asText } from '../../message/headers.js';
import { Header } from '../../message/stored-format.js';
import { generatedQueue } from '../../topology/plan/topology.js';
import { JOURNAL } from '../../util/tuning/consuming.js';
import { settlesWithin } from '../../util/waiting.js';
import { Journal, type Entries } from '../journal.js';

export interface Score {
  points: number;
  /** False while its writer is alive and could still add its weight by dying. */
  isFinal: boolean;
}

export type Scores = ReadonlyMap<string, Score>;

/**
 * Named scores that the whole namespace shares. A write can add a weight that counts only if its writer has died.
 * Readers tell that by an exclusive queue, which the broker deletes with the writer's connection.
 */
export class ScoreBoard {
  /** Its name is unique to this process. */
  readonly presenceQueue: string;
  private readonly journal: Journal;
  private presence?: Promise<unknown>;
  private readonly reads = new WeakMap<Promise<Entries>, Promise<Scores>>();

  constructor(private readonly services: ForwardingServices) {
    const { names } = services.topology;
    this.journal = new Journal(services, names.crashes, 'a message that crashes this process is not dead-lettered');
    this.presenceQueue = names.newInstanceQueue();
  }

  read(): Promise<Scores> {
    const entries = this.journal.read();
    const scores = this.reads.get(entries) ?? entries.then((found) => this.addUp(found));
    this.reads.set(entries, scores);
    return scores;
  }

  /** Resolves when the broker has it. */
  async write(name: string, score: number, weightIfDead = 0): Promise<void> {
    await (this.presence ??= this.announcePresence());
    if (score + weightIfDead === 0) await this.journal.delete(name);
    else await this.journal.write(name, { score, weightIfDead, writer: this.presenceQueue }, JOURNAL.retention);
  }

  private async addUp(entries: Entries): Promise<Scores> {
    const deaths = new Map<string, Promise<boolean>>();
    const scores = Array.from(entries, async ([name, entry]): Promise<[string, Score]> => {
      const writer = asText(entry.writer) ?? '';
      const [score = 0, weight = 0] = [entry.score, entry.weightIfDead].map(asCount);
      if (weight > 0 && !deaths.has(writer)) deaths.set(writer, this.hasDied(writer));
      const isFinal = weight === 0 || (await deaths.get(writer)) === true;
      return [name, { points: score + (isFinal ? weight : 0), isFinal }];
    });
    return new Map(await Promise.all(scores));
  }

  /**
   * If this user may not declare the queue, other processes take this one for dead. That only makes them more cautious.
   */
  private announcePresence(): Promise<unknown> {
    const { topology, connector } = this.services;
    const queue = { ...generatedQueue(this.presenceQueue), durable: false, exclusive: true };
    const declared = topology.ensure({ queues: [{ ...queue, arguments: { 'x-queue-type': 'classic' } }] }).catch(() => {
      if (!connector.pair) this.presence = undefined;
    });
    return settlesWithin(JOURNAL.timeout, declared, connector.clock);
  }

  private async hasDied(writer: string): Promise<boolean> {
    const { publisher, topology, connector } = this.services;
    if (writer === this.presenceQueue || !topology.names.isInstanceQueue(writer)) return false;
    const properties = { expiration: '0', headers: { [Header.journalMarker]: '' } };
    const probe = { exchange: '', routingKey: writer, content: EMPTY_BODY, properties };
    let isGone = false;
    const answered = publisher.send(probe, { mandatory: true, isExpendable: true }).catch(() => (isGone = true));
    await settlesWithin(JOURNAL.timeout, answered, connector.clock);
    return isGone;
  }
}
