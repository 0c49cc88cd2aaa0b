import { speedRatio, TUNED_PEERS } from './targets.js';
import { WORKLOADS } from './workloads.js';

const [WIDTH, LEFT, RIGHT, TOP, STEP] = [860, 330, 800, 72, 26];
const [AHEAD, BEHIND, INK, GRID] = ['#2b6cb0', '#c05621', '#1a202c', '#e2e8f0'];

const text = (x, y, content, more = '') => `<text x="${x}" y="${y}" ${more}>${content}</text>`;
const box = (x, y, width, height, fill) =>
  `<rect x="${x}" y="${y}" width="${width}" height="${height}" fill="${fill}"/>`;

/** One bar for each row that the tuned peers ran. */
export function chartOf(rows, caption) {
  const bars = rows
    .map((row) => ({
      title: WORKLOADS[row.workload].title,
      ours: speedRatio(row, TUNED_PEERS),
      bare: speedRatio(row, TUNED_PEERS, 'amqplib'),
    }))
    .filter(({ ours }) => ours > 0);
  const largest = Math.ceil(Math.max(2, ...bars.flatMap(({ ours, bare }) => [ours, bare || 0])));
  const x = (ratio) => Math.round(LEFT + ((RIGHT - LEFT) * ratio) / largest);
  const bottom = TOP + STEP * bars.length;
  const tickStep = largest <= 3 ? 0.5 : Math.ceil(largest / 8);
  const ticks = Array.from({ length: Math.floor(largest / tickStep) + 1 }, (_, index) => index * tickStep);

  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${bottom + 32}" font-family="sans-serif" font-size="12" fill="${INK}">`,
    box(0, 0, WIDTH, bottom + 32, 'white'),
    text(16, 26, 'Speed as a multiple of the faster tuned peer', 'font-size="16" font-weight="bold"'),
    text(16, 48, caption),
    box(LEFT, 38, 20, 12, AHEAD) + text(LEFT + 26, 48, 'nestjs-warren, ahead'),
    box(LEFT + 175, 38, 20, 12, BEHIND) + text(LEFT + 201, 48, 'behind'),
    box(LEFT + 270, 35, 3, 18, INK) + text(LEFT + 280, 48, 'bare amqplib'),
    ...ticks.map(
      (tick) =>
        box(x(tick), TOP, 1, bottom - TOP, GRID) + text(x(tick), bottom + 18, `${tick}×`, 'text-anchor="middle"'),
    ),
    ...bars.map(({ title, ours, bare }, index) => {
      const y = TOP + STEP * index;
      return [
        text(LEFT - 10, y + 17, title, 'text-anchor="end"'),
        box(LEFT, y + 6, x(ours) - LEFT, 14, ours >= 1 ? AHEAD : BEHIND),
        bare ? box(x(bare) - 1, y + 3, 3, 20, INK) : '',
        text(WIDTH - 12, y + 17, `${ours.toFixed(2)}×`, 'text-anchor="end"'),
      ].join('');
    }),
    box(x(1), TOP - 4, 1, bottom - TOP + 8, '#718096'),
    '</svg>\n',
  ].join('\n');
}
