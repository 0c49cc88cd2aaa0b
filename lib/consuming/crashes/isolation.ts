import type { Clock } from '../../util/clock.js';
import { CONSUMING, CRASHES } from '../../util/defaults.js';
import { Condition } from '../../util/waiting.js';

/** Lets one piece of work run while no other does, over all the queues of a connection. */
export class Isolation {
  /** Consumers start their jobs again when they are called. */
  readonly listeners = new Set<() => void>();
  private running = 0;
  /** Those that run alone or wait to. */
  private requests = 0;
  private lastTurn = Promise.resolve();
  private readonly state = new Condition();

  constructor(private readonly clock: Clock) {}

  /** No ordinary work may start while this is true. */
  get isWanted(): boolean {
    return this.requests > 0;
  }

  started(): void {
    this.running++;
  }

  ended(): void {
    this.running--;
    this.state.changed();
  }

  async untilUnwanted(): Promise<void> {
    while (this.isWanted) await this.state.until(() => !this.isWanted);
  }

  /** For work that has `started`. Resolves when that work is alone, to the function that ends its isolation. */
  async enter(): Promise<() => void> {
    const { clock, state, lastTurn } = this;
    let isOver = false;
    const turnEnds = async (): Promise<void> => {
      // A handler that hangs must not stop the application for ever.
      await state.until(() => isOver, CONSUMING.ackTimeout, clock);
      if (--this.requests > 0) return;
      state.changed();
      for (const listener of this.listeners) listener();
    };
    this.requests++;
    this.ended();
    const alone = lastTurn.then(() => state.until(() => this.running === 0, CRASHES.waitForOthers, clock));
    this.lastTurn = alone.then(turnEnds);
    await alone;
    this.started();
    return () => {
      isOver = true;
      state.changed();
    };
  }
}
