import { PER_KEY } from '../../util/tuning/dispatch.js';

/** Starts that all count as having happened at the time of the latest. */
export interface StartGroup {
  time: number;
  count: number;
}

/** One key's starts within its rate limit's window. It stays small however many there are, and errs only on the safe side. */
export class StartLog {
  /** Jobs that have started and not yet entered their method. */
  pending = 0;
  private count: number;
  private lastGroupSince = -Infinity;

  constructor(
    public per: number,
    readonly groups: StartGroup[] = [],
  ) {
    this.count = groups.reduce((sum, { count }) => sum + count, 0);
  }

  isEmpty(now: number): boolean {
    this.expire(now);
    return this.count + this.pending === 0;
  }

  /** How long it takes, at least, until there is room for another start. */
  delay(max: number, now: number): number {
    this.expire(now);
    return this.count + this.pending < max ? 0 : (this.groups[0]?.time ?? now) + this.per + 1 - now;
  }

  add(now: number): void {
    const { groups } = this;
    const last = groups.at(-1);
    const isClose = groups.length >= PER_KEY.exactStarts && now - this.lastGroupSince < this.per / PER_KEY.exactStarts;
    this.count++;
    if (last && (isClose || now <= last.time)) {
      last.time = Math.max(last.time, now);
      last.count++;
      return;
    }
    groups.push({ time: now, count: 1 });
    this.lastGroupSince = now;
  }

  /** The comparison is strict, because a start may have happened at the very end of its millisecond. */
  private expire(now: number): void {
    for (let first; (first = this.groups[0]) && first.time + this.per < now; this.groups.shift())
      this.count -= first.count;
  }
}
