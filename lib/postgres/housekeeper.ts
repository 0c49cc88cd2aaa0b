import type { Services } from '../runtime/services.js';
import { ThrottledLog } from '../util/logger.js';
import { realNow } from '../util/real-time.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { describeFailure, type Driver } from './driver.js';
import type { Measurement, OutboxStore } from './outbox-store.js';
import type { Run } from './read-committed.js';
import { Repeater } from './repeater.js';
import { bigint, fieldsOf, packed, sql } from './sql.js';
import type { Tables } from './tables.js';
import type { OutboxHealth } from '../runtime/health.js';

/** Measures the backlog, deletes expired inbox records, and vacuums the outbox table. */
export class Housekeeper {
  readonly repeater: Repeater;
  private measured: Measurement = { backlog: 0, oldest: undefined, stuck: 0 };
  private measureAt = 0;
  private ranAt = -Infinity;
  private deadRows = 0;

  constructor(
    private readonly services: Services,
    private readonly driver: Driver<unknown>,
    private readonly run: Run,
    private readonly tables: Tables,
    private readonly store: OutboxStore,
  ) {
    const warnings = new ThrottledLog(services.logger);
    this.repeater = new Repeater(
      () => this.step(),
      (error) => warnings.report(`The outbox and inbox could not be cleaned up: ${describeFailure(error)}`),
    );
  }

  get health(): OutboxHealth {
    return this.healthOf(this.measured);
  }

  healthOf({ backlog, oldest, stuck }: Measurement): OutboxHealth {
    const age = oldest === undefined ? 0 : Math.max(0, this.services.connector.clock.now() - oldest);
    return { backlog, age, stuck };
  }

  /** The relay calls this whenever it polls, so that an idle database is woken once and not twice. */
  runSoon(): void {
    this.repeater.runWithin(Math.max(0, this.ranAt + OUTBOX.poll - realNow()));
  }

  noteRemoved(count: number): void {
    this.deadRows += count;
    if (this.deadRows >= OUTBOX.vacuumAfter) this.repeater.runWithin(0);
  }

  private async step(): Promise<number> {
    const began = (this.ranAt = realNow());
    if (began >= this.measureAt) {
      this.measured = await this.store.measure();
      // Counting a large backlog is slow. Do it less often then, to leave the database to the relay.
      this.measureAt = began + Math.max(OUTBOX.poll / 2, 20 * (realNow() - began));
    }
    if (this.deadRows >= OUTBOX.vacuumAfter) {
      this.deadRows = 0;
      // Autovacuum runs once a minute at best, and until then every read scans the dead rows. If the role may not
      // vacuum the table, PostgreSQL only warns.
      await this.driver.query(sql`vacuum (skip_locked, truncate false) ${this.tables.outbox}`);
    }
    return (await this.deleteExpiredInboxRecords()) === OUTBOX.batchSize ? OUTBOX.busyPause : Infinity;
  }

  private async deleteExpiredInboxRecords(): Promise<number> {
    const { inbox } = this.tables;
    const rows = await this.run(sql`with gone as (
        delete from ${inbox} where ctid = any(array(
          select ctid from ${inbox} where expires_at < ${bigint(this.services.connector.clock.now())}
          order by expires_at limit ${bigint(OUTBOX.batchSize)} for update skip locked
        )) returning 1
      ) select ${packed(sql`count(*)`)} from gone`);
    return Number(rows.flatMap(fieldsOf)[0]);
  }
}
