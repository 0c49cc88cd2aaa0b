// Where a message goes, as far as the plan knows.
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

/** Whether bindings may lead the message to this queue or exchange. */
export function mayReach(
  known: KnownTopology,
  { exchange, routingKey, properties }: WireMessage,
  part: string,
): boolean {
  const wireHeaders = properties.headers ?? {};
  const cc = [wireHeaders.CC, wireHeaders.BCC].flatMap((keys) => asTexts(keys) ?? []);
  const exchanges = downstreamOf(known, exchange);
  if ([...exchanges].some((name) => partOf('exchange', name) === part)) return true;
  return known.plan.bindings.some((binding) => {
    if (!exchanges.has(binding.source) || partOf(binding.destinationType, binding.destination) !== part) return false;
    const matcher = new KeyMatcher<true>(known.exchange(binding.source)?.type ?? 'topic');
    matcher.add(binding, true);
    return matcher.match({ routingKey, wireHeaders, cc });
  });
}
