import type { KeyRules } from '../consuming/dispatch/key-limits.js';
import type { RateRule } from '../consuming/dispatch/rate-limit.js';
import { aFunction, anInteger, aPositiveDuration, options, when, type Check } from '../util/checks.js';
import { toMilliseconds, type Duration } from '../util/duration.js';
import { ConfigurationError, messageOf, quote } from '../util/errors.js';
import { RATE_LIMIT } from '../util/tuning/dispatch.js';

/** At most `max` handlers start in any window of `per`. */
export interface RateLimitOptions {
  /** How many may start. */
  max: number;
  /** The length of the window. */
  per: Duration;
}

/** Limits for each key, over all instances. The key is the `partitionKey`, or what `orderBy` gives, as text. */
export interface PerKeyOptions {
  /** How many of a key's messages run at once; 1 by default. Above 1, the key has no order. */
  concurrency?: number | ((key: string) => number | undefined);
  /** A function may return `undefined` for a key that has no limit. */
  rateLimit?: RateLimitOptions | ((key: string) => RateLimitOptions | undefined);
}

const aConcurrency = anInteger(1);
const aRate = options<RateLimitOptions>(
  { max: anInteger(1, RATE_LIMIT.largestMax), per: aPositiveDuration },
  'max',
  'per',
);
const orFunction = (check: Check): Check => when((value) => typeof value === 'function', aFunction, check);

export const aPerKey = options<PerKeyOptions>({ concurrency: orFunction(aConcurrency), rateLimit: orFunction(aRate) });

function ask<Value>(
  name: string,
  choose: (key: string) => Value | undefined,
  check: Check,
  key: string,
): Value | undefined {
  try {
    const value = choose(key);
    if (value instanceof Promise) {
      value.catch(() => undefined);
      throw new Error('It must not be async.');
    }
    if (value !== undefined) check(value, 'Its result');
    return value;
  } catch (cause) {
    throw new ConfigurationError(`perKey.${name} failed for the key ${quote(key.slice(0, 100))}: ${messageOf(cause)}`, {
      cause,
    });
  }
}

const toRule = (rate?: RateLimitOptions): RateRule | undefined =>
  rate && { max: rate.max, per: toMilliseconds(rate.per, 'per') };

export function keyRulesOf({ concurrency = 1, rateLimit }: PerKeyOptions): KeyRules {
  const fixedRule = typeof rateLimit === 'function' ? undefined : toRule(rateLimit);
  return {
    concurrency: (key) =>
      typeof concurrency === 'function' ? (ask('concurrency', concurrency, aConcurrency, key) ?? 1) : concurrency,
    rateLimit:
      rateLimit &&
      ((key) => (typeof rateLimit === 'function' ? toRule(ask('rateLimit', rateLimit, aRate, key)) : fixedRule)),
  };
}
