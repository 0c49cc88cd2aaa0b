import { systemClock, type Timer } from '../util/clock.js';
import { realNow } from '../util/real-time.js';
import { CONNECTING } from '../util/tuning/connection.js';

const { stallCheck, notableStall, recentStall } = CONNECTING;

/** Detects a blocked event loop. The broker then closes the connection for missed heartbeats, and does not say why. */
export class StallWatch {
  private lastTick = realNow();
  private stall = { length: 0, endedAt: 0 };
  private timer: Timer = systemClock.setTimer(stallCheck, () => this.tick());

  /** Ends the watch, and returns how long a stall that has just ended lasted; 0 if there was none. */
  stop(): number {
    this.timer.cancel();
    this.measure();
    return realNow() - this.stall.endedAt < recentStall ? this.stall.length : 0;
  }

  private tick(): void {
    this.measure();
    this.timer = systemClock.setTimer(stallCheck, () => this.tick());
  }

  private measure(): void {
    const now = realNow();
    if (now - this.lastTick - stallCheck >= notableStall)
      this.stall = { length: now - this.lastTick - stallCheck, endedAt: now };
    this.lastTick = now;
  }
}
