import type { Cron } from 'croner';
import { refuse } from '../util/checks.js';
import { messageOf, printable, quote } from '../util/errors.js';

const SECOND = 1000;

function checkTimeZone(timeZone: string): void {
  try {
    new Intl.DateTimeFormat('en', { timeZone });
  } catch {
    refuse(`timeZone ${quote(timeZone)} is not known. Give an IANA name, such as 'Europe/Berlin'.`);
  }
}

/** The times that a cron expression names in a time zone, in milliseconds since 1970. */
export class Timetable {
  private readonly times: Cron;

  /** Throws a `ConfigurationError` for an expression or zone that is not valid. */
  constructor(
    private readonly library: typeof Cron,
    readonly cron: string,
    readonly timeZone: string,
  ) {
    checkTimeZone(timeZone);
    try {
      // Croner would take it for a date, and run once.
      if (cron.includes(':')) throw new Error('It has a colon');
      this.times = new library(cron, { timezone: timeZone, mode: '5-or-6-parts', sloppyRanges: true });
    } catch (error) {
      const reason = printable(messageOf(error)).replace(/^CronPattern: |\.$/g, '');
      refuse(`cron ${quote(cron)} is not valid. Give five fields, or six with the seconds first. ${reason}.`);
    }
    if (this.after(0) === Infinity)
      refuse(`cron ${quote(cron)} names a day that never comes. Check its day and month.`);
  }

  get description(): string {
    return printable(`${this.cron} (${this.timeZone})`);
  }

  /** The first tick that is later than `time`. */
  after(time: number): number {
    return this.times.nextRun(new Date(time))?.getTime() ?? Infinity;
  }

  has(time: number): boolean {
    return this.after(time - SECOND) === time;
  }

  /** The first ticks that are later than `from`, and no later than `to`. */
  between(from: number, to: number, most: number): number[] {
    const ticks: number[] = [];
    for (let tick = this.after(from); tick <= to && ticks.length < most; tick = this.after(tick)) ticks.push(tick);
    return ticks;
  }

  /** The last of those ticks. It bisects, since a year of downtime can hold millions. */
  lastBetween(from: number, to: number): number | undefined {
    let last = this.after(from);
    if (last > to) return undefined;
    for (let end = to; end - last >= SECOND;) {
      const middle = Math.floor((last + end) / 2);
      const next = this.after(middle);
      if (next <= to) last = next;
      else end = middle;
    }
    return last;
  }

  /** Another timetable, or nothing if that one is not valid. */
  changedTo(cron: string, timeZone: string): Timetable | undefined {
    try {
      return new Timetable(this.library, cron, timeZone);
    } catch {
      return undefined;
    }
  }
}

let library: typeof Cron | undefined;

/** Only an application that has a schedule loads the cron library. */
export async function loadCron(): Promise<typeof Cron> {
  return (library ??= (await import(/* webpackMode: "eager" */ 'croner')).Cron);
}
