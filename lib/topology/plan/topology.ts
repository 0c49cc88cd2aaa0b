import type { BindingDefinition, ExchangeDefinition, QueueDefinition } from '../../broker/port.js';

interface Planned {
  /** The flags and arguments, by their AMQP names, that must match what exists. The others are only defaults. */
  stated: readonly string[];
  /** Whether the library made it up, rather than the application. */
  generated: boolean;
}

/** An exchange as it is declared. */
export interface PlannedExchange extends ExchangeDefinition, Planned {}

/** A queue as it is declared. */
export interface PlannedQueue extends QueueDefinition, Planned {
  /** How many partitions stand behind its name. Each is listed as a generated queue. */
  partitions?: number;
  /** The queue that it takes over from. */
  replaces?: string;
  /** A stream that the application only reads, and leaves to another to make. */
  isExternal?: true;
}

/** Everything that an application needs on the broker. */
export interface Topology {
  /** Generated ones included. */
  exchanges: PlannedExchange[];
  /** Dead-letter and delay queues included. */
  queues: PlannedQueue[];
  /** To queues and between exchanges. */
  bindings: BindingDefinition[];
}

export type QueueOrExchange = PlannedQueue | PlannedExchange;

/** One thing to declare. */
export type Item = QueueOrExchange | BindingDefinition;

export const isBinding = (item: Item): item is BindingDefinition => 'source' in item;
export const isQueue = (item: Item): item is PlannedQueue => 'exclusive' in item;

/** An id tells a queue from the exchange of the same name. */
export const queueId = (name: string): string => `queue ${name}`;
export const exchangeId = (name: string): string => `exchange ${name}`;

/** The ids of a binding's source and destination. */
export const endsOf = ({ source, destination, destinationType }: BindingDefinition): [string, string] => [
  exchangeId(source),
  destinationType === 'queue' ? queueId(destination) : exchangeId(destination),
];

export function idOf(item: Item): string {
  if (isBinding(item)) return JSON.stringify([...endsOf(item), item.routingKey, item.arguments]);
  return isQueue(item) ? queueId(item.name) : exchangeId(item.name);
}

export const itemsOf = ({ exchanges = [], queues = [], bindings = [] }: Partial<Topology>): Item[] => [
  ...exchanges,
  ...queues,
  ...bindings,
];

const unique = <T extends Item>(items: T[]): T[] => [...new Map(items.map((item) => [idOf(item), item])).values()];

/** Where a name occurs twice, the later one wins. */
export function mergeTopologies(...parts: Partial<Topology>[]): Topology {
  return {
    exchanges: unique(parts.flatMap((part) => part.exchanges ?? [])),
    queues: unique(parts.flatMap((part) => part.queues ?? [])),
    bindings: unique(parts.flatMap((part) => part.bindings ?? [])),
  };
}

/** A limit so high that redeliveries never drop a message, whether or not the broker has a default limit. */
export const NO_DELIVERY_LIMIT = 2 ** 31 - 1;

/** Marks the queue of a stream's group, as `partitionCountIn` explains. A group is thus refused another consumer's queue. */
export const GROUP_DELIVERY_LIMIT = NO_DELIVERY_LIMIT - 1000;

export const isGroupQueue = (queue: Pick<QueueDefinition, 'arguments'> | undefined): boolean =>
  queue?.arguments['x-delivery-limit'] === GROUP_DELIVERY_LIMIT;

/** Without `reject-publish`, RabbitMQ quietly falls back to dead-lettering that can lose messages. */
export const SAFE_DEAD_LETTERING = { 'x-dead-letter-strategy': 'at-least-once', 'x-overflow': 'reject-publish' };

/** A generated quorum queue, which refuses and never drops if a policy limits its length. Each of its `required` arguments must match one that exists. */
export function generatedQueue(name: string, required: QueueDefinition['arguments'] = {}): PlannedQueue {
  return {
    name,
    durable: true,
    exclusive: false,
    autoDelete: false,
    arguments: {
      'x-queue-type': 'quorum',
      'x-delivery-limit': NO_DELIVERY_LIMIT,
      'x-overflow': 'reject-publish',
      ...required,
    },
    stated: Object.keys(required),
    generated: true,
  };
}

export const isBuiltInExchange = (name: string): boolean => name.startsWith('amq.');

export const livesOnOneNode = ({ exclusive, arguments: args }: PlannedQueue): boolean =>
  !exclusive && (args['x-queue-type'] ?? 'classic') === 'classic';

export const isStream = (queue: PlannedQueue | undefined): boolean => queue?.arguments['x-queue-type'] === 'stream';

export const hasSingleActiveConsumer = (queue: PlannedQueue | undefined): boolean =>
  queue?.arguments['x-single-active-consumer'] === true;
