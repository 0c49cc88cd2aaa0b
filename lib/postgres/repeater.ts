import { detached } from '../util/async-context.js';
import { systemClock, type Timer } from '../util/clock.js';
import { realNow } from '../util/real-time.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { backoff } from '../util/waiting.js';

/** Runs a step again and again, never two at once, and outside any caller's transaction or trace. */
export class Repeater {
  /** What the last step threw, if it did. */
  failure?: { error: unknown };
  private nextAt = Infinity;
  private timer?: Timer;
  private running?: Promise<void>;
  private failures = 0;
  private isStarted = false;

  /** `step` resolves to the pause before the next one. After `Infinity`, only `runWithin` starts another. */
  constructor(
    private readonly step: () => Promise<number>,
    private readonly failed: (error: unknown) => void,
  ) {}

  start(): void {
    this.isStarted = true;
    this.nextAt = realNow();
    this.schedule();
  }

  /** Brings the next step forward, unless the last one failed. */
  runWithin(milliseconds: number): void {
    const at = realNow() + milliseconds;
    if (at >= this.nextAt || this.failure) return;
    this.nextAt = at;
    this.schedule();
  }

  async stop(): Promise<void> {
    this.isStarted = false;
    this.timer?.cancel();
    await this.running;
  }

  private schedule(): void {
    if (!this.isStarted || this.running || this.nextAt === Infinity) return;
    this.timer?.cancel();
    const pause = Math.max(0, Math.round(this.nextAt - realNow()));
    this.timer = detached(() => systemClock.setTimer(pause, () => void (this.running = this.run())));
  }

  private async run(): Promise<void> {
    this.nextAt = Infinity;
    try {
      const pause = await this.step();
      this.failure = undefined;
      this.failures = 0;
      this.nextAt = Math.min(this.nextAt, realNow() + pause);
    } catch (error) {
      this.failure = { error };
      this.nextAt = realNow() + backoff(++this.failures, OUTBOX.poll);
      if (this.isStarted) this.failed(error);
    }
    this.running = undefined;
    this.schedule();
  }
}
