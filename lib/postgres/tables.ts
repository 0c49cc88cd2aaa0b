import { satisfies } from '../util/checks.js';
import { quoteName, sql, type Statement, Verbatim } from './sql.js';

export const aSchema = satisfies(
  'a name of 1 to 63 bytes',
  (value) => typeof value === 'string' && /^[^\0\p{Cs}]+$/u.test(value) && Buffer.byteLength(value) <= 63,
);

/** Advisory locks, from "warr" in ASCII. */
const LOCKS = 0x77617272;
export const MIGRATION_LOCK = new Verbatim(`${LOCKS}, 1`);
export const RELEASE_LOCK = new Verbatim(`${LOCKS}, 2`);
const KEY_LOCKS = new Verbatim(`${LOCKS + 1}`);

export const TABLE_NAMES = [
  'warren_inbox',
  'warren_outbox',
  'warren_outbox_delayed',
  'warren_outbox_lease',
  'warren_version',
];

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

/** Statements that start-up runs in one transaction. */
type Step = Statement[];

const triggerFunction = (name: Verbatim, body: Statement): Statement =>
  sql`create or replace function ${name}() returns trigger language plpgsql set enable_seqscan = off as $$
${body} $$`;

/** Calls the function of the same name at the commit, for each row that has a partition key. */
const commitTrigger = (tables: Tables, name: string, event: Statement): Statement[] => [
  sql`drop trigger if exists ${new Verbatim(name)} on ${tables.outbox}`,
  sql`create constraint trigger ${new Verbatim(name)} after ${event} on ${tables.outbox} deferrable initially deferred
  for each row when (new.partition_key is not null) execute function ${tables.name(name)}()`,
];

/**
 * Ids are assigned at the insert, but transactions may commit in another order. A row with a partition key therefore
 * gets a new id as it commits. The advisory lock orders commits that overlap. A transaction locks only its first key,
 * so two cannot deadlock. The row is found by `ctid`, because reading an index would make serializable transactions
 * fail.
 */
const reassignId = (tables: Tables): Statement => sql`declare
  ignored text;
begin
  if current_setting('warren.key_locked', true) is distinct from 'on' then
    ignored := pg_advisory_xact_lock(${KEY_LOCKS}, hashtext(new.partition_key));
    ignored := set_config('warren.key_locked', 'on', true);
  end if;
  update ${tables.outbox} set id = default where ctid = new.ctid;
  return null;
end`;

const version1 = (tables: Tables): Step[] => [
  [
    sql`create table if not exists ${tables.version} (version int primary key)`,
    // When this step restores a dropped table, the later versions must be applied again.
    sql`delete from ${tables.version}`,
    sql`create table if not exists ${tables.outbox} (
  id bigint generated always as identity,
  due_at bigint not null,
  connection text not null,
  partition_key text,
  envelope text not null,
  body bytea not null,
  primary key (connection, id)
)`,
    triggerFunction(tables.name('order_key'), reassignId(tables)),
    ...commitTrigger(tables, 'order_key', sql`insert`),
    sql`create table if not exists ${tables.delayed} (
  id bigint generated always as identity,
  due_at bigint not null,
  connection text not null,
  message_id text,
  partition_key text,
  envelope text not null,
  body bytea not null,
  primary key (connection, due_at, id)
)`,
    sql`create index if not exists warren_outbox_delayed_message_id_idx on ${tables.delayed} (message_id)`,
    sql`create table if not exists ${tables.lease} (
  connection text primary key,
  holder text not null,
  expires_at timestamptz not null
)`,
    sql`create table if not exists ${tables.inbox} (
  expires_at bigint not null,
  queue text not null,
  message_id text not null,
  primary key (queue, message_id)
)`,
    sql`create index if not exists warren_inbox_expires_at_idx on ${tables.inbox} (expires_at)`,
  ],
];

/** Each step locks one table, so it cannot deadlock with a running application. No table is new, so grants still hold. */
const version2 = (tables: Tables): Step[] => [
  [
    // A standby that lagged gives out ids again once it is promoted. The random token tells such rows apart.
    sql`alter table ${tables.outbox}
  add column if not exists token bigint not null default uuid_hash_extended(gen_random_uuid(), 0)`,
    // Deferred foreign keys may wait for another transaction, which must not happen while the key's lock is held.
    // The first trigger therefore only queues a second one, which runs behind all of the application's deferred checks.
    triggerFunction(tables.name('order_key_last'), reassignId(tables)),
    ...commitTrigger(tables, 'order_key_last', sql`update of due_at`),
    triggerFunction(
      tables.name('order_key'),
      sql`begin
  update ${tables.outbox} set due_at = due_at where ctid = new.ctid;
  return null;
end`,
    ),
  ],
  [
    sql`alter table ${tables.delayed} add column if not exists delay_key text`,
    sql`create unique index if not exists warren_outbox_delayed_delay_key_idx
  on ${tables.delayed} (connection, delay_key) where delay_key is not null`,
    // A plain delete would miss a row that an open transaction has just written. An insert waits for that transaction.
    sql`create or replace function ${tables.name('cancel_delay_key')}(given_connection text, given_key text)
returns boolean language plpgsql strict set enable_seqscan = off as $$
declare
  place tid;
  was_waiting boolean;
begin
  insert into ${tables.delayed} (connection, delay_key, due_at, envelope, body)
  values (given_connection, given_key, 0, '', '')
  on conflict (connection, delay_key) where delay_key is not null do update set delay_key = excluded.delay_key
  returning ctid, envelope <> '' into place, was_waiting;
  delete from ${tables.delayed} where ctid = place;
  return was_waiting;
end $$`,
  ],
  [sql`alter table ${tables.inbox} add column if not exists connection text`],
  [
    sql`alter table ${tables.lease} add column if not exists virtual_host text, add column if not exists namespace text`,
  ],
];

/**
 * Users' databases hold these tables, so a change is a new version, and never an edit. Every step must be safe to run
 * again, and must leave the tables usable by the release before, which may still be running.
 */
const VERSIONS = [version1, version2];

export const LATEST_VERSION = VERSIONS.length;

export const createSchema = ({ schema }: Tables): Statement =>
  sql`create schema if not exists ${new Verbatim(quoteName(schema))}`;

/** The steps that tables of version `from` lack, each with the version that it leads to. */
export function stepsFrom(from: number, tables: Tables): { version: number; statements: Statement[] }[] {
  return VERSIONS.slice(from).flatMap((stepsOf, index) => {
    const version = from + index + 1;
    const steps = stepsOf(tables);
    const record = sql`insert into ${tables.version} values (${new Verbatim(String(version))}) on conflict do nothing`;
    return steps.map((step) => ({ version, statements: step === steps.at(-1) ? [...step, record] : step }));
  });
}
