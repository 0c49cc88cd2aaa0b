import type { ReceivedMessage } from '../../receiving/received-message.js';
import type { Clock, Timer } from '../../util/clock.js';
import { DEFAULTS } from '../../util/defaults.js';
import { RecentMap } from '../../util/recent-map.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import type { Gate } from './dispatcher.js';

export interface BreakerRule {
  failures: number;
  coolDown: number;
  /** Whether failures of one key count once, so that no single key opens the breaker. */
  countsKeys: boolean;
}

/** What the breaker needs of a job. */
export interface Run {
  readonly key?: string;
  readonly messages: readonly Pick<ReceivedMessage, 'identity' | 'attempt'>[];
}

export interface BreakerHost {
  readonly clock: Clock;
  /** See `Dispatcher.promote`. */
  promote(matches: (run: Run) => boolean, from: 'oldest' | 'newest'): boolean;
  wake(): void;
  /** Whether more than one job is running or ready to. */
  hasOtherWork(): boolean;
  opened(error: unknown): void;
  /** A probe has failed, so better candidates may lie further back in the queue. */
  stayedOpen(): void;
  closed(): void;
}

/** When a run started and ended, on a counter that each start and end advances. */
interface Span {
  start: number;
  end: number;
}

interface Failure extends Span {
  /** The next success, if that has shown that the provider was up, and so that the message is bad. */
  proof?: Span;
}

/** The failures since the last success. */
class Streak {
  length = 0;
  newestStart = 0;
  /** Whether one of them was a message's first failure. */
  hasNewFailure = false;
  readonly keys = new Set<unknown>();
  readonly failures = new Set<Failure>();
}

/**
 * Stops a queue's handlers during an outage, and tells an outage from bad messages.
 *
 * After a run of failures it first checks with a message that has not failed yet. If that succeeds, the failed messages
 * were bad. If not, it opens, and tries one message after each cool-down until one succeeds.
 *
 * Any failure may be the start of an outage, so it does not use up an attempt straight away. A message's failures
 * count once one of them has proved to be its own.
 */
export class Breaker implements Gate<Run> {
  private state: 'closed' | 'checking' | 'open' | 'stopped' = 'closed';
  private counter = 0;
  private readonly starts = new WeakMap<Run, number>();
  private readonly verdicts = new WeakMap<Run, boolean>();
  /** Each message's latest failure, by its identity. */
  private readonly failures = new RecentMap<string, Failure>(CONSUMING.messageCacheSize);
  private streak = new Streak();
  private newestSuccess: Span = { start: 0, end: 0 };
  /** The only message that has failed since the last success. */
  private loneFailure?: string;
  private lastError: unknown;
  private probe?: Run | 'next';
  private probeCount = 0;
  private timer?: Timer;

  constructor(
    private readonly rule: BreakerRule,
    private readonly host: BreakerHost,
  ) {}

  get isOpen(): boolean {
    return this.state === 'open';
  }

  admits(): boolean {
    return this.state === 'closed' || this.probe === 'next';
  }

  started(run: Run): void {
    this.starts.set(run, ++this.counter);
    if (this.probe === 'next') this.probe = run;
  }

  /** For a run that had to wait after it was admitted. */
  stillAdmits(run: Run): boolean {
    return this.state === 'closed' || this.probe === run;
  }

  hasFailed({ attempt, identity }: Run['messages'][number]): boolean {
    return attempt > 1 || this.failures.has(identity);
  }

  /** Call it for a retryable failure. Returns whether that uses up one of the message's attempts. */
  countsAsAttempt(run: Run, error: unknown): boolean {
    const counts = this.verdicts.get(run) ?? this.judge(run, error);
    this.verdicts.set(run, counts);
    return counts;
  }

  /** How long a message waits after a failure that did not count. `usual` is the delay of its next retry. */
  delayAfterFailure(usual: number = DEFAULTS.retry.delay): number {
    const { failures, coolDown } = this.rule;
    // An open breaker already holds the message back, so it needs no delay of its own.
    if (this.state !== 'closed') return 0;
    // With too few keys to open it, each key makes one call in a cool-down.
    return this.streak.length >= failures ? coolDown : Math.min(usual, coolDown);
  }

  ended(run: Run, hasSucceeded: boolean): void {
    if (hasSucceeded) this.succeeded({ start: this.starts.get(run) ?? 0, end: ++this.counter }, run);
    if (run !== this.probe) return;
    this.probe = undefined;
    if (this.state === 'checking') return this.open();
    if (this.state !== 'open') return;
    this.coolDown();
    this.host.stayedOpen();
  }

  close(): void {
    this.state = 'stopped';
    this.timer?.cancel();
  }

  private judge(run: Run, error: unknown): boolean {
    const { streak, rule } = this;
    const start = this.starts.get(run) ?? 0;
    // A run that began before the proof may still have met the end of an outage.
    if (!this.isOpen && this.isKnownBad(run, start)) return true;
    const isAlone = this.state === 'closed' && streak.length === 0 && !this.host.hasOtherWork();
    if (isAlone && run.messages.some(this.isLoneFailure)) return true;

    const failure = { start, end: ++this.counter };
    for (const { identity } of run.messages) {
      const earlier = this.failures.get(identity);
      if (earlier) streak.failures.delete(earlier);
      else streak.hasNewFailure = true;
      if (!earlier?.proof) this.failures.set(identity, failure);
    }
    streak.newestStart = Math.max(streak.newestStart, failure.start);
    if (!this.isOpen || !streak.hasNewFailure) streak.failures.add(failure);
    if (this.isOpen) return false;

    streak.length++;
    streak.keys.add(rule.countsKeys ? (run.key ?? failure) : failure);
    this.lastError = error;
    if (this.state === 'closed' && streak.keys.size >= Math.max(rule.failures, rule.countsKeys ? 2 : 1)) this.check();
    return false;
  }

  private isKnownBad({ messages }: Run, by = Infinity): boolean {
    return messages.some(({ identity }) => (this.failures.get(identity)?.proof?.start ?? Infinity) < by);
  }

  /** A message that keeps failing while no other does is bad, even if no further message comes to prove it. */
  private readonly isLoneFailure = ({ identity, attempt }: Run['messages'][number]): boolean => {
    const failure = this.failures.get(identity);
    const wasOvertaken = failure !== undefined && follows(this.newestSuccess, failure);
    if ((this.loneFailure ?? identity) !== identity || (attempt === 1 && !wasOvertaken)) return false;
    this.loneFailure = identity;
    return true;
  };

  private succeeded(success: Span, run: Run): void {
    if (success.start > this.newestSuccess.start) this.newestSuccess = success;
    const { state, streak } = this;
    // A run that began before a failure says nothing about that failure.
    if (state === 'stopped' || (state !== 'closed' && success.start < streak.newestStart)) return;
    this.loneFailure = undefined;
    if (streak.length === 0) return;
    // A success at the end of an outage does not show that the failed messages were bad. But if only earlier failures
    // recurred and every new message succeeded, there was no outage.
    if (state !== 'open' || (!streak.hasNewFailure && this.isUntried(run)))
      for (const failure of streak.failures) failure.proof = follows(success, failure) ? success : undefined;
    this.streak = new Streak();
    this.state = 'closed';
    this.probe = this.lastError = undefined;
    this.timer?.cancel();
    if (state === 'open') this.host.closed();
    this.host.wake();
  }

  private readonly isUntried = ({ messages }: Run): boolean => !messages.some((message) => this.hasFailed(message));

  private check(): void {
    this.state = 'checking';
    if (this.host.promote(this.isUntried, 'newest')) this.probe = 'next';
    else this.open();
  }

  private open(): void {
    this.state = 'open';
    this.probeCount = 0;
    this.coolDown();
    this.host.opened(this.lastError);
  }

  private coolDown(): void {
    this.timer = this.host.clock.setTimer(this.rule.coolDown, () => {
      // A burst of bad messages lies at one end of the backlog, and most often at the front.
      const from = ++this.probeCount % 4 === 0 ? 'oldest' : 'newest';
      if (!this.host.promote(this.isUntried, from)) this.host.promote((run) => !this.isKnownBad(run), 'oldest');
      this.probe = 'next';
      this.host.wake();
    });
  }
}

const follows = (later: Span, earlier: Span): boolean => later.start > earlier.start && later.end > earlier.end;
