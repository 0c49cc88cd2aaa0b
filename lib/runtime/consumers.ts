import type { ConsumerSettings, ConsumerState } from '../consuming/consumer.js';
import { refuse } from '../util/checks.js';
import { DEFAULTS } from '../util/defaults.js';
import { quote } from '../util/errors.js';
import { deadLetterQueueOf } from '../message/stored-format.js';
import { realNow } from '../util/real-time.js';
import { ignore, settlesWithin } from '../util/waiting.js';
import { Parking, type DeadLetterTarget } from '../forwarding/parking.js';
import { brokerDeadLetterQueue, type TopologyNeed } from '../topology/plan/plan-topology.js';
import { hasSingleActiveConsumer } from '../topology/plan/topology.js';
import { isMisconfiguration } from '../topology/reconcile/checks.js';
import { checkPlans } from './check-plans.js';
import { planRateQueue } from '../consuming/dispatch/rate-queue.js';
import { planStateLock } from '../consuming/lock/state-queues.js';
import { ConsumedQueue, type ConsumedQueueParts } from './consumed-queue.js';
import { reportConsumerHealth } from './consumer-health.js';
import { planFlow } from './plan-flow.js';
import { routingByAddress, type Routing } from './routing.js';
import type { HandlerSpec, PlanDefaults } from './planned-handler.js';
import { defaultTarget, planQueues, type QueuePlan } from './queue-plan.js';
import { Replacement } from './replacement.js';
import type { Services } from './services.js';
import { reportStreamHealth } from './stream-health.js';

/** The queues that one connection consumes. */
export class Consumers {
  private readonly entries = new Map<string, ConsumedQueue>();
  private unconsumed?: Replacement[];
  private isDraining = false;

  constructor(
    private readonly services: Services,
    private readonly defaults: PlanDefaults,
    private readonly drainTimeout: number,
  ) {
    reportConsumerHealth(services, () => [...this.entries.values()]);
  }

  get plans(): QueuePlan[] {
    return Array.from(this.entries.values(), ({ parts }) => parts.plan);
  }

  get queues(): string[] {
    return [...this.entries.keys()];
  }

  /** Plans the handlers' queues, or throws and changes nothing. Returns the queues' names. */
  add(specs: readonly HandlerSpec[], byPattern?: (plan: QueuePlan) => Routing): string[] {
    const { services, defaults } = this;
    const { topology } = services;
    const plans = planQueues(specs, defaults, topology.names);
    const stated = plans.map((plan) => ({ plan, needs: plan.needs() }));
    const added = stated.flatMap(({ needs }) => needs);
    topology.add(added);
    let planned: Pick<ConsumedQueueParts, 'plan' | 'flow' | 'needs'>[];
    try {
      checkPlans(plans, (queue) => this.entries.get(queue)?.parts.plan, topology.planned);
      planned = stated.map(({ plan, needs }) => {
        const flow = planFlow(plan, topology.sourcesOf(plan.queue), defaults.consumer ?? {}, topology.names);
        return { plan, flow, needs: [...needs, ...this.furtherNeeds(plan, flow)] };
      });
      topology.add(planned.flatMap(({ needs }) => needs));
    } catch (error) {
      topology.remove(added);
      throw error;
    }

    for (const { plan, needs, flow } of planned) {
      const parking = new Parking(services, plan.queue, () => this.targetOf(plan.queue, plan));
      const routing = plan.kind.routesByPattern ? byPattern!(plan) : routingByAddress(plan, topology);
      this.entries.set(plan.queue, new ConsumedQueue(services, { plan, needs, flow, parking, routing }));
    }
    // Only decorators read streams, and they are all added in one call.
    if (plans.some(({ stream }) => stream))
      reportStreamHealth(services, () => Array.from(this.entries.values(), ({ consumer }) => consumer));
    return plans.map(({ queue }) => queue);
  }

  needsOf(queues: readonly string[]): TopologyNeed[] {
    return queues.flatMap((queue) => this.get(queue).parts.needs);
  }

  /** Rejects if a consumer is misconfigured. One that the broker cannot serve at the moment starts later. */
  async start(queues: readonly string[], mustSucceed: boolean): Promise<void> {
    const { topology } = this.services;
    await Promise.all(
      queues.map(async (queue) => {
        const entry = this.get(queue);
        const consumesBrokerDeadLetters = this.entries.has(brokerDeadLetterQueue(queue, topology.names));
        await entry.start(() => this.replacementFor(queue, entry), consumesBrokerDeadLetters);
        const isUnavailable = topology.sourcesOf(queue).some((source) => topology.outageError(source));
        const { problem } = entry;
        if (mustSucceed && problem && !isUnavailable && isMisconfiguration(problem)) throw problem;
        entry.announce();
      }),
    );
  }

  /** Starts the replacements of the queues that are declared here, and consumed elsewhere or pulled from. */
  async replaceUnconsumed(): Promise<void> {
    const { queues } = this.services.topology.plan;
    this.unconsumed ??= queues.flatMap(({ name }) => (this.entries.has(name) ? [] : (this.replacementFor(name) ?? [])));
    await Promise.all(this.unconsumed.map((replacement) => replacement.start()));
  }

  get(queue: string): ConsumedQueue {
    return (
      this.entries.get(queue) ??
      refuse(
        `This application does not consume ${quote(queue)}. It consumes ${this.queues.map(quote).join(', ') || 'no queue'}.`,
      )
    );
  }

  states(): Record<string, ConsumerState> {
    return Object.fromEntries(Array.from(this.entries, ([queue, { state }]) => [queue, state]));
  }

  parkingFor(queue: string): Parking {
    return this.entries.get(queue)?.parts.parking ?? new Parking(this.services, queue, () => this.targetOf(queue));
  }

  /** The queue in which this application would look for a source's dead letters. */
  deadLetterQueueOf(source: string): string {
    const { names } = this.services.topology;
    if (source === names.parked) return source;
    const { exchange, routingKey } = this.parkingFor(source).target;
    return (
      this.entries.get(source)?.parts.plan.chosenDeadLetterQueue ??
      (exchange === '' && routingKey ? routingKey : deadLetterQueueOf(source))
    );
  }

  /** Those of every queue that is consumed here. */
  get deadLetterQueues(): Set<string> {
    return new Set(this.queues.map((queue) => this.deadLetterQueueOf(queue)));
  }

  /** This and `close` take all of them if no `queues` are given. */
  async drain(queues: readonly string[] | undefined, timeout: number): Promise<void> {
    this.isDraining ||= queues === undefined;
    const running = this.running(queues);
    const deadline = realNow() + timeout;
    const late = new Set<string>();
    for (const rank of new Set(running.map(({ drainRank }) => drainRank).sort())) {
      const left = Math.max(deadline - realNow(), Math.min(timeout, DEFAULTS.closeGrace));
      const draining = running.filter(({ drainRank }) => drainRank === rank).map((each) => each.drain(left));
      for (const name of (await Promise.all(draining)).flat()) late.add(name);
    }
    if (late.size > 0)
      this.services.logger.warn(
        `${[...late].join(', ')} outlasted drainTimeout. Their messages go back to their queues. A long job can watch context.stopping to end in time.`,
      );
  }

  async close(queues?: readonly string[]): Promise<void> {
    const closing = this.running(queues).map((each) => each.close());
    await settlesWithin(DEFAULTS.closeGrace, Promise.all(closing));
  }

  /** Forgets a queue that has been closed. Only a queue per instance is deleted: nothing else could ever read it. */
  async remove(queue: string): Promise<void> {
    const { topology, connector } = this.services;
    topology.remove(this.needsOf([queue]));
    this.entries.delete(queue);
    if (connector.pair && topology.names.isInstanceQueue(queue))
      await connector.withChannel('delete a queue', (channel) => channel.deleteQueue(queue)).catch(ignore);
  }

  private running(queues?: readonly string[]): (ConsumedQueue | Replacement)[] {
    return queues?.map((queue) => this.get(queue)) ?? [...this.entries.values(), ...(this.unconsumed ?? [])];
  }

  /** The queues that its retries, dead letters, schedule and rate limit need. */
  private furtherNeeds(plan: QueuePlan, { rateLimit }: ConsumerSettings): TopologyNeed[] {
    const { delayer, topology } = this.services;
    const { exchange, routingKey } = plan.target(topology.planned);
    const origin = plan.handlers[0].name;
    const { parked } = topology.names;
    const delays = plan.handlers.flatMap(({ schedule }) => [...schedule.possibleDelays()]);
    // An RPC queue has nothing to park as a rule, so its parking queue is made on first use.
    const isNeeded = exchange === '' && routingKey !== undefined && !plan.kind.servesRequests;
    const isOurs = routingKey === parked || routingKey === deadLetterQueueOf(plan.queue);
    return [
      ...(rateLimit ? [{ origin, generated: { queues: [planRateQueue(rateLimit)] } }] : []),
      ...(plan.cron ? [{ origin, generated: { queues: planStateLock(topology.names, plan.queue) } }] : []),
      ...(isNeeded && isOurs ? [{ origin, queues: [{ name: routingKey }] }] : []),
      ...(delays.length > 0 ? [delayer.need(origin, delays)] : []),
    ];
  }

  /** A queue that someone else made may have a dead-letter route, which counts unless a method here waits elsewhere. */
  private targetOf(queue: string, plan?: QueuePlan): DeadLetterTarget {
    const { topology } = this.services;
    const known = this.entries.has(deadLetterQueueOf(queue)) ? topology.planned : topology;
    return plan ? plan.target(known) : defaultTarget(queue, known, topology.names);
  }

  private replacementFor(queue: string, entry?: ConsumedQueue): Replacement | undefined {
    const { services } = this;
    const planned = services.topology.planned.queue(queue);
    const old = planned?.replaces;
    if (old === undefined || this.isDraining) return undefined;
    if (services.topology.planned.queue(old))
      refuse(`${quote(queue)} replaces ${quote(old)}, which this application still declares. Remove one of them.`);
    return new Replacement(services, {
      queue,
      old,
      deadLetterQueue: () => this.deadLetterQueueOf(queue),
      handover: entry?.newHandover(this.drainTimeout),
      movesMessages: entry !== undefined || !hasSingleActiveConsumer(planned),
    });
  }
}
