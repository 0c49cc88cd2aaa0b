import type { ConsumerSettings } from '../consuming/consumer.js';
import { partitionNames, type GeneratedNames } from '../message/stored-format.js';
import { optionsOf } from '../topology/plan/options.js';
import { liftArguments } from '../topology/plan/plan-queue.js';
import { aName, refuse, within } from '../util/checks.js';
import { DEFAULTS } from '../util/defaults.js';
import { LARGEST_PREFETCH } from '../util/limits.js';
import { toMilliseconds } from '../util/duration.js';
import { quote } from '../util/errors.js';
import { RATE_LIMIT } from '../util/tuning/dispatch.js';
import type { HandlingOptions } from './handler-options.js';
import { keyRulesOf } from './per-key.js';
import { planStreamFlow } from './plan-stream-reader.js';
import type { PlannedHandler } from './planned-handler.js';
import type { QueuePlan } from './queue-plan.js';

export const keepsOrder = ({ deadLetter }: PlannedHandler, { isKeyed }: Pick<ConsumerSettings, 'isKeyed'>): boolean =>
  deadLetter.keepOrder ?? isKeyed;

function checkOrder({ handlers, queue }: QueuePlan, settings: ConsumerSettings): void {
  const ordered = handlers.find(({ options }) => options.orderBy);
  for (const handler of handlers) {
    const { name, options } = handler;
    if (ordered && !options.orderBy) {
      refuse(
        `${name} shares ${quote(queue)} with ${ordered.name}, which has orderBy, and could overtake its messages. ` +
          'Give both an orderBy; one that returns undefined asks for no order.',
      );
    }
    if (settings.breaker && options.ack === 'on-delivery')
      refuse(`${name}: ack: 'on-delivery' allows one attempt, so a breaker could save no message. Remove one of them.`);
    // A stream's retry keeps its place even where no other message waits for it.
    if (!keepsOrder(handler, settings) || settings.stream) continue;
    if (!settings.isKeyed && settings.concurrency > 1)
      refuse(`${name}: keepOrder needs an order to keep. Add orderBy, queue.partitions or concurrency: 1.`);
  }
}

/** How one queue is consumed, from the options of its methods. `sources` are that queue, or its partitions. */
export function planFlow(
  plan: QueuePlan,
  sources: readonly string[],
  defaults: HandlingOptions,
  names: GeneratedNames,
): ConsumerSettings {
  const settings = plan.stream ? planStreamFlow(plan, plan.stream) : planQueueFlow(plan, sources, defaults, names);
  checkOrder(plan, settings);
  return settings;
}

function planQueueFlow(
  plan: QueuePlan,
  sources: readonly string[],
  defaults: HandlingOptions,
  names: GeneratedNames,
): ConsumerSettings {
  const { queue, handlers, kind } = plan;
  const origin = handlers[0].name;
  const stated = <Name extends keyof HandlingOptions>(name: Name): HandlingOptions[Name] =>
    plan.agreed(name, (handler) => handler.stated[name]);
  const inherited = kind.consumerDefaults(defaults);
  const isPartitioned = sources[0] !== queue;
  const hasOrderBy = handlers.some(({ options }) => options.orderBy);
  const isKeyed = hasOrderBy || isPartitioned;
  const isManual = handlers.some(({ options }) => options.ack === 'manual');

  const batch = Math.max(0, ...handlers.map(({ options }) => options.batch?.size ?? 0));
  const slots = stated('concurrency') ?? defaults.concurrency;
  // An urgent message cannot overtake those that are prefetched.
  const hasPriorities = handlers.some(({ options }) => liftArguments(optionsOf(options.queue)).maxPriority);
  const usual = defaults.prefetch ?? (hasPriorities ? slots : undefined) ?? DEFAULTS.prefetch;
  let most = stated('prefetch') ?? Math.min(LARGEST_PREFETCH, Math.max(usual, 2 * batch, slots ?? 0));
  const isStated = (stated('prefetch') ?? defaults.prefetch) !== undefined;
  const concurrency = slots ?? (isStated ? most * sources.length : most);
  if (most < batch)
    refuse(`${origin}: a batch of ${batch} can never fill with prefetch ${most}. Raise prefetch, or remove it.`);
  if ((stated('concurrency') ?? 0) > most * sources.length)
    refuse(
      `${origin}: concurrency ${concurrency} cannot be reached with prefetch ${most}. Raise prefetch, or remove it.`,
    );

  const rate = stated('rateLimit') ?? inherited.rateLimit;
  const per = rate ? toMilliseconds(rate.per, 'per') : 0;
  const rateLimit = rate && { max: rate.max, per, queue: names.rateQueue(queue, rate.max, per) };
  if (rateLimit) within(origin, () => aName(rateLimit.queue, "The name of its rate limit's queue"));
  const breaker = stated('breaker') ?? inherited.breaker;

  let keyOf: ConsumerSettings['keyOf'];
  // A batch holds many keys, so a partition's batches run one at a time.
  if (isPartitioned && batch > 0) keyOf = ({ source }) => source;
  else if (isPartitioned) keyOf = ({ partitionKey }) => partitionKey;
  else if (!hasOrderBy && handlers.some(({ deadLetter }) => deadLetter.keepOrder)) keyOf = () => '';

  const isOrdered = (isKeyed || concurrency === 1) && !kind.servesRequests;
  const isSingleActive = handlers.some(({ options }) => liftArguments(optionsOf(options.queue)).singleActiveConsumer);
  // Other keys lie behind those that wait, and a handler that acks by hand may be waiting for more messages.
  const isFixed = isStated || isKeyed || keyOf || isManual || isSingleActive;
  if (rateLimit && !isFixed)
    most = Math.min(most, Math.ceil((rateLimit.max * RATE_LIMIT.workAhead) / rateLimit.per) * (batch || 1));
  const least = isFixed ? most : Math.min(most, concurrency * (batch || 1));
  if (!isFixed && !isOrdered && !rateLimit && !hasPriorities && !kind.servesRequests)
    most = Math.max(most, DEFAULTS.quickPrefetch);

  if ((isPartitioned || isSingleActive) && stated('consumerPriority') !== undefined)
    refuse(`${origin}: on RabbitMQ 4.3, consumerPriority can stall a single active consumer's queue. Remove it.`);

  const looksAhead = batch === 0 && (isPartitioned || (isSingleActive && hasOrderBy));
  if (stated('perKey') && !looksAhead)
    refuse(
      batch > 0
        ? `${origin}: perKey and batch exclude each other, since a batch holds many keys. Remove one of them.`
        : `${origin}: perKey needs each key to belong to one instance. Give the queue partitions, or give it singleActiveConsumer and add orderBy.`,
    );
  const perKey = looksAhead ? (stated('perKey') ?? inherited.perKey) : undefined;
  const isLasting = !handlers.some(
    ({ options }) => optionsOf(options.queue).exclusive ?? optionsOf(options.queue).autoDelete,
  );
  const hasWaits = perKey?.rateLimit !== undefined || handlers.some((handler) => keepsOrder(handler, { isKeyed }));

  return {
    queue,
    sources,
    instances: isPartitioned ? partitionNames(queue).instances : undefined,
    tag: stated('consumerTag') ?? inherited.consumerTag,
    priority: stated('consumerPriority') ?? inherited.consumerPriority,
    prefetch: { least, most },
    concurrency,
    order: !isOrdered ? 'none' : isKeyed || keyOf ? 'keys' : 'delivery',
    isKeyed,
    looksAhead,
    savesWaits: hasWaits && isLasting,
    perKey: perKey && keyRulesOf(perKey),
    isManual,
    keyOf,
    rateLimit,
    breaker: breaker && {
      failures: breaker.failures,
      coolDown: toMilliseconds(breaker.coolDown, 'coolDown'),
      countsKeys: isKeyed && batch === 0,
    },
  };
}
