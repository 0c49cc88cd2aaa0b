// Where a message goes, as far as the plan knows.
import type { BindingDefinition } from '../broker/port.js';
import { asText, asTexts } from '../core/headers.js';
import type { WireMessage } from '../core/message.js';
import { KeyMatcher } from './key-matcher.js';
import { ALTERNATE_EXCHANGE } from './plan-exchange.js';
import type { PlannedExchange, Topology } from './topology.js';

export interface KnownTopology {
  plan: Topology;
  exchange(name: string): PlannedExchange | undefined;
}

/** Tells a queue from the exchange of the same name. */
export const partOf = (type: 'queue' | 'exchange', name: string): string => `${type} ${name}`;

export const endOf = ({ destinationType, destination }: BindingDefinition): string =>
  partOf(destinationType, destination);

/** The exchange itself, and those that it may pass a message on to. */
export function downstreamOf(known: KnownTopology, exchange: string): Set<string> {
  const downstream = new Set([exchange]);
  for (const name of downstream) {
    for (const { source, destination, destinationType } of known.plan.bindings) {
      if (source === name && destinationType === 'exchange') downstream.add(destination);
    }
    const alternate = asText(known.exchange(name)?.arguments[ALTERNATE_EXCHANGE]);
    if (alternate) downstream.add(alternate);
  }
  return downstream;
}

/** A test of whether the message may travel along a binding. */
export function mayFollow(
  known: KnownTopology,
  { exchange, routingKey, properties }: WireMessage,
): (binding: BindingDefinition) => boolean {
  const wireHeaders = properties.headers ?? {};
  const cc = [wireHeaders.CC, wireHeaders.BCC].flatMap((keys) => asTexts(keys) ?? []);
  const exchanges = downstreamOf(known, exchange);
  return (binding) => {
    if (!exchanges.has(binding.source)) return false;
    const matcher = new KeyMatcher<true>(known.exchange(binding.source)?.type ?? 'topic');
    matcher.add(binding, true);
    return matcher.match({ routingKey, wireHeaders, cc }) === true;
  };
}

/** Whether bindings may lead the message to this queue or exchange. */
export function mayReach(known: KnownTopology, message: WireMessage, part: string): boolean {
  if ([...downstreamOf(known, message.exchange)].some((name) => partOf('exchange', name) === part)) return true;
  const follows = mayFollow(known, message);
  return known.plan.bindings.some((binding) => endOf(binding) === part && follows(binding));
}
