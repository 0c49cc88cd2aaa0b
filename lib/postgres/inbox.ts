import { AsyncLocalStorage } from 'node:async_hooks';
import type { RabbitContext, TransactionalJob } from '../consuming/context.js';
import type { InboxOptions } from '../runtime/database.js';
import { type Clock } from '../util/clock.js';
import { messageOf, NonRetryableError } from '../util/errors.js';
import type { ThrottledLog } from '../util/logger.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { backoff, ignore, sleep } from '../util/waiting.js';
import { TransactionAbandoned, describeFailure, withCheckedCommit, type Begin, type Driver } from './driver.js';
import type { InboxQueues } from './inbox-queues.js';
import type { InboxRecords } from './inbox-records.js';
import { InboxScope } from './inbox-scope.js';
import { sql, storable } from './sql.js';
import type { Tables } from './tables.js';

interface InboxHost {
  clock: Clock;
  warnings: ThrottledLog;
  records: InboxRecords;
  queuesOf(source: string): InboxQueues;
  countDuplicate(queue: string): void;
}

export interface InboxSettings {
  retention: number;
  poolSize(): number;
  /** The application's own way to open a transaction. */
  begin?: Begin<unknown>;
}

interface Failure {
  error: unknown;
}

/** Thrown to roll back for a handler that has called `retry`, `defer` or `reject`. */
const ROLL_BACK = new Error('The handler did not accept the message.');

function idOf({ id }: InboxOptions, payload: unknown, context: RabbitContext): string {
  let given: unknown;
  try {
    given = id ? id(payload, context) : context.properties.messageId;
  } catch (cause) {
    throw new NonRetryableError(`The id function of @Inbox failed: ${messageOf(cause)}`, { cause });
  }
  const text = typeof given === 'string' || typeof given === 'bigint' || Number.isFinite(given) ? String(given) : '';
  if (text !== '' && Buffer.byteLength(storable(text)) <= OUTBOX.maxInboxIdBytes) return text;
  throw new NonRetryableError(
    id
      ? `The id function of @Inbox must give a number, or a string of 1 to ${OUTBOX.maxInboxIdBytes} bytes.`
      : '@Inbox cannot tell this message from its copies: it has no messageId. Send one, or use @Inbox({ id }).',
  );
}

/** Runs handlers in transactions that also record their messages. */
export class Inbox {
  /**
   * Used only to reject a call, never to choose its transaction. Async context also follows timers and task queues, so
   * it may belong to another handler.
   */
  private readonly caller = new AsyncLocalStorage<InboxScope>();
  private readonly byTransaction = new Map<object, InboxScope>();
  private readonly waiting = new Set<() => void>();
  private readonly begin?: Begin<unknown>;
  private running = 0;

  constructor(
    private readonly driver: Driver<unknown>,
    private readonly tables: Tables,
    private readonly settings: InboxSettings,
  ) {
    this.begin = settings.begin && withCheckedCommit(driver.library.query, settings.begin);
  }

  /** Whether the async context is that of a handler which still runs. */
  get isInHandler(): boolean {
    return this.caller.getStore()?.isRunning ?? false;
  }

  /** `undefined` unless the transaction is a handler's. */
  scopeOf(transaction: object): InboxScope | undefined {
    return this.byTransaction.get(transaction);
  }

  async run(options: InboxOptions, host: InboxHost, job: TransactionalJob, next: () => Promise<void>): Promise<void> {
    const id = idOf(options, job.payload, job.context);
    // Time spent waiting for the database does not count toward the handler's timeout.
    job.clearDeadline();
    // Keep one pool connection free, for the relay and for queries that a handler runs outside its transaction.
    if (this.running < Math.max(1, this.settings.poolSize() - 1)) this.running++;
    else await new Promise<void>((resolve) => this.waiting.add(resolve));
    try {
      // Until the handler has started, a failure is the database's, and must not use up the message's attempts.
      for (let failures = 1; ; failures++) {
        if (job.abortReason) throw job.abortReason;
        const failure = await this.attempt(id, host, job, next);
        // Start the timeout even for a duplicate, because middleware may still have work to do.
        if (!failure) return job.startTimeout();
        host.warnings.report(`@Inbox cannot use the database, and keeps trying: ${describeFailure(failure.error)}`);
        await sleep(backoff(failures, OUTBOX.poll));
      }
    } finally {
      this.release();
    }
  }

  /** Disables the async hooks, which slow down every promise in the process. */
  close(): void {
    if (this.running === 0) this.caller.disable();
  }

  /**
   * Runs one transaction. A failure before the handler starts is returned, so that it can be retried. A later one is
   * thrown.
   */
  private async attempt(
    id: string,
    host: InboxHost,
    job: TransactionalJob,
    next: () => Promise<void>,
  ): Promise<Failure | undefined> {
    const queues = host.queuesOf(job.context.queue);
    let scope: InboxScope | undefined;
    let hasBegun = false;
    const record = { id, expiresAt: host.clock.now() + this.settings.retention };
    const work = async (transaction: unknown, isRecorded?: boolean): Promise<void> => {
      if (hasBegun)
        throw new Error("The adapter's transaction function must call work only once. Retry with @DeadLetter.");
      hasBegun = true;
      if (this.begin) await this.checkCustomTransaction(transaction);
      if (!isRecorded && !(await host.records.add(queues, record, transaction))) return;
      if (job.abortReason) throw job.abortReason;
      job.startTimeout();
      scope = job.scope = new InboxScope(transaction as object, job);
      this.byTransaction.set(scope.transaction, scope);
      await this.handle(scope, next);
    };
    try {
      await this.driver.transact(work, this.begin, host.records.openingInsertFor(queues, record));
      if (scope) scope.state = 'committed';
      else host.countDuplicate(queues.queue);
    } catch (error) {
      if (!scope && !job.abortReason) return { error };
      if (scope) scope.state = 'rolled-back';
      if (error !== ROLL_BACK) throw error instanceof TransactionAbandoned ? error.cause : error;
    } finally {
      // A handler that is still running keeps its scope, so that it cannot ack work that was rolled back.
      if (scope?.hasEnded) job.scope = undefined;
      if (scope && this.scopeOf(scope.transaction) === scope) this.byTransaction.delete(scope.transaction);
      scope?.settleHeld();
    }
    return undefined;
  }

  /**
   * Checks that the application's `transaction` function really opened a transaction. Otherwise the inbox record would
   * commit by itself, and the retry of a failed message would look like a duplicate.
   */
  private async checkCustomTransaction(transaction: unknown): Promise<void> {
    const { library } = this.driver;
    const given = Object(transaction) as object;
    if (!library.isTransaction(given) || this.scopeOf(given)?.isOpen)
      throw new Error(
        `The adapter's transaction function must call work with ${library.expected}, a new one each time.`,
      );
    // PostgreSQL refuses LOCK outside a transaction. This mode waits for no reader or writer.
    await library.query(sql`lock table ${this.tables.inbox} in access share mode`, transaction);
  }

  private async handle(scope: InboxScope, next: () => Promise<void>): Promise<void> {
    try {
      await new Promise<void>((resolve, reject) => {
        scope.interrupt = reject;
        this.caller.run(scope, next).then(resolve, reject);
      });
    } catch (error) {
      scope.state = 'rolled-back';
      if (!scope.hasEnded) await this.rollBackRunningHandler(scope, error);
      await Promise.all(scope.writes);
      throw error;
    }
    scope.state = 'closing';
    if (scope.writes.length > 0) await Promise.all(scope.writes);
    if (scope.mustRollBack) throw ROLL_BACK;
  }

  /** Undoes the work of a handler that still runs, and makes sure that what it does later has no effect. */
  private async rollBackRunningHandler(scope: InboxScope, cause: unknown): Promise<void> {
    // A transaction from the application's own function is never abandoned, because we cannot know how that function
    // ends it.
    if (this.driver.library.canAbandon && !this.begin)
      throw new TransactionAbandoned('The handler still runs.', { cause });
    // Raising an error releases the locks at once and makes every later statement fail. The handler keeps the
    // connection until it ends.
    const fail = sql`do $$ begin raise exception 'The @Inbox handler was interrupted'; end $$`;
    await this.driver.query(fail, scope.transaction).catch(ignore);
    if (!scope.hasEnded) await new Promise<void>((resolve) => (scope.onEnded = resolve));
  }

  private release(): void {
    const [first] = this.waiting;
    if (!first) return void this.running--;
    this.waiting.delete(first);
    first();
  }
}
