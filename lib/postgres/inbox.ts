import { AsyncLocalStorage } from 'node:async_hooks';
import type { RabbitContext, TransactionalJob } from '../consuming/context.js';
import type { InboxOptions } from '../runtime/database.js';
import { type Clock } from '../util/clock.js';
import { OUTBOX } from '../util/defaults.js';
import { messageOf, NonRetryableError } from '../util/errors.js';
import type { ThrottledLog } from '../util/logger.js';
import { backoff, ignore, sleep } from '../util/waiting.js';
import { Abandoned, describeFailure, withCheckedCommit, type Begin, type Driver } from './driver.js';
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
const UNDO = new Error('The handler did not accept the message.');

function idOf({ id }: InboxOptions, payload: unknown, context: RabbitContext): string {
  let given: unknown;
  try {
    given = id ? id(payload, context) : context.properties.messageId;
  } catch (cause) {
    throw new NonRetryableError(`The id function of @Inbox failed: ${messageOf(cause)}`, { cause });
  }
  const text = typeof given === 'string' || typeof given === 'bigint' || Number.isFinite(given) ? String(given) : '';
  if (text !== '' && Buffer.byteLength(storable(text)) <= OUTBOX.longestId) return text;
  throw new NonRetryableError(
    id
      ? `The id function of @Inbox must give a number, or a string of 1 to ${OUTBOX.longestId} bytes.`
      : '@Inbox cannot tell this message from its copies: it has no messageId. Send one, or use @Inbox({ id }).',
  );
}

/** Runs handlers in transactions that also record their messages. */
export class Inbox {
  /** Only ever a reason to refuse a call. Async context follows timers and task queues, so it never picks a transaction. */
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
    // The wait for the database is not the handler's time.
    job.clearDeadline();
    // One connection stays free, for the relay and for what a handler asks of the pool beside its transaction.
    if (this.running < Math.max(1, this.settings.poolSize() - 1)) this.running++;
    else await new Promise<void>((resolve) => this.waiting.add(resolve));
    try {
      // Until the handler has started, a failure is the database's, and must not use up the message's attempts.
      for (let failures = 1; ; failures++) {
        if (job.abortReason) throw job.abortReason;
        const failure = await this.attempt(id, host, job, next);
        // Middleware may still have work to do, also for a copy.
        if (!failure) return job.startTimeout();
        host.warnings.report(`@Inbox cannot use the database, and keeps trying: ${describeFailure(failure.error)}`);
        await sleep(backoff(failures, OUTBOX.poll));
      }
    } finally {
      this.release();
    }
  }

  /** Lets go of the async hooks, which slow every promise of the process. */
  close(): void {
    if (this.running === 0) this.caller.disable();
  }

  /** Resolves to a failure that came before the handler, and rejects with any later one. */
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
      if (this.begin) await this.checkGiven(transaction);
      if (!isRecorded && !(await host.records.add(queues, record, transaction))) return;
      if (job.abortReason) throw job.abortReason;
      job.startTimeout();
      scope = job.scope = new InboxScope(transaction as object, job);
      this.byTransaction.set(scope.transaction, scope);
      await this.handle(scope, next);
    };
    try {
      await this.driver.transact(work, this.begin, host.records.shortcutFor(queues, record));
      if (scope) scope.state = 'committed';
      else host.countDuplicate(queues.queue);
    } catch (error) {
      if (!scope && !job.abortReason) return { error };
      if (scope) scope.state = 'undone';
      if (error !== UNDO) throw error instanceof Abandoned ? error.cause : error;
    } finally {
      // A handler that runs on must not be able to ack what was rolled back.
      if (scope?.hasEnded) job.scope = undefined;
      if (scope && this.scopeOf(scope.transaction) === scope) this.byTransaction.delete(scope.transaction);
      scope?.settleHeld();
    }
    return undefined;
  }

  /** A record that committed by itself would make the retry of a failed message look like a duplicate. */
  private async checkGiven(transaction: unknown): Promise<void> {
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
      scope.state = 'undone';
      if (!scope.hasEnded) await this.undoEarly(scope, error);
      await Promise.all(scope.writes);
      throw error;
    }
    scope.state = 'closing';
    if (scope.writes.length > 0) await Promise.all(scope.writes);
    if (scope.mustRollBack) throw UNDO;
  }

  /** Undoes the work of a handler that still runs, and makes sure that what it does later has no effect. */
  private async undoEarly(scope: InboxScope, cause: unknown): Promise<void> {
    // Nothing is known of how the application's own function ends a transaction.
    if (this.driver.library.canAbandon && !this.begin) throw new Abandoned('The handler still runs.', { cause });
    // An error frees the locks at once, and fails all that follows. The connection is the handler's until it ends.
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
