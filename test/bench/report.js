// Rows as Markdown, for the terminal.
import { median, valuesOf } from './results.js';
import { checksOf, verdictOf } from './targets.js';
import { CONTENDERS, GROUPS, WORKLOADS } from './workloads.js';

export const number = (value) =>
  Number.isFinite(value) ? value.toLocaleString('en', { maximumSignificantDigits: 3 }) : '–';

export const setupOf = ({ broker, nest }) =>
  `${broker === 'memory' ? 'Memory broker' : `RabbitMQ ${broker}`}, Nest ${nest}`;

export function table(head, lines) {
  if (lines.length === 0) return '';
  const widths = head.map((_, column) => Math.max(3, ...[head, ...lines].map((cells) => cells[column].length)));
  const line = (cells) => `| ${cells.map((cell, column) => cell.padEnd(widths[column])).join(' | ')} |`;
  return [head, widths.map((width) => '-'.repeat(width)), ...lines].map(line).join('\n');
}

export const paragraphs = (...parts) => parts.filter(Boolean).join('\n\n');

function speedTable(rows) {
  const lines = rows.flatMap((row) =>
    Object.keys(CONTENDERS)
      .filter((name) => row.outcomes[name])
      .map((name, index) => {
        const rates = valuesOf(row, name, 'rate');
        const { error } = row.outcomes[name];
        return [
          index === 0 ? WORKLOADS[row.workload].title : '',
          CONTENDERS[name].label,
          error ? `failed: ${error}` : number(median(row, name, 'rate')),
          rates.length > 1 ? `${number(rates[0])} to ${number(rates.at(-1))}` : '–',
          ...['p50', 'p99', 'cpu', 'peak'].map((field) => number(median(row, name, field))),
        ];
      }),
  );
  return table(['Work', 'Contender', 'Per second', 'Range', 'p50 ms', 'p99 ms', 'CPU µs', 'Peak MB'], lines);
}

function heapTable(rows) {
  const lines = rows.map((row) => [
    WORKLOADS[row.workload].title,
    ...['count', 'refused', 'firstHalf', 'secondHalf', 'peak'].map((field) => number(median(row, 'warren', field))),
    row.outcomes.warren.error ?? 'completed',
  ]);
  return table(['Work', 'Messages', 'Refused', 'Live MB, first half', 'Second half', 'Peak MB', 'Run'], lines);
}

function latenessTable(rows) {
  const lines = rows.map((row) => [
    WORKLOADS[row.workload].title,
    ...['count', 'p50', 'p99', 'early'].map((field) => number(median(row, 'warren', field))),
    row.outcomes.warren.error ?? 'completed',
  ]);
  return table(['Work', 'Messages', 'p50 ms late', 'p99 ms late', 'Early', 'Run'], lines);
}

function lookAheadTable(rows) {
  const lines = rows
    .filter((row) => median(row, 'warren', 'opening') !== undefined)
    .map((row) => [
      WORKLOADS[row.workload].title,
      ...['opening', 'handover'].map((field) => number(median(row, 'warren', field))),
    ]);
  return table(['Work', 'Opening ms', 'Handover ms'], lines);
}

export function figureTables(rows) {
  const within = (names) => rows.filter(({ workload }) => names.includes(workload));
  const [heap, delays] = [within(GROUPS.heap), within(GROUPS.delays)];
  const others = rows.filter((row) => !heap.includes(row) && !delays.includes(row));
  return paragraphs(speedTable(others), lookAheadTable(others), heapTable(heap), latenessTable(delays));
}

export function targetTable(rows) {
  const checks = checksOf(rows);
  const measured = checks.filter(({ value }) => !Number.isNaN(value));
  const lines = measured.map((check) => {
    const { row, what, value, interval, unit, least, most } = check;
    return [
      WORKLOADS[row.workload].title,
      setupOf(row),
      what,
      least === undefined ? `≤ ${number(most)}${unit}` : `≥ ${number(least)}${unit}`,
      `${number(value)}${unit}${interval?.[0] ? ` (${interval.map(number).join(' to ')})` : ''}${check.isProvisional ? ' †' : ''}`,
      verdictOf(check).replace('missed', '**missed**'),
    ];
  });
  const count = (verdict) => checks.filter((check) => verdictOf(check) === verdict).length;
  return paragraphs(
    table(['Work', 'On', 'Measure', 'Target', 'Result', 'Verdict'], lines),
    `${['met', 'missed', 'unclear', 'not measured'].map((verdict) => `${count(verdict)} ${verdict}`).join(', ')}.`,
    measured.some(({ interval }) => interval) &&
      'In brackets, the 90% confidence interval. Where it holds the target the verdict is unclear: raise --repetitions.',
    lines.some((cells) => cells[4].endsWith('†')) && '† From separate runs, or from fewer than five repetitions.',
  );
}

export function fullReport(rows) {
  const setups = [...new Set(rows.map(setupOf))];
  return paragraphs(
    ...setups.flatMap((setup) => [setup, figureTables(rows.filter((row) => setupOf(row) === setup))]),
    targetTable(rows),
  );
}
