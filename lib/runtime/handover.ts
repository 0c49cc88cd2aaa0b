import type { Consumer } from '../consuming/consumer.js';
import { hasSingleActiveConsumer } from '../topology/plan/topology.js';
import { DEFAULTS } from '../util/defaults.js';
import { quote } from '../util/errors.js';
import type { Services } from './services.js';

/**
 * Keeps order while one queue replaces another. Messages that were moved would land behind newer ones, so they are
 * handled where they are, and the new queue's consumer starts after that.
 */
export class Handover {
  /** Whether the new queue's consumer is still held back. */
  isPending = true;
  /** Runs the new queue's handlers on the old queue. */
  oldConsumer?: Consumer;
  /** Since when the old queue has been empty, apart from messages that other consumers may hold. */
  private emptySince?: number;
  /** How often the old queue has been emptied. */
  private timesDrained = 0;
  private hasOtherConsumers = false;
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
      this.isPending && !this.hasOtherConsumers && !consumer.isPaused && this.isIdle && services.connector.pair
        ? [{ description: `handing over to ${quote(consumer.queue)}`, kind: 'running' }]
        : [],
    );
  }

  /** Takes the next step, and resolves to whether the handover is complete. */
  async advance(old: string, sources: string[]): Promise<boolean> {
    if (!this.isPending) return !this.isStopped;
    if (sources.length > 0 && !(await this.isDrained(old, sources))) return false;
    await this.closeOldConsumer();
    if (this.isStopped) return false;
    this.isPending = false;
    await this.consumer.start();
    return true;
  }

  async drain(timeout: number): Promise<string[]> {
    this.isStopped = true;
    this.isPending = false;
    this.stopTracking();
    return (await this.oldConsumer?.drain(timeout)) ?? [];
  }

  async close(): Promise<void> {
    await this.oldConsumer?.close();
  }

  private get isIdle(): boolean {
    return this.oldConsumer?.workload.isEmpty ?? true;
  }

  private async isDrained(old: string, sources: string[]): Promise<boolean> {
    const { connector, logger, topology } = this.services;
    const { consumer } = this;
    const [own, ...statuses] = await connector.withChannel(`count the messages of ${quote(old)}`, (channel) =>
      Promise.all([
        channel.checkQueue(consumer.settings.sources[0]!),
        ...[old, ...sources].map((queue) => channel.checkQueue(queue)),
      ]),
    );
    // Another instance has completed it.
    if (own.consumers > 0) return this.isIdle;

    this.hasOtherConsumers = statuses.slice(1).some(({ consumers }) => consumers > (this.oldConsumer ? 1 : 0));
    const hasBacklog = statuses.some(({ messages }) => messages > 0);
    if (hasBacklog || this.oldConsumer) {
      this.emptySince = undefined;
      if (!hasBacklog && this.isIdle) {
        await this.closeOldConsumer();
        // Steady traffic to the old name is no backlog, and would hold the new queue back for ever.
        return ++this.timesDrained >= DEFAULTS.handoverDrains;
      }
      if (!this.oldConsumer && !consumer.isPaused && !this.isStopped)
        await (this.oldConsumer = this.consumerOf(sources)).start();
      return false;
    }
    // The broker does not tell what other consumers hold, and without a single active one, no order is promised.
    if (!this.hasOtherConsumers || !hasSingleActiveConsumer(topology.queue(consumer.queue))) return true;
    this.emptySince ??= connector.clock.now();
    if (connector.clock.now() - this.emptySince < this.grace) return false;
    logger.warn(
      `${quote(old)} is empty, but still has consumers after drainTimeout, so ${quote(consumer.queue)} starts. It may overtake messages that they hold.`,
    );
    return true;
  }

  private async closeOldConsumer(): Promise<void> {
    const { oldConsumer } = this;
    await oldConsumer?.drain(this.grace);
    await oldConsumer?.close();
    this.oldConsumer = undefined;
  }
}
