import type { Activity } from '../broker/port.js';
import { systemClock } from '../util/clock.js';
import { formatDuration } from '../util/duration.js';
import { IdleTimeoutError } from '../util/errors.js';
import { realNow } from '../util/real-time.js';
import { TEST_KIT } from '../util/tuning/test-kit.js';
import type { MemoryServer } from '../broker/memory/memory-server.js';

const nextTurn = (delay: number): Promise<void> => new Promise((resolve) => systemClock.defer(resolve, delay));

const identityOf = ({ subject, description }: Activity): unknown => subject ?? description;

function summary(activities: Activity[]): string {
  const counts = new Map<string, number>();
  for (const { description } of activities) counts.set(description, (counts.get(description) ?? 0) + 1);
  return Array.from(counts, ([description, count]) => (count > 1 ? `${description} (×${count})` : description)).join(
    '; ',
  );
}

/** Detects when a memory broker and its applications are idle, by polling their activities. */
export class QuietWatch {
  /** Each probe, with an optional `refresh` that checks for work from elsewhere, such as a database. */
  private readonly probes = new Map<() => Activity[], (() => void) | undefined>();

  constructor(private readonly server: MemoryServer) {}

  /** Returns a function that removes the probe, and says whether it was still registered. */
  add(probe: () => Activity[], refresh?: () => void): () => boolean {
    this.probes.set(probe, refresh);
    return () => this.probes.delete(probe);
  }

  idle(timeout: number): Promise<void> {
    return this.until('idle()', timeout, (activities) => activities.length === 0);
  }

  /**
   * Waits until nothing more will happen unless time advances. We cannot tell whether a running handler waits for its
   * deadline or for a database. A handler that has a deadline, or may be waiting for a call that has one, therefore
   * gets a short time to finish. `stalled` remembers those that did not.
   */
  beforeJump(timeout: number, stalled: Set<unknown>): Promise<void> {
    let last = { summary: '', since: 0 };
    return this.until('advance()', timeout, (activities, hadTraffic) => {
      const running = activities.filter(({ kind }) => kind !== 'waiting');
      if (running.length === 0) return true;
      if (running.some(({ kind }) => kind === 'recovering') || activities.every(({ kind }) => kind === 'running'))
        return false;
      if (hadTraffic || summary(running) !== last.summary) last = { summary: summary(running), since: realNow() };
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
    isQuiet: (activities: Activity[], hadTraffic: boolean) => boolean,
  ): Promise<void> {
    const deadline = realNow() + timeout;
    // Two checks in a row must be quiet, because work that promises start in one turn shows only in the next.
    for (let quietChecks = 0, turnsWithoutTraffic = 0, hasRefreshed = false; quietChecks < 2;) {
      await nextTurn(turnsWithoutTraffic > TEST_KIT.eagerTurns && quietChecks === 0 ? 1 : 0);
      turnsWithoutTraffic = this.hasTraffic ? 0 : turnsWithoutTraffic + 1;
      quietChecks =
        turnsWithoutTraffic > 0 && isQuiet(this.activities(), turnsWithoutTraffic === 1) ? quietChecks + 1 : 0;
      if (turnsWithoutTraffic === 0) hasRefreshed = false;
      if (quietChecks === 1 && !hasRefreshed) {
        hasRefreshed = true;
        for (const refresh of this.probes.values()) refresh?.();
      }
      if (quietChecks > 0 || realNow() < deadline) continue;
      const busy = summary(this.activities()) || 'messages keep flowing';
      throw new IdleTimeoutError(
        `${caller} gave up after ${formatDuration(timeout)}. Still busy: ${busy}. ` +
          'What waits for time needs advance(); what is merely slow needs a longer timeout.',
      );
    }
  }
}
