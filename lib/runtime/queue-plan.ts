import { inspect, isDeepStrictEqual } from 'node:util';
import type { BindingDefinition } from '../broker/port.js';
import { ANY_EXCHANGE } from '../consuming/pipeline/router.js';
import type { StreamSettings } from '../consuming/stream/stream-source.js';
import { refuse, within } from '../util/checks.js';
import { quote } from '../util/errors.js';
import { deadLetterQueueOf, isDeadLetterQueue, type GeneratedNames } from '../message/stored-format.js';
import type { DeadLetterTarget } from '../forwarding/parking.js';
import { optionsOf, type BindingOptions } from '../topology/plan/options.js';
import { planBindings, planExchange } from '../topology/plan/plan-exchange.js';
import {
  brokerDeadLetterQueue,
  type NamedQueue,
  type Plan,
  type TopologyNeed,
} from '../topology/plan/plan-topology.js';
import type { QueueConsumerOptions } from './handler-options.js';
import { streamNeeds, streamSettingsOf } from './plan-stream-reader.js';
import { withDefaults, type HandlerSpec, type PlanDefaults, type PlannedHandler } from './planned-handler.js';
import { QUEUE_KINDS, type QueueKind } from './queue-kinds.js';
import type { NonEmpty } from '../util/non-empty.js';

/** All that an application does with one queue, checked for agreement between its methods. It touches no broker. */
export class QueuePlan {
  readonly kind: QueueKind;
  readonly handlers: NonEmpty<PlannedHandler>;
  readonly stream?: StreamSettings;

  constructor(
    readonly queue: string,
    specs: NonEmpty<HandlerSpec>,
    defaults: PlanDefaults,
    private readonly names: GeneratedNames,
  ) {
    const [first, ...others] = specs;
    this.kind = QUEUE_KINDS[first.kind];
    for (const { name, kind } of specs) {
      if (kind !== first.kind)
        refuse(
          `${name}: ${quote(queue)} is also read by ${first.name}, and ${QUEUE_KINDS[kind].label} cannot share a queue with ${this.kind.label}. Use two queues.`,
        );
    }
    const plan = (spec: HandlerSpec): PlannedHandler => within(spec.name, () => withDefaults(spec, defaults));
    this.handlers = [plan(first), ...others.map(plan)];
    this.stream = streamSettingsOf(this);
  }

  /** The queue or stream that its methods' bindings lead to. */
  get boundQueue(): string {
    return this.stream?.stream ?? this.queue;
  }

  /** When its ticks are due, if it is the queue of a `@CronConsumer`. */
  get cron(): PlannedHandler['cron'] {
    return this.handlers[0].cron;
  }

  get holdsDeadLetters(): boolean {
    return this.kind.role === 'dead-letter' || isDeadLetterQueue(this.queue);
  }

  /** The queue that `@DeadLetter` names, if it names one. */
  get chosenDeadLetterQueue(): string | undefined {
    return this.agreed('dead-letter queue', ({ deadLetter }) => deadLetter.queue);
  }

  /** `topology` says whether the queue has a dead-letter exchange of its own. */
  target(topology: Pick<Plan, 'queue'>): DeadLetterTarget {
    const exchange = this.agreed(
      'dead-letter exchange',
      ({ deadLetter }) => deadLetter.exchange && optionsOf(deadLetter.exchange).name,
    );
    if (exchange !== undefined)
      return {
        exchange,
        routingKey: this.agreed('dead-letter routing key', ({ deadLetter }) => deadLetter.routingKey),
      };
    const queue = this.chosenDeadLetterQueue ?? (this.kind.servesRequests ? this.names.parked : undefined);
    return queue === undefined ? defaultTarget(this.queue, topology, this.names) : { exchange: '', routingKey: queue };
  }

  needs(): TopologyNeed[] {
    const { role, isSharedWithNest } = this.kind;
    return this.handlers.map(({ name: origin, options, deadLetter, stream }) => {
      const { exchange, routingKey, headers, match } = options;
      const given = optionsOf(options.queue);
      const own = exchange === undefined ? [] : [{ exchange, routingKey, headers, match }];
      const ofStream = stream && streamNeeds(origin, stream, own, this.names);
      const queues: NonNullable<TopologyNeed['queues']>[number][] = ofStream
        ? [...ofStream.queues]
        : [{ ...given, name: this.queue, bindings: [...(given.bindings ?? []), ...own], role, isSharedWithNest }];
      if (deadLetter.queue === this.queue)
        refuse(`${origin}: a queue cannot be its own dead-letter queue. Name another.`);
      if (deadLetter.queue !== undefined) {
        const feeds =
          deadLetter.exchange === undefined
            ? []
            : [{ exchange: deadLetter.exchange, routingKey: deadLetter.routingKey }];
        queues.push({ name: deadLetter.queue, role: 'dead-letter', bindings: feeds });
      }
      const exchanges = deadLetter.exchange === undefined ? [] : [deadLetter.exchange];
      return { origin, queues, exchanges, generated: ofStream?.generated };
    });
  }

  /**
   * The bindings that select this handler's messages. An empty list means every message that no other handler matches.
   */
  claimOf({ name, options }: PlannedHandler, topology: Plan): BindingDefinition[] {
    const { exchange, routingKey, headers, match }: Partial<BindingOptions> = options;
    const target = { destination: this.boundQueue, destinationType: 'queue' } as const;
    const source = exchange === undefined ? undefined : topology.exchange(optionsOf(exchange).name);
    if (source) return planBindings({ routingKey, headers, match }, source, target);
    if (routingKey === undefined && headers === undefined && match === undefined) return [];
    // Other services may have bound a stream.
    if (!this.stream && topology.bindingsTo(this.queue).length === 0) {
      refuse(
        `${name}: routingKey and headers select among an exchange's messages, and ${quote(this.queue)} is bound to none. Add exchange.`,
      );
    }
    return within(name, () =>
      planBindings({ routingKey, headers, match }, planExchange({ name: ANY_EXCHANGE }, headers !== undefined), target),
    );
  }

  /** The value of an option that applies to the whole queue. Throws if the queue's methods disagree. */
  agreed<Value>(what: string, read: (handler: PlannedHandler) => Value | undefined): Value | undefined {
    const [first, ...others] = this.handlers.filter((handler) => read(handler) !== undefined);
    const other = first && others.find((handler) => !isDeepStrictEqual(read(handler), read(first)));
    if (other) {
      refuse(
        `${other.name}: its ${what} is ${inspect(read(other))}, but ${first.name} sets ${inspect(read(first))} for the same queue, ${quote(this.queue)}. Make them agree.`,
      );
    }
    return first && read(first);
  }
}

/** Where the broker sends this queue's dead letters, or would if it could. */
export function defaultTarget(queue: string, topology: Pick<Plan, 'queue'>, names: GeneratedNames): DeadLetterTarget {
  const args = topology.queue(queue)?.arguments ?? {};
  const exchange = args['x-dead-letter-exchange'] as string | undefined;
  const routingKey = args['x-dead-letter-routing-key'] as string | undefined;
  return exchange || routingKey
    ? { exchange: exchange ?? '', routingKey }
    : { exchange: '', routingKey: brokerDeadLetterQueue(queue, names) };
}

/** Gives a queue per instance its name. */
export function named(queue: QueueConsumerOptions['queue'], names: GeneratedNames): NamedQueue {
  const options = optionsOf(queue);
  if (options.name === undefined && !options.exclusive)
    refuse('The queue needs a name, or exclusive: true for a queue per instance.');
  return { ...options, name: options.name ?? names.newInstanceQueue() };
}

/** One plan for each queue. A dead-letter handler reads whichever queue its source's dead letters go to. */
export function planQueues(specs: readonly HandlerSpec[], defaults: PlanDefaults, names: GeneratedNames): QueuePlan[] {
  const plansOf = (group: HandlerSpec[]): QueuePlan[] => {
    const byQueue = new Map<string, NonEmpty<HandlerSpec>>();
    for (const spec of group) {
      const { name } = within(spec.name, () => named(spec.options.queue, names));
      const earlier = byQueue.get(name);
      byQueue.set(name, earlier ? [...earlier, spec] : [spec]);
    }
    return Array.from(byQueue, ([queue, sharing]) => new QueuePlan(queue, sharing, defaults, names));
  };
  const sources = plansOf(specs.filter(({ kind }) => !QUEUE_KINDS[kind].routesBySource));
  const readers = specs
    .filter(({ kind }) => QUEUE_KINDS[kind].routesBySource)
    .map((spec) => {
      const source = spec.options.queue as string;
      const plan = sources.find(({ queue }) => queue === source);
      const chosen = plan ? plan.chosenDeadLetterQueue : defaults.deadLetter?.queue;
      if (chosen === undefined && plan?.handlers.some(({ deadLetter }) => deadLetter.exchange)) {
        refuse(
          `${spec.name}: the dead letters of ${quote(source)} go to an exchange. Add queue to its @DeadLetter, or bind a @QueueConsumer to that exchange.`,
        );
      }
      return { ...spec, source, options: { ...spec.options, queue: chosen ?? deadLetterQueueOf(source) } };
    });
  return [...sources, ...plansOf(readers)];
}
