// Where a message goes, as far as the plan knows.
import type { BindingDefinition } from '../../broker/port.js';
import { asText, asTexts } from '../../message/headers.js';
import type { WireMessage } from '../../message/message.js';
import { KeyMatcher } from './key-matcher.js';
import { ALTERNATE_EXCHANGE, routingTypeOf, wouldMisread } from './plan-exchange.js';
import type { Plan } from './plan-topology.js';
import type { PlannedExchange, PlannedQueue } from './topology.js';

export interface KnownTopology {
  planned: Plan;
  /** This and `queue` give what was found on the broker, or else what is planned. */
  exchange(name: string): PlannedExchange | undefined;
  queue(name: string): PlannedQueue | undefined;
}

/** The exchange itself, and those that it may pass a message on to. */
export function downstreamOf(known: KnownTopology, exchange: string): Set<string> {
  const downstream = new Set([exchange]);
  for (const name of downstream) {
    for (const fed of known.planned.exchangesFedBy(name)) downstream.add(fed);
    const alternate = asText(known.exchange(name)?.arguments[ALTERNATE_EXCHANGE]);
    if (alternate) downstream.add(alternate);
  }
  return downstream;
}

/** A binding that the existing type of exchange would misread is never made, and stands for what the plan meant. */
function typeFor(known: KnownTopology, binding: BindingDefinition): string {
  const type = routingTypeOf(known.exchange(binding.source));
  if (!wouldMisread(type, binding)) return type;
  return routingTypeOf(known.planned.exchange(binding.source));
}

/** The exchanges that a message passes through, and the bindings that it follows. */
export function routeOf(
  known: KnownTopology,
  { exchange, routingKey, properties }: WireMessage,
): { exchanges: Set<string>; bindings: BindingDefinition[] } {
  const wireHeaders = properties.headers ?? {};
  const cc = [wireHeaders.CC, wireHeaders.BCC].flatMap((keys) => asTexts(keys) ?? []);
  const exchanges = new Set([exchange]);
  const bindings: BindingDefinition[] = [];
  for (const name of exchanges) {
    const followed = known.planned.bindingsFrom(name).filter((binding) => {
      const matcher = new KeyMatcher<true>(typeFor(known, binding));
      matcher.add(binding, true);
      return matcher.match({ routingKey, wireHeaders, cc });
    });
    bindings.push(...followed);
    for (const { destination, destinationType } of followed) {
      if (destinationType === 'exchange') exchanges.add(destination);
    }
    const alternate = asText(known.exchange(name)?.arguments[ALTERNATE_EXCHANGE]);
    if (alternate && followed.length === 0) exchanges.add(alternate);
  }
  return { exchanges, bindings };
}
