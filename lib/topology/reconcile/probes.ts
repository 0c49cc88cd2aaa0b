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

/**
 * Inspects queues and exchanges that other applications declared, without changing them. It needs the configure
 * permission.
 */
export class Probes {
  private readonly answers = new RecentMap<string, { found: Promise<QueueOrExchange | undefined>; at: number }>(
    DEFAULTS.probeCacheSize,
  );

  private readonly streams = new RecentMap<string, { isStream: boolean; at: number }>(DEFAULTS.probeCacheSize);

  constructor(private readonly newDeclarer: () => Declarer) {}

  exchange(name: string): Promise<PlannedExchange | undefined> {
    return this.probe(planExchange({ name }, false));
  }

  /**
   * Inspects a queue only if it may be partitioned or belong to a stream group, because learning each argument takes
   * one refused declaration.
   */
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

  /** If `markers` are given, the item is inspected only if one of them exists too. */
  private probe<Probed extends QueueOrExchange>(
    item: Probed,
    markers: QueueOrExchange[] = [],
  ): Promise<Probed | undefined> {
    const id = idOf(item);
    const answer = this.answers.get(id);
    if (answer && realNow() - answer.at < DEFAULTS.topologyRefresh) return answer.found as Promise<Probed | undefined>;
    const declarer = this.newDeclarer();
    const ask = async (): Promise<Probed | undefined> => {
      // The item may be created at any moment, so a negative answer is not cached.
      if (!(await declarer.exists(item))) return void this.answers.delete(id);
      let shouldInspect = markers.length === 0;
      for (const marker of markers)
        shouldInspect ||= Buffer.byteLength(marker.name) <= 255 && (await declarer.exists(marker));
      return shouldInspect ? declarer.ensure(item, 'verify') : undefined;
    };
    const found = ask().finally(() => declarer.close());
    found.catch(() => this.answers.delete(id));
    this.answers.set(id, { found, at: realNow() });
    return found;
  }
}
