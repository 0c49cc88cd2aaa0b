import { asText } from '../message/headers.js';
import { Header } from '../message/stored-format.js';
import { OUTBOX } from '../util/defaults.js';
import type { Driver } from './driver.js';
import { toEnvelope, type OutboxMessage } from './envelope.js';
import { sql, storable, Verbatim, type Row, type Statement } from './sql.js';
import { RELEASE_LOCK, type Tables } from './tables.js';

export interface Entry {
  message: OutboxMessage;
  dueAt: number;
  isDelayed: boolean;
}

export interface OutboxRow {
  id: string;
  key: string | null;
  envelope: string;
  body: Uint8Array;
}

export interface Survey {
  /** The caller holds the lease now. */
  isHolder: boolean;
  hasRows: boolean;
  /** When the next delayed message is due. */
  nextDue: number | undefined;
}

export interface Measurement {
  backlog: number;
  /** When the oldest of the backlog was due. */
  oldest: number | undefined;
  stuck: number;
}

const RETURNING_ID = new Verbatim('returning id::text');
const NULL = new Verbatim('null');
const NOTHING = new Verbatim('');

const numberIn = (column: unknown): number | undefined => (column === null ? undefined : Number(column));

/**
 * The statements on one connection's rows. Each of the relay's stands alone, with no transaction or session behind it.
 * A delete whose rows matter is wrapped in a select, as some libraries answer a bare one in another shape.
 */
export class OutboxStore {
  private readonly connection: string;

  constructor(
    private readonly driver: Driver<unknown>,
    private readonly tables: Tables,
    connection: string,
  ) {
    this.connection = storable(connection);
  }

  /** With `wantsId`, which costs a little, it resolves to the row's id. */
  insert({ message, dueAt, isDelayed }: Entry, transaction: unknown, wantsId: boolean): Promise<Row[]> {
    const { connection, tables } = this;
    const { content, properties } = message;
    const partitionKey = asText(properties.headers?.[Header.partitionKey]);
    const key = partitionKey === undefined ? NULL : storable(partitionKey);
    const [envelope, due, end] = [toEnvelope(message), String(dueAt), wantsId ? RETURNING_ID : NOTHING];
    const statement = isDelayed
      ? sql`insert into ${tables.delayed} (connection, due_at, partition_key, envelope, body, message_id)
          values (${connection}, ${due}, ${key}, ${envelope}, ${content}, ${storable(properties.messageId!)}) ${end}`
      : sql`insert into ${tables.outbox} (connection, due_at, partition_key, envelope, body)
          values (${connection}, ${due}, ${key}, ${envelope}, ${content}) ${end}`;
    return this.driver.query(statement, transaction);
  }

  /** Undoes an insert, in its own transaction. */
  async withdraw({ dueAt, isDelayed }: Entry, id: string, transaction: unknown): Promise<void> {
    const statement = sql`delete from ${isDelayed ? this.tables.delayed : this.tables.outbox}
      where connection = ${this.connection} and due_at = ${String(dueAt)} and id = ${id}`;
    await this.driver.query(statement, transaction);
  }

  /** A row is either deleted here or moved by `releaseDue`: the row's lock admits only one of them. */
  async cancel(messageId: string, transaction?: unknown): Promise<boolean> {
    const statement = sql`with gone as (
        delete from ${this.tables.delayed}
        where message_id = ${storable(messageId)} and connection = ${this.connection} returning 1
      ) select 1 from gone`;
    return (await this.driver.query(statement, transaction)).length > 0;
  }

  /** Moves a batch of delayed messages into the outbox, one instance at a time, and resolves to how many. */
  async releaseDue(now: number): Promise<number> {
    const { connection, tables } = this;
    const row = await this.one(sql`with due as (
        delete from ${tables.delayed} where ctid = any(array(
          select ctid from ${tables.delayed}
          where connection = ${connection} and due_at <= ${String(now)}
            and (select pg_try_advisory_xact_lock(${RELEASE_LOCK}))
          order by due_at, id limit ${String(OUTBOX.batch)} for update skip locked
        )) returning *
      ), moved as (
        insert into ${tables.outbox} (connection, due_at, partition_key, envelope, body)
        select connection, due_at, partition_key, envelope, body from due order by due_at, id returning 1
      ) select count(*)::text as count from moved`);
    return Number(row.count);
  }

  /** With a `holder`, it also takes or renews the lease, if there are rows and no other has it. Otherwise it writes nothing. */
  async survey(holder: string | null): Promise<Survey> {
    const { connection, tables } = this;
    const row = await this.one(sql`with given as (
        select ${connection}::text as connection, ${holder}::text as holder,
          (select min(id) from ${tables.outbox} where connection = ${connection}) is not null as busy
      ), claimed as (
        insert into ${tables.lease} as lease
        select connection, holder, now() + ${`${OUTBOX.lease} ms`}::text::interval from given
        where holder is not null and coalesce(
          (select other.holder = given.holder from ${tables.lease} as other
            where other.connection = given.connection and other.expires_at > now()),
          busy)
        on conflict (connection) do update set holder = excluded.holder, expires_at = excluded.expires_at
        where lease.holder = excluded.holder or lease.expires_at <= now() returning 1
      ) select exists(select from claimed)::text as held, busy::text,
        (select min(due_at) from ${tables.delayed} where connection = ${connection})::text as due from given`);
    return { isHolder: row.held === 'true', hasRows: row.busy === 'true', nextDue: numberIn(row.due) };
  }

  async resign(holder: string): Promise<void> {
    await this.run(sql`update ${this.tables.lease} set expires_at = '-infinity'
      where connection = ${this.connection} and holder = ${holder}`);
  }

  /** The oldest rows but those in hand. There is no cursor, as a lower id may commit later. The first row may exceed `bytes`. */
  async read(holder: string, inHand: string[], bytes: number): Promise<OutboxRow[]> {
    const { connection, tables } = this;
    const rows = await this.run(sql`select id::text, partition_key as key, envelope, body from (
        select *, sum(octet_length(body) + octet_length(envelope))
          over (order by id rows between unbounded preceding and 1 preceding) as before
        from (
          select * from ${tables.outbox}
          where connection = ${connection}
            and id not in (select unnest(string_to_array(${inHand.join()}::text, ',')::bigint[]))
            and exists(select from ${tables.lease} where connection = ${connection} and holder = ${holder})
          order by id limit ${String(OUTBOX.batch)}
        ) as oldest
      ) as sized where coalesce(before, 0) < ${String(bytes)} order by sized.id`);
    return rows as unknown as OutboxRow[];
  }

  async remove(ids: string[]): Promise<void> {
    await this.run(sql`delete from ${this.tables.outbox}
      where connection = ${this.connection} and id = any(string_to_array(${ids.join()}::text, ',')::bigint[])`);
  }

  /** Moves rows to the delayed table until `dueAt`. They get no message id there, so `cancel` never claims to have stopped one. */
  async postpone(ids: string[], dueAt: number): Promise<void> {
    const { tables } = this;
    await this.run(sql`with stuck as (
        delete from ${tables.outbox}
        where connection = ${this.connection} and id = any(string_to_array(${ids.join()}::text, ',')::bigint[]) returning *
      ) insert into ${tables.delayed} (connection, due_at, partition_key, envelope, body)
      select connection, ${String(dueAt)}, partition_key, envelope, body from stuck order by id`);
  }

  async measure(): Promise<Measurement> {
    const { connection, tables } = this;
    const row = await this.one(sql`select count(*)::text as backlog, min(due_at)::text as oldest,
        (select count(*) from ${tables.delayed} where message_id is null and connection = ${connection})::text as stuck
      from ${tables.outbox} where connection = ${connection}`);
    return { backlog: Number(row.backlog), oldest: numberIn(row.oldest), stuck: Number(row.stuck) };
  }

  private run(statement: Statement): Promise<Row[]> {
    return this.driver.query(statement);
  }

  private async one(statement: Statement): Promise<Row> {
    return (await this.run(statement))[0]!;
  }
}
