import { createRequire } from 'node:module';
import { messageOf, quote, RabbitError, RpcRemoteError } from '../util/errors.js';
import { asyncapi } from './asyncapi.js';
import { misuse, parse, UsageError, type Command } from './command.js';
import { dashboard } from './dashboard.js';
import { DLQ_COMMANDS } from './dlq.js';
import { doctor } from './doctor.js';
import { Exit, exitCodeOf } from './exit-codes.js';
import { helpOn, generalHelp } from './help.js';
import { migrate } from './migrate.js';
import { QUEUE_COMMANDS } from './queue.js';
import { relay } from './relay.js';
import { call, publish } from './send.js';
import { sql } from './sql.js';
import { status } from './status.js';
import { Terminal, withoutPasswords, type Surroundings } from './terminal.js';
import { topology } from './topology.js';

const COMMANDS = [
  status,
  doctor,
  dashboard,
  ...DLQ_COMMANDS,
  ...QUEUE_COMMANDS,
  publish,
  call,
  relay,
  migrate,
  topology,
  asyncapi,
  sql,
];

/** Enough to find the command's words, wherever its options stand. */
const EVERY_FLAG = Object.fromEntries(COMMANDS.flatMap(({ flags }) => Object.entries(flags)));

function runWithoutCommand(words: string[], flags: Record<string, unknown>, terminal: Terminal): number {
  const isIncomplete = words.length === 0 || COMMANDS.some(({ name }) => name.startsWith(`${words.join(' ')} `));
  if (flags.version) {
    const { version } = createRequire(import.meta.url)('nestjs-warren/package.json') as { version: string };
    terminal.result({ version }, () => [version]);
  } else if (words[0] === 'help' || (isIncomplete && flags.help)) {
    terminal.print(generalHelp(COMMANDS));
  } else {
    const problem = isIncomplete ? 'Name a command' : `There is no command ${quote(words.slice(0, 2).join(' '))}`;
    misuse(`${problem}. The commands are ${COMMANDS.map(({ name }) => name).join(', ')}.`);
  }
  return Exit.ok;
}

async function runCommand(command: Command, argv: string[], terminal: Terminal): Promise<number> {
  const { values: flags, positionals } = parse(argv, command.flags);
  if (flags.help) {
    terminal.print(helpOn(command));
    return Exit.ok;
  }
  const operands = positionals.slice(command.name.split(' ').length);
  const [subject = '', rest] = operands;
  const missing = command.operands[operands.length];
  if (missing?.startsWith('<')) misuse(`${missing} is missing.`);
  if (operands.length > command.operands.length)
    misuse(`Too many arguments: ${command.name} takes ${command.operands.join(' ') || 'none'}.`);
  return (await command.run({ subject, rest, flags, terminal, argv })) ?? Exit.ok;
}

function report(error: unknown, terminal: Terminal, command?: Command): void {
  const message = withoutPasswords(messageOf(error));
  const details = error instanceof RpcRemoteError ? error.details : undefined;
  if (terminal.wantsJson) {
    const code = error instanceof RabbitError ? error.code : 'FAILED';
    return terminal.reportJson({ error: { code, message, details } });
  }
  // Only an error from Nest or Node about loading the module may span several lines. Text from a remote handler may
  // not.
  terminal.note(...(error instanceof UsageError ? `warren: ${message}`.split('\n') : [`warren: ${message}`]));
  if (details !== undefined) terminal.note(JSON.stringify(details));
  if (error instanceof UsageError) terminal.note(`See "warren ${command ? `${command.name} ` : ''}--help".`);
}

/** Runs one command line, and resolves to its exit code. */
export async function run(argv: string[], surroundings: Surroundings): Promise<number> {
  const { values, positionals: words } = parse(argv, { ...EVERY_FLAG, version: { short: 'v', help: '' } }, false);
  const terminal = new Terminal(surroundings, values.json === true);
  const command = COMMANDS.find(({ name }) => name.split(' ').every((word, index) => word === words[index]));
  try {
    return command ? await runCommand(command, argv, terminal) : runWithoutCommand(words, values, terminal);
  } catch (error) {
    report(error, terminal, command);
    return exitCodeOf(error);
  }
}
