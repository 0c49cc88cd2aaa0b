// Judges the schedule that every consumer of a chaos run has.
export const SCHEDULE = { queue: 'ticks', cron: '* * * * * *', missed: 'all' };

const SECOND = 1000;
/** How far apart a process and the broker may be in noticing that their connection is lost. */
const TIME_TO_NOTICE = 10_000;
/** A run ends with calm load, in which the schedule must have caught up this far. */
const LONGEST_SILENCE = 60_000;
const EXAMPLES = 10;

export class TickLedger {
  #starts = [];
  #handled = [];
  #disconnects = [];
  #kills = [];

  add(by, event, entry) {
    if (event === 'tick started') this.#starts.push({ ...entry, by });
    if (event === 'tick handled') this.#handled.push({ ...entry, by });
    if (event === 'killed' && by?.startsWith('consumer')) this.#kills.push(entry);
    if (event === 'disconnect') this.#disconnects.push({ ...entry, by });
  }

  get count() {
    return new Set(this.#handled.map(({ tick }) => tick)).size;
  }

  violations(now) {
    if (this.#starts.length === 0) return [];
    const checks = {
      'tick missed': this.#missed(now),
      'tick doubled': this.#doubled(),
      'tick run early': this.#starts.filter(({ at, tick }) => at < tick),
      'ticks overlapped': this.#overlapping(),
    };
    return Object.entries(checks)
      .filter(([, broken]) => broken.length > 0)
      .map(([what, broken]) => ({ what, count: broken.length, examples: broken.slice(0, EXAMPLES) }));
  }

  #missed(now) {
    const handled = new Set(this.#handled.map(({ tick }) => tick));
    const first = Math.min(...this.#starts.map(({ tick }) => tick));
    const last = Math.max(now - LONGEST_SILENCE, ...handled);
    const owed = Array.from({ length: (last - first) / SECOND + 1 }, (_, index) => first + index * SECOND);
    return owed.filter((tick) => !handled.has(tick));
  }

  /** A redelivery is the same message. A tick is also sent again if its holder is killed or cut off during its transaction. */
  #doubled() {
    const firstStarts = new Map();
    const cuts = [...this.#disconnects, ...this.#kills];
    return this.#starts
      .toSorted((a, b) => a.at - b.at)
      .filter(({ tick, at, isRepeat }) => {
        const first = firstStarts.get(tick);
        if (first === undefined) return !firstStarts.set(tick, at);
        return !isRepeat && !cuts.some((cut) => cut.at >= tick && cut.at <= at);
      });
  }

  /** A handler runs on when the broker has taken its message back. */
  #overlapping() {
    const repeated = new Set(this.#starts.filter(({ isRepeat }) => isRepeat).map(({ tick }) => tick));
    const isCutOff = ({ by, at, tick }) =>
      repeated.has(tick) || this.#disconnects.some((cut) => cut.by === by && Math.abs(cut.at - at) < TIME_TO_NOTICE);
    const runs = this.#handled.toSorted((a, b) => a.since - b.since);
    return runs.filter((run, index) => run.since < runs[index - 1]?.at && !isCutOff(run) && !isCutOff(runs[index - 1]));
  }
}
