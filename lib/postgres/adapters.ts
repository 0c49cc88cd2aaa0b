// Each library is described by the few members that are used, so that none has to be installed.
import type { EventEmitter } from 'node:events';
import { refuse, satisfies } from '../util/checks.js';
import { ignore } from '../util/waiting.js';
import { PostgresDatabase, type DatabaseOptions } from './database.js';
import { TransactionAbandoned, withCheckedCommit, type Library, type Work } from './driver.js';
import { sql, type Row, type Statement } from './sql.js';
import type { RabbitDatabase } from '../runtime/module-options.js';

const has = (value: unknown, method: string): boolean => typeof Reflect.get(Object(value), method) === 'function';

function expectMethods(value: unknown, adapter: string, expectation: string, ...methods: string[]): void {
  satisfies(expectation, () => methods.every((method) => has(value, method)))(value, `The argument of ${adapter}`);
}

interface PgClient {
  query(text: string, values?: unknown[]): Promise<{ rows: unknown[]; rowCount: number | null }>;
  release(destroy?: boolean): void;
  escapeLiteral(text: string): string;
  getTransactionStatus?(): string | null;
  /** No statement runs or waits, except in `pipeline` mode. */
  readyForQuery?: boolean;
  pipeline?: boolean;
}

interface PgPool {
  options: { max?: number };
  query(text: string, values?: unknown[]): Promise<{ rows: unknown[] }>;
  connect(): Promise<unknown>;
}

const isPgClient = (candidate: unknown): boolean => has(candidate, 'escapeLiteral');

const ignoreErrorEvents = (emitter: EventEmitter): EventEmitter => emitter.off('error', ignore).on('error', ignore);

/** Without an error listener, pg crashes the process when a connection drops. Running statements are still rejected. */
function ignoreConnectionErrors(pool: PgPool): void {
  ignoreErrorEvents(pool as unknown as EventEmitter)
    .off('acquire', ignoreErrorEvents)
    .on('acquire', ignoreErrorEvents);
}

/**
 * The pool reuses a client for later transactions, so `work` gets a proxy that rejects queries once `work` has ended.
 */
async function withGuardedClient(client: PgClient, work: Work<PgClient>): Promise<void> {
  let isOpen = true;
  const query: PgClient['query'] = (...args) =>
    isOpen ? client.query(...args) : Promise.reject(new Error('The transaction has ended.'));
  try {
    await work(new Proxy(client, { get: (_, key): unknown => (key === 'query' ? query : Reflect.get(client, key)) }));
  } finally {
    isOpen = false;
  }
}

/** By SQLSTATE. */
const PG_COMMIT_FAILURES: Record<string, string> = {
  '25P01': 'The transaction was ended by its handler. Leave that to @Inbox.',
  '25P02': 'The transaction is aborted: a statement in it failed, and its error was swallowed.',
};

/** The savepoint fails where `COMMIT` alone would report no error and commit nothing. It costs no round trip. */
function commit(client: PgClient): Promise<unknown> {
  return client.query('savepoint warren; commit').catch((error: Error & { code?: string }) => {
    const reason = PG_COMMIT_FAILURES[error.code ?? ''];
    throw reason ? new Error(reason) : error;
  });
}

/** Resolves to whether `opening` has written a row. A query of two statements takes no parameters, so pg quotes the values. */
async function beginWith(client: PgClient, { parts, values }: Statement): Promise<boolean> {
  const insert = parts.reduce((text, part, index) => text + client.escapeLiteral(String(values[index - 1])) + part);
  const results: unknown = await client.query(`begin; ${insert}`);
  return (results as { rowCount: number }[])[1]?.rowCount === 1;
}

/** For a `Pool` of pg. A transaction is a client on which `BEGIN` has run. */
export function fromPg(pool: PgPool, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(pool, 'fromPg', 'a Pool of pg', 'query', 'connect', 'on');
  if (!('totalCount' in pool)) refuse('fromPg needs a Pool: the relay cannot share a single Client.');
  ignoreConnectionErrors(pool);
  const library: Library<PgClient> = {
    expected: 'a client of pg on which BEGIN has run',
    poolSize: pool.options.max,
    canAbandon: true,
    isTransaction: isPgClient,
    isKnownToBeOpen: (client) =>
      client.readyForQuery === true && !client.pipeline && client.getTransactionStatus?.() === 'T',
    query: async ({ text, values }, client) => (await (client ?? pool).query(text, values)).rows as Row[],
    changes: async ({ text, values }, client) => (await client.query(text, values)).rowCount !== 0,
    async transact(work, opening) {
      const client = (await pool.connect()) as PgClient;
      let isReusable = true;
      try {
        let hasInserted = false;
        if (opening) hasInserted = await beginWith(client, opening);
        else await client.query('begin');
        await withGuardedClient(client, (guarded) => work(guarded, hasInserted));
        await commit(client);
      } catch (error) {
        isReusable =
          !(error instanceof TransactionAbandoned) && (await client.query('rollback').then(Boolean, () => false));
        throw error;
      } finally {
        client.release(!isReusable);
      }
    },
  };
  return new PostgresDatabase(library, options);
}

interface TypeOrmManager {
  queryRunner?: { isTransactionActive: boolean };
  query(text: string, values?: unknown[]): Promise<unknown>;
}

interface TypeOrmSource {
  driver: object;
  createQueryRunner(): Pick<TypeOrmManager, 'query'> & { release(): Promise<void> };
  transaction(work: Work<TypeOrmManager>): Promise<unknown>;
}

/** For a `DataSource` of TypeORM. A transaction is the `EntityManager` of one. */
export function fromTypeOrm(dataSource: TypeOrmSource, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(dataSource, 'fromTypeOrm', 'a DataSource', 'query', 'transaction', 'createQueryRunner');
  const query: Library<TypeOrmManager>['query'] = async ({ text, values }, manager) => {
    if (manager) return (await manager.query(text, values)) as Row[];
    // typeorm-transactional makes `dataSource.query` join the caller's transaction.
    const runner = dataSource.createQueryRunner();
    try {
      return (await runner.query(text, values)) as Row[];
    } finally {
      await runner.release();
    }
  };
  const library: Library<TypeOrmManager> = {
    expected: 'the EntityManager of an open transaction',
    // The pool is there only once the data source has been initialised.
    get poolSize() {
      return (dataSource.driver as { master?: PgPool }).master?.options.max;
    },
    canAbandon: false,
    isTransaction: (candidate) => (candidate as TypeOrmManager).queryRunner?.isTransactionActive === true,
    query,
    transact: withCheckedCommit(query, (work) => dataSource.transaction(work)),
  };
  return new PostgresDatabase(library, options);
}

interface PrismaTransaction {
  $queryRawUnsafe(text: string, ...values: unknown[]): PromiseLike<unknown>;
}

interface PrismaClient extends PrismaTransaction {
  $transaction(work: Work<PrismaTransaction>, limits: { maxWait: number; timeout: number }): Promise<unknown>;
}

/** Prisma would give up on a busy pool after 2 s and on a handler after 5 s. The handler's `timeout` decides instead. */
const NO_PRISMA_LIMITS = { maxWait: 2 ** 31 - 1, timeout: 2 ** 31 - 1 };

/** For a `PrismaClient`. A transaction is the client that an interactive `$transaction` gives. */
export function fromPrisma(client: PrismaClient, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(client, 'fromPrisma', 'a PrismaClient', '$queryRawUnsafe', '$transaction', '$connect');
  const query: Library<PrismaTransaction>['query'] = async ({ text, values }, tx) => {
    const rows = await (tx ?? client).$queryRawUnsafe(text, ...values);
    // Prisma sends the statements of one turn as a batch. After a failure it skips the rest, and resolves them to nothing.
    if (!Array.isArray(rows)) throw new Error('An earlier statement of the transaction has failed.');
    return rows as Row[];
  };
  const library: Library<PrismaTransaction> = {
    expected: 'the client that $transaction(async (tx) => …) gives',
    canAbandon: true,
    isTransaction: (candidate) => has(candidate, '$queryRawUnsafe') && !has(candidate, '$connect'),
    query,
    transact: withCheckedCommit(query, (work) => client.$transaction(work, NO_PRISMA_LIMITS)),
  };
  return new PostgresDatabase(library, options);
}

interface DrizzleSession {
  prepareQuery(query: { sql: string; params: unknown[] }): { execute(): Promise<Row[] | { rows: Row[] }> };
  transaction(work: Work<DrizzleTransaction>, config?: unknown): Promise<unknown>;
}

interface DrizzleTransaction {
  _: { session: object };
}

interface DrizzleDatabase extends DrizzleTransaction {
  $client?: unknown;
  transaction(work: Work<DrizzleTransaction>): Promise<unknown>;
}

const sessionOf = (db: DrizzleTransaction): DrizzleSession => db._.session as DrizzleSession;

/**
 * Gives the sessions of the database's transactions that have ended. Drizzle keeps no such state, and a finished
 * transaction goes on using its connection, on which the pool may have begun somebody else's.
 */
function watchTransactions(db: DrizzleDatabase): WeakSet<DrizzleSession> {
  const ended = new WeakSet<DrizzleSession>();
  const session = sessionOf(db);
  const begin = session.transaction.bind(session);
  session.transaction = (work, config) =>
    begin(async (tx) => {
      try {
        return await work(tx);
      } finally {
        ended.add(sessionOf(tx));
      }
    }, config);
  return ended;
}

/** For a Drizzle database on node-postgres, postgres.js or PGlite. A transaction is what `db.transaction` gives. */
export function fromDrizzle(db: DrizzleDatabase, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(db, 'fromDrizzle', 'a Drizzle database', 'execute', 'transaction');
  if (!db.$client)
    refuse(
      'fromDrizzle needs the database that drizzle() of Drizzle 0.34.0 or later returns. An older version hides whether it has a pool, and on a single connection a message that was rolled back could be sent. Upgrade drizzle-orm.',
    );
  const pool = Object(db.$client) as Partial<PgPool>;
  if ('totalCount' in pool) ignoreConnectionErrors(pool as PgPool);
  else if (isPgClient(pool)) refuse('fromDrizzle needs a Pool: the relay cannot share a single Client.');
  const ended = watchTransactions(db);
  const query: Library<DrizzleTransaction>['query'] = async ({ text, values }, tx) => {
    const result = await sessionOf(tx ?? db)
      .prepareQuery({ sql: text, params: values })
      .execute();
    return Array.isArray(result) ? result : result.rows;
  };
  const library: Library<DrizzleTransaction> = {
    expected: 'the transaction that db.transaction(async (tx) => …) gives, while it is open',
    poolSize: pool.options?.max,
    canAbandon: false,
    isTransaction: (candidate) =>
      has(candidate, 'rollback') && '_' in candidate && !ended.has(sessionOf(candidate as DrizzleTransaction)),
    query,
    transact: withCheckedCommit(query, (work) => db.transaction(work)),
  };
  return new PostgresDatabase(library, options);
}

interface KyselyTransaction {
  isTransaction: boolean;
  executeQuery(query: never): Promise<{ rows: unknown[] }>;
}

interface Kysely extends KyselyTransaction {
  transaction(): { execute(work: Work<KyselyTransaction>): Promise<unknown> };
}

/** For a `Kysely`. A transaction is a `Transaction` or `ControlledTransaction`. */
export function fromKysely(db: Kysely, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(db, 'fromKysely', 'a Kysely', 'executeQuery', 'transaction');
  const query: Library<KyselyTransaction>['query'] = async ({ text, values }, trx) => {
    // What CompiledQuery.raw makes.
    const node = { kind: 'RawNode', sqlFragments: [text], parameters: [] };
    const compiled = { sql: text, parameters: values, query: node, queryId: { queryId: 'warren' } };
    return (await (trx ?? db).executeQuery(compiled as never)).rows as Row[];
  };
  const library: Library<KyselyTransaction> = {
    expected: 'a Transaction of Kysely',
    canAbandon: false,
    isTransaction: (candidate) => 'isTransaction' in candidate && candidate.isTransaction === true,
    query,
    transact: withCheckedCommit(query, (work) => db.transaction().execute(work)),
    // Kysely exports no version, so a finished transaction is tried.
    async checkVersion() {
      const finished = (await db.transaction().execute((trx) => Promise.resolve(trx))) as KyselyTransaction;
      if (await query(sql`select 1`, finished).then(Boolean, () => false))
        refuse(
          'fromKysely needs Kysely 0.28.11 or later. In this version a transaction that has ended still takes statements, so a message that was rolled back could be sent. Upgrade kysely.',
        );
    },
  };
  return new PostgresDatabase(library, options);
}

interface MikroOrmManager {
  config: { get(key: 'pool'): unknown };
  fork(options: { disableContextResolution: boolean }): MikroOrmManager;
  isInTransaction(): boolean;
  transactional(work: Work<MikroOrmManager>): Promise<unknown>;
}

interface SqlManager {
  execute(text: string, values: unknown[]): Promise<Row[]>;
}

/** For an `EntityManager` of MikroORM. A transaction is a manager that is in one. */
export function fromMikroOrm(em: MikroOrmManager, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(em, 'fromMikroOrm', 'the EntityManager of a SQL driver', 'execute', 'fork', 'transactional');
  const fork = (): MikroOrmManager => em.fork({ disableContextResolution: true });
  const query: Library<MikroOrmManager>['query'] = ({ parts, values }, manager) =>
    ((manager ?? fork()) as unknown as SqlManager).execute(parts.join('?'), values);
  const library: Library<MikroOrmManager> = {
    expected: 'an EntityManager that is in a transaction',
    poolSize: (em.config.get('pool') as { max?: number } | undefined)?.max,
    canAbandon: false,
    isTransaction: (candidate) => has(candidate, 'isInTransaction') && (candidate as MikroOrmManager).isInTransaction(),
    query,
    transact: withCheckedCommit(query, (work) => fork().transactional(work)),
  };
  return new PostgresDatabase(library, options);
}
