import type { Declarer, TopologyMode } from './declarer.js';
import { partOf } from './reach.js';
import type { PlannedExchange, PlannedQueue, Topology } from './topology.js';

/** What was found in place of a planned queue or exchange. */
export interface Found {
  queues: Map<string, PlannedQueue>;
  exchanges: Map<string, PlannedExchange>;
}

/** One declaration or binding. */
export interface Step {
  key: string;
  /** The queue or exchange that it makes, or binds. */
  part: string;
  /** The exchange that it binds to. */
  source?: string;
  run(declarer: Declarer): Promise<void>;
}

/** How far one connection has come with the plan. */
export class Progress {
  /** The keys of the steps that are done. */
  readonly applied = new Set<string>();
  /** The keys of those that the broker turned down, which are tried again now and then. */
  readonly refused = new Set<string>();
  /** The parts that the broker has yet to answer for. */
  readonly stalled = new Map<string, Promise<void>>();
  /** For the parts that may still be missing or unbound, the end of that doubt. */
  readonly doubts = new Map<string, Promise<void>>();

  /** The answer that the step must wait for, if any. */
  stallOf({ part, source = part }: Step): Promise<void> | undefined {
    return this.stalled.get(part) ?? this.stalled.get(source);
  }
}

export function stepsOf(topology: Topology, mode: TopologyMode, found: Found): Step[] {
  const ensure = <Item extends PlannedQueue | PlannedExchange>(
    type: 'queue' | 'exchange',
    item: Item,
    known: Map<string, Item>,
  ): Step => ({
    key: JSON.stringify(item),
    part: partOf(type, item.name),
    run: async (declarer) => {
      const existing = await declarer.ensure(item);
      if (existing === item) known.delete(item.name);
      else known.set(item.name, existing);
    },
  });
  const exclusive = new Set(topology.queues.filter((queue) => queue.exclusive).map(({ name }) => name));
  const bindings = topology.bindings.filter(({ destination }) => mode === 'declare' || exclusive.has(destination));
  return [
    ...topology.exchanges.map((exchange) => ensure('exchange', exchange, found.exchanges)),
    ...topology.queues.map((queue) => ensure('queue', queue, found.queues)),
    ...bindings.map((binding): Step => ({
      key: JSON.stringify(binding),
      part: partOf(binding.destinationType, binding.destination),
      source: partOf('exchange', binding.source),
      run: (declarer) => declarer.bind(binding, found.exchanges.get(binding.source)),
    })),
  ];
}
