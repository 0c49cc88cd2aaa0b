import { Subscription, type SubscriptionServices } from '../../receiving/subscription.js';
import { systemClock, type Timer } from '../../util/clock.js';
import { realNow } from '../../util/real-time.js';
import { BALANCING } from '../../util/tuning/dispatch.js';
import { ignore } from '../../util/waiting.js';
import type { Workload } from '../workload.js';
import type { Source } from './source.js';

export interface BalancerHost {
  /** One for each partition. */
  readonly sources: ReadonlyMap<string, Source>;
  readonly workload: Pick<Workload, 'isEmpty' | 'busySince'>;
  /** Whether the partition can safely be handed over to another instance now. */
  canHandOver(source: Source): boolean;
  handOver(source: Source): void;
}

/**
 * Spreads partitions over instances. Every instance consumes one empty queue, whose consumer count is therefore the
 * number of instances. An instance with more than its share of partitions hands the excess to the next waiting
 * consumers.
 */
export class Balancer {
  private readonly membership: Subscription;
  private timer?: Timer;
  private members = 0;
  /**
   * Handovers since the number of instances last changed. A partition comes back if no other instance can take it, so
   * each handover waits longer than the last.
   */
  private handovers = 0;
  private notBefore = 0;
  /** The number of checks since the last delivery. */
  private idleChecks = 0;

  constructor(
    services: SubscriptionServices,
    private readonly host: BalancerHost,
    queue: string,
  ) {
    const settings = { queue, prefetch: 1, receive: ignore, isInternal: true };
    this.membership = new Subscription(services, settings);
  }

  /** Call it once the instance has subscribed to every partition. */
  join(): Promise<void> {
    const joined = this.membership.start();
    // A whole backlog may have come by now, with no further delivery to follow.
    if (!this.host.workload.isEmpty) this.watch();
    return joined;
  }

  leave(): void {
    this.cancelCheck();
    void this.membership.stop();
  }

  close(): Promise<void> {
    this.timer?.cancel();
    return this.membership.close();
  }

  /** Call it for each delivery. With no work there is nothing to spread. */
  watch(): void {
    if (this.idleChecks > 1) this.cancelCheck();
    this.idleChecks = 0;
    this.scheduleCheck();
  }

  private cancelCheck(): void {
    this.timer?.cancel();
    this.timer = undefined;
  }

  private scheduleCheck(): void {
    if (this.timer || !this.membership.isWanted) return;
    const wait = Math.min(BALANCING.checkInterval * 2 ** Math.max(0, this.idleChecks - 1), BALANCING.idleCheckInterval);
    this.timer = systemClock.setTimer(wait, () => void this.rebalance());
  }

  private async rebalance(): Promise<void> {
    this.idleChecks++;
    const status = await this.membership.status();
    // A pause and a resume may have set another timer meanwhile.
    this.cancelCheck();
    if (!this.host.workload.isEmpty) this.scheduleCheck();
    if (status && this.membership.isWanted) this.handOver(Math.max(1, status.consumers));
  }

  private handOver(members: number): void {
    if (members !== this.members) [this.members, this.handovers, this.notBefore] = [members, 0, 0];
    const { host } = this;
    const active = [...host.sources.values()].filter((source) => source.isActive);
    const excess = active.length - Math.ceil(host.sources.size / members);
    if (excess <= 0 || realNow() < this.notBefore) return;
    // A partition starts nothing until its handlers have ended, so those with one that may hang go last.
    const spare = active
      .filter((source) => host.canHandOver(source))
      .map((source) => ({ source, since: host.workload.busySince(source) }))
      .sort((a, b) => b.since - a.since)
      .slice(0, excess);
    if (spare.length === 0) return;
    for (const { source } of spare) host.handOver(source);
    this.notBefore = realNow() + Math.min(BALANCING.checkInterval * 2 ** this.handovers++, BALANCING.maxHandoverPause);
  }
}
