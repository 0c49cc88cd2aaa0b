import {
  aBoolean,
  aDuration,
  aFunction,
  aName,
  anInteger,
  aShortString,
  listOf,
  options,
  satisfies,
  when,
  type Checks,
} from '../../util/checks.js';
import type { Duration } from '../../util/duration.js';
import { anExchange, type ExchangeOptions } from '../../topology/plan/options.js';

/** Delays that grow with each attempt. */
export interface ExponentialRetry {
  /** How many attempts follow the first; 3 by default. */
  retries?: number;
  /** The first delay; 1 s by default. */
  delay?: Duration;
  /** What each delay is multiplied by; 2 by default. */
  factor?: number;
  /** The longest delay; an hour by default, or `delay` if that is longer. */
  maxDelay?: Duration;
  /** Shortens each delay by a random share of up to this, from 0, the default, to 1. `true` means 0.5. */
  jitter?: number | boolean;
}

/** The options of `@DeadLetter`. */
export interface DeadLetterOptions {
  /** The wait before each further attempt. Without it, a failed message is dead-lettered at once. */
  retry?: readonly Duration[] | ExponentialRetry;
  /** Gets what the handler threw; false skips the retries. */
  retryIf?(error: Error): boolean;
  /** A retry keeps its place, and later messages of its key wait. True by default with `orderBy` or `partitions`. */
  keepOrder?: boolean;
  /** The dead-letter queue; `<queue>.dlq` by default. With `exchange`, it is bound to that exchange. */
  queue?: string;
  /** Publishes dead letters to this exchange. */
  exchange?: string | ExchangeOptions;
  /** The key for `exchange`; the message's own by default. */
  routingKey?: string;
}

const between = (least: number, most: number) => (value: unknown) =>
  typeof value === 'number' && value >= least && value <= most;

const anExponentialRetry = options<ExponentialRetry>({
  retries: anInteger(0, 10_000),
  delay: aDuration,
  factor: satisfies('a number of 1 or more', between(1, Number.MAX_VALUE)),
  maxDelay: aDuration,
  jitter: satisfies(
    'a number from 0 to 1, or a boolean',
    (value) => typeof value === 'boolean' || between(0, 1)(value),
  ),
});

const aRetry = when(
  Array.isArray,
  listOf(aDuration),
  when(
    (value) => typeof value === 'object',
    anExponentialRetry,
    satisfies("a list of delays such as ['1s', '1m'], or { retries, delay }", () => false),
  ),
);

export const DEAD_LETTER_CHECKS: Checks<DeadLetterOptions> = {
  retry: aRetry,
  retryIf: aFunction,
  keepOrder: aBoolean,
  queue: aName,
  exchange: anExchange,
  routingKey: aShortString,
};
