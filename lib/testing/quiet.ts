import type { Activity } from '../broker/port.js';
import { systemClock } from '../util/clock.js';
import { formatDuration } from '../util/duration.js';
import { TEST_KIT } from '../util/defaults.js';
import { IdleTimeoutError } from '../util/errors.js';
import { realNow } from '../util/real-time.js';
import type { MemoryServer } from '../broker/memory/memory-server.js';

const nextTurn = (patience: number): Promise<void> => new Promise((resolve) => systemClock.defer(resolve, patience));

const identityOf = ({ subject, description }: Activity): unknown => subject ?? description;

function summary(activities: Activity[]): string {
  const counts = new Map<string, number>();
  for (const { description } of activities) counts.set(description, (counts.get(description) ?? 0) + 1);
  return Array.from(counts, ([description, count]) => (count > 1 ? `${description} (×${count})` : description)).join(
    '; ',
  );
}

/** Tells when a memory broker and its applications have nothing under way, by asking them. */
export class QuietWatch {
  /** Each probe, with its `lookAround` for work that comes from elsewhere, such as a database. */
  private readonly probes = new Map<() => Activity[], (() => void) | undefined>();

  constructor(private readonly server: MemoryServer) {}

  /** The result ends the watch, and tells whether it was still on. */
  add(probe: () => Activity[], lookAround?: () => void): () => boolean {
    this.probes.set(probe, lookAround);
    return () => this.probes.delete(probe);
  }

  idle(timeout: number): Promise<void> {
    return this.until('idle()', timeout, (activities) => activities.length === 0);
  }

  /**
   * Until nothing more will happen unless time passes. Whether a handler waits for its deadline or for a database cannot
   * be counted, so one that has a deadline, or may be behind a call that has, gets a moment. `stalled` remembers those that used it up.
   */
  beforeJump(timeout: number, stalled: Set<unknown>): Promise<void> {
    let last = { summary: '', since: 0 };
    return this.until('advance()', timeout, (activities, isDisturbed) => {
      const running = activities.filter(({ kind }) => kind !== 'waiting');
      if (running.length === 0) return true;
      if (running.some(({ kind }) => kind === 'recovering') || activities.every(({ kind }) => kind === 'running'))
        return false;
      if (isDisturbed || summary(running) !== last.summary) last = { summary: summary(running), since: realNow() };
      if (
        realNow() - last.since <
        (running.every((activity) => stalled.has(identityOf(activity))) ? TEST_KIT.knownStall : TEST_KIT.stall)
      )
        return false;
      for (const activity of running) stalled.add(identityOf(activity));
      return true;
    });
  }

  private get hasTraffic(): boolean {
    return this.server.hasTraffic || this.server.clock.hasDeferred;
  }

  private activities(): Activity[] {
    return [...this.probes.keys()]
      .flatMap((probe) => probe())
      .filter(({ kind }) => kind !== 'recovering' || this.server.isRunning);
  }

  private async until(
    caller: string,
    timeout: number,
    isQuiet: (activities: Activity[], isDisturbed: boolean) => boolean,
  ): Promise<void> {
    const deadline = realNow() + timeout;
    // Two looks in a row, since what one turn's promises set off shows only in the next.
    for (let quietLooks = 0, calmTurns = 0, hasLookedAround = false; quietLooks < 2;) {
      await nextTurn(calmTurns > TEST_KIT.eagerTurns && quietLooks === 0 ? 1 : 0);
      calmTurns = this.hasTraffic ? 0 : calmTurns + 1;
      quietLooks = calmTurns > 0 && isQuiet(this.activities(), calmTurns === 1) ? quietLooks + 1 : 0;
      if (calmTurns === 0) hasLookedAround = false;
      if (quietLooks === 1 && !hasLookedAround) {
        hasLookedAround = true;
        for (const lookAround of this.probes.values()) lookAround?.();
      }
      if (quietLooks > 0 || realNow() < deadline) continue;
      const busy = summary(this.activities()) || 'messages keep flowing';
      throw new IdleTimeoutError(
        `${caller} gave up after ${formatDuration(timeout)}. Still busy: ${busy}. ` +
          'What waits for time needs advance(); what is merely slow needs a longer timeout.',
      );
    }
  }
}
