import { Consumer, type ConsumerSettings, type ConsumerState } from '../consuming/consumer.js';
import { Forwarder, partitioner } from '../forwarding/forwarder.js';
import type { Parking } from '../forwarding/parking.js';
import { brokerDeadLetterQueue, type TopologyNeed } from '../topology/plan/plan-topology.js';
import { Mover } from '../consuming/outcome/mover.js';
import { deliveryLimitAdvice, deliveryLimitOf } from '../consuming/source/delivery-limit.js';
import { hasSingleActiveConsumer } from '../topology/plan/topology.js';
import { Schedule } from '../schedules/schedule.js';
import { quote } from '../util/errors.js';
import { STATE_LOCK } from '../util/tuning/state-lock.js';
import { settlesWithin } from '../util/waiting.js';
import { Handover } from './handover.js';
import { Inbound } from './inbound.js';
import type { QueuePlan } from './queue-plan.js';
import type { Replacement } from './replacement.js';
import type { Routing } from './routing.js';
import type { Services } from './services.js';

export interface ConsumedQueueParts {
  plan: QueuePlan;
  needs: TopologyNeed[];
  flow: ConsumerSettings;
  parking: Parking;
  routing: Routing;
}

/** One name that the application consumes: its consumer, and what moves messages on its behalf. */
export class ConsumedQueue {
  readonly consumer: Consumer;
  readonly schedule?: Schedule;
  private readonly partitioner?: Forwarder;
  private deadLetterForwarder?: Forwarder;
  private replacement?: Replacement;

  constructor(
    private readonly services: Services,
    readonly parts: ConsumedQueueParts,
  ) {
    const { queue } = parts.plan;
    const partitions = services.topology.planned.queue(queue)?.partitions;
    this.consumer = this.newConsumer(parts.flow);
    if (parts.plan.cron) this.schedule = new Schedule(services, queue, parts.plan.cron);
    if (partitions) this.partitioner = partitioner(services, queue, partitions);
  }

  get state(): ConsumerState {
    const { state } = this.consumer;
    if (state === 'stopped' && this.handover?.isPending) return this.problem ? 'recovering' : 'consuming';
    if (state === 'consuming' && this.schedule?.isRunning === false) return 'recovering';
    return state === 'consuming' && this.partitioner?.subscription.isConsuming === false ? 'recovering' : state;
  }

  get drainRank(): number {
    return this.parts.plan.kind.drainRank;
  }

  /** The error with which the broker refuses this consumer, if any. */
  get problem(): Error | undefined {
    const own = this.consumer.problem ?? this.partitioner?.subscription.problem ?? this.schedule?.problem;
    return (
      own ?? (this.handover?.isPending ? (this.replacement?.problem ?? this.handover.oldConsumer?.problem) : undefined)
    );
  }

  /** For a queue that replaces another, if it keeps an order. */
  newHandover(grace: number): Handover | undefined {
    const { flow } = this.parts;
    if (!this.isOrdered) return undefined;
    const consumerOf = (sources: string[]): Consumer => this.newConsumer({ ...flow, sources, instances: undefined });
    return new Handover(this.services, this.consumer, consumerOf, grace);
  }

  /** `consumesBrokerDeadLetters` is true if a handler here consumes the queue to which the broker dead-letters. */
  async start(newReplacement: () => Replacement | undefined, consumesBrokerDeadLetters: boolean): Promise<void> {
    const replacement = (this.replacement ??= newReplacement());
    if (!consumesBrokerDeadLetters && this.needsDeadLetterForwarder())
      void (this.deadLetterForwarder ??= new Forwarder(this.services, this.parts.parking.forwarding())).start();
    await Promise.all([
      replacement?.start(),
      this.partitioner?.start(),
      this.schedule?.start(),
      this.handover ? undefined : this.consumer.start(),
    ]);
  }

  async pause(): Promise<void> {
    await Promise.all([this.consumer.pause(), this.handover?.oldConsumer?.pause()]);
  }

  async resume(): Promise<void> {
    await Promise.all([this.consumer.resume(), this.handover?.oldConsumer?.resume()]);
  }

  /** Resolves to the names of the handlers that were still running after `timeout`. */
  async drain(timeout: number): Promise<string[]> {
    void this.deadLetterForwarder?.close();
    void this.partitioner?.close();
    // A schedule must store its last state while the application can still publish.
    const stopped = this.schedule?.stop();
    const late = await Promise.all([this.replacement?.drain(timeout) ?? [], this.consumer.drain(timeout)]);
    if (stopped) await settlesWithin(STATE_LOCK.lastCommitTimeout, stopped);
    return late.flat();
  }

  async close(): Promise<void> {
    const parts = [this.consumer, this.deadLetterForwarder, this.partitioner, this.schedule, this.replacement];
    await Promise.all(parts.map(async (part) => part?.close()));
  }

  announce(): void {
    const { logger, topology } = this.services;
    const { plan, parking } = this.parts;
    const { stream, group } = plan.stream ?? {};
    const subject = stream
      ? `stream ${quote(stream)}${group ? ` in group ${quote(group)}` : ''}`
      : `queue ${quote(plan.queue)}`;
    for (const handler of plan.handlers) {
      const claims = plan
        .claimOf(handler, topology.planned)
        .map(({ source, routingKey }) => `${source} ${routingKey}`.trim());
      logger.log(`Mapped ${handler.name} to ${subject}${claims.length > 0 ? ` {${claims.join(', ')}}` : ''}`);
    }
    this.schedule?.announce();
    this.warnOfDeliveryLimit();
    const planned = topology.planned.queue(plan.queue);
    if (planned?.arguments['x-dead-letter-exchange'] !== undefined && !parking.isBackedByBroker) {
      logger.warn(
        `${quote(plan.queue)} already exists without a dead-letter exchange. Failures are parked, but what the broker itself expires or drops is not, unless a policy sets one.`,
      );
    }
  }

  /** Only an ordered queue must requeue what waits. On any other, a message near the limit is replaced by a copy. */
  private warnOfDeliveryLimit(): void {
    const { logger, topology, connector } = this.services;
    const { queue, sources } = this.parts.flow;
    const existing = topology.queue(sources[0] ?? queue);
    const limit = deliveryLimitOf(existing, connector.pair?.consuming.version);
    if (limit < Infinity && this.isOrdered && !existing?.stated.includes('x-delivery-limit'))
      logger.warn(deliveryLimitAdvice(queue, limit));
  }

  get isOrdered(): boolean {
    const { order, sources } = this.parts.flow;
    return order !== 'none' || sources.some((name) => hasSingleActiveConsumer(this.services.topology.queue(name)));
  }

  private get handover(): Handover | undefined {
    return this.replacement?.settings.handover;
  }

  private newConsumer(flow: ConsumerSettings): Consumer {
    const { services } = this;
    const { plan, parking, routing } = this.parts;
    return new Consumer(
      services,
      flow,
      new Mover(services, parking),
      (own) => new Inbound(services, plan, parking, routing, own),
    );
  }

  /** Whether the broker's dead letters land elsewhere than the handlers' do, in a queue that nothing else feeds. */
  private needsDeadLetterForwarder(): boolean {
    const { topology } = this.services;
    const { plan, parking } = this.parts;
    const brokerQueue = brokerDeadLetterQueue(plan.queue, topology.names);
    const { exchange, routingKey } = parking.target;
    return (
      topology.queue(plan.queue)?.arguments['x-dead-letter-routing-key'] === brokerQueue &&
      (exchange !== '' || routingKey !== brokerQueue) &&
      brokerQueue !== topology.names.parked &&
      topology.bindingsTo(brokerQueue).length === 0
    );
  }
}
