// Users' databases hold these tables, so a change is a new entry in `migrations`, and never an edit.
import { refuse, satisfies } from '../util/checks.js';
import { quote } from '../util/errors.js';
import type { Driver } from './driver.js';
import { quoteName, sql, Statement, Verbatim } from './sql.js';

export const aSchema = satisfies(
  'a name of 1 to 63 bytes',
  (value) => typeof value === 'string' && /^[^\0\p{Cs}]+$/u.test(value) && Buffer.byteLength(value) <= 63,
);

/** Advisory locks, from "warr" in ASCII. */
const LOCKS = 0x77617272;
const MIGRATION_LOCK = new Verbatim(`${LOCKS}, 1`);
export const RELEASE_LOCK = new Verbatim(`${LOCKS}, 2`);
const KEY_LOCKS = new Verbatim(`${LOCKS + 1}`);

/** The quoted names of one schema's tables. */
export class Tables {
  readonly outbox: Verbatim;
  readonly delayed: Verbatim;
  readonly lease: Verbatim;
  readonly inbox: Verbatim;
  readonly version: Verbatim;

  constructor(readonly schema: string) {
    this.outbox = this.name('outbox');
    this.delayed = this.name('outbox_delayed');
    this.lease = this.name('outbox_lease');
    this.inbox = this.name('inbox');
    this.version = this.name('version');
  }

  name(part: string): Verbatim {
    return new Verbatim(`${quoteName(this.schema)}.warren_${part}`);
  }
}

/**
 * Ids are drawn at the insert, and transactions commit in another order. So a row with a key draws again as it commits.
 * The lock orders even commits that overlap. A transaction takes only that of its first key, so no two can deadlock.
 * The row is found by `ctid`: reading an index would make serializable transactions fail.
 */
const commitOrder = (tables: Tables): Statement[] => [
  sql`create function ${tables.name('order_key')}() returns trigger language plpgsql set enable_seqscan = off as $$
declare
  ignored text;
begin
  if current_setting('warren.key_locked', true) is distinct from 'on' then
    ignored := pg_advisory_xact_lock(${KEY_LOCKS}, hashtext(new.partition_key));
    ignored := set_config('warren.key_locked', 'on', true);
  end if;
  update ${tables.outbox} set id = default where ctid = new.ctid;
  return null;
end $$`,
  sql`create constraint trigger order_key after insert on ${tables.outbox} deferrable initially deferred
  for each row when (new.partition_key is not null) execute function ${tables.name('order_key')}()`,
];

/** The statements that lead to each version, from the one before. */
const migrations = (tables: Tables): Statement[][] => [
  [
    sql`create table ${tables.version} (version int primary key)`,
    sql`create table ${tables.outbox} (
  id bigint generated always as identity,
  due_at bigint not null,
  connection text not null,
  partition_key text,
  envelope text not null,
  body bytea not null,
  primary key (connection, id)
)`,
    ...commitOrder(tables),
    sql`create table ${tables.delayed} (
  id bigint generated always as identity,
  due_at bigint not null,
  connection text not null,
  message_id text,
  partition_key text,
  envelope text not null,
  body bytea not null,
  primary key (connection, due_at, id)
)`,
    sql`create index on ${tables.delayed} (message_id)`,
    sql`create table ${tables.lease} (
  connection text primary key,
  holder text not null,
  expires_at timestamptz not null
)`,
    sql`create table ${tables.inbox} (
  expires_at bigint not null,
  queue text not null,
  message_id text not null,
  primary key (queue, message_id)
)`,
    sql`create index on ${tables.inbox} (expires_at)`,
  ],
];

export const LATEST_VERSION = migrations(new Tables('')).length;

export const createSchema = ({ schema }: Tables): Statement =>
  sql`create schema if not exists ${new Verbatim(quoteName(schema))}`;

export function statementsFrom(version: number, tables: Tables): Statement[] {
  return migrations(tables)
    .map((steps, index) => [...steps, sql`insert into ${tables.version} values (${new Verbatim(String(index + 1))})`])
    .slice(version)
    .flat();
}

/** 0 where there are no tables. The catalog is queried, as a session's cache of it may be behind. */
async function versionOf<Tx>(driver: Driver<Tx>, tables: Tables, transaction?: Tx): Promise<number> {
  const found = await driver.query(
    sql`select 1 from pg_tables where schemaname = ${tables.schema}::text and tablename = 'warren_version'`,
    transaction,
  );
  if (found.length === 0) return 0;
  const [row] = await driver.query(sql`select max(version)::text as version from ${tables.version}`, transaction);
  return Number(row!.version);
}

/** Needs no right to create anything where the tables are up to date. Instances that start together take turns. */
export async function prepareTables<Tx>(driver: Driver<Tx>, tables: Tables, mayMigrate: boolean): Promise<void> {
  const version = await versionOf(driver, tables);
  if (version === LATEST_VERSION) return;
  const found = `Schema ${quote(tables.schema)} has ${version ? `version ${version} of the` : 'no'} outbox tables`;
  if (version > LATEST_VERSION) refuse(`${found}, and this release knows ${LATEST_VERSION}. Upgrade nestjs-warren.`);
  if (!mayMigrate) {
    const command = `warren sql --schema ${JSON.stringify(tables.schema)}${version ? ` --from ${version}` : ''}`;
    refuse(`${found}, and migrate is false. Run the output of: ${command}`);
  }

  await driver.transact(async (transaction) => {
    const run = (statement: Statement): Promise<unknown[]> => driver.query(statement, transaction);
    await run(sql`set transaction isolation level read committed`);
    await run(sql`select 1 from pg_advisory_xact_lock(${MIGRATION_LOCK})`);
    // Even with "if not exists", that statement needs a right on the whole database.
    const schemas = await run(sql`select 1 from pg_namespace where nspname = ${tables.schema}::text`);
    if (schemas.length === 0) await run(createSchema(tables));
    for (const statement of statementsFrom(await versionOf(driver, tables, transaction), tables)) await run(statement);
  });
}
