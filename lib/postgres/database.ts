import type { AttachedDatabase } from '../runtime/database.js';
import type { RabbitDatabase } from '../runtime/module-options.js';
import type { Services } from '../runtime/services.js';
import { aBoolean, anInteger, aPositiveDuration, options, within } from '../util/checks.js';
import { OUTBOX } from '../util/defaults.js';
import { toMilliseconds, type Duration } from '../util/duration.js';
import { AttachedPostgres } from './attached-postgres.js';
import type { Driver } from './driver.js';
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
}

const checkOptions = options<DatabaseOptions>({
  schema: aSchema,
  migrate: aBoolean,
  inboxRetention: aPositiveDuration,
  pollInterval: aPositiveDuration,
  poolSize: anInteger(1),
});

/** A driver with its options. Several connections may share one, and each has rows of its own. */
export class PostgresDatabase implements RabbitDatabase {
  readonly tables: Tables;
  readonly mayMigrate: boolean;
  readonly pollInterval: number;
  readonly inbox: Inbox;

  constructor(
    readonly driver: Driver<unknown>,
    given: DatabaseOptions = {},
  ) {
    within('The database adapter', () => checkOptions(given, ''));
    this.tables = new Tables(given.schema ?? OUTBOX.schema);
    this.mayMigrate = given.migrate ?? true;
    this.pollInterval = toMilliseconds(given.pollInterval ?? OUTBOX.poll, 'pollInterval');
    const retention = toMilliseconds(given.inboxRetention ?? OUTBOX.inboxRetention, 'inboxRetention');
    this.inbox = new Inbox(driver, this.tables, retention, () => given.poolSize ?? driver.poolSize ?? OUTBOX.poolSize);
  }

  attach(services: Services, connection: string): AttachedDatabase {
    return new AttachedPostgres(this, services, connection);
  }
}
