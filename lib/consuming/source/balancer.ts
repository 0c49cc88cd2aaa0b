import { systemClock, type Timer } from '../../util/clock.js';
import { BALANCING } from '../../util/defaults.js';
import { realNow } from '../../util/real-time.js';
import { ignore } from '../../util/waiting.js';
import type { Intake } from '../intake.js';
import { keepsPlace } from '../returns.js';
import { Subscription, type SubscriptionServices } from '../../receiving/subscription.js';
import { sourceOf, type Workload } from '../workload.js';

export interface BalancerHost {
  /** One for each partition. */
  readonly intakes: ReadonlyMap<string, Intake>;
  readonly workload: Workload;
  readonly settings: { isManual: boolean };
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
    const joined = this.membership.start();
    // A whole backlog may have come by now, with no further delivery to follow.
    this.watchIfBusy();
    return joined;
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

  private watchIfBusy(): void {
    const { workload } = this.host;
    if (workload.scheduler.running.length > 0 || workload.hasWaiting) this.watch();
  }

  private async look(): Promise<void> {
    const status = await this.membership.status();
    // A pause and a resume may have set another meanwhile.
    this.timer?.cancel();
    this.timer = undefined;
    this.watchIfBusy();
    if (status && this.membership.isWanted) this.handOver(Math.max(1, status.consumers));
  }

  private handOver(members: number): void {
    if (members !== this.members) [this.members, this.handovers, this.notBefore] = [members, 0, 0];
    const { intakes } = this.host;
    const active = [...intakes.values()].filter((intake) => intake.isActive);
    const excess = active.length - Math.ceil(intakes.size / members);
    if (excess <= 0 || realNow() < this.notBefore) return;
    // A partition starts nothing until its handlers have ended, so those with one that may hang go last.
    const spare = active
      .filter((intake) => this.canSpare(intake))
      .map((intake) => ({ intake, since: this.busySince(intake) }))
      .sort((a, b) => b.since - a.since)
      .slice(0, excess);
    if (spare.length === 0) return;
    for (const { intake } of spare) intake.handOver();
    this.notBefore = realNow() + Math.min(BALANCING.lookEvery * 2 ** this.handovers++, BALANCING.longestPause);
  }

  /** Whether its messages would come to no harm by going to another instance now. */
  private canSpare(intake: Intake): boolean {
    const { workload, settings } = this.host;
    // They would go behind the others that were returned with them.
    if (intake.isPartial && intake.prefetch.isReturning) return false;
    // A retry that keeps its place would lose its time and its count.
    if (workload.scheduler.waiting().some((job) => keepsPlace(job) && sourceOf(job) === intake.source)) return false;
    return intake.canReturn() && !(settings.isManual && this.awaitsAcks(intake));
  }

  /** Whether handlers that have ended have yet to settle their messages. */
  private awaitsAcks({ source, subscription }: Intake): boolean {
    const { workload } = this.host;
    const running = workload.runningOf(source).flatMap((job) => job.messages);
    const held = [...running, ...workload.waitingOf(source), ...workload.batches.messagesOf(source)];
    return subscription.unsettledCount > held.filter(({ outcome }) => outcome === undefined).length;
  }

  private busySince({ source }: Intake): number {
    const jobs = this.host.workload.slotHoldersOf(source);
    return jobs.reduce((first, { startedAt }) => Math.min(first, startedAt), Number.MAX_VALUE);
  }
}
