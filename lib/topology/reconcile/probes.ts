import { partitionNames, type GeneratedNames } from '../../message/stored-format.js';
import { DEFAULTS } from '../../util/defaults.js';
import { realNow } from '../../util/real-time.js';
import { RecentMap } from '../../util/recent-map.js';
import { planExchange } from '../plan/plan-exchange.js';
import {
  generatedQueue,
  idOf,
  type PlannedExchange,
  type PlannedQueue,
  type QueueOrExchange,
} from '../plan/topology.js';
import type { Declarer } from './declarer.js';

/** Learns what other applications have made, and changes nothing. A user who may not configure learns nothing. */
export class Probes {
  private readonly answers = new RecentMap<string, { found: Promise<QueueOrExchange | undefined>; at: number }>(
    DEFAULTS.probesKept,
  );

  private readonly streams = new RecentMap<string, { isStream: boolean; at: number }>(DEFAULTS.probesKept);

  constructor(private readonly newDeclarer: () => Declarer) {}

  exchange(name: string): Promise<PlannedExchange | undefined> {
    return this.probe(planExchange({ name }, false));
  }

  /** Only a queue that may have partitions, or be a group's, is looked into: each of its arguments costs a refusal. */
  queue(name: string, names: GeneratedNames): Promise<PlannedQueue | undefined> {
    return this.probe(generatedQueue(name), [
      planExchange({ name: partitionNames(name).exchange }, false),
      generatedQueue(names.stateCopy(name)),
    ]);
  }

  async isStream(name: string): Promise<boolean> {
    const answer = this.streams.get(name);
    if (answer && realNow() - answer.at < DEFAULTS.topologyRefresh) return answer.isStream;
    const declarer = this.newDeclarer();
    const isStream = await declarer.isStream(name).finally(() => declarer.close());
    if (isStream !== undefined) this.streams.set(name, { isStream, at: realNow() });
    return isStream ?? false;
  }

  /** With `signs`, the item is looked into only if one of them exists too. */
  private probe<Probed extends QueueOrExchange>(
    item: Probed,
    signs: QueueOrExchange[] = [],
  ): Promise<Probed | undefined> {
    const id = idOf(item);
    const answer = this.answers.get(id);
    if (answer && realNow() - answer.at < DEFAULTS.topologyRefresh) return answer.found as Promise<Probed | undefined>;
    const declarer = this.newDeclarer();
    const ask = async (): Promise<Probed | undefined> => {
      // It may be made at any moment, so that answer is not kept.
      if (!(await declarer.exists(item))) return void this.answers.delete(id);
      let isWorthIt = signs.length === 0;
      for (const sign of signs) isWorthIt ||= Buffer.byteLength(sign.name) <= 255 && (await declarer.exists(sign));
      return isWorthIt ? declarer.ensure(item, 'verify') : undefined;
    };
    const found = ask().finally(() => declarer.close());
    found.catch(() => this.answers.delete(id));
    this.answers.set(id, { found, at: realNow() });
    return found;
  }
}
