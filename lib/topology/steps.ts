import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { BindingDefinition } from '../broker/port.js';
import type { TopologyError } from '../core/errors.js';
import type { Declarer, TopologyMode } from './declarer.js';
import { endOf, partOf } from './reach.js';
import type { PlannedExchange, PlannedQueue, Topology } from './topology.js';

/** What was found in place of a planned queue or exchange. */
export interface Found {
  queues: Map<string, PlannedQueue>;
  exchanges: Map<string, PlannedExchange>;
}

export const keyOf = (item: PlannedQueue | PlannedExchange | BindingDefinition): string => JSON.stringify(item);

/** One declaration or binding. */
export interface Step {
  key: string;
  /** The queue or exchange that it makes, or binds. */
  part: string;
  /** The exchange that it binds to. */
  source?: string;
  /** The bindings that this refusal of it leaves leading nowhere. A queue that merely differs still takes messages. */
  deadEnds(refusal: TopologyError): DeadEnd[];
  run(declarer: Declarer): Promise<void>;
}

export interface DeadEnd {
  binding: BindingDefinition;
  refusal: TopologyError;
  /** The key of the step whose success ends it. */
  mendedBy: string;
}

export function stepsOf(topology: Topology, mode: TopologyMode, found: Found): Step[] {
  const exclusive = new Set(topology.queues.filter((queue) => queue.exclusive).map(({ name }) => name));
  const isOursToMake = ({ destination }: BindingDefinition): boolean =>
    mode === 'declare' || exclusive.has(destination);
  // An exclusive queue misses what is sent during an outage anyway, and the lost connection may hold it for a while yet.
  const lasting = topology.bindings.filter(({ destination }) => !exclusive.has(destination));

  const ensure = <Item extends PlannedQueue | PlannedExchange>(
    type: 'queue' | 'exchange',
    item: Item,
    known: Map<string, Item>,
  ): Step => {
    const key = keyOf(item);
    const part = partOf(type, item.name);
    return {
      key,
      part,
      deadEnds: (refusal) =>
        lasting
          .filter((binding) => hasReplyCode(refusal.cause, ReplyCode.notFound) && endOf(binding) === part)
          .map((binding) => ({ binding, refusal, mendedBy: isOursToMake(binding) ? keyOf(binding) : key })),
      run: async (declarer) => {
        const existing = await declarer.ensure(item);
        if (existing === item) known.delete(item.name);
        else known.set(item.name, existing);
      },
    };
  };
  const bind = (binding: BindingDefinition): Step => ({
    key: keyOf(binding),
    part: endOf(binding),
    source: partOf('exchange', binding.source),
    deadEnds: (refusal) => (lasting.includes(binding) ? [{ binding, refusal, mendedBy: keyOf(binding) }] : []),
    run: (declarer) => declarer.bind(binding, found.exchanges.get(binding.source)),
  });
  return [
    ...topology.exchanges.map((exchange) => ensure('exchange', exchange, found.exchanges)),
    ...topology.queues.map((queue) => ensure('queue', queue, found.queues)),
    ...topology.bindings.filter(isOursToMake).map(bind),
  ];
}
