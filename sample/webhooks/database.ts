import { drizzle as onPostgres } from 'drizzle-orm/node-postgres';
import { boolean, integer, pgTable, text, uuid, type PgDatabase, type PgQueryResultHKT } from 'drizzle-orm/pg-core';
import { drizzle as onPglite } from 'drizzle-orm/pglite';

export const endpoints = pgTable('endpoints', {
  id: uuid().primaryKey(),
  tenant: text().notNull(),
  url: text().notNull(),
  enabled: boolean().notNull(),
});

/** The webhooks that were given up, and that no digest has reported yet. */
export const failures = pgTable('failures', {
  tenant: text().notNull(),
  event: text().notNull(),
});

/** How many webhooks each tenant has been sent. */
export const usage = pgTable('usage', {
  tenant: text().primaryKey(),
  webhooks: integer().notNull(),
});

/** The database, or a transaction on it. */
export type Database = PgDatabase<PgQueryResultHKT>;
export const DATABASE = Symbol('database');

/** With no URL, PostgreSQL runs inside this process. */
export async function openDatabase(url?: string) {
  const db = url ? onPostgres(url) : onPglite();
  await db.execute('create table if not exists endpoints (id uuid primary key, tenant text, url text, enabled bool)');
  await db.execute('create table if not exists failures (tenant text, event text)');
  await db.execute('create table if not exists usage (tenant text primary key, webhooks int)');
  const { $client } = db;
  return { db: db as Database, close: () => ('end' in $client ? $client.end() : $client.close()) };
}
