import { DEAD_LETTERS } from '../util/defaults.js';
import { settlesWithin } from '../util/waiting.js';

/** Has one client's scans of a queue run one after another: each would hide letters from the others, and mix their order. */
export class Turns {
  private readonly lastInLine = new Map<string, Promise<unknown>>();

  take<T>(queue: string, scan: () => Promise<T>): Promise<T> {
    const before = this.lastInLine.get(queue);
    // The wait is bounded, since the scan before may have a filter that awaits this one.
    const result = before ? settlesWithin(DEAD_LETTERS.turnWait, before).then(scan) : scan();
    const passed = Promise.allSettled([before, result]).then(() => {
      if (this.lastInLine.get(queue) === passed) this.lastInLine.delete(queue);
    });
    this.lastInLine.set(queue, passed);
    return result;
  }
}
