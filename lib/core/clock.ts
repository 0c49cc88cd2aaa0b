import { clearTimeout, setImmediate, setTimeout } from './real-time.js';

const LONGEST_NODE_TIMER = 2 ** 31 - 1;

export interface Timer {
  cancel(): void;
}

/** Time as the broker sees it. The memory broker's clock can jump. */
export interface Clock {
  /** Milliseconds since 1970. */
  now(): number;
  /** Calls `fire` once, after `delay` milliseconds. */
  setTimer(delay: number, fire: () => void): Timer;
  /** Runs `task` after the current turn of the event loop; it may wait up to `patience` milliseconds more. */
  defer(task: () => void, patience?: number): void;
}

class SystemTimer implements Timer {
  private handle!: NodeJS.Timeout;

  constructor(delay: number, fire: () => void) {
    this.arm(delay, fire);
  }

  cancel(): void {
    clearTimeout(this.handle);
  }

  private arm(delay: number, fire: () => void): void {
    this.handle =
      delay > LONGEST_NODE_TIMER
        ? setTimeout(() => this.arm(delay - LONGEST_NODE_TIMER, fire), LONGEST_NODE_TIMER)
        : setTimeout(fire, delay);
  }
}

/** Real time. Backoff and shutdown deadlines use it on every broker, since they wait for the outside world. */
export const systemClock: Clock = {
  now: () => Date.now(),
  setTimer: (delay, fire) => new SystemTimer(delay, fire),
  defer(task, patience) {
    if (patience) setTimeout(task, patience);
    else setImmediate(task);
  },
};
