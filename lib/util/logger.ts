import { realNow } from './real-time.js';
import { LOGGING } from './defaults.js';
import { fieldsOf } from './errors.js';

/** The part of Nest's logger that the library uses. */
export interface Log {
  log(message: string): void;
  warn(message: string): void;
  error(message: string, stack?: string): void;
}

/** The frames alone: the message above them may hold line breaks from outside. */
export function framesOf(error: unknown): string | undefined {
  const { stack, message } = fieldsOf(error);
  if (typeof stack !== 'string') return undefined;
  return stack
    .replace(typeof message === 'string' ? message : '', '')
    .match(/^ +at [^\p{Cc}]*$/gmu)
    ?.join('\n');
}

/** Logs each lasting problem once a minute, so that an outage does not flood the log. */
export class ThrottledLog {
  private readonly seen = new Set<string>();
  private since = 0;
  private skipped = 0;

  constructor(
    private readonly logger: Log,
    private readonly level: 'warn' | 'error' = 'warn',
  ) {}

  report(message: string): void {
    const isNewMinute = realNow() - this.since > LOGGING.repeatAfter;
    const tally = isNewMinute && this.skipped > 0 ? ` (${this.skipped} repeats were not logged.)` : '';
    if (isNewMinute) this.reset();
    if (this.seen.has(message) || this.seen.size >= LOGGING.maxDistinct) return void this.skipped++;
    this.seen.add(message);
    this.logger[this.level](message + tally);
  }

  reset(): void {
    this.seen.clear();
    this.since = realNow();
    this.skipped = 0;
  }
}
