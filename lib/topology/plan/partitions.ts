// What stands behind the one name of a queue with `partitions`. All of it is stored format.
import type { BindingDefinition } from '../../broker/port.js';
import type { FieldTable } from '../../message/message.js';
import { PARTITION_BASES } from '../../message/partition-key.js';
import { Header, partitionNames } from '../../message/stored-format.js';
import { aName, refuse } from '../../util/checks.js';
import { MOST_PARTITIONS } from './options.js';
import { planExchange } from './plan-exchange.js';
import type { StatedQueue } from './statements.js';
import { generatedQueue, NO_DELIVERY_LIMIT, type Item, type PlannedQueue } from './topology.js';

/** How much more than its even share of the keys a partition may get, for the sake of fewer bindings. */
const MOST_SKEW = 1.25;

const productOf = (bases: readonly number[]): number => bases.reduce((product, base) => product * base, 1);

const BASE_SETS = PARTITION_BASES.reduce<number[][]>(
  (sets, base) => [...sets, ...sets.map((set) => [...set, base])],
  [[]],
).sort((a, b) => productOf(a) - productOf(b) || a.length - b.length);

/** The bases of the digits that a queue routes by. Each combination of those digits takes one binding. */
export function basesFor(count: number): number[] {
  return BASE_SETS.find((bases) => {
    const share = productOf(bases) / count;
    return Math.ceil(share) <= share * MOST_SKEW && share >= 1;
  })!;
}

/** As the bindings route a message with these headers. */
export function partitionOf(headers: Record<string, string>, count: number): number {
  return (
    basesFor(count).reduceRight((cell, base) => cell * base + Number(headers[Header.partitionDigit(base)]), 0) % count
  );
}

function criteriaOf(cell: number, bases: readonly number[]): FieldTable {
  const criteria: FieldTable = { 'x-match': 'all' };
  for (const base of bases) {
    criteria[Header.partitionDigit(base)] = String(cell % base);
    cell = Math.floor(cell / base);
  }
  return criteria;
}

export function partitionsOf(queue: string, count: number): string[] {
  return Array.from({ length: count }, (_, index) => partitionNames(queue).partition(index, count));
}

/**
 * The broker compares only arguments that it knows, so the queue of the one name records the count in a delivery
 * limit that no message reaches. An application with another count is then refused before it binds anything.
 */
export function partitionCountIn(deliveryLimit: unknown): number | undefined {
  const count = NO_DELIVERY_LIMIT - Number(deliveryLimit);
  return count >= 1 && count <= MOST_PARTITIONS ? count : undefined;
}

function refuseUnsuited({ exclusive, autoDelete, durable, expires, maxPriority, role, ...options }: StatedQueue): void {
  const [temporary] = Object.entries({ exclusive, autoDelete, 'durable: false': durable === false, expires }).filter(
    ([, value]) => value,
  );
  if (temporary) refuse(`A queue with partitions is shared and lasts, so it cannot have ${temporary[0]}. Remove one.`);
  if (maxPriority !== undefined) refuse('With maxPriority, messages would overtake others of their key. Remove it.');
  if (options.singleActiveConsumer === false)
    refuse('Each partition has a single active consumer. Remove singleActiveConsumer.');
  if (role !== undefined) refuse('Only a queue of events can have partitions.');
}

/**
 * The first item is the queue under the user's name. It takes what is sent to that name or lacks the hash, and a
 * consumer moves that to a partition. The user's bindings lead to the partitions' exchange instead of to that queue.
 */
export function planPartitions(
  options: StatedQueue,
  count: number,
  plan: (options: StatedQueue) => PlannedQueue,
): [PlannedQueue, ...Item[]] {
  refuseUnsuited(options);
  const { name, maxLength, maxLengthBytes, deadLetterExchange, deadLetterRoutingKey } = options;
  const { exchange, unhashed, instances } = partitionNames(name);
  const names = partitionsOf(name, count);
  for (const generated of [exchange, names.at(-1)]) aName(generated, 'The name of its partitions');

  const entrance = plan({
    ...{ name, maxLength, maxLengthBytes, deadLetterExchange, deadLetterRoutingKey },
    singleActiveConsumer: true,
    deliveryLimit: NO_DELIVERY_LIMIT - count,
  });
  const partition = plan({ ...options, singleActiveConsumer: true });
  const exchanges = [
    { name: exchange, type: 'headers', alternateExchange: unhashed },
    { name: unhashed, type: 'fanout' },
  ];
  const bind = (source: string, destination: string, args: FieldTable): BindingDefinition => ({
    source,
    destination,
    destinationType: 'queue',
    routingKey: '',
    arguments: args,
  });
  const bases = basesFor(count);
  return [
    { ...entrance, partitions: count },
    ...names.map((each) => ({ ...partition, name: each, generated: true })),
    generatedQueue(instances),
    ...exchanges.map((each) => ({ ...planExchange({ ...each, internal: true }, false), generated: true })),
    bind(unhashed, name, {}),
    ...Array.from({ length: productOf(bases) }, (_, cell) =>
      bind(exchange, names[cell % count]!, criteriaOf(cell, bases)),
    ),
  ];
}

/** A binding of the queue's one name, as it is made. */
export function intoPartitions(binding: BindingDefinition): BindingDefinition {
  return { ...binding, destination: partitionNames(binding.destination).exchange, destinationType: 'exchange' };
}

const PARTITION_EXCHANGE = partitionNames('').exchange;

/** The reverse of `intoPartitions`. Any other binding stays as it is. */
export function asWritten(binding: BindingDefinition): BindingDefinition {
  const { destination, destinationType } = binding;
  if (destinationType !== 'exchange' || !destination.endsWith(PARTITION_EXCHANGE)) return binding;
  return { ...binding, destination: destination.slice(0, -PARTITION_EXCHANGE.length), destinationType: 'queue' };
}
