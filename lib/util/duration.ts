import { ConfigurationError, describeValue } from './errors.js';

/** Milliseconds, or a string such as `'250ms'`, `'30s'`, `'30m'`, `'12h'`, `'7d'`. */
export type Duration = number | string;

const UNITS: Record<string, number> = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };
const UNIT_SIZES = Object.entries(UNITS);

/** Whole milliseconds, rounded up so that nothing happens early. `what` names the option in the error. */
export function toMilliseconds(duration: unknown, what: string): number {
  let milliseconds = typeof duration === 'number' ? duration : NaN;
  if (typeof duration === 'string') {
    const [, amount, unit = 'ms'] = /^\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)?\s*$/.exec(duration) ?? [];
    // 1.1 * 1000 is a hair over 1100, which must not round up.
    milliseconds = Number((Number(amount) * (UNITS[unit] ?? NaN)).toFixed(6));
  }
  if (!(milliseconds >= 0 && milliseconds <= Number.MAX_SAFE_INTEGER)) {
    throw new ConfigurationError(
      `${what} must be zero or more milliseconds, or a string such as '250ms', '30s', '30m', '12h' or '7d'; got ${describeValue(duration)}.`,
    );
  }
  return Math.ceil(milliseconds);
}

export function formatDuration(milliseconds: number): string {
  const [unit, size] = UNIT_SIZES.findLast(([, size]) => milliseconds >= size && milliseconds % size === 0) ?? [
    'ms',
    1,
  ];
  return `${milliseconds / size}${unit}`;
}
