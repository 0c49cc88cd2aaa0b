// Each library is described by the few members that are used, so that none has to be installed.
import type { EventEmitter } from 'node:events';
import { refuse, satisfies } from '../util/checks.js';
import { ignore } from '../util/waiting.js';
import { PostgresDatabase, type DatabaseOptions } from './database.js';
import { Abandoned, type Driver } from './driver.js';
import { sql, Statement, type Row } from './sql.js';
import type { RabbitDatabase } from '../runtime/module-options.js';

type Work<Transaction> = (transaction: Transaction) => Promise<unknown>;

const has = (value: unknown, method: string): boolean =>
  typeof (Object(value) as Record<string, unknown>)[method] === 'function';

function expectMethods(value: unknown, adapter: string, expectation: string, ...methods: string[]): void {
  satisfies(expectation, () => methods.every((method) => has(value, method)))(value, `The argument of ${adapter}`);
}

/** For a library that hides what PostgreSQL says of a command, such as that `COMMIT` rolled back after a swallowed error. */
function withCheckedCommit<Transaction>(
  driver: Omit<Driver<Transaction>, 'transact' | 'changes'>,
  begin: (work: Work<Transaction>) => Promise<unknown>,
): Driver<Transaction> {
  const transact = (work: Work<Transaction>): Promise<unknown> =>
    begin(async (transaction) => {
      const result = await work(transaction);
      await driver.query(sql`select 1`, transaction);
      return result;
    });
  const changes = async ({ parts, values }: Statement, transaction: Transaction): Promise<boolean> => {
    const returning = new Statement(parts.with(-1, `${parts.at(-1)} returning 1`), values);
    return (await driver.query(returning, transaction)).length > 0;
  };
  return Object.assign(driver, { transact, changes }) as Driver<Transaction>;
}

interface PgClient {
  query(text: string, values?: unknown[]): Promise<{ rows: unknown[]; command: string; rowCount: number | null }>;
  getTransactionStatus(): string | null;
  release(destroy?: boolean): void;
}

interface PgPool {
  options: { max?: number };
  query(text: string, values?: unknown[]): Promise<{ rows: unknown[] }>;
  connect(): Promise<unknown>;
}

const hearErrors = (emitter: EventEmitter): EventEmitter => emitter.off('error', ignore).on('error', ignore);

/** pg ends the process when a connection drops and nobody listens. Its statements are rejected all the same. */
function surviveRestarts(pool: PgPool): void {
  hearErrors(pool as unknown as EventEmitter)
    .off('acquire', hearErrors)
    .on('acquire', hearErrors);
}

const isIdle = (client: unknown): boolean =>
  has(client, 'getTransactionStatus') && !/[TE]/.test((client as PgClient).getTransactionStatus() ?? '');

/**
 * pg queues a statement behind a `ROLLBACK` that is on its way, and it would then commit by itself. Values are read only
 * when its turn has come, so by then the first one is null, with which no statement of ours changes a row.
 */
function whileOpen<T>(client: unknown, values: unknown[], run: (values: unknown[]) => Promise<T>): Promise<T> {
  if (values.length === 0 || !has(client, 'getTransactionStatus')) return run(values);
  let hasEnded = false;
  const toPostgres = (): unknown => {
    hasEnded = isIdle(client);
    return hasEnded ? null : values[0];
  };
  return run(values.with(0, { toPostgres })).finally(() => {
    if (hasEnded) throw new Error('The transaction has ended.');
  });
}

/** For a `Pool` of pg. A transaction is a client on which `BEGIN` has run. */
export function fromPg(pool: PgPool, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(pool, 'fromPg', 'a Pool of pg', 'query', 'connect', 'on');
  if (!('totalCount' in pool)) refuse('fromPg needs a Pool: the relay cannot share a single Client.');
  const { Client } = pool as { Client?: { prototype: object } };
  if (Client && !has(Client.prototype, 'getTransactionStatus'))
    refuse('fromPg needs pg 8.23 or later: an older client does not tell whether it is in a transaction.');
  surviveRestarts(pool);
  const driver: Driver<PgClient> = {
    expected: 'a client of pg on which BEGIN has run',
    poolSize: pool.options.max,
    canAbandon: true,
    isTransaction: (candidate) => has(candidate, 'getTransactionStatus') && !isIdle(candidate),
    query: async ({ text, values }, client) =>
      (await whileOpen(client, values, (bound) => (client ?? pool).query(text, bound))).rows as Row[],
    changes: async ({ text, values }, client) => (await client.query(text, values)).rowCount !== 0,
    async transact(work) {
      const client = (await pool.connect()) as PgClient;
      let isReusable = true;
      try {
        await client.query('begin');
        const result = await work(client);
        if (isIdle(client)) throw new Error('The transaction was ended by its handler. Leave that to @Inbox.');
        if ((await client.query('commit')).command !== 'COMMIT')
          throw new Error('The transaction is aborted: a statement in it failed, and its error was swallowed.');
        return result;
      } catch (error) {
        isReusable = !(error instanceof Abandoned) && (await client.query('rollback').then(Boolean, () => false));
        throw error;
      } finally {
        client.release(!isReusable);
      }
    },
  };
  return new PostgresDatabase(driver, options);
}

interface TypeOrmManager {
  queryRunner?: { isTransactionActive: boolean };
  query(text: string, values?: unknown[]): Promise<unknown>;
}

interface TypeOrmSource {
  driver: object;
  query(text: string, values?: unknown[]): Promise<unknown>;
  transaction(work: Work<TypeOrmManager>): Promise<unknown>;
}

/** For a `DataSource` of TypeORM. A transaction is the `EntityManager` of one. */
export function fromTypeOrm(dataSource: TypeOrmSource, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(dataSource, 'fromTypeOrm', 'a DataSource', 'query', 'transaction', 'createQueryRunner');
  const driver = withCheckedCommit<TypeOrmManager>(
    {
      expected: 'the EntityManager of an open transaction',
      // The pool is there only once the data source has been initialised.
      get poolSize() {
        return (dataSource.driver as { master?: PgPool }).master?.options.max;
      },
      canAbandon: false,
      isTransaction: (candidate) => (candidate as TypeOrmManager).queryRunner?.isTransactionActive === true,
      query({ text, values }, manager) {
        const client = (manager?.queryRunner as { databaseConnection?: unknown } | undefined)?.databaseConnection;
        return whileOpen(client, values, (bound) => (manager ?? dataSource).query(text, bound) as Promise<Row[]>);
      },
    },
    (work) => dataSource.transaction(work),
  );
  return new PostgresDatabase(driver, options);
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
  const driver = withCheckedCommit<PrismaTransaction>(
    {
      expected: 'the client that $transaction(async (tx) => …) gives',
      canAbandon: true,
      isTransaction: (candidate) => has(candidate, '$queryRawUnsafe') && !has(candidate, '$connect'),
      query: async ({ text, values }, tx) => (await (tx ?? client).$queryRawUnsafe(text, ...values)) as Row[],
    },
    (work) => client.$transaction(work, NO_PRISMA_LIMITS),
  );
  return new PostgresDatabase(driver, options);
}

interface DrizzleSession {
  client?: unknown;
  prepareQuery(query: { sql: string; params: unknown[] }): { execute(): Promise<Row[] | { rows: Row[] }> };
}

interface DrizzleTransaction {
  _: { session: object };
}

interface DrizzleDatabase extends DrizzleTransaction {
  $client?: unknown;
  transaction(work: Work<DrizzleTransaction>): Promise<unknown>;
}

const sessionOf = (db: DrizzleTransaction): DrizzleSession => db._.session as DrizzleSession;

/** For a Drizzle database on node-postgres, postgres.js or PGlite. A transaction is what `db.transaction` gives. */
export function fromDrizzle(db: DrizzleDatabase, options?: DatabaseOptions): RabbitDatabase {
  expectMethods(db, 'fromDrizzle', 'a Drizzle database', 'execute', 'transaction');
  const pool = Object(db.$client) as Partial<PgPool>;
  if ('totalCount' in pool) surviveRestarts(pool as PgPool);
  else if (has(pool, 'getTransactionStatus'))
    refuse('fromDrizzle needs a Pool: the relay cannot share a single Client.');
  // PGlite's transaction takes statements even after its rollback, so its one session is asked.
  const lite = pool as { isInTransaction?(): boolean };
  const driver = withCheckedCommit<DrizzleTransaction>(
    {
      expected: 'the transaction that db.transaction(async (tx) => …) gives, while it is open',
      poolSize: pool.options?.max,
      canAbandon: false,
      isTransaction: (candidate) =>
        has(candidate, 'rollback') &&
        '_' in candidate &&
        lite.isInTransaction?.() !== false &&
        !isIdle(sessionOf(candidate as DrizzleTransaction).client),
      async query({ text, values }, tx) {
        const session = sessionOf(tx ?? db);
        const result = await whileOpen(session.client, values, (params) =>
          session.prepareQuery({ sql: text, params }).execute(),
        );
        return Array.isArray(result) ? result : result.rows;
      },
    },
    (work) => db.transaction(work),
  );
  return new PostgresDatabase(driver, options);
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
  const driver = withCheckedCommit<KyselyTransaction>(
    {
      expected: 'a Transaction of Kysely',
      canAbandon: false,
      isTransaction: (candidate) => (candidate as KyselyTransaction).isTransaction === true,
      async query({ text, values }, trx) {
        // What CompiledQuery.raw makes.
        const query = { kind: 'RawNode', sqlFragments: [text], parameters: [] };
        const compiled = { sql: text, parameters: values, query, queryId: { queryId: 'warren' } };
        return (await (trx ?? db).executeQuery(compiled as never)).rows as Row[];
      },
    },
    (work) => db.transaction().execute(work),
  );
  return new PostgresDatabase(driver, options);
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
  const driver = withCheckedCommit<MikroOrmManager>(
    {
      expected: 'an EntityManager that is in a transaction',
      poolSize: (em.config.get('pool') as { max?: number } | undefined)?.max,
      canAbandon: false,
      isTransaction: (candidate) =>
        has(candidate, 'isInTransaction') && (candidate as MikroOrmManager).isInTransaction(),
      query: ({ parts, values }, manager) =>
        ((manager ?? fork()) as unknown as SqlManager).execute(parts.join('?'), values),
    },
    (work) => fork().transactional(work),
  );
  return new PostgresDatabase(driver, options);
}
