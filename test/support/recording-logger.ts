import type { LoggerService } from '@nestjs/common';

/** Keeps what Nest's logger is told. Set WARREN_TEST_LOG=1 to see it too. */
export class RecordingLogger implements LoggerService {
  readonly entries: { level: string; message: string; rest: unknown[] }[] = [];

  log = this.#record('log');
  warn = this.#record('warn');
  error = this.#record('error');

  /** The warnings and errors. */
  get problems() {
    return this.entries.filter(({ level }) => level !== 'log').map(({ message }) => message);
  }

  get text() {
    return this.entries.map(({ message, rest }) => [message, ...rest].join(' ')).join('\n');
  }

  #record(level: string) {
    return (message, ...rest) => {
      this.entries.push({ level, message: String(message), rest });
      if (process.env.WARREN_TEST_LOG) process.stderr.write(`${level}: ${message}\n`);
    };
  }
}
