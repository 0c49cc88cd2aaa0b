import { parseArgs } from 'node:util';
import { ConfigurationError, messageOf } from '../util/errors.js';
import type { Terminal } from './terminal.js';

/**
 * A command-line option. If it has a `value` (the placeholder in the help text), it takes an argument. Otherwise it is
 * a switch.
 */
export interface Flag {
  help: string;
  value?: string;
  short?: string;
  multiple?: true;
}

export type Flags = Record<string, Flag>;

export type Values<Given extends Flags> = {
  [Name in keyof Given]?: Given[Name] extends { multiple: true }
    ? string[]
    : Given[Name] extends { value: string }
      ? string
      : boolean;
};

export interface Invocation<Given extends Flags = Flags> {
  /** The queue, key or module. Empty if the command needs none and got none. */
  subject: string;
  /** What follows the subject, if the command takes it. */
  rest?: string;
  flags: Values<Given>;
  terminal: Terminal;
  /** The whole command line. */
  argv: string[];
}

export interface Command<Given extends Flags = Flags> {
  name: string;
  /** `<required>` or `[optional]`. */
  operands: [subject?: string, rest?: string];
  summary: string;
  flags: Given;
  /** Resolves to the exit code, if that is not 0. */
  run(invocation: Invocation<Given>): Promise<number | void>;
}

const COMMON_FLAGS = {
  json: { help: 'print the result, and any error, as JSON' },
  help: { short: 'h', help: 'show this text' },
} satisfies Flags;

export function defineCommand<const Given extends Flags>(command: Command<Given>): Command {
  return { ...command, flags: { ...command.flags, ...COMMON_FLAGS } };
}

/** The command line is wrong. */
export class UsageError extends ConfigurationError {}

export function misuse(message: string): never {
  throw new UsageError(message);
}

export function parse(argv: string[], flags: Flags, strict = true): { values: Values<Flags>; positionals: string[] } {
  const options = Object.fromEntries(
    Object.entries(flags).map(([name, { value, short }]) => [
      name,
      // Always a list, to catch a repeated option: a filter that is dropped would widen a purge.
      { type: value ? ('string' as const) : ('boolean' as const), multiple: true, ...(short && { short }) },
    ]),
  );
  try {
    const parsed = parseArgs({ args: argv, options, strict, allowPositionals: true });
    const values = Object.entries(parsed.values).map(([name, given]) => {
      const list = [given].flat();
      if (flags[name]?.multiple) return [name, list];
      if (strict && list.length > 1) misuse(`--${name} is given more than once.`);
      // "--older-than 30" read as milliseconds would purge everything.
      if (strict && flags[name]?.value === 'duration' && Number(list[0]) > 0)
        misuse(`--${name} needs a unit: ms, s, m, h or d, as in 30s.`);
      return [name, list[0]];
    });
    return { values: Object.fromEntries(values) as Values<Flags>, positionals: parsed.positionals };
  } catch (error) {
    // Keep only the first sentence. The rest is advice about positionals that start with a dash.
    return misuse(messageOf(error).replace(/(?<=\.)\s.*/s, ''));
  }
}

export function wholeNumber(text: string | undefined, flag: string): number | undefined {
  if (text === undefined) return undefined;
  return /^\d{1,15}$/.test(text) ? Number(text) : misuse(`--${flag} must be a whole number.`);
}

export function choice<Choice extends string>(
  text: string | undefined,
  flag: string,
  ...choices: Choice[]
): Choice | undefined {
  if (text === undefined) return undefined;
  return choices.find((each) => each === text) ?? misuse(`--${flag} must be ${choices.join(' or ')}.`);
}

export function parseHeader(text: string): [name: string, value: string] {
  const [, name = '', value = ''] = /^([^=]+)=(.*)$/s.exec(text) ?? misuse('--header must look like name=text.');
  return [name, value];
}
