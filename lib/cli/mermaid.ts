import type { BindingDefinition } from '../broker/port.js';
import { printable } from '../util/errors.js';
import { asText } from '../message/headers.js';
import { isDelayQueue, type GeneratedNames } from '../message/stored-format.js';
import type { DeadLetterTarget } from '../forwarding/parking.js';
import { asWritten } from '../topology/plan/partitions.js';
import type { PlannedQueue, Topology } from '../topology/plan/topology.js';

/**
 * Mermaid finds Markdown, HTML, links, icons and even its own keywords inside quotes, so all but the plainest
 * characters become entity codes.
 */
const literal = (text: string): string =>
  printable(text).replace(
    /[^\p{L}\p{N}.-]|(?<=www|^\d+)\.|(?<![\p{L}\p{N}])-/giu,
    (character) => `#${character.codePointAt(0)};`,
  );

function labelOf({ routingKey, arguments: table }: BindingDefinition): string {
  const criteria = Object.entries(table).map(([name, value]) => `${name}=${asText(value) ?? JSON.stringify(value)}`);
  return [routingKey, ...criteria].filter(Boolean).map(literal).join('<br>');
}

/** A flowchart of what the application names, without the queues that delays wait in. `failures` is by consumed queue. */
export function toMermaid(
  { exchanges, queues, bindings }: Topology,
  names: GeneratedNames,
  failures = new Map<string, DeadLetterTarget>(),
): string[] {
  const lines = ['flowchart LR'];
  const ids = { exchange: new Map<unknown, string>(), queue: new Map<unknown, string>() };
  const edge = (from: string | undefined, arrow: string, label: string, to: string | undefined): void => {
    if (from && to) lines.push(`  ${from} ${arrow}${label && `|"${label}"|`} ${to}`);
  };
  const nodeAt = (exchange: unknown, routingKey: unknown): string | undefined =>
    exchange === '' ? ids.queue.get(routingKey) : ids.exchange.get(exchange);
  const deadLetterQueue = ({ arguments: table }: PlannedQueue): unknown =>
    table['x-dead-letter-exchange'] === '' ? table['x-dead-letter-routing-key'] : undefined;

  const ownExchanges = exchanges.filter(({ generated }) => !generated);
  for (const [index, { name, type }] of ownExchanges.entries()) {
    ids.exchange.set(name, `x${index}`);
    lines.push(`  x${index}{{"${literal(name)}<br>${literal(type)}"}}`);
  }
  const targets = new Set(queues.filter(({ name }) => !isDelayQueue(name)).map(deadLetterQueue));
  const ownQueues = queues.filter(
    ({ name, generated }) => !generated || names.isInstanceQueue(name) || targets.has(name),
  );
  for (const [index, { name, partitions }] of ownQueues.entries()) {
    ids.queue.set(name, `q${index}`);
    const label = names.isInstanceQueue(name) ? 'a queue per instance' : literal(name);
    lines.push(`  q${index}(["${label}${partitions ? `<br>partitions: ${partitions}` : ''}"])`);
  }

  for (const binding of bindings.map(asWritten))
    edge(
      ids.exchange.get(binding.source),
      '-->',
      labelOf(binding),
      ids[binding.destinationType].get(binding.destination),
    );
  for (const { name, arguments: table } of ownExchanges)
    edge(ids.exchange.get(name), '-.->', 'unroutable', ids.exchange.get(table['alternate-exchange']));
  for (const queue of ownQueues) {
    const from = ids.queue.get(queue.name);
    const byBroker = nodeAt(queue.arguments['x-dead-letter-exchange'], deadLetterQueue(queue));
    const target = failures.get(queue.name);
    const byConsumer = target && nodeAt(target.exchange, target.routingKey);
    edge(from, '-.->', 'dead letters', byConsumer ?? byBroker);
    if (byConsumer && byConsumer !== byBroker) edge(from, '-.->', 'expired or over a limit', byBroker);
  }
  return lines;
}
