import type { Settlement, TransactionalJob, TransactionScope } from '../consuming/context.js';
import { ignore } from '../util/waiting.js';

/** One `@Inbox` handler's transaction. */
export class InboxScope implements TransactionScope {
  /** The state is `closing` from the end of the handler until the commit or rollback has finished. */
  state: 'open' | 'closing' | 'committed' | 'rolled-back' = 'open';
  /** Outbox writes and cancels, which the commit waits for even if the handler does not. */
  readonly writes: Promise<unknown>[] = [];
  /** Whether the handler has returned or thrown. A handler that is past its `timeout` may still be running. */
  hasEnded = false;
  onEnded?: () => void;
  interrupt?: (reason: Error) => void;
  /** The settlement that waits for the end of the transaction. */
  private held?: { needsCommit: boolean; settle: () => void };

  constructor(
    readonly transaction: object,
    private readonly job: TransactionalJob,
  ) {}

  /** Exception filters run before the handler's end is reported, but they are not part of the handler. */
  get isRunning(): boolean {
    return !this.hasEnded && !this.job.caught;
  }

  /** What is written now may still commit. */
  get isOpen(): boolean {
    return this.state === 'open' && this.isRunning;
  }

  /** The handler has called `retry`, `defer` or `reject`. */
  get mustRollBack(): boolean {
    return this.held?.needsCommit === false;
  }

  /**
   * The first settlement wins, except that the handler's ack is void once it has thrown. An exception filter's ack
   * needs no commit: it accepts the failure.
   */
  hold(kind: Settlement['kind'], settle: () => void): void {
    if (this.state !== 'open') return;
    const hasFailed = this.job.caught !== undefined;
    if (!this.held || (hasFailed && this.held.needsCommit))
      this.held = { needsCommit: kind === 'ack' && !hasFailed, settle };
  }

  /** Call it once the transaction has ended. */
  settleHeld(): void {
    if (this.held && (!this.held.needsCommit || this.state === 'committed')) this.held.settle();
  }

  /**
   * Makes the commit wait for `write`. Returns a new promise, so that a failure which the handler does not await is
   * still an unhandled rejection.
   */
  async track<T>(write: Promise<T>): Promise<T> {
    this.writes.push(write.catch(ignore));
    return write;
  }

  ended(): void {
    this.hasEnded = true;
    this.onEnded?.();
  }
}
