import { clearTimeout, setImmediate, setTimeout } from './real-time.js';

export const LONGEST_NODE_TIMER = 2 ** 31 - 1;

export interface Timer {
  cancel(): void;
}

/** Time as the broker sees it. The memory broker's clock can jump. */
export interface Clock {
  /** Milliseconds since 1970. */
  now(): number;
  /** The time at which `delay` milliseconds will surely have passed, for a timer to wait for. */
  after(delay: number): number;
  /** Calls `fire` once, after `delay` milliseconds. */
  setTimer(delay: number, fire: () => void): Timer;
  /** Runs `task` after the current turn of the event loop; it may wait up to `maxDelay` milliseconds more. */
  defer(task: () => void, maxDelay?: number): void;
}

/** After it fires or is cancelled, it drops its callback, which could keep a closed connection in memory. */
class SystemTimer implements Timer {
  private handle?: NodeJS.Timeout;

  constructor(
    private remaining: number,
    private fire?: () => void,
  ) {
    this.arm();
  }

  cancel(): void {
    clearTimeout(this.handle);
    this.handle = this.fire = undefined;
  }

  private arm(): void {
    const delay = Math.min(this.remaining, LONGEST_NODE_TIMER);
    this.remaining -= delay;
    this.handle = setTimeout(SystemTimer.elapsed, delay, this);
  }

  private static elapsed(timer: SystemTimer): void {
    if (timer.remaining > 0) return timer.arm();
    const { fire } = timer;
    timer.handle = timer.fire = undefined;
    fire?.();
  }
}

/** Real time. Backoff and shutdown deadlines use it on every broker, since they wait for the outside world. */
export const systemClock: Clock = {
  now: () => Date.now(),
  // The call may have come at the very end of this millisecond.
  after: (delay) => Date.now() + delay + 1,
  setTimer: (delay, fire) => new SystemTimer(delay, fire),
  defer(task, maxDelay) {
    if (maxDelay) setTimeout(task, maxDelay);
    else setImmediate(task);
  },
};
