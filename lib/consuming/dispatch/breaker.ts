import { describeError } from '../../message/describe.js';
import { formatDuration } from '../../util/duration.js';
import { quote } from '../../util/errors.js';
import type { Timer } from '../../util/clock.js';
import { CONSUMING } from '../../util/defaults.js';
import { RecentMap } from '../../util/recent-map.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import type { Gate } from '../scheduler.js';
import type { SubscriptionServices } from '../../receiving/subscription.js';

export interface BreakerRule {
  failures: number;
  coolDown: number;
}

/** What the breaker needs of a job. */
export interface Run {
  /** Counts the starts. */
  startNumber?: number;
  messages: readonly Pick<ReceivedMessage, 'identity' | 'attempt'>[];
}

/**
 * Stops a queue's handlers after a run of failures, and lets one through after each cool-down until one succeeds.
 * A failure may be the first sign of an outage, so it counts against its message only once a later run has succeeded.
 */
export class Breaker implements Gate<Run> {
  isOpen = false;
  private streak = 0;
  private starts = 0;
  private newestSuccess = 0;
  private newestFailure = 0;
  /** The start number of each message's last failure that did not count. */
  private readonly suspects = new RecentMap<string, number>(CONSUMING.remembered);
  /** The one message that has been blamed since the last success. If another fails too, it may be an outage. */
  private culprit?: string;
  private readonly judged = new WeakMap<Run, boolean>();
  private isStopped = false;
  private mayProbe = false;
  private probe?: Run;
  private timer?: Timer;

  constructor(
    private readonly services: Pick<SubscriptionServices, 'connector' | 'logger'>,
    private readonly queue: string,
    readonly rule: BreakerRule,
    private readonly wake: () => void,
  ) {}

  admits(): boolean {
    return !this.isOpen || this.mayProbe;
  }

  started(run: Run): void {
    run.startNumber = ++this.starts;
    if (this.isOpen) [this.probe, this.mayProbe] = [run, false];
  }

  /** Whether this retryable failure is the message's own, and uses up an attempt. */
  blames(run: Run, error: unknown): boolean {
    const isOwn = this.judged.get(run) ?? this.judge(run, error);
    this.judged.set(run, isOwn);
    return isOwn;
  }

  ended(run: Run, hasSucceeded: boolean): void {
    const isProbe = run === this.probe;
    if (isProbe) this.probe = undefined;
    if (!hasSucceeded) return isProbe ? this.coolDown() : undefined;
    this.newestSuccess = Math.max(this.newestSuccess, run.startNumber!);
    // One that began before a failure says nothing of it.
    if (this.isOpen && run.startNumber! < this.newestFailure) return;
    this.streak = 0;
    this.culprit = undefined;
    if (!this.isOpen) return;
    this.isOpen = this.mayProbe = false;
    this.probe = undefined;
    this.timer?.cancel();
    this.services.logger.log(`The breaker of ${quote(this.queue)} is closed again.`);
    this.services.connector.events.emit('breaker', this.queue, 'closed');
    this.wake();
  }

  close(): void {
    this.isStopped = true;
    this.timer?.cancel();
  }

  private judge(run: Run, error: unknown): boolean {
    const isProven = ({ attempt, identity }: Run['messages'][number]): boolean =>
      (this.culprit ?? identity) === identity &&
      (attempt > 1 || (this.suspects.get(identity) ?? Infinity) < this.newestSuccess);
    const proven = !this.isOpen && this.streak === 0 && run.messages.find(isProven);
    if (proven) {
      this.culprit = proven.identity;
      return true;
    }
    this.newestFailure = Math.max(this.newestFailure, run.startNumber!);
    for (const { identity } of run.messages)
      this.suspects.set(identity, this.suspects.get(identity) ?? run.startNumber!);
    if (!this.isOpen && ++this.streak >= this.rule.failures) this.open(error);
    return false;
  }

  private open(error: unknown): void {
    const { failures, coolDown } = this.rule;
    this.isOpen = true;
    this.coolDown();
    this.services.logger.warn(
      `The breaker of ${quote(this.queue)} is open after ${failures} failures in a row, and tries one message every ${formatDuration(coolDown)}. ${describeError(error)}`,
    );
    this.services.connector.events.emit('breaker', this.queue, 'open');
  }

  private coolDown(): void {
    if (this.isStopped) return;
    this.timer = this.services.connector.clock.setTimer(this.rule.coolDown, () => {
      this.mayProbe = true;
      this.wake();
    });
  }
}
