import { createInterface } from 'node:readline';
import type { Readable, Writable } from 'node:stream';
import { printable } from '../util/errors.js';
import { realNow } from '../util/real-time.js';

/** The parts of `process` that the command uses. */
export interface Surroundings {
  stdin: Readable & { isTTY?: boolean };
  stdout: Writable & { isTTY?: boolean };
  stderr: Writable & { isTTY?: boolean };
  env: NodeJS.ProcessEnv;
}

const BAR_WIDTH = 24;
const CLEAR_LINE = '\r\x1b[K';
const CLEAR_SCREEN = '\x1b[H\x1b[J';

/** Quotes text as one shell argument, for a command that the user may paste. */
export const shellWord = (text: string): string =>
  /^\w[\w.:-]*$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;

export { counted } from '../util/counted.js';
import { CLI } from '../util/tuning/admin.js';

/** Aligns every column but the last. */
export function table(rows: string[][]): string[] {
  const cells = rows.map((row) => row.map(printable));
  const widths = (cells[0] ?? []).map((_, column) =>
    cells.reduce((width, row) => Math.max(width, row[column]!.length), 0),
  );
  return cells.map((row) =>
    row.map((cell, at) => (at === row.length - 1 ? cell : cell.padEnd(widths[at]!))).join('  '),
  );
}

/** The only writer of output. Each line passes through `printable`, so no text can steer the terminal or forge a line. */
export class Terminal {
  private lastDrawn?: number;

  constructor(
    readonly surroundings: Surroundings,
    readonly wantsJson: boolean,
  ) {}

  /** The result, in the form that was asked for. */
  result(value: unknown, lines: () => string[]): void {
    if (this.wantsJson) this.print([JSON.stringify(value)]);
    else this.print(lines());
  }

  /** A result that replaces the last one on a terminal, and follows it anywhere else. */
  screen(value: unknown, lines: () => string[]): void {
    const { stdout } = this.surroundings;
    if (stdout.isTTY && !this.wantsJson) stdout.write(CLEAR_SCREEN);
    this.result(value, () => [new Date().toISOString(), ...lines(), '']);
  }

  /** False once the reader of standard output has gone. */
  get isRead(): boolean {
    return this.surroundings.stdout.writable;
  }

  /** An escape that `printable` writes is also JSON's. */
  printJson(value: unknown): void {
    this.print(JSON.stringify(value, null, 2).split('\n'));
  }

  print(lines: string[]): void {
    this.write(this.surroundings.stdout, lines);
  }

  /**
   * Writes a note to standard error. It may repeat a URL that was typed in the wrong place, so passwords are removed.
   */
  note(...lines: string[]): void {
    this.write(this.surroundings.stderr, lines.map(withoutPasswords));
  }

  reportJson(value: unknown): void {
    this.write(this.surroundings.stderr, [JSON.stringify(value)]);
  }

  get canAsk(): boolean {
    return this.surroundings.stdin.isTTY === true;
  }

  /** The end of input counts as "no". */
  async confirm(question: string): Promise<boolean> {
    this.clearProgress();
    const { stdin, stderr } = this.surroundings;
    stderr.write(`${printable(question)} [y/N] `);
    const reader = createInterface({ input: stdin, terminal: false });
    const answer = await reader[Symbol.asyncIterator]().next();
    reader.close();
    return answer.done !== true && /^y(es)?$/i.test(answer.value.trim());
  }

  /** Draws a bar on a terminal. The next output replaces it. */
  readonly progress = ({ seen, total }: { seen: number; total: number }): void => {
    const { stderr } = this.surroundings;
    if (!stderr.isTTY || total < CLI.progressFrom) return;
    if (seen < total && realNow() - (this.lastDrawn ?? -Infinity) < CLI.redrawAfter) return;
    this.lastDrawn = realNow();
    const bar = '#'.repeat(Math.floor((BAR_WIDTH * seen) / total)).padEnd(BAR_WIDTH, '-');
    stderr.write(`${CLEAR_LINE}[${bar}] ${seen}/${total}`);
  };

  private clearProgress(): void {
    if (this.lastDrawn !== undefined) this.surroundings.stderr.write(CLEAR_LINE);
    this.lastDrawn = undefined;
  }

  private write(stream: Writable, lines: string[]): void {
    this.clearProgress();
    stream.write(lines.map((line) => `${printable(line)}\n`).join(''));
  }
}

export const withoutPasswords = (text: string): string => text.replace(/(:\/\/?[^\s:/]*:)\S*@/g, '$1***@');
