import { isRecord } from '../util/checks.js';
import { SCHEDULES } from '../util/tuning/delays.js';
import type { Timetable } from './timetable.js';

export type Missed = 'latest' | 'all' | 'skip';

export interface ScheduleRule {
  timetable: Timetable;
  missed: Missed;
}

/** What a schedule keeps in its lock. */
export interface ScheduleState {
  cron: string;
  timeZone: string;
  /** Every tick up to this time has been sent, or left out on purpose. */
  through: number;
  /** Ticks whose transaction is not yet known to have succeeded. The next holder sends them again. */
  unconfirmed?: number[];
}

export interface DueTicks {
  ticks: number[];
  /** To commit with them. */
  state: ScheduleState;
  /** After downtime, the time of the first tick that is left out. */
  leftOutFrom?: number;
}

export const isScheduleState = (value: unknown): value is ScheduleState =>
  isRecord(value) &&
  typeof value.cron === 'string' &&
  typeof value.timeZone === 'string' &&
  Number.isSafeInteger(value.through) &&
  (value.unconfirmed === undefined ||
    (Array.isArray(value.unconfirmed) && value.unconfirmed.every(Number.isSafeInteger)));

/** A takeover, a deploy or a broker restart only makes ticks late. It is downtime once the oldest has waited longer. */
const isDowntime = (oldest: number, now: number): boolean => now - oldest > SCHEDULES.downtime;

/** The old expression holds until the new one takes over. After downtime only a tick that both name is due, and never a burst. */
function ticksBeforeChange({ timetable, missed }: ScheduleRule, earlier: ScheduleState, now: number): number[] {
  const { through } = earlier;
  const old = timetable.changedTo(earlier.cron, earlier.timeZone);
  if (!old) return [];
  if (!isDowntime(old.after(through), now)) return old.between(through, now, Infinity);
  if (missed === 'skip') return [];
  const latest = [old, timetable].flatMap((each) => each.lastBetween(through, now) ?? []);
  return latest.filter((tick) => old.has(tick) && timetable.has(tick)).slice(0, 1);
}

/** What the holder of a schedule's lock must do now, if anything. */
export function dueTicks(rule: ScheduleRule, earlier: ScheduleState | undefined, now: number): DueTicks | undefined {
  const { timetable, missed } = rule;
  const { cron, timeZone } = timetable;
  const upTo = (through: number, ticks: number[]): DueTicks => ({ ticks, state: { cron, timeZone, through } });
  if (!earlier) return upTo(now, []);
  const { through } = earlier;
  // This instance's clock may be behind the last holder's.
  if (earlier.cron !== cron || earlier.timeZone !== timeZone)
    return upTo(Math.max(now, through), ticksBeforeChange(rule, earlier, now));

  const oldest = timetable.after(through);
  if (oldest > now) return undefined;
  if (missed === 'all' || !isDowntime(oldest, now)) {
    const ticks = timetable.between(through, now, SCHEDULES.ticksPerTransaction);
    return upTo(ticks.at(-1) ?? oldest, ticks);
  }
  const latest = timetable.lastBetween(through, now) ?? oldest;
  if (missed === 'skip') return { ...upTo(latest, []), leftOutFrom: oldest };
  return { ...upTo(latest, [latest]), leftOutFrom: latest === oldest ? undefined : oldest };
}
