import { aName, refuse } from '../../util/checks.js';
import { toMilliseconds } from '../../util/duration.js';
import { toFieldTable } from '../../message/headers.js';
import type { FieldTable } from '../../message/message.js';
import type { QueueOptions } from './options.js';
import { planStream } from './plan-stream.js';
import { NO_DELIVERY_LIMIT, SAFE_DEAD_LETTERING, type PlannedQueue } from './topology.js';

/** `plain` is a durable classic queue with no arguments: for RPC, and for clients of Nest's own transport. */
export type QueueRole = 'work' | 'plain' | 'dead-letter';

export interface QueueUse {
  role?: QueueRole;
  /** Nest's own transport declares it too, and leaves its type to the virtual host. */
  isSharedWithNest?: true;
  /** The declaration reads this stream, and says nothing of how to make it. */
  isOnlyRead?: true;
}

const ARGUMENTS = {
  type: 'x-queue-type',
  messageTtl: 'x-message-ttl',
  expires: 'x-expires',
  maxLength: 'x-max-length',
  maxLengthBytes: 'x-max-length-bytes',
  overflow: 'x-overflow',
  maxPriority: 'x-max-priority',
  singleActiveConsumer: 'x-single-active-consumer',
  deliveryLimit: 'x-delivery-limit',
  deadLetterExchange: 'x-dead-letter-exchange',
  deadLetterRoutingKey: 'x-dead-letter-routing-key',
} as const;

const FLAGS = { durable: 'durable', exclusive: 'exclusive', autoDelete: 'auto_delete' } as const;

/** An option's value as the broker gets it, so that `'1s'` and `1000` are the same. */
export const onTheWire = <Value>(option: string, value: Value): Value | number =>
  option === 'messageTtl' || option === 'expires' || option === 'maxAge' ? toMilliseconds(value, option) : value;

/** An argument that has an option of its own is read as that option, so that the same checks apply to it. */
export function liftArguments(given: QueueOptions): QueueOptions {
  const lifted: Record<string, unknown> = { ...given };
  const others = { ...given.arguments };
  for (const [option, argument] of Object.entries(ARGUMENTS)) {
    if (others[argument] === undefined) continue;
    if (lifted[option] !== undefined)
      refuse(`${option} and arguments['${argument}'] say the same thing. Keep ${option}.`);
    lifted[option] = others[argument];
    delete others[argument];
  }
  return { ...lifted, arguments: Object.keys(others).length > 0 ? others : undefined };
}

function classicOnlyOption({
  exclusive,
  autoDelete,
  durable,
  maxPriority,
  overflow,
}: QueueOptions): string | undefined {
  if (exclusive) return 'exclusive';
  if (autoDelete) return 'autoDelete';
  if (durable === false) return 'durable: false';
  if (maxPriority !== undefined) return 'maxPriority';
  return overflow === 'reject-publish-dlx' ? "overflow: 'reject-publish-dlx'" : undefined;
}

function typeOf(options: QueueOptions, role: QueueRole): NonNullable<QueueOptions['type']> {
  const classicOnly = classicOnlyOption(options);
  if (classicOnly && options.type === 'quorum') {
    refuse(`A quorum queue does not support ${classicOnly}. Remove it, or use type: 'classic'.`);
  }
  const hasLimit = options.deliveryLimit !== undefined;
  if (hasLimit && (classicOnly || options.type === 'classic')) {
    refuse(
      `Only quorum queues have a deliveryLimit, and ${classicOnly ?? 'type'} makes this one classic. Remove one of them.`,
    );
  }
  return options.type ?? (classicOnly || (role === 'plain' && !hasLimit) ? 'classic' : 'quorum');
}

function refuseIgnored(options: QueueOptions, isBounded: boolean): void {
  if (options.maxAge !== undefined) refuse("Only a stream has a maxAge. Use messageTtl, or add type: 'stream'.");
  if (options.exclusive && options.durable)
    refuse('An exclusive queue ends with its connection, so RabbitMQ ignores durable. Remove it.');
  if (options.overflow && !isBounded)
    refuse('overflow does nothing without maxLength or maxLengthBytes. Add one, or remove it.');
  if (options.deadLetterRoutingKey !== undefined && typeof options.deadLetterExchange !== 'string') {
    refuse('deadLetterRoutingKey needs a deadLetterExchange. Add one, or remove it.');
  }
  if (options.overflow === 'reject-publish-dlx' && options.deadLetterExchange === false) {
    refuse("overflow: 'reject-publish-dlx' needs dead-lettering, which deadLetterExchange: false turns off.");
  }
}

/** `deadLetterQueue` takes what the broker itself gives up on, unless the options say otherwise. */
export function planQueue(
  options: QueueOptions & QueueUse & { name: string },
  role: QueueRole,
  deadLetterQueue: string,
): PlannedQueue {
  if (options.name.startsWith('amq.')) refuse('RabbitMQ reserves names that start with "amq.". Choose another.');
  if (options.type === 'stream') {
    if (role === 'dead-letter')
      refuse('A dead-letter queue cannot be a stream: a replayed message could not be removed.');
    return planStream(options);
  }
  const isBounded = options.maxLength !== undefined || options.maxLengthBytes !== undefined;
  refuseIgnored(options, isBounded);
  const type = typeOf(options, role);

  const given: FieldTable = toFieldTable(options.arguments ?? {});
  const stated = Object.keys(given);
  for (const [option, argument] of Object.entries(ARGUMENTS) as [keyof typeof ARGUMENTS, string][]) {
    const value = options[option];
    if (value === undefined) continue;
    stated.push(argument);
    if (value !== false) given[argument] = onTheWire(option, value);
  }
  for (const [option, flag] of Object.entries(FLAGS) as [keyof typeof FLAGS, string][]) {
    if (options[option] !== undefined) stated.push(flag);
  }
  // Each type ignores the other's arguments, so the broker would name no difference.
  if (options.type === undefined && (classicOnlyOption(options) || options.deliveryLimit !== undefined))
    stated.push(ARGUMENTS.type);

  const defaults: FieldTable =
    options.isSharedWithNest && !stated.includes(ARGUMENTS.type) ? {} : { 'x-queue-type': type };
  // A policy may limit a dead-letter queue too.
  if (isBounded || role === 'dead-letter') defaults['x-overflow'] = 'reject-publish';
  if (role === 'work' && options.deadLetterExchange === undefined) {
    aName(deadLetterQueue, "Its dead-letter queue's name");
    defaults['x-dead-letter-exchange'] = '';
    defaults['x-dead-letter-routing-key'] = deadLetterQueue;
  }
  if (type === 'quorum') {
    const deadLetters = 'x-dead-letter-exchange' in { ...defaults, ...given };
    // The broker's limit would also count deploys and waits. The consumer counts crashes itself.
    defaults['x-delivery-limit'] = NO_DELIVERY_LIMIT;
    if (deadLetters && options.overflow !== 'drop-head') Object.assign(defaults, SAFE_DEAD_LETTERING);
  }

  return {
    name: options.name,
    durable: options.durable ?? !options.exclusive,
    exclusive: options.exclusive ?? false,
    autoDelete: options.autoDelete ?? false,
    arguments: { ...defaults, ...given },
    stated,
    generated: false,
  };
}
