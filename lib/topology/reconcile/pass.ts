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
  /** Runs another pass, once the broker has answered for an item that this pass skipped. Never rejects. */
  resume(): Promise<void>;
}

export interface PassOptions {
  /** Declare these, and reject at the first refusal. Otherwise all that is due is tried, whatever fails. */
  required?: readonly string[];
  channels?: number;
}

/** Items are declared in phases, so that each comes after the items that it depends on. */
function phaseOf(item: Item): number {
  if (!isQueue(item)) return isBinding(item) ? 3 : 0;
  return logicalQueueOf(item.name) === item.name ? 1 : 2;
}

/**
 * Declares the items that are due on a connection. If the broker is slow to answer for one, the pass moves on and
 * resumes when the answer comes.
 */
export class Pass {
  private hasFailed = false;

  constructor(
    private readonly index: TopologyIndex,
    private readonly progress: Progress,
    private readonly hooks: PassHooks,
    private readonly options: PassOptions,
  ) {}

  async run(): Promise<void> {
    const { required, channels = 1 } = this.options;
    this.progress.repeat(required ?? []);
    const declarers = Array.from({ length: channels }, () => ({ current: this.progress.newDeclarer() }));
    try {
      for (let phase = this.nextPhase(); phase.length > 0; phase = this.nextPhase()) {
        const shared = phase.values();
        const busy = declarers.slice(0, Math.ceil(phase.length / DEFAULTS.declarationsPerChannel));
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

  private nextPhase(): string[] {
    const phases: (string[] | undefined)[] = [];
    for (const id of this.options.required ?? this.progress.due) {
      const item = this.dueItem(id);
      if (item) (phases[phaseOf(item)] ??= []).push(id);
    }
    return phases.find(Boolean) ?? [];
  }

  private async work(ids: Iterable<string>, declarer: { current: Declarer }): Promise<void> {
    for (const id of ids) {
      const item = this.hasFailed ? undefined : this.dueItem(id);
      if (!item) continue;
      const { current } = declarer;
      let mustSucceed = this.options.required !== undefined;
      const attempt = this.attempt(id, item, current, () => mustSucceed);
      const timeout = this.timeoutFor(item);
      if (timeout === Infinity || (await settlesWithin(timeout, attempt))) {
        await attempt.catch((error: unknown) => {
          this.hasFailed = true;
          throw error;
        });
        continue;
      }
      mustSucceed = false;
      declarer.current = this.progress.newDeclarer();
      this.resumeWhenAnswered(
        item,
        attempt.catch(ignore).then(() => void current.close()),
      );
    }
  }

  /**
   * How long to wait for the broker's answer. Required items have no timeout, except for a classic queue: if its node
   * is down, RabbitMQ takes a minute to say so.
   */
  private timeoutFor(item: Item): number {
    if (!this.options.required) return DEFAULTS.declareWait;
    if (!isQueue(item) || !livesOnOneNode(item)) return Infinity;
    return this.progress.stalled.size > 0 ? DEFAULTS.declareWait : DEFAULTS.startupDeclareWait;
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

  private resumeWhenAnswered(item: Item, answered: Promise<void>): void {
    const id = isBinding(item) ? endsOf(item)[1] : idOf(item);
    const { stalled, unconfirmed, refused } = this.progress;
    const resumed: Promise<void> = answered.then(async () => {
      if (stalled.get(id) === resumed) stalled.delete(id);
      // The item's bindings were skipped while it was stalled, so another pass is needed whatever the answer was.
      await this.hooks.resume();
      if (unconfirmed.get(id) === resumed) unconfirmed.delete(id);
    });
    stalled.set(id, resumed);
    // Publishers do not wait for an item that was already refused. They get its error at once.
    if (!refused.has(idOf(item))) unconfirmed.set(id, resumed);
  }
}
