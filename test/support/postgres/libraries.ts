// Each database library behind one face. `note` writes through the library's own API, as its users would.
import { createRequire } from 'node:module';
import pg from 'pg';
import type { RabbitDatabase } from 'nestjs-warren';
import {
  fromDrizzle,
  fromKysely,
  fromMikroOrm,
  fromPg,
  fromPrisma,
  fromTypeOrm,
  type DatabaseOptions,
} from 'nestjs-warren/postgres';
import { newestPrismaClient, oldestPrismaClient } from './prisma.js';

export interface Library {
  adapter(options?: DatabaseOptions): RabbitDatabase;
  transaction<T>(work: (tx: any) => Promise<T>): Promise<T>;
  /** Both take a transaction, or `root`. */
  note(tx: any, text: string): unknown;
  execute(tx: any, text: string): Promise<unknown>;
  /** What users might pass for a transaction by mistake. */
  root: object;
  close(): Promise<unknown>;
}

const require = createRequire(import.meta.url);

type Open = (url: string, max: number) => Promise<Library>;

function onPg(pool): Library {
  return {
    adapter: (options) => fromPg(pool, options),
    async transaction(work) {
      const client = await pool.connect();
      try {
        await client.query('begin');
        const result = await work(client);
        await client.query('commit');
        return result;
      } catch (error) {
        await client.query('rollback');
        throw error;
      } finally {
        client.release();
      }
    },
    note: (client, text) => client.query('insert into notes (text) values ($1)', [text]),
    execute: (client, text) => client.query(text),
    root: pool,
    close: () => pool.end(),
  };
}

async function onTypeOrm({ DataSource, EntitySchema }, driver, url, poolSize): Promise<Library> {
  const Note = new EntitySchema({
    name: 'notes',
    columns: { id: { type: Number, primary: true, generated: true }, text: { type: String } },
  });
  const options = { type: 'postgres', driver, url, extra: { max: poolSize }, entities: [Note] };
  const source = await new DataSource(options).initialize();
  return {
    adapter: (options) => fromTypeOrm(source, options),
    transaction: (work) => source.transaction(work),
    note: (manager, text) => manager.insert(Note, { text }),
    execute: (manager, text) => manager.query(text),
    root: source.manager,
    close: () => source.destroy(),
  };
}

function onPrisma(prisma, poolSize, close = () => prisma.$disconnect()): Library {
  return {
    adapter: (options) => fromPrisma(prisma, { poolSize, ...options }),
    transaction: (work) => prisma.$transaction(work, { maxWait: 20_000, timeout: 20_000 }),
    note: async (tx, text) => tx.note.create({ data: { text } }),
    execute: async (tx, text) => tx.$executeRawUnsafe(text),
    root: prisma,
    close,
  };
}

function onDrizzle(db, { pgTable, text }): Library {
  const notes = pgTable('notes', { text: text() });
  return {
    adapter: (options) => fromDrizzle(db, options),
    transaction: (work) => db.transaction(work),
    note: (tx, text) => tx.insert(notes).values({ text }).execute(),
    execute: async (tx, text) => tx.execute(text),
    root: db,
    close: () => db.$client.end(),
  };
}

function onKysely({ CamelCasePlugin, Kysely, PostgresDialect, sql }, pool): Library {
  pool.on('error', () => {}).on('connect', (client) => client.on('error', () => {}));
  const db = new Kysely({ dialect: new PostgresDialect({ pool }), plugins: [new CamelCasePlugin()] });
  return {
    adapter: (options) => fromKysely(db, { poolSize: pool.options.max, ...options }),
    transaction: (work) => db.transaction().execute(work),
    note: (trx, text) => trx.insertInto('notes').values({ text }).execute(),
    execute: (trx, text) => sql.raw(text).execute(trx),
    root: db,
    close: () => db.destroy(),
  };
}

export const LIBRARIES: Record<string, Open> = {
  pg: async (connectionString, max) => onPg(new pg.Pool({ connectionString, max })),

  TypeORM: async (url, max) => onTypeOrm(await import('typeorm'), pg, url, max),

  async Prisma(connectionString, max) {
    const PrismaClient = await newestPrismaClient();
    const { PrismaPg } = require('@prisma/adapter-pg');
    return onPrisma(new PrismaClient({ adapter: new PrismaPg({ connectionString, max }) }), max);
  },

  async Drizzle(connectionString, max) {
    const { drizzle } = await import('drizzle-orm/node-postgres');
    return onDrizzle(drizzle(new pg.Pool({ connectionString, max })), await import('drizzle-orm/pg-core'));
  },

  async 'Drizzle on postgres.js'(url, max) {
    const { drizzle } = await import('drizzle-orm/postgres-js');
    return onDrizzle(drizzle({ connection: { url, max, onnotice() {} } }), await import('drizzle-orm/pg-core'));
  },

  Kysely: async (connectionString, max) => onKysely(await import('kysely'), new pg.Pool({ connectionString, max })),

  async MikroORM(clientUrl, max) {
    const { EntitySchema, MikroORM } = require('@mikro-orm/postgresql');
    const Note = new EntitySchema({
      name: 'Note',
      tableName: 'notes',
      properties: { id: { type: 'number', primary: true }, text: { type: 'string' } },
    });
    const orm = await MikroORM.init({ clientUrl, entities: [Note], pool: { min: 0, max }, ensureDatabase: false });
    return {
      adapter: (options) => fromMikroOrm(orm.em, options),
      transaction: (work) => orm.em.fork().transactional(work),
      // Written by the flush at the end of the transaction.
      note: (em, text) => em.create(Note, { text }),
      execute: (em, text) => em.execute(text),
      root: orm.em.fork(),
      close: () => orm.close(),
    };
  },
};

/** Drizzle knows a pool by the class of the pg that is installed under its usual name, so only the clients are old. */
const oldestPool = (connectionString, max) =>
  new pg.Pool({ connectionString, max, Client: require('pg-oldest').Client });

/** The oldest versions that the manual names. package.json installs them under aliases. */
export const OLDEST_LIBRARIES: Record<string, Open> = {
  'pg 8.0.3': async (connectionString, max) => onPg(new (require('pg-oldest').Pool)({ connectionString, max })),

  'TypeORM 0.3.0 on pg 8.0.3': (url, max) => onTypeOrm(require('typeorm-oldest'), require('pg-oldest'), url, max),

  async 'Prisma 6.0.0'(connectionString, max) {
    const PrismaClient = await oldestPrismaClient();
    const { PrismaPg } = require('prisma-adapter-pg-oldest');
    const { Pool } = createRequire(require.resolve('prisma-adapter-pg-oldest'))('pg');
    const pool = new Pool({ connectionString, max });
    const prisma = new PrismaClient({ adapter: new PrismaPg(pool) });
    return onPrisma(prisma, max, () => prisma.$disconnect().then(() => pool.end()));
  },

  async 'Drizzle 0.34.0 on pg 8.0.3'(url, max) {
    const { drizzle } = require('drizzle-orm-oldest/node-postgres');
    return onDrizzle(drizzle(oldestPool(url, max)), require('drizzle-orm-oldest/pg-core'));
  },

  async 'Drizzle 0.34.0 on postgres.js 3.4.0'(url, max) {
    const { drizzle } = require('drizzle-orm-oldest/postgres-js');
    const client = require('postgres-oldest')(url, { max, onnotice() {} });
    return onDrizzle(drizzle(client), require('drizzle-orm-oldest/pg-core'));
  },

  'Kysely 0.28.11 on pg 8.0.3': async (url, max) => onKysely(require('kysely-oldest'), oldestPool(url, max)),
};

export const EVERY_LIBRARY: Record<string, Open> = {
  ...LIBRARIES,
  ...OLDEST_LIBRARIES,
  'Kysely 0.28.10': async (url, max) => onKysely(require('kysely-refused'), oldestPool(url, max)),
};
