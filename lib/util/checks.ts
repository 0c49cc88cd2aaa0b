import { inspect, types } from 'node:util';
import { LONGEST_TTL } from './limits.js';
import { toMilliseconds } from './duration.js';
import { ConfigurationError, describeValue, messageOf, printable } from './errors.js';

/** Throws a `ConfigurationError` that calls the value `what`. */
export type Check = (value: unknown, what: string) => void;

/** A `Check` that also narrows the type of the value. */
type Assertion<T> = (value: unknown, what: string) => asserts value is T;

/** One check for each option of a type, so that the two cannot drift apart. */
export type Checks<Options> = { [Name in keyof Required<Options>]: Check };

export function refuse(problem: string): never {
  throw new ConfigurationError(problem);
}

/** Runs `step`, and says in any error that it raises which declaration was at fault. */
export function within<T>(origin: string, step: () => T): T {
  try {
    return step();
  } catch (error) {
    throw new ConfigurationError(
      `${origin}: ${messageOf(error)}`,
      error instanceof ConfigurationError ? undefined : { cause: error },
    );
  }
}

export function satisfies(expectation: string, holds: (value: unknown) => boolean): Check {
  return (value, what) => {
    if (!holds(value)) refuse(`${what} must be ${expectation}; got ${describeValue(value)}.`);
  };
}

export const isRecord = (value: unknown): value is Record<string, unknown> =>
  typeof value === 'object' && value !== null && !Array.isArray(value);

export const fitsShortString = (value: unknown): value is string =>
  typeof value === 'string' && (value.length <= 85 || Buffer.byteLength(value) <= 255);

export const anything: Check = () => undefined;
export const aBoolean = satisfies('true or false', (value) => typeof value === 'boolean');
export const aFunction = satisfies('a function', (value) => typeof value === 'function');
export const aRecord: Assertion<Record<string, unknown>> = satisfies('an object', isRecord);
export const aShortString = satisfies('a string of at most 255 bytes', fitsShortString);
export const aName = satisfies(
  'a string of 1 to 255 bytes with no line break',
  (value) => fitsShortString(value) && /^[^\r\n]+$/.test(value),
);
export const aSignal = satisfies('an AbortSignal', (value) => isRecord(value) && 'aborted' in value);
export const aDuration: Check = (value, what) => void toMilliseconds(value, what);

export const aPositiveDuration: Check = (value, what) => {
  if (toMilliseconds(value, what) === 0) refuse(`${what} must be longer than zero.`);
};

export const aTtl: Check = (value, what) => {
  if (toMilliseconds(value, what) > LONGEST_TTL) refuse(`${what} must be at most ten years.`);
};

export const aTime = satisfies('a valid Date or a number since 1970', (value) => {
  const time = types.isDate(value) ? value.getTime() : value;
  return typeof time === 'number' && time >= 0 && time <= Number.MAX_SAFE_INTEGER;
});

export function anInteger(least: number, most = Number.MAX_SAFE_INTEGER): Check {
  const range = most === Number.MAX_SAFE_INTEGER ? `of ${least} or more` : `from ${least} to ${most}`;
  return satisfies(
    `a whole number ${range}`,
    (value) => Number.isInteger(value) && Number(value) >= least && Number(value) <= most,
  );
}

export function oneOf(...choices: unknown[]): Check {
  return satisfies(`one of ${choices.map((choice) => inspect(choice)).join(', ')}`, (value) => choices.includes(value));
}

const aList: Assertion<unknown[]> = satisfies('a list', Array.isArray);

export function listOf(check: Check): Check {
  return (value, what) => {
    aList(value, what);
    for (const [index, item] of value.entries()) check(item, `${what}[${index}]`);
  };
}

/** Picks one of two checks by the value's form. */
export function when(isFirst: (value: unknown) => boolean, first: Check, otherwise: Check): Check {
  return (value, what) => (isFirst(value) ? first : otherwise)(value, what);
}

/** An object with no unknown option. `undefined` counts as left out. At the top level, `what` is empty. */
export function options<Options>(checks: Checks<Options>, ...required: (keyof Options & string)[]): Check {
  const known = new Map<string, Check>(Object.entries(checks));
  return (value, what) => {
    aRecord(value, what || 'The options');

    for (const name in value) {
      const path = what ? `${what}.${name}` : name;
      const check =
        known.get(name) ??
        refuse(`${printable(path)} is not an option. The options are ${[...known.keys()].join(', ')}.`);
      if (value[name] !== undefined) check(value[name], path);
    }
    for (const name of required) {
      if (value[name] === undefined) refuse(`${what ? `${what}.${name}` : name} is required.`);
    }
  };
}

/** Later layers win, but an `undefined` never hides a value below it. */
export function layered<T extends object>(...layers: (Partial<T> | undefined)[]): T {
  const merged: Record<string, unknown> = {};
  for (const layer of layers) {
    for (const name in layer) if (layer[name] !== undefined) merged[name] = layer[name];
  }
  return merged as T;
}
