// The topology as people think of it: what they named, without the queues that delays and counts wait in.
import type { BindingDefinition } from '../../broker/port.js';
import type { DeadLetterTarget } from '../../forwarding/parking.js';
import { asText } from '../../message/headers.js';
import { isBrowseLock, isCounterQueue, isDelayQueue, type GeneratedNames } from '../../message/stored-format.js';
import { asWritten } from '../../topology/plan/partitions.js';
import {
  isBuiltInExchange,
  isGroupQueue,
  isStream,
  mergeTopologies,
  type PlannedQueue,
  type Topology,
} from '../../topology/plan/topology.js';
import type { Application } from './application.js';
import type { ListedQueue, Management } from './management.js';

export interface DiagramNode {
  id: string;
  kind: 'exchange' | 'queue' | 'handler';
  name: string;
  /** An exchange's type, how many partitions a queue has, or that it is a stream or a group. */
  detail?: string;
  /** When a queue gets its ticks. */
  schedule?: string;
}

export interface DiagramEdge {
  from: string;
  to: string;
  /** A `fallback` takes what is dead-lettered or unroutable. */
  kind: 'binding' | 'fallback' | 'delivery';
  /** One line each. */
  labels: string[];
}

export interface Diagram {
  nodes: DiagramNode[];
  edges: DiagramEdge[];
}

/** Stands for a name that differs in each instance. */
export const PER_INSTANCE = 'a queue per instance';

function labelsOf({ routingKey, arguments: table }: BindingDefinition): string[] {
  const criteria = Object.entries(table).map(([name, value]) => `${name}=${asText(value) ?? JSON.stringify(value)}`);
  return [routingKey, ...criteria].filter(Boolean);
}

const deadLetterQueue = ({ arguments: table }: PlannedQueue): unknown =>
  table['x-dead-letter-exchange'] === '' ? table['x-dead-letter-routing-key'] : undefined;

function detailOf(queue: PlannedQueue): string | undefined {
  if (isStream(queue)) return 'stream';
  if (isGroupQueue(queue)) return 'group';
  return queue.partitions ? `partitions: ${queue.partitions}` : undefined;
}

export function diagramOf(
  { exchanges, queues, bindings }: Topology,
  names: GeneratedNames,
  failures = new Map<string, DeadLetterTarget>(),
  handlers: Application['consumers']['plans'] = [],
  schedules = new Map<string, string | undefined>(),
): Diagram {
  const { nodes, edges }: Diagram = { nodes: [], edges: [] };
  const ids = { exchange: new Map<unknown, string>(), queue: new Map<unknown, string>() };
  const connect = (from: string | undefined, kind: DiagramEdge['kind'], labels: string[], to?: string): void => {
    if (from && to) edges.push({ from, to, kind, labels });
  };
  const nodeAt = (exchange: unknown, routingKey: unknown): string | undefined =>
    exchange === '' ? ids.queue.get(routingKey) : ids.exchange.get(exchange);

  const ownExchanges = exchanges.filter(({ generated }) => !generated);
  for (const [index, { name, type }] of ownExchanges.entries()) {
    ids.exchange.set(name, `x${index}`);
    nodes.push({ id: `x${index}`, kind: 'exchange', name, detail: type });
  }
  const targets = new Set(queues.filter(({ name }) => !isDelayQueue(name)).map(deadLetterQueue));
  const ownQueues = queues.filter(
    ({ name, generated }) => !generated || names.isInstanceQueue(name) || targets.has(name),
  );
  for (const [index, queue] of ownQueues.entries()) {
    const { name } = queue;
    ids.queue.set(name, `q${index}`);
    const detail = detailOf(queue);
    nodes.push({
      id: `q${index}`,
      kind: 'queue',
      name: names.isInstanceQueue(name) ? PER_INSTANCE : name,
      detail,
      schedule: schedules.get(name),
    });
  }

  for (const binding of bindings.map(asWritten)) {
    const destination = ids[binding.destinationType].get(binding.destination);
    connect(ids.exchange.get(binding.source), 'binding', labelsOf(binding), destination);
  }
  for (const { name, arguments: table } of ownExchanges)
    connect(ids.exchange.get(name), 'fallback', ['unroutable'], ids.exchange.get(table['alternate-exchange']));
  for (const queue of ownQueues) {
    const from = ids.queue.get(queue.name);
    const byBroker = nodeAt(queue.arguments['x-dead-letter-exchange'], deadLetterQueue(queue));
    const target = failures.get(queue.name);
    const byConsumer = target && nodeAt(target.exchange, target.routingKey);
    connect(from, 'fallback', ['dead letters'], byConsumer ?? byBroker);
    if (byConsumer && byConsumer !== byBroker) connect(from, 'fallback', ['expired or over a limit'], byBroker);
  }
  for (const plan of handlers) {
    const stream = ids.queue.get(plan.stream?.stream);
    connect(stream, 'binding', [], ids.queue.get(plan.queue));
    for (const name of new Set(plan.handlers.map((handler) => handler.name))) {
      const id = `h${nodes.length}`;
      nodes.push({ id, kind: 'handler', name });
      connect(ids.queue.get(plan.queue) ?? stream, 'delivery', [], id);
    }
  }
  return { nodes, edges };
}

/** Where the handlers of each queue send what they fail on. */
export const failureTargetsOf = ({ consumers }: Application): Map<string, DeadLetterTarget> =>
  new Map(consumers.queues.map((queue) => [queue, consumers.parkingFor(queue).target]));

/** The whole virtual host. Where `plan` has the same queue or exchange, it knows more, and wins. */
export async function listTopology(management: Management, plan: Topology): Promise<Topology> {
  const [exchanges, queues, bindings] = await Promise.all([
    management.list<ListedQueue & { type: string }>('exchanges'),
    management.list<ListedQueue>('queues'),
    management.bindings(),
  ]);
  const sources = new Set(bindings.map(({ source }) => source));
  const common = ({ name, arguments: table }: ListedQueue) => {
    const generated =
      isDelayQueue(name) ||
      isCounterQueue(name) ||
      isBrowseLock(name) ||
      /\.v1\.(part|instance|unhashed|end)/.test(name);
    return { name, arguments: table, generated, durable: true, autoDelete: false, stated: [] };
  };
  const listed = {
    exchanges: exchanges
      .filter(({ name }) => name !== '' && (sources.has(name) || !isBuiltInExchange(name)))
      .map((exchange) => ({ ...common(exchange), type: exchange.type, internal: false })),
    queues: queues.map((queue) => ({ ...common(queue), exclusive: false })),
    bindings,
  };
  return mergeTopologies(listed, plan);
}
