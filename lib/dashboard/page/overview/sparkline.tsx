import { duration, number } from '../format.js';
import { POLL_EVERY } from '../hooks.js';

const [WIDTH, HEIGHT, MARGIN] = [120, 32, 2];
/** One stray message must not look like a flood. */
const LOWEST_TOP = 5;

/** Its scale starts at zero, and the newest value is on the right. */
export function Sparkline({ values, tone = 'accent' }: { values: number[]; tone?: string }) {
  const highest = Math.max(0, ...values);
  const top = Math.max(LOWEST_TOP, highest);
  const shown = values.length > 1 ? values : [values[0] ?? 0, values[0] ?? 0];
  const step = WIDTH / (shown.length - 1);
  const line = shown.map(
    (value, index) => `${index * step},${HEIGHT - MARGIN - (value / top) * (HEIGHT - 2 * MARGIN)}`,
  );
  return (
    <svg
      class={`sparkline ${highest > 0 ? tone : 'idle'}`}
      viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
      preserveAspectRatio="none"
      role="img"
    >
      <title>{`At most ${number(highest)} in the last ${duration(values.length * POLL_EVERY)}`}</title>
      <polygon points={`0,${HEIGHT} ${line.join(' ')} ${WIDTH},${HEIGHT}`} />
      <polyline points={line.join(' ')} />
    </svg>
  );
}
