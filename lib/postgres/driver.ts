import { summarize } from '../message/describe.js';
import { messageOf, printable } from '../util/errors.js';
import { sql, Statement, type Row } from './sql.js';

export type Work<Transaction> = (transaction: Transaction) => Promise<unknown>;

/** `hasInserted` is true only if the library has run the opening insert, and that has written a row. */
type OpenedWork<Transaction, Result = unknown> = (transaction: Transaction, hasInserted?: boolean) => Promise<Result>;

/** Opens a transaction, calls `work` with it, and commits unless `work` rejects. */
export type Begin<Transaction> = (work: Work<Transaction>) => Promise<unknown>;

/** What an adapter says about its database library. */
export interface Library<Transaction> {
  /** What `outbox` takes, for an error message. */
  readonly expected: string;
  /** The most connections that the pool opens, if the library tells. */
  readonly poolSize?: number;
  /**
   * True if the library rejects statements once a transaction has ended. It is then safe to end one while its handler
   * is still running.
   */
  readonly canAbandon: boolean;
  /** False for another kind of object, and for a transaction that the library knows to have ended. */
  isTransaction(candidate: object): boolean;
  /** True only if a statement issued now goes straight into the open transaction. It saves asking PostgreSQL. */
  isKnownToBeOpen?(transaction: Transaction): boolean;
  /** Runs in `transaction`, or else by itself, outside any transaction of the async context. */
  query(statement: Statement, transaction?: Transaction): Promise<Row[]>;
  /** Whether an insert has written a row, for a library that tells without a `returning` clause. */
  changes?(statement: Statement, transaction: Transaction): Promise<boolean>;
  /** Resolves only if the transaction has committed. It may send `opening`, an insert, in one round trip with `BEGIN`. */
  transact(work: OpenedWork<Transaction>, opening?: Statement): Promise<unknown>;
  /** Refuses a version of the library on which the outbox cannot keep its promise. */
  checkVersion?(): Promise<void>;
}

const ENDED = 'The transaction has ended, or was never begun.';
const MARK = sql`set local warren.in_transaction = on`;
/** True after `MARK` in the same transaction. Anywhere else the cast fails, with an error that quotes `ENDED`. */
const IS_MARKED = `coalesce(nullif(current_setting('warren.in_transaction', true), ''), '${ENDED}')::boolean`;

/** Makes the statement's first value, which is always text, depend on the mark. No row can change without that value. */
function onlyIfMarked({ parts, values }: Statement): Statement {
  const [before, after, ...rest] = parts;
  return new Statement([`${before}(case when ${IS_MARKED} then `, `::text end)${after}`, ...rest], values);
}

/**
 * Makes the `transact` of a library that hides what PostgreSQL says about a commit. `COMMIT` reports no error when it
 * rolls back after a swallowed failure, or when the transaction has already ended. `SAVEPOINT` fails in both cases.
 */
export function withCheckedCommit<Transaction>(
  query: Library<Transaction>['query'],
  begin: Begin<Transaction>,
): Begin<Transaction> {
  return async (work) => {
    let checked: Promise<unknown> | undefined;
    let isChecked = false;
    const workAndCheck = async (transaction: Transaction): Promise<void> => {
      await work(transaction);
      await query(sql`savepoint warren`, transaction);
      isChecked = true;
    };
    await begin((transaction) => {
      isChecked = false;
      return (checked = workAndCheck(transaction));
    });
    if (isChecked) return;
    // The application's own function may have swallowed the failure of `work`.
    await checked;
    throw new Error("The adapter's transaction function must call work, and wait for it, before it resolves.");
  };
}

/** All that the outbox and the inbox need of a database library. */
export class Driver<Transaction> {
  /** The transactions that `transact` holds open. All others are the application's, and may end at any moment. */
  private readonly held = new Set<Transaction>();

  constructor(readonly library: Library<Transaction>) {}

  /** Runs in `transaction`, or else by itself. If the transaction has ended, it changes nothing. */
  query(statement: Statement, transaction?: Transaction): Promise<Row[]> {
    const { library } = this;
    if (transaction === undefined || this.held.has(transaction) || library.isKnownToBeOpen?.(transaction))
      return library.query(statement, transaction);
    return this.queryIfOpen(statement, transaction);
  }

  /** Whether an insert has written a row. */
  changes(statement: Statement, transaction: Transaction): Promise<boolean> {
    const { library } = this;
    if (library.changes) return library.changes(statement, transaction);
    const { parts, values } = statement;
    const returning = new Statement(parts.with(-1, `${parts.at(-1)} returning 1`), values);
    return library.query(returning, transaction).then((rows) => rows.length > 0);
  }

  /** Resolves only if the transaction has committed. */
  async transact<T>(work: OpenedWork<Transaction, T>, begin = this.library.transact, opening?: Statement): Promise<T> {
    let result!: T;
    await begin(async (transaction, hasInserted) => {
      this.held.add(transaction);
      try {
        result = await work(transaction, hasInserted);
      } finally {
        this.held.delete(transaction);
      }
    }, opening);
    return result;
  }

  /**
   * Runs a statement only if the application's transaction is still open. A driver queues a statement behind a pending
   * `ROLLBACK`, and the statement would then commit by itself. Not every driver can detect this, so we set a
   * transaction-local variable and make the statement depend on it. Both statements are issued synchronously, so that
   * the caller's commit cannot come between them.
   */
  private async queryIfOpen(statement: Statement, transaction: Transaction): Promise<Row[]> {
    const { library } = this;
    try {
      const marked = library.query(MARK, transaction);
      const [, rows] = await Promise.all([marked, library.query(onlyIfMarked(statement), transaction)]);
      return rows;
    } catch (error) {
      throw describeFailure(error).includes(`"${ENDED}"`) ? new Error(ENDED) : error;
    }
  }
}

/** Thrown to end a transaction while its handler is still running. */
export class TransactionAbandoned extends Error {}

/** An ORM's own message may hold the query with its values, so the cause is preferred where there is one. */
export function describeFailure(error: unknown): string {
  const { cause } = Object(error) as { cause?: unknown };
  const line = messageOf(cause ?? error)
    .trim()
    .replace(/\s+/g, ' ')
    .replace(/\.$/, '');
  return `${printable(summarize(line).message)}.`;
}
