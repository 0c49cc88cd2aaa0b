import type { Timer } from '../../util/clock.js';
import { Fifo } from '../../util/fifo.js';
import type { QueueHost, Target } from './queue.js';
import type { QueuedMessage } from './queued-message.js';

const IN_FLIGHT = 32;
const RETRY_INTERVAL = 180_000;

interface Attempt {
  readonly letter: QueuedMessage;
  /** The queues that have taken it already. */
  readonly reached: Set<string>;
}

/** At-least-once dead-lettering: a quorum queue keeps each dead letter until every target has taken it. */
export class DeadLetterForwarder {
  bytes = 0;
  private waiting = new Fifo<QueuedMessage>();
  private stuck: Attempt[] = [];
  private stuckSince = 0;
  private retryTimer: Timer | undefined;
  /** Whether the source queue accepted the first dead letter that was routed back to it. */
  private sourceTakes: boolean | undefined;

  constructor(
    private readonly host: QueueHost,
    private readonly source: Target,
    private readonly bytesOf: (letter: QueuedMessage) => number,
    private readonly forwarded: () => void,
  ) {}

  get length(): number {
    return this.waiting.length + this.stuck.length;
  }

  add(letter: QueuedMessage): void {
    this.waiting.push(letter);
    this.bytes += this.bytesOf(letter);
    this.host.afterwards(() => this.forward());
  }

  purge(): number {
    const count = this.length;
    this.suspend();
    this.waiting = new Fifo();
    this.stuck = [];
    this.bytes = 0;
    return count;
  }

  suspend(): void {
    this.retryTimer?.cancel();
    this.retryTimer = undefined;
    this.host.routeWatchers.delete(this.scheduleRetry);
  }

  resume(): void {
    this.host.afterwards(() => this.retry());
  }

  /**
   * RabbitMQ retries at a fixed interval. Only the first retry after a change can succeed, so the others are skipped.
   */
  private readonly scheduleRetry = (): void => {
    const untilBeat = RETRY_INTERVAL - ((this.host.clock.now() - this.stuckSince) % RETRY_INTERVAL);
    this.retryTimer ??= this.host.setTimer(untilBeat, () => this.retry());
  };

  private retry(): void {
    this.suspend();
    this.stuck = this.stuck.filter((attempt) => !this.deliver(attempt));
    this.forward();
  }

  private forward(): void {
    // Messages that are dead-lettered during this loop wait for the next call, because they may be these same messages
    // in a cycle.
    for (let left = this.waiting.length; left > 0 && this.host.isRunning && this.stuck.length < IN_FLIGHT; left--) {
      // It counts against the length limit while it is on its way, even to this same queue.
      const attempt = { letter: this.waiting.first!, reached: new Set<string>() };
      const isDelivered = this.deliver(attempt);
      this.waiting.shift();
      if (!isDelivered && this.stuck.push(attempt) === 1) this.stuckSince = this.host.clock.now();
    }
    if (this.stuck.length > 0) this.host.routeWatchers.add(this.scheduleRetry);
    this.forwarded();
  }

  /** True if the target confirms it. */
  private send(letter: QueuedMessage, target: Target): boolean {
    if (target !== this.source || this.host.traits.quorum.hearsItself) return target.publish(letter, this);
    if (this.sourceTakes) target.publish(letter, undefined);
    else this.sourceTakes ??= target.publish(letter, this);
    return false;
  }

  private deliver({ letter, reached }: Attempt): boolean {
    let refused = false;
    for (const target of this.host.routeDeadLetter(letter)) {
      if (reached.has(target.name) || this.send(letter, target)) reached.add(target.name);
      else refused = true;
    }
    if (refused || reached.size === 0) return false;
    this.bytes -= this.bytesOf(letter);
    return true;
  }
}
