import type { QueueStatus } from '../broker/port.js';
import type { Consumer } from '../consuming/consumer.js';
import { hasSingleActiveConsumer } from '../topology/plan/topology.js';
import { DEFAULTS } from '../util/defaults.js';
import { quote } from '../util/errors.js';
import type { Services } from './services.js';

/**
 * Keeps order while one queue replaces another. Messages that were moved would land behind newer ones, so a stand-in
 * handles them where they are, and the new queue's consumer starts after that.
 */
export class Handover {
  /** Whether the new queue's consumer is still held back. */
  isPending = true;
  standIn?: Consumer;
  /** Since when the old queue has had nothing left but what other consumers may hold. */
  private emptySince?: number;
  /** How often the stand-in has worked the old queue off. */
  private clearances = 0;
  private hasCompany = false;
  private isStopped = false;
  private readonly stopTracking: () => void;

  constructor(
    private readonly services: Services,
    private readonly consumer: Consumer,
    private readonly consumerOf: (sources: string[]) => Consumer,
    /** How long other consumers of the old queue get to finish. */
    private readonly grace: number,
  ) {
    this.stopTracking = services.connector.track(() =>
      this.isPending && !this.hasCompany && !consumer.isPaused && this.isIdle && services.connector.pair
        ? [{ description: `handing over to ${quote(consumer.queue)}`, kind: 'running' }]
        : [],
    );
  }

  /** Takes the next step, and resolves to whether the handover is complete. */
  async advance(old: string, sources: string[]): Promise<boolean> {
    if (!this.isPending) return !this.isStopped;
    if (sources.length > 0 && !(await this.isWorkedOff(old, sources))) return false;
    await this.endStandIn();
    if (this.isStopped) return false;
    this.isPending = false;
    await this.consumer.start();
    return true;
  }

  async drain(timeout: number): Promise<string[]> {
    this.isStopped = true;
    this.isPending = false;
    this.stopTracking();
    return (await this.standIn?.drain(timeout)) ?? [];
  }

  async close(): Promise<void> {
    await this.standIn?.close();
  }

  private get isIdle(): boolean {
    const { standIn } = this;
    return (
      !standIn ||
      [...standIn.intakes.values()].every(
        (intake) => standIn.waitingOf(intake).length + standIn.runningOf(intake).length === 0,
      )
    );
  }

  private async isWorkedOff(old: string, sources: string[]): Promise<boolean> {
    const { connector, logger, topology } = this.services;
    const { consumer } = this;
    const [own, ...statuses] = (await connector.withChannel(`count the messages of ${quote(old)}`, (channel) =>
      Promise.all([consumer.settings.sources[0]!.queue, old, ...sources].map((queue) => channel.checkQueue(queue))),
    )) as [QueueStatus, ...QueueStatus[]];
    // Another instance has completed it.
    if (own.consumers > 0) return this.isIdle;

    this.hasCompany = statuses.slice(1).some(({ consumers }) => consumers > (this.standIn ? 1 : 0));
    const hasBacklog = statuses.some(({ messages }) => messages > 0);
    if (hasBacklog || this.standIn) {
      this.emptySince = undefined;
      if (!hasBacklog && this.isIdle) {
        await this.endStandIn();
        // Steady traffic to the old name is no backlog, and would hold the new queue back for ever.
        return ++this.clearances >= DEFAULTS.handoverClearances;
      }
      if (!this.standIn && !consumer.isPaused && !this.isStopped)
        await (this.standIn = this.consumerOf(sources)).start();
      return false;
    }
    // The broker does not tell what other consumers hold, and without a single active one, no order is promised.
    if (!this.hasCompany || !hasSingleActiveConsumer(topology.queue(consumer.queue))) return true;
    this.emptySince ??= connector.clock.now();
    if (connector.clock.now() - this.emptySince < this.grace) return false;
    logger.warn(
      `${quote(old)} is empty, but still has consumers after drainTimeout, so ${quote(consumer.queue)} starts. It may overtake messages that they hold.`,
    );
    return true;
  }

  private async endStandIn(): Promise<void> {
    const { standIn } = this;
    await standIn?.drain(this.grace);
    await standIn?.close();
    this.standIn = undefined;
  }
}
