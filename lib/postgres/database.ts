import type { AttachedDatabase } from '../runtime/database.js';
import type { RabbitDatabase } from '../runtime/module-options.js';
import type { Services } from '../runtime/services.js';
import { aBoolean, aFunction, anInteger, aPositiveDuration, options, within } from '../util/checks.js';
import { toMilliseconds, type Duration } from '../util/duration.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { AttachedPostgres } from './attached-postgres.js';
import { Driver, type Library } from './driver.js';
import { Inbox } from './inbox.js';
import { aSchema, Tables } from './tables.js';

/** The second argument of every adapter. */
export interface DatabaseOptions {
  /** Where the tables are; `warren` by default. */
  schema?: string;
  /** True by default: start-up makes the tables. With false it only checks them. */
  migrate?: boolean;
  /** How long `@Inbox` remembers a message; 7 days by default. */
  inboxRetention?: Duration;
  /** How often an idle instance looks for rows that another instance left behind; every second by default. */
  pollInterval?: Duration;
  /** The most connections of the pool. Prisma and Kysely do not tell, and are taken to have 10. */
  poolSize?: number;
  /**
   * Opens the transaction of each `@Inbox` handler through the application's own library, such as
   * `@nestjs-cls/transactional`, and calls `work` with it. It must commit if `work` resolves, and otherwise roll back.
   */
  transaction?(work: (transaction: unknown) => Promise<unknown>): Promise<unknown>;
}

const checkOptions = options<DatabaseOptions>({
  schema: aSchema,
  migrate: aBoolean,
  inboxRetention: aPositiveDuration,
  pollInterval: aPositiveDuration,
  poolSize: anInteger(1),
  transaction: aFunction,
});

/** A driver with its options. Several connections may share one, and each has rows of its own. */
export class PostgresDatabase implements RabbitDatabase {
  readonly driver: Driver<unknown>;
  readonly tables: Tables;
  readonly mayMigrate: boolean;
  readonly pollInterval: number;
  readonly inbox: Inbox;

  constructor(library: Library<unknown>, given: DatabaseOptions = {}) {
    within('The database adapter', () => checkOptions(given, ''));
    this.driver = new Driver(library);
    this.tables = new Tables(given.schema ?? OUTBOX.schema);
    this.mayMigrate = given.migrate ?? true;
    this.pollInterval = toMilliseconds(given.pollInterval ?? OUTBOX.poll, 'pollInterval');
    const retention = toMilliseconds(given.inboxRetention ?? OUTBOX.inboxRetention, 'inboxRetention');
    this.inbox = new Inbox(this.driver, this.tables, {
      retention,
      poolSize: () => given.poolSize ?? library.poolSize ?? OUTBOX.poolSize,
      begin: given.transaction,
    });
  }

  attach(services: Services, connection: string): AttachedDatabase {
    return new AttachedPostgres(this, services, connection);
  }
}
