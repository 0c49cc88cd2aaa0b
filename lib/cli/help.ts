import type { Command } from './command.js';
import { EXIT_MEANINGS } from './exit-codes.js';
import { table } from './terminal.js';

const usageOf = ({ name, operands }: Command): string => [name, ...operands].join(' ');
const indented = (rows: string[][]): string[] => table(rows.map((row) => ['', ...row]));

export function generalHelp(commands: Command[]): string[] {
  return [
    'Usage: warren <command> [options]',
    '',
    'Commands:',
    ...indented(commands.map((command) => [usageOf(command), command.summary])),
    '',
    'The broker is --url or AMQP_URL. Every command takes --json, and --help for its other options.',
    '',
    'Exit codes:',
    ...indented(Object.entries(EXIT_MEANINGS)),
  ];
}

export function helpOn(command: Command): string[] {
  const rows = Object.entries(command.flags).map(([name, { short, value, help }]) => [
    `${short ? `-${short}, ` : '    '}--${name}${value ? ` <${value}>` : ''}`,
    help,
  ]);
  return [`Usage: warren ${usageOf(command)} [options]`, '', command.summary, '', 'Options:', ...indented(rows)];
}
