import { AsyncLocalStorage } from 'node:async_hooks';
import type { RabbitContext, Settlement, TransactionalJob, TransactionScope } from '../consuming/context.js';
import { logicalQueueOf } from '../message/stored-format.js';
import type { InboxOptions } from '../runtime/database.js';
import { type Clock } from '../util/clock.js';
import { OUTBOX } from '../util/defaults.js';
import { messageOf, NonRetryableError } from '../util/errors.js';
import type { ThrottledLog } from '../util/logger.js';
import { backoff, ignore, sleep } from '../util/waiting.js';
import { Abandoned, describeFailure, type Driver } from './driver.js';
import { sql, storable } from './sql.js';
import type { Tables } from './tables.js';

interface InboxHost {
  clock: Clock;
  warnings: ThrottledLog;
}

interface Failure {
  error: unknown;
}

/** Thrown to roll back for a handler that has called `retry`, `defer` or `reject`. */
const UNDO = new Error('The handler did not accept the message.');

/** One handler's transaction. */
export class Scope implements TransactionScope {
  /** `closing` is from the handler's end until the database has answered. */
  state: 'open' | 'closing' | 'committed' | 'undone' = 'open';
  /** The handler's first settlement. */
  held?: { kind: Settlement['kind']; settle: () => void };
  /** Outbox writes, which the commit waits for even if the handler does not. */
  readonly writes: Promise<unknown>[] = [];
  /** The handler has really ended, which one that is past its `timeout` may not have. */
  hasEnded = false;
  onEnded?: () => void;
  interrupt?: (reason: Error) => void;

  constructor(readonly transaction: unknown) {}

  hold(kind: Settlement['kind'], settle: () => void): void {
    if (this.state === 'open') this.held ??= { kind, settle };
  }

  ended(): void {
    this.hasEnded = true;
    this.onEnded?.();
  }
}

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
  private readonly scopes = new AsyncLocalStorage<Scope>();
  private readonly waiting = new Set<() => void>();
  private running = 0;

  constructor(
    private readonly driver: Driver<unknown>,
    private readonly tables: Tables,
    private readonly retention: number,
    private readonly poolSize: () => number,
  ) {}

  /** That of the calling handler. Work that a handler leaves running is on its own once the commit has succeeded. */
  get scope(): Scope | undefined {
    const scope = this.scopes.getStore();
    return scope?.state === 'committed' ? undefined : scope;
  }

  async run(options: InboxOptions, host: InboxHost, job: TransactionalJob, next: () => Promise<void>): Promise<void> {
    const id = idOf(options, job.payload, job.context);
    // The wait for the database is not the handler's time.
    job.clearDeadline();
    // One connection stays free, for the relay and for what a handler asks of the pool beside its transaction.
    if (this.running < Math.max(1, this.poolSize() - 1)) this.running++;
    else await new Promise<void>((resolve) => this.waiting.add(resolve));
    try {
      // Until the handler has started, a failure is the database's, and must not use up the message's attempts.
      for (let failures = 1; ; failures++) {
        if (job.abortReason) throw job.abortReason;
        const failure = await this.attempt(id, host.clock.now(), job, next);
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
    if (this.running === 0) this.scopes.disable();
  }

  /** Resolves to a failure that came before the handler, and rejects with any later one. */
  private async attempt(
    id: string,
    now: number,
    job: TransactionalJob,
    next: () => Promise<void>,
  ): Promise<Failure | undefined> {
    let scope: Scope | undefined;
    try {
      await this.driver.transact(async (transaction) => {
        // A copy on another instance waits here for the first one's commit or rollback.
        if (!(await this.record(logicalQueueOf(job.context.queue), id, now, transaction))) return;
        if (job.abortReason) throw job.abortReason;
        job.startTimeout();
        scope = job.scope = new Scope(transaction);
        await this.handle(scope, next);
      });
      if (scope) scope.state = 'committed';
    } catch (error) {
      if (!scope && !job.abortReason) return { error };
      if (scope) scope.state = 'undone';
      if (error !== UNDO) throw error instanceof Abandoned ? error.cause : error;
    } finally {
      // A handler that runs on must not be able to ack what was rolled back.
      if (scope?.hasEnded) job.scope = undefined;
      if (scope?.held && (scope.held.kind !== 'ack' || scope.state === 'committed')) scope.held.settle();
    }
    return undefined;
  }

  /** False for a message that has been handled. */
  private record(queue: string, id: string, now: number, transaction: unknown): Promise<boolean> {
    const statement = sql`insert into ${this.tables.inbox} (queue, message_id, expires_at)
      values (${storable(queue)}, ${storable(id)}, ${String(now + this.retention)}::text::bigint)
      on conflict do nothing`;
    return this.driver.changes(statement, transaction);
  }

  private async handle(scope: Scope, next: () => Promise<void>): Promise<void> {
    try {
      await new Promise<void>((resolve, reject) => {
        scope.interrupt = reject;
        this.scopes.run(scope, next).then(resolve, reject);
      });
    } catch (error) {
      scope.state = 'undone';
      if (!scope.hasEnded) await this.undoEarly(scope, error);
      await Promise.allSettled(scope.writes);
      throw error;
    }
    scope.state = 'closing';
    if (scope.writes.length > 0) await Promise.allSettled(scope.writes);
    if (scope.held && scope.held.kind !== 'ack') throw UNDO;
  }

  /** Undoes the work of a handler that still runs, and makes sure that what it does later has no effect. */
  private async undoEarly(scope: Scope, cause: unknown): Promise<void> {
    if (this.driver.canAbandon) throw new Abandoned('The handler still runs.', { cause });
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
