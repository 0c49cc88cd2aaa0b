import { afterAll, beforeAll, beforeEach, expect, test } from '@jest/globals';
import type { DatabaseOptions } from 'nestjs-warren/postgres';
import { until } from '../waiting.js';
import { describeOnBrokers, type AppDefinition, type World } from '../world.js';
import { EVERY_LIBRARY } from './libraries.js';
import { removeGeneratedClients } from './prisma.js';
import { hasPostgres, query, REMEDY, startPostgres } from './server.js';

interface Setting extends AppDefinition {
  library?: string;
  poolSize?: number;
  url?: string;
  adapter?: DatabaseOptions;
}

/** An empty database with a table `notes`, and the applications on it. */
export class Site {
  server!: Awaited<ReturnType<typeof startPostgres>>;
  name!: string;
  world!: World;

  get url() {
    return this.server.urlOf(this.name);
  }

  query(text: string, values?: unknown[]) {
    return query(this.url, text, values);
  }

  async notes() {
    return (await this.query('select text from notes order by id')).map(({ text }) => text);
  }

  async count(table: string) {
    return Number((await this.query(`select count(*) from warren.warren_${table}`))[0].count);
  }

  /** Waits until every message in the outbox has been confirmed or parked. */
  drained() {
    return until(async () => expect(await this.count('outbox')).toBe(0), 25_000);
  }

  /** Boots an application with a pool of its own. `send` commits one message. */
  async start({ library = 'pg', poolSize = 5, url = this.url, adapter, options, ...definition }: Setting = {}) {
    const db = await EVERY_LIBRARY[library](url, poolSize);
    this.world.onClose(() => db.close());
    const app = await this.world.start({ ...definition, options: { database: db.adapter(adapter), ...options } });
    const send = (to, payload, publishOptions = {}) =>
      db.transaction((outbox) => app.client.publish(to, payload, { ...publishOptions, outbox }));
    return { ...app, db, send };
  }
}

/** Starts one private PostgreSQL for the file, and gives its `describeOnBrokers`. Every test gets an empty database. */
export function withPostgres() {
  const site = new Site();
  if (!hasPostgres) {
    const complaint = `PostgreSQL or PgBouncer is not installed. To get them, ${REMEDY}.`;
    if (process.env.CI) throw new Error(complaint);
    process.stderr.write(`Not tested: ${complaint}\n`);
    return (title: string) => test.skip(title, () => {});
  }
  beforeAll(async () => void (site.server = await startPostgres()), 120_000);
  afterAll(() => Promise.all([site.server.dispose(), removeGeneratedClients()]), 120_000);

  return (
    title: string,
    define: (world: World, site: Site) => void,
    filter?: Parameters<typeof describeOnBrokers>[2],
  ) =>
    describeOnBrokers(
      title,
      (world) => {
        beforeEach(async () => {
          Object.assign(site, { world, name: await site.server.createDatabase() });
          await site.query('create table notes (id serial primary key, text text not null)');
        });
        define(world, site);
      },
      filter,
    );
}

/** For what the broker has no part in. */
export const inMemory = { only: (world: World) => !world.node };
