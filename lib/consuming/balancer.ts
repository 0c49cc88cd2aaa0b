import { systemClock, type Timer } from '../util/clock.js';
import { BALANCING } from '../util/defaults.js';
import { realNow } from '../util/real-time.js';
import { ignore } from '../util/waiting.js';
import type { Intake } from './intake.js';
import { Subscription, type SubscriptionServices } from './subscription.js';

export interface BalancerHost {
  /** One for each partition. */
  readonly intakes: ReadonlyMap<string, Intake>;
  /** Whether a message runs or waits here. */
  readonly hasWork: boolean;
  /** Whether that partition's messages would come to no harm by going to another instance now. */
  canSpare(intake: Intake): boolean;
}

/**
 * Spreads partitions over instances. Each instance consumes an empty queue, whose count of consumers gives its share,
 * and hands what it has beyond that to the next in each partition's line.
 */
export class Balancer {
  private readonly membership: Subscription;
  private timer?: Timer;
  private members = 0;
  /** Among these members. The partitions come back where no other instance can take them, so each waits longer. */
  private handovers = 0;
  private notBefore = 0;

  constructor(
    services: SubscriptionServices,
    private readonly host: BalancerHost,
    queue: string,
  ) {
    const settings = { queue, prefetch: 1, receive: ignore, isInternal: true };
    this.membership = new Subscription(services, settings);
  }

  /** Call it once the instance stands in each partition's line. */
  join(): Promise<void> {
    return this.membership.start();
  }

  leave(): void {
    this.timer?.cancel();
    this.timer = undefined;
    void this.membership.stop();
  }

  close(): Promise<void> {
    this.timer?.cancel();
    return this.membership.close();
  }

  /** Call it for each delivery. With no work there is nothing to spread. */
  watch(): void {
    if (this.membership.isWanted) this.timer ??= systemClock.setTimer(BALANCING.lookEvery, () => void this.look());
  }

  private async look(): Promise<void> {
    const status = await this.membership.status();
    this.timer = undefined;
    if (this.host.hasWork) this.watch();
    if (status && this.membership.isWanted) this.handOver(Math.max(1, status.consumers));
  }

  private handOver(members: number): void {
    if (members !== this.members) [this.members, this.handovers, this.notBefore] = [members, 0, 0];
    const { intakes } = this.host;
    const active = [...intakes.values()].filter((intake) => intake.isActive);
    const excess = active.length - Math.ceil(intakes.size / members);
    if (excess <= 0 || realNow() < this.notBefore) return;
    const spare = active.filter((intake) => this.host.canSpare(intake)).slice(0, excess);
    if (spare.length === 0) return;
    for (const intake of spare) intake.handOver();
    this.notBefore = realNow() + Math.min(BALANCING.lookEvery * 2 ** this.handovers++, BALANCING.longestPause);
  }
}
