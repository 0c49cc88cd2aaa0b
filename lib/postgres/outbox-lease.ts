import { refuse } from '../util/checks.js';
import { quote } from '../util/errors.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import type { ReadCommitted, Run } from './read-committed.js';
import { fieldsOf, optionalNumber, packed, sql, storable, type Statement } from './sql.js';
import type { Tables } from './tables.js';

/** Where an application sends its outbox rows. */
export interface OutboxOwner {
  connection: string;
  /** One for each broker URL. */
  virtualHosts: readonly string[];
  namespace: string;
}

export interface LeaseStatus {
  /** The caller holds the lease now. */
  isHolder: boolean;
  hasRows: boolean;
  /** When the next delayed message is due. */
  nextDue: number | undefined;
}

const DEFAULT_ISOLATION = sql`current_setting('default_transaction_isolation')`;

/**
 * Controls who may send a connection's outbox rows. The rows belong to one virtual host and namespace, and only the
 * relay that holds the lease sends them.
 */
export class OutboxLease {
  private readonly connection: string;
  private virtualHost: string;

  constructor(
    private readonly statements: ReadCommitted,
    private readonly tables: Tables,
    private readonly owner: OutboxOwner,
  ) {
    this.connection = storable(owner.connection);
    this.virtualHost = storable(owner.virtualHosts[0] ?? '');
  }

  /** The first application to start becomes the owner of the rows. Any other is refused. */
  async claimOwnership(): Promise<void> {
    const { tables, owner } = this;
    const rows = await this.statements.run(sql`with owner as (
        insert into ${tables.lease} as lease (connection, holder, expires_at, virtual_host, namespace)
        values (${this.connection}, '', '-infinity', ${this.virtualHost}, ${owner.namespace})
        on conflict (connection) do update set virtual_host = coalesce(lease.virtual_host, excluded.virtual_host),
          namespace = coalesce(lease.namespace, excluded.namespace)
        returning virtual_host, namespace
      ) select ${packed(sql`virtual_host`, sql`namespace`, DEFAULT_ISOLATION)} from owner`);
    const [virtualHost = '', namespace = '', isolation] = rows.flatMap(fieldsOf);
    this.statements.noteDefault(isolation);
    if (namespace !== owner.namespace || !owner.virtualHosts.map(storable).includes(virtualHost))
      refuse(
        `The outbox in schema ${quote(tables.schema)} belongs to virtual host ${quote(virtualHost)} and namespace ` +
          `${quote(namespace)}, but this application uses ${quote(this.virtualHost)} and ${quote(owner.namespace)}. ` +
          'Give each service its own schema in the options of the database adapter. If this service has moved, ' +
          'update virtual_host and namespace in the table warren_outbox_lease.',
      );
    this.virtualHost = virtualHost;
  }

  /** Whether the database that `run` reaches has this application as the owner. */
  async isOwnerIn(run: Run): Promise<boolean> {
    return (await run(sql`select 1 from ${this.tables.lease} where ${this.isOurs}`)).length > 0;
  }

  /**
   * Reads the state of the outbox. Given a `holder`, it also renews that holder's lease, or takes the lease if it is
   * free and there are rows to send. Otherwise it writes nothing.
   */
  async poll(holder: string | null): Promise<LeaseStatus> {
    const { connection, isOurs, tables } = this;
    const fields = packed(
      sql`exists(select from ${tables.lease} where ${isOurs})`,
      sql`exists(select from claimed)`,
      sql`busy`,
      sql`(select min(due_at) from ${tables.delayed} where connection = ${connection})`,
      DEFAULT_ISOLATION,
    );
    const rows = await this.statements.run(sql`with given as (
        select ${holder}::text as candidate,
          (select min(id) from ${tables.outbox} where connection = ${connection}) is not null as busy
      ), claimed as (
        update ${tables.lease} set holder = candidate, expires_at = now() + ${`${OUTBOX.lease} ms`}::text::interval
        from given where ${isOurs} and candidate is not null
          and case when expires_at > now() then holder = candidate else busy end
        returning 1
      ) select ${fields} from given`);
    const [isOwner, isHolder, hasRows, nextDue, isolation] = rows.flatMap(fieldsOf);
    this.statements.noteDefault(isolation);
    if (isOwner === 't')
      return { isHolder: isHolder === 't', hasRows: hasRows === 't', nextDue: optionalNumber(nextDue) };
    // The record of the owner was deleted or changed while this application ran.
    await this.claimOwnership();
    return this.poll(holder);
  }

  async release(holder: string): Promise<void> {
    await this.statements.run(sql`update ${this.tables.lease} set expires_at = '-infinity'
      where connection = ${this.connection} and holder = ${holder}`);
  }

  private get isOurs(): Statement {
    return sql`connection = ${this.connection}
      and virtual_host = ${this.virtualHost} and namespace = ${this.owner.namespace}`;
  }
}
