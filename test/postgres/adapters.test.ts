import { expect, test } from '@jest/globals';
import { fromDrizzle, fromKysely, fromMikroOrm, fromPg, fromPrisma, fromTypeOrm } from 'nestjs-warren/postgres';
import { drizzle } from 'drizzle-orm/node-postgres';
import pg from 'pg';
import { LIBRARIES } from '../support/postgres/libraries.js';
import { withPostgres } from '../support/postgres/suites.js';
import { describeOutboxWith } from './outbox-suite.js';

const describeWithPostgres = withPostgres();

for (const library of Object.keys(LIBRARIES)) describeOutboxWith(library, describeWithPostgres);

test('an adapter refuses what is not its library, and bad options', () => {
  for (const adapter of [fromPg, fromTypeOrm, fromPrisma, fromDrizzle, fromKysely, fromMikroOrm]) {
    for (const given of [undefined, { password: 'secret' }, 'postgres://app:secret@db/shop']) {
      expect(() => adapter(given as never)).toThrow(`The argument of ${adapter.name} must be`);
      expect(() => adapter(given as never)).not.toThrow('secret');
    }
  }
  expect(() => fromPg(new pg.Client() as never)).toThrow('needs a Pool');
  const pool = new pg.Pool();
  // Before 0.34.0, Drizzle's database has no $client.
  const oldDrizzle = Object.assign(drizzle(pool), { $client: undefined });
  expect(() => fromDrizzle(oldDrizzle)).toThrow('Drizzle 0.34.0 or later');
  expect(() => fromPg(pool, { schema: 'x'.repeat(64) })).toThrow('schema must be a name of 1 to 63 bytes');
  expect(() => fromPg(pool, { inboxRetention: 'long' })).toThrow('inboxRetention must be');
  expect(() => fromPg(pool, { table: 'x' } as never)).toThrow('table is not an option');
});
