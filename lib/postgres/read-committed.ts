import { OUTBOX } from '../util/tuning/postgres.js';
import type { Driver } from './driver.js';
import { sql, type Row, type Statement } from './sql.js';

export type Run = (statement: Statement) => Promise<Row[]>;

/** Runs `work` in a transaction at READ COMMITTED, whatever the database's default is. */
export function inReadCommitted<T>(driver: Driver<unknown>, work: (run: Run) => Promise<T>): Promise<T> {
  return driver.transact(async (transaction) => {
    const run: Run = (statement) => driver.query(statement, transaction);
    await run(sql`set transaction isolation level read committed`);
    return work(run);
  });
}

/**
 * Runs the library's background statements at READ COMMITTED. At a stricter level they would fail each other, and abort
 * the application's transactions. A statement needs no transaction around it once that level is known to be the default.
 */
export class ReadCommitted {
  private hasStricterDefault?: boolean;

  constructor(private readonly driver: Driver<unknown>) {}

  /** One stricter session is enough, since a pool holds both kinds for a while after the setting has changed. */
  noteDefault(isolation: string | undefined): void {
    this.hasStricterDefault ||= isolation !== 'read committed';
  }

  readonly run: Run = (statement) => {
    if (this.hasStricterDefault === false) return this.driver.query(statement);
    return inReadCommitted(this.driver, async (run) => {
      // A process that freezes before its commit must not keep its row locks for longer than its lease.
      await run(sql`select set_config('idle_in_transaction_session_timeout', ${String(OUTBOX.lease)}::text, true)`);
      return run(statement);
    });
  };
}
