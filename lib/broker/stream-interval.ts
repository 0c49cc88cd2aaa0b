// RabbitMQ's notation for a stream's `x-max-age`, and for an `x-stream-offset` that is a time ago.
const DAY = 86_400_000;
const EXACT_UNITS = { D: DAY, h: 3_600_000, m: 60_000, s: 1000 };
const UNITS: Record<string, number> = { Y: 365 * DAY, M: 30 * DAY, ...EXACT_UNITS };

/** The milliseconds of an interval such as `7D`; undefined for what RabbitMQ refuses. */
export function parseInterval(text: unknown): number | undefined {
  const [, count, unit = ''] = (typeof text === 'string' && /^(\d+)([YMDhms])$/.exec(text)) || [];
  return Number(count) * (UNITS[unit] ?? 0) || undefined;
}

/** Rounds up to whole seconds, and uses the largest exact unit up to days, as a person would write it. */
export function formatInterval(milliseconds: number): string {
  const rounded = Math.ceil(milliseconds / 1000) * 1000;
  const unit = (['D', 'h', 'm'] as const).find((each) => rounded % EXACT_UNITS[each] === 0) ?? 's';
  return `${rounded / EXACT_UNITS[unit]}${unit}`;
}
