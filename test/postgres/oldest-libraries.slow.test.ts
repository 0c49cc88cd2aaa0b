import { expect, test } from '@jest/globals';
import { OLDEST_LIBRARIES } from '../support/postgres/libraries.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { describeInboxWith } from './inbox-suite.js';
import { describeOutboxWith } from './outbox-suite.js';

const describeWithPostgres = withPostgres();

for (const library of Object.keys(OLDEST_LIBRARIES)) {
  describeOutboxWith(library, describeWithPostgres);
  describeInboxWith(library, describeWithPostgres);
}

describeWithPostgres(
  'a version whose finished transactions still take statements',
  (_world, site) => {
    test('is refused at start-up, by name', async () => {
      await expect(site.start({ library: 'Kysely 0.28.10' })).rejects.toThrow('needs Kysely 0.28.11 or later');
    });
  },
  inMemory,
);
