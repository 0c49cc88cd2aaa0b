import { detached } from '../../util/async-context.js';
import { LONGEST_NODE_TIMER, type Clock, type Timer } from '../../util/clock.js';
import { clearTimeout, realNow, setImmediate, setTimeout } from '../../util/real-time.js';
import { Heap } from './heap.js';

class MemoryTimer implements Timer {
  heapIndex = -1;

  constructor(
    private readonly timers: Heap<MemoryTimer>,
    readonly deadline: number,
    readonly sequence: number,
    readonly fire: () => void,
  ) {}

  cancel(): void {
    this.timers.remove(this);
  }
}

/** Real time plus jumps, in whole milliseconds. One real timer serves all of its timers. */
export class MemoryClock implements Clock {
  private readonly timers = new Heap<MemoryTimer>((a, b) => a.deadline - b.deadline || a.sequence - b.sequence);
  private timersSet = 0;
  private jumped = 0;
  private deferred = 0;
  private keepsAlive = false;
  private alarm: NodeJS.Timeout | undefined;
  private alarmDeadline = Infinity;

  /** True while a `defer` task has not run. */
  get hasDeferred(): boolean {
    return this.deferred > 0;
  }

  now(): number {
    return Math.floor(realNow()) + this.jumped;
  }

  /** Its timers wait out their last millisecond, unless it jumps. */
  after(delay: number): number {
    return this.now() + delay;
  }

  setTimer(delay: number, fire: () => void): Timer {
    const deadline = this.now() + (delay > 0 ? Math.ceil(delay) : 0);
    const timer = new MemoryTimer(this.timers, deadline, this.timersSet++, fire);
    this.timers.add(timer);
    // If the real timer fires too early, it only sets the next one. Cancelling a timer therefore does not need to reset
    // it.
    if (deadline < this.alarmDeadline) this.setAlarm();
    return timer;
  }

  defer(task: () => void, _maxDelay?: number): void {
    this.deferred++;
    setImmediate(() => {
      this.deferred--;
      task();
    });
  }

  /** The time of the earliest live timer. */
  nextDeadline(): number | undefined {
    return this.timers.first?.deadline;
  }

  /** Moves the clock forward and fires, in order, the timers that are then due. */
  jump(milliseconds: number): void {
    if (!Number.isFinite(milliseconds)) throw new RangeError(`The clock cannot jump by ${milliseconds} milliseconds.`);
    this.jumped += Math.max(0, Math.ceil(milliseconds));
    this.fireUpTo(this.now());
  }

  /** Whether the process must stay alive, as an open socket would make it. */
  keepAlive(wanted: boolean): void {
    this.keepsAlive = wanted;
    this.setAlarm();
  }

  private fireUpTo(time: number): void {
    // A timer that one of these sets waits for the next round, or a chain of zero delays would never end.
    const limit = this.timersSet;
    try {
      for (let due = this.timers.first; due && due.deadline <= time && due.sequence < limit; due = this.timers.first) {
        due.cancel();
        detached(due.fire);
      }
    } finally {
      this.setAlarm();
    }
  }

  private setAlarm(): void {
    clearTimeout(this.alarm);
    this.alarm = undefined;
    this.alarmDeadline = this.nextDeadline() ?? Infinity;
    if (this.alarmDeadline === Infinity && !this.keepsAlive) return;
    // A timer may have been set late in its millisecond, so the whole of the deadline's millisecond must pass.
    const wait = Math.min(Math.max(1, this.alarmDeadline + 1 - this.now()), LONGEST_NODE_TIMER);
    this.alarm = setTimeout(() => this.fireUpTo(this.now() - 1), wait);
    if (!this.keepsAlive) this.alarm.unref();
  }
}
