import type { BindingDefinition } from '../../broker/port.js';
import { KeyMatcher } from '../../topology/plan/key-matcher.js';
import { routingTypeOf } from '../../topology/plan/plan-exchange.js';
import { downstreamOf, type KnownTopology } from '../../topology/plan/routing.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { CONSUMING } from '../../util/tuning/consuming.js';

/** The bindings that select a method's messages. A route with no bindings gets whatever the others do not match. */
export interface Route<T> {
  target: T;
  bindings: readonly BindingDefinition[];
}

/** The source of a binding that only selects among messages that reach the queue by other means. */
export const ANY_EXCHANGE = '';

/** Finds the method for a message, as the broker matched it. */
export class Router<T> {
  private readonly matchers = new Map<string, KeyMatcher<T>>();
  private readonly selectors: KeyMatcher<T>[];
  private readonly fallback?: T;
  private readonly reachable = new Map<string, KeyMatcher<T>[]>();

  constructor(
    private readonly queue: string,
    private readonly routes: readonly Route<T>[],
    private readonly topology: KnownTopology,
  ) {
    const byKey = new KeyMatcher<T>('topic');
    const byHeaders = new KeyMatcher<T>('headers');
    this.selectors = [byKey, byHeaders];
    for (const { target, bindings } of routes) {
      if (bindings.length === 0) this.fallback = target;
      for (const binding of bindings) {
        const selector = 'x-match' in binding.arguments ? byHeaders : byKey;
        (binding.source === ANY_EXCHANGE ? selector : this.matcherFor(binding.source)).add(binding, target);
      }
    }
  }

  find(message: ReceivedMessage): T | undefined {
    return this.match(message) ?? this.guess(message);
  }

  /** Like `find`, but it uses only the methods' own bindings, and never guesses. */
  match(message: ReceivedMessage): T | undefined {
    if (this.routes.length === 1 && this.fallback !== undefined) return this.fallback;
    return firstMatch(this.matchersFrom(message.exchange), message) ?? this.fallback;
  }

  private matcherFor(exchange: string): KeyMatcher<T> {
    let matcher = this.matchers.get(exchange);
    if (!matcher)
      this.matchers.set(exchange, (matcher = new KeyMatcher(routingTypeOf(this.topology.exchange(exchange)))));
    return matcher;
  }

  /** A delivery names the exchange that it was published to, which may lie upstream of the one that is bound. */
  private matchersFrom(exchange: string): KeyMatcher<T>[] {
    let matchers = this.reachable.get(exchange);
    if (matchers) return matchers;
    const downstream = downstreamOf(this.topology, exchange);
    matchers = [...[...downstream].flatMap((name) => this.matchers.get(name) ?? []), ...this.selectors];
    if (this.reachable.size >= CONSUMING.exchangeCacheSize) this.reachable.clear();
    this.reachable.set(exchange, matchers);
    return matchers;
  }

  /**
   * For a message that came by a route that this application does not know: by queue name, or through another service's
   * exchange.
   */
  private guess(message: ReceivedMessage): T | undefined {
    if (message.exchange === '' && this.routes.length === 1) return this.routes[0]!.target;
    const isKnownWay = this.topology.planned.bindingsTo(this.queue).some(({ source }) => source === message.exchange);
    return isKnownWay ? undefined : firstMatch([...this.matchers.values()], message);
  }
}

function firstMatch<T>(matchers: readonly KeyMatcher<T>[], message: ReceivedMessage): T | undefined {
  for (const matcher of matchers) {
    const target = matcher.match(message);
    if (target !== undefined) return target;
  }
  return undefined;
}
