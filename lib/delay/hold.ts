import type { Clock, Timer } from '../util/clock.js';

/** Holds items until they are due, and releases them in that order. */
export class Hold<Item extends { dueAt: number }> {
  /** Soonest first; in order of arrival among equals. */
  private readonly items: Item[] = [];
  private timer?: Timer;

  constructor(
    private readonly clock: Clock,
    private readonly release: (item: Item) => void,
  ) {}

  get size(): number {
    return this.items.length;
  }

  /** One that is due goes at once, after any that were due before it. */
  add(item: Item): void {
    const index = this.items.findLastIndex(({ dueAt }) => dueAt <= item.dueAt) + 1;
    this.items.splice(index, 0, item);
    if (index === 0 || item.dueAt <= this.clock.now()) this.releaseDue();
  }

  takeAll(): Item[] {
    this.timer?.cancel();
    return this.items.splice(0);
  }

  private readonly releaseDue = (): void => {
    const now = this.clock.now();
    const waiting = this.items.findIndex(({ dueAt }) => dueAt > now);
    const due = this.items.splice(0, waiting < 0 ? Infinity : waiting);
    const [next] = this.items;
    this.timer?.cancel();
    this.timer = next && this.clock.setTimer(next.dueAt - now, this.releaseDue);
    for (const item of due) this.release(item);
  };
}
