import { detached } from './async-context.js';
import { systemClock, type Clock, type Timer } from './clock.js';
import { DEADLINES } from './defaults.js';
import { realNow, setTimeout } from './real-time.js';

/** A link in a ring. Once spent it lets go of its callback, which may hold a whole dead connection. */
class Deadline implements Timer {
  previous: Deadline = this;
  next: Deadline = this;
  private timer?: Timer;

  constructor(
    private readonly dueAt: number,
    private fire?: () => void,
  ) {}

  cancel(): void {
    this.unlink();
    this.timer?.cancel();
    this.fire = undefined;
  }

  linkBefore(other: Deadline): void {
    this.previous = other.previous;
    this.next = other;
    other.previous = other.previous.next = this;
  }

  arm(now: number): void {
    this.unlink();
    this.timer = systemClock.setTimer(Math.max(1, Math.ceil(this.dueAt - now)), this.fire!);
    this.fire = undefined;
  }

  private unlink(): void {
    this.previous.next = this.next;
    this.next.previous = this.previous;
    this.previous = this.next = this;
  }
}

/**
 * Real time, for a broker. Each publish, call and request has a deadline that it nearly always beats by far, and a Node
 * timer for each would cost a tenth of the work. So a long timer gets one only if it is still wanted a moment later.
 * Until then it keeps no process alive, which the connection does.
 */
export function deadlineClock(): Clock {
  const unarmed = new Deadline(0);
  let isWaiting = false;
  const armAll = (): void => {
    isWaiting = false;
    for (const now = realNow(); unarmed.next !== unarmed;) unarmed.next.arm(now);
  };
  const wait = (): void => {
    isWaiting = true;
    setTimeout(armAll, DEADLINES.armAfter).unref();
  };
  const setTimer = (delay: number, fire: () => void): Timer => {
    if (delay < DEADLINES.minDelay) return systemClock.setTimer(delay, fire);
    if (!isWaiting) detached(wait);
    const deadline = new Deadline(realNow() + delay, fire);
    deadline.linkBefore(unarmed);
    return deadline;
  };
  return { ...systemClock, setTimer };
}
