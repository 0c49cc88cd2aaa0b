import { inspect } from 'node:util';
import { refuse } from '../util/checks.js';
import { ConnectionError, quote } from '../util/errors.js';
import type { Log } from '../util/logger.js';
import { realNow } from '../util/real-time.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { sleep } from '../util/waiting.js';
import type { Driver } from './driver.js';
import { inReadCommitted, type Run } from './read-committed.js';
import { fieldsOf, packed, sql, type Statement } from './sql.js';
import { createSchema, LATEST_VERSION, MIGRATION_LOCK, stepsFrom, TABLE_NAMES, type Tables } from './tables.js';

interface Inspection {
  /** The latest version that was applied, or 0. */
  recorded: number;
  /** The version from which to migrate. It is 0 if a table is missing. */
  usable: number;
  /** Tables that once existed and are gone. */
  dropped: string[];
}

const LOCK_NOT_AVAILABLE = '55P03';

/** Each library keeps PostgreSQL's error code in a different property. */
const isLockTimeout = (error: unknown): boolean => inspect(error).includes(LOCK_NOT_AVAILABLE);

/** The catalog is queried, as a session's cache of it may be behind. */
async function inspectTables(run: Run, tables: Tables): Promise<Inspection> {
  const rows = await run(sql`select ${packed(sql`name`)} from pg_namespace join (
      select relnamespace, relname from pg_class where relname like 'warren%'
      union all select pronamespace, proname from pg_proc where proname = 'warren_order_key'
    ) as objects (namespace, name) on namespace = pg_namespace.oid where nspname = ${tables.schema}::text`);
  const found = rows.flatMap(fieldsOf);
  const missing = TABLE_NAMES.filter((name) => !found.includes(name));
  const versions = missing.includes('warren_version')
    ? []
    : await run(sql`select ${packed(sql`version`)} from ${tables.version}`);
  const recorded = Math.max(0, ...versions.flatMap(fieldsOf).map(Number));
  // Dropping a table leaves its trigger's function behind, which shows that this is not the first start.
  const wasInstalled = missing.length < TABLE_NAMES.length || found.includes('warren_order_key');
  return { recorded, usable: missing.length > 0 ? 0 : recorded, dropped: wasInstalled ? missing : [] };
}

/** Instances that start together take turns, and skip what another has done. */
async function applyStep(run: Run, tables: Tables, version: number, statements: Statement[]): Promise<void> {
  await run(sql`select 1 from pg_advisory_xact_lock(${MIGRATION_LOCK})`);
  if ((await inspectTables(run, tables)).usable >= version) return;
  // Every writer queues behind a statement that waits for a table's lock, so that wait must be short.
  await run(sql`select set_config('lock_timeout', ${String(OUTBOX.migrationLockWait)}::text, true),
    set_config('client_min_messages', 'warning', true)`);
  // Even with "if not exists", that statement needs a right on the whole database.
  const schemas = await run(sql`select 1 from pg_namespace where nspname = ${tables.schema}::text`);
  if (schemas.length === 0) await run(createSchema(tables));
  for (const statement of statements) await run(statement);
}

async function retryWhileLocked({ schema }: Tables, attempt: () => Promise<void>): Promise<void> {
  const deadline = realNow() + OUTBOX.migrationTimeout;
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (!isLockTimeout(error)) throw error;
      if (realNow() > deadline)
        throw new ConnectionError(
          `Cannot migrate the outbox tables in schema ${quote(schema)}: a long transaction or a backup keeps them ` +
            'locked. Start again when it has ended.',
          { cause: error },
        );
    }
    await sleep(OUTBOX.migrationLockWait);
  }
}

/** Creates, upgrades or repairs the tables. It needs no right to create anything where they are up to date. */
export async function prepareTables(
  { driver, tables, mayMigrate }: { driver: Driver<unknown>; tables: Tables; mayMigrate: boolean },
  logger: Log,
): Promise<void> {
  const { recorded, usable, dropped } = await inspectTables((statement) => driver.query(statement), tables);
  if (usable === LATEST_VERSION) return;
  const schema = `Schema ${quote(tables.schema)}`;
  const has = `${schema} has ${recorded ? `version ${recorded} of the` : 'no'} outbox tables`;
  if (recorded > LATEST_VERSION) refuse(`${has}, and this release knows ${LATEST_VERSION}. Upgrade nestjs-warren.`);
  const lost = `${schema} has lost ${dropped.join(', ')}`;
  if (!mayMigrate) {
    const command = `warren sql --schema ${JSON.stringify(tables.schema)}${usable ? ` --from ${usable}` : ''}`;
    refuse(`${dropped.length > 0 ? lost : has}, and migrate is false. Run the output of: ${command}`);
  }

  for (const { version, statements } of stepsFrom(usable, tables))
    await retryWhileLocked(tables, () => inReadCommitted(driver, (run) => applyStep(run, tables, version, statements)));
  if (dropped.length > 0)
    logger.warn(
      `${lost}. Start-up has created them again, but the rows that they held are gone. If a schema tool dropped ` +
        'them, tell it to leave this schema alone; in MikroORM, that is schemaGenerator.ignoreSchema.',
    );
}
