import type { Driver } from './driver.js';
import type { InboxQueues } from './inbox-queues.js';
import { bigint, sql, storable, type Statement } from './sql.js';
import type { Tables } from './tables.js';

export interface InboxRecord {
  id: string;
  expiresAt: number;
}

/** `storable` never gives a backslash before a space, so no real queue has such a name. */
const derivedName = (storedQueue: string, suffix: string): string => `${storedQueue}\\ ${suffix}`;

/** The messages that one connection's `@Inbox` handlers have handled. */
export class InboxRecords {
  private readonly connection: string;

  constructor(
    private readonly driver: Driver<unknown>,
    private readonly tables: Tables,
    connection: string,
  ) {
    this.connection = storable(connection);
  }

  /** An insert whose values are all text. If it writes a row, the message is new and `add` is not needed. */
  openingInsertFor({ queue, replaced }: InboxQueues, record: InboxRecord): Statement | undefined {
    return replaced === undefined ? sql`${this.insert(storable(queue), record)} on conflict do nothing` : undefined;
  }

  /**
   * Records the message, and returns false if it was already handled. A concurrent duplicate blocks here until the
   * first transaction ends.
   */
  add({ queue, replaced }: InboxQueues, record: InboxRecord, transaction: unknown): Promise<boolean> {
    if (replaced === undefined) return this.addUnder(storable(queue), record, transaction);
    return this.addUnderBoth(storable(queue), storable(replaced), record, transaction);
  }

  /**
   * The message is recorded under both names, so that old and new instances see each other's work. A third record
   * tells that a successor wrote the old name's: two queues that replace the same one must each handle their copy.
   */
  private async addUnderBoth(own: string, old: string, record: InboxRecord, transaction: unknown): Promise<boolean> {
    const bySuccessor = derivedName(old, 'replaced');
    const added = new Set<string>();
    // The order is fixed, so that two instances cannot deadlock.
    for (const name of [own, old, bySuccessor].sort())
      if (await this.addUnder(name, record, transaction)) added.add(name);
    return added.has(own) && (added.has(old) || !added.has(bySuccessor));
  }

  /**
   * The first connection to handle an id holds the record under the queue's name, where instances of 0.2.0 look too.
   * Their own records name no connection, and count for all. Any further connection gets a record under a derived name.
   * It also prolongs the first record, without which its own would not be consulted.
   */
  private async addUnder(queue: string, record: InboxRecord, transaction: unknown): Promise<boolean> {
    const { connection, driver, tables } = this;
    const insert = this.insert(queue, record);
    if (await driver.changes(sql`${insert} on conflict do nothing`, transaction)) return true;
    const insertForOtherConnection = sql`with shared as (
        ${insert} on conflict (queue, message_id) do update
        set expires_at = greatest(earlier.expires_at, excluded.expires_at) where earlier.connection <> excluded.connection
        returning message_id
      ) insert into ${tables.inbox} (queue, message_id, expires_at, connection)
      select ${derivedName(queue, `on ${connection}`)}::text, message_id, ${bigint(record.expiresAt)}, ${connection}::text
      from shared on conflict do nothing`;
    return driver.changes(insertForOtherConnection, transaction);
  }

  private insert(queue: string, { id, expiresAt }: InboxRecord): Statement {
    return sql`insert into ${this.tables.inbox} as earlier (queue, message_id, expires_at, connection)
      values (${queue}, ${storable(id)}, ${bigint(expiresAt)}, ${this.connection})`;
  }
}
