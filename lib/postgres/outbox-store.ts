import { asText } from '../message/headers.js';
import { Header } from '../message/stored-format.js';
import type { CancelTarget } from '../runtime/database.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import type { Driver } from './driver.js';
import { toEnvelope, type OutboxMessage } from './envelope.js';
import type { Run } from './read-committed.js';
import { bigint, fieldsOf, optionalNumber, packed, sql, storable, Verbatim, type Row, type Statement } from './sql.js';
import { RELEASE_LOCK, type Tables } from './tables.js';

export interface Entry {
  message: OutboxMessage;
  dueAt: number;
  isDelayed: boolean;
  /** The entry replaces the delayed message that waits under this key. */
  delayKey?: string;
}

/**
 * The id locates a row, but ids can repeat after a database failover. The random token proves that it is the same row.
 */
export interface RowIdentity {
  id: string;
  token: string;
}

export interface OutboxRow extends RowIdentity {
  key: string | null;
  envelope: string;
  body: Buffer;
}

export interface Measurement {
  backlog: number;
  /** When the oldest of the backlog was due. */
  oldest: number | undefined;
  stuck: number;
}

const RETURNING_ID = sql`returning ${packed(sql`id`)}`;
const NULL = new Verbatim('null');
const NOTHING = new Verbatim('');
const REPLACING = sql`on conflict (connection, delay_key) where delay_key is not null do update set id = default,
  due_at = excluded.due_at, message_id = excluded.message_id, partition_key = excluded.partition_key,
  envelope = excluded.envelope, body = excluded.body`;

/**
 * Like `packed`, the prefixes keep result parsers away. Each value has a column of its own here, because a piece of a
 * string keeps the whole string in memory, and these rows are held by the thousand.
 */
const ROW_COLUMNS = sql`'=' || id::text as id, '=' || token::text as token, '=' || partition_key as key,
  '=' || envelope as envelope, '=' || encode(body, 'base64') as body`;

const withoutPrefix = (column: unknown): string => String(column).slice(1);

function toOutboxRow(row: Row): OutboxRow {
  const [id, token, key, envelope, body] = Object.values(row);
  return {
    id: withoutPrefix(id),
    token: withoutPrefix(token),
    key: typeof key === 'string' ? withoutPrefix(key) : null,
    envelope: withoutPrefix(envelope),
    body: Buffer.from(withoutPrefix(body), 'base64'),
  };
}

const bigints = (values: string[]): Statement => sql`string_to_array(${values.join()}::text, ',')::bigint[]`;

/** "is true" makes PostgreSQL hash the tokens. As a join or with "= any", it may compare each with every row. */
const hasTokenIn = (tokens: string[]): Statement => sql`((token in (select unnest(${bigints(tokens)}))) is true)`;

/**
 * The SQL for one connection's outbox rows. The relay's statements rely on no session state. A delete whose result is
 * needed is wrapped in a select, because some libraries return a different shape for a bare delete.
 */
export class OutboxStore {
  private readonly connection: string;

  /** `driver` runs statements in the application's transactions, and `run` all others. */
  constructor(
    private readonly driver: Driver<unknown>,
    private readonly run: Run,
    private readonly tables: Tables,
    connection: string,
  ) {
    this.connection = storable(connection);
  }

  /** Resolves to the row's id only if `wantsId` is set, because returning it makes the insert a little slower. */
  async insert(entry: Entry, transaction: unknown, wantsId: boolean): Promise<string | undefined> {
    const { connection, tables } = this;
    const { message, dueAt, isDelayed, delayKey } = entry;
    const { content, properties } = message;
    const partitionKey = asText(properties.headers?.[Header.partitionKey]);
    const key = partitionKey === undefined ? NULL : storable(partitionKey);
    const values = sql`${connection}, ${bigint(dueAt)}, ${key}, ${toEnvelope(message)}, ${content}`;
    const end = wantsId ? RETURNING_ID : NOTHING;
    const statement = isDelayed
      ? sql`insert into ${tables.delayed} (connection, due_at, partition_key, envelope, body, message_id, delay_key)
          values (${values}, ${storable(properties.messageId!)}, ${delayKey === undefined ? NULL : storable(delayKey)})
          ${delayKey === undefined ? NOTHING : REPLACING} ${end}`
      : sql`insert into ${tables.outbox} (connection, due_at, partition_key, envelope, body) values (${values}) ${end}`;
    const rows = await this.driver.query(statement, transaction);
    return wantsId ? rows.flatMap(fieldsOf)[0] : undefined;
  }

  /** Deletes a row again, in the transaction that inserted it. */
  async undoInsert(entry: Entry, id: string, transaction: unknown): Promise<void> {
    await this.driver.query(this.deleteInserted(entry, id), transaction);
  }

  /** Gives a delayed row its key, in the transaction that inserted it, and so replaces the row that had the key. */
  async assignKey(entry: Entry, id: string, delayKey: string, transaction: unknown): Promise<void> {
    const statement = sql`with inserted as (${this.deleteInserted(entry, id)} returning *)
      insert into ${this.tables.delayed} (connection, due_at, partition_key, envelope, body, message_id, delay_key)
      select connection, due_at, partition_key, envelope, body, message_id, ${storable(delayKey)}::text from inserted
      ${REPLACING}`;
    await this.driver.query(statement, transaction);
  }

  /** A row is either deleted here or moved by `releaseDue`: the row's lock admits only one of them. */
  async cancel(target: CancelTarget, transaction?: unknown): Promise<boolean> {
    const { connection, tables } = this;
    const statement =
      typeof target === 'string'
        ? sql`with gone as (
            delete from ${tables.delayed} where message_id = ${storable(target)} and connection = ${connection} returning 1
          ) select 1 from gone`
        : sql`select 1 where ${tables.name('cancel_delay_key')}(${connection}::text, ${storable(target.delayKey)}::text)`;
    return (await (transaction ? this.driver.query(statement, transaction) : this.run(statement))).length > 0;
  }

  /** Moves a batch of delayed messages into the outbox, one instance at a time, and resolves to how many. */
  async releaseDue(now: number): Promise<number> {
    const { connection, tables } = this;
    const [count] = await this.fields(sql`with due as (
        delete from ${tables.delayed} where ctid = any(array(
          select ctid from ${tables.delayed}
          where connection = ${connection} and due_at <= ${bigint(now)}
            and (select pg_try_advisory_xact_lock(${RELEASE_LOCK}))
          order by due_at, id limit ${bigint(OUTBOX.batchSize)} for update skip locked
        )) returning *
      ), moved as (
        insert into ${tables.outbox} (connection, due_at, partition_key, envelope, body)
        select connection, due_at, partition_key, envelope, body from due order by due_at, id returning 1
      ) select ${packed(sql`count(*)`)} from moved`);
    return Number(count);
  }

  /**
   * Reads the oldest rows that are not in flight, up to `bytes` in total. The first row may exceed that limit. There is
   * no cursor, because a row with a lower id may commit later.
   */
  async read(holder: string, inFlight: string[], bytes: number): Promise<OutboxRow[]> {
    const { connection, tables } = this;
    const rows = await this.run(sql`select ${ROW_COLUMNS} from (
        select *, sum(octet_length(body) + octet_length(envelope))
          over (order by id rows between unbounded preceding and 1 preceding) as before
        from (
          select * from ${tables.outbox}
          where connection = ${connection} and not ${hasTokenIn(inFlight)}
            and exists(select from ${tables.lease} where connection = ${connection} and holder = ${holder})
          order by id limit ${bigint(OUTBOX.batchSize)}
        ) as oldest
      ) as sized where coalesce(before, 0) < ${bigint(bytes)} order by sized.id`);
    return rows.map(toOutboxRow);
  }

  async remove(rows: RowIdentity[]): Promise<void> {
    await this.run(this.deleteRead(rows));
  }

  /** Moves rows to the delayed table until `dueAt`. They get no message id there, so `cancel` never claims to have stopped one. */
  async postpone(rows: RowIdentity[], dueAt: number): Promise<void> {
    await this.run(sql`with stuck as (${this.deleteRead(rows)} returning *)
      insert into ${this.tables.delayed} (connection, due_at, partition_key, envelope, body)
      select connection, ${bigint(dueAt)}, partition_key, envelope, body from stuck order by id`);
  }

  async measure(): Promise<Measurement> {
    const { connection, tables } = this;
    const postponed = sql`(select count(*) from ${tables.delayed} where message_id is null and connection = ${connection})`;
    const [backlog, oldest, stuck] = await this.fields(sql`select ${packed(sql`count(*)`, sql`min(due_at)`, postponed)}
      from ${tables.outbox} where connection = ${connection}`);
    return { backlog: Number(backlog), oldest: optionalNumber(oldest), stuck: Number(stuck) };
  }

  private deleteInserted({ dueAt, isDelayed }: Entry, id: string): Statement {
    return sql`delete from ${isDelayed ? this.tables.delayed : this.tables.outbox}
      where connection = ${this.connection} and due_at = ${bigint(dueAt)} and id = ${bigint(id)}`;
  }

  private deleteRead(rows: RowIdentity[]): Statement {
    return sql`delete from ${this.tables.outbox} where connection = ${this.connection}
      and id = any(${bigints(rows.map(({ id }) => id))}) and ${hasTokenIn(rows.map(({ token }) => token))}`;
  }

  private async fields(statement: Statement): Promise<string[]> {
    return (await this.run(statement)).flatMap(fieldsOf);
  }
}
