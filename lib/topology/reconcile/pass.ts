import { logicalQueueOf } from '../../message/stored-format.js';
import { DEFAULTS } from '../../util/defaults.js';
import { TopologyError } from '../../util/errors.js';
import { ignore, settlesWithin } from '../../util/waiting.js';
import type { TopologyIndex } from '../plan/topology-index.js';
import { endsOf, idOf, isBinding, isQueue, livesOnOneNode, type Item } from '../plan/topology.js';
import { isOutage, type Declarer } from './declarer.js';
import type { Progress } from './progress.js';

export interface PassHooks {
  declare(item: Item, declarer: Declarer): Promise<void>;
  refused(error: TopologyError): void;
  /** Runs another pass, once the broker has answered for something that this one went past. Never rejects. */
  resume(): Promise<void>;
}

export interface PassTerms {
  /** Declare these, and reject at the first refusal. Otherwise all that is due is tried, whatever fails. */
  required?: readonly string[];
  channels?: number;
}

/** What depends on another comes in a later rank. */
function rankOf(item: Item): number {
  if (!isQueue(item)) return isBinding(item) ? 3 : 0;
  return logicalQueueOf(item.name) === item.name ? 1 : 2;
}

/** One run through what is due on a connection. It skips what the broker is slow to answer, and comes back to it. */
export class Pass {
  private hasFailed = false;

  constructor(
    private readonly index: TopologyIndex,
    private readonly progress: Progress,
    private readonly hooks: PassHooks,
    private readonly terms: PassTerms,
  ) {}

  async run(): Promise<void> {
    const { required, channels = 1 } = this.terms;
    this.progress.repeat(required ?? []);
    const declarers = Array.from({ length: channels }, () => ({ current: this.progress.newDeclarer() }));
    try {
      for (let rank = this.nextRank(); rank.length > 0; rank = this.nextRank()) {
        const shared = rank.values();
        const busy = declarers.slice(0, Math.ceil(rank.length / DEFAULTS.declarationsPerChannel));
        const outcomes = await Promise.allSettled(busy.map((declarer) => this.work(shared, declarer)));
        for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason;
      }
    } finally {
      await Promise.all(declarers.map(({ current }) => current.close()));
    }
  }

  private dueItem(id: string): Item | undefined {
    const item = this.progress.due.has(id) ? this.index.get(id) : undefined;
    return item && !this.progress.stallOf(item) ? item : undefined;
  }

  private nextRank(): string[] {
    const ranks: (string[] | undefined)[] = [];
    for (const id of this.terms.required ?? this.progress.due) {
      const item = this.dueItem(id);
      if (item) (ranks[rankOf(item)] ??= []).push(id);
    }
    return ranks.find(Boolean) ?? [];
  }

  private async work(ids: Iterable<string>, declarer: { current: Declarer }): Promise<void> {
    for (const id of ids) {
      const item = this.hasFailed ? undefined : this.dueItem(id);
      if (!item) continue;
      const { current } = declarer;
      let mustSucceed = this.terms.required !== undefined;
      const attempt = this.attempt(id, item, current, () => mustSucceed);
      const patience = this.patienceWith(item);
      if (patience === Infinity || (await settlesWithin(patience, attempt))) {
        await attempt.catch((error: unknown) => {
          this.hasFailed = true;
          throw error;
        });
        continue;
      }
      mustSucceed = false;
      declarer.current = this.progress.newDeclarer();
      this.comeBackTo(
        item,
        attempt.catch(ignore).then(() => void current.close()),
      );
    }
  }

  /** What is required is waited for, but for a queue whose node may be down: RabbitMQ takes a minute to say so. */
  private patienceWith(item: Item): number {
    if (!this.terms.required) return DEFAULTS.topologyPatience;
    if (!isQueue(item) || !livesOnOneNode(item)) return Infinity;
    return this.progress.stalled.size > 0 ? DEFAULTS.topologyPatience : DEFAULTS.startupPatience;
  }

  private async attempt(id: string, item: Item, declarer: Declarer, mustSucceed: () => boolean): Promise<void> {
    const { progress, hooks } = this;
    progress.due.delete(id);
    try {
      await hooks.declare(item, declarer);
      progress.record(id);
    } catch (error) {
      if (!(error instanceof TopologyError) || (mustSucceed() && !isOutage(error.cause))) {
        if (this.index.get(id)) progress.due.add(id);
        throw error;
      }
      progress.record(id, error);
      hooks.refused(error);
    }
  }

  private comeBackTo(item: Item, answered: Promise<void>): void {
    const id = isBinding(item) ? endsOf(item)[1] : idOf(item);
    const { stalled, doubts, refused } = this.progress;
    const resumed: Promise<void> = answered.then(async () => {
      if (stalled.get(id) === resumed) stalled.delete(id);
      // Whatever the answer, its bindings were passed over meanwhile.
      await this.hooks.resume();
      if (doubts.get(id) === resumed) doubts.delete(id);
    });
    stalled.set(id, resumed);
    // Once refused, it is known to be out of reach, and publishers hear that at once.
    if (!refused.has(idOf(item))) doubts.set(id, resumed);
  }
}
