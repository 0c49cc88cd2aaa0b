import { expect, test } from '@jest/globals';
import { hasPostgres } from '../../support/postgres/server.js';
import { describeOnVersions, newest } from '../../support/rabbit/suites.js';
import { FAULTS } from './faults.js';
import { runTransfers } from './transfers.js';

/** By default a retry whose hop met a dying node waits three minutes for RabbitMQ to try again. */
const advancedConfig = '[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 2000}]}].';

describeOnVersions(
  'transfers under chaos',
  (version) => {
    test('each committed one takes effect once, and no other at all', async () => {
      // With one node, killing it is restarting the cluster.
      const kinds = Object.keys(FAULTS).filter((kind) => kind !== 'kill a node');
      const run = { nodes: 1, transfers: 3000, faults: kinds.length, patience: 120_000 };
      const report = await runTransfers({ version, advancedConfig, kinds, ...run });
      expect(report.violations).toEqual([]);
      expect(report.committed).toBeGreaterThanOrEqual(3000);
      expect(report.rolledBack).toBeGreaterThan(0);
      expect(report.forgottenInFailovers.debits).toBeGreaterThan(0);
    }, 300_000);

    test('the audit finds a write that is made beside the transaction', async () => {
      const { violations } = await runTransfers({ version, nodes: 1, transfers: 600, faults: 0, leaks: true });
      expect(violations).toMatchObject([{ what: 'credits repeated' }]);
    }, 120_000);
  },
  { only: (version) => newest(version) && (hasPostgres || Boolean(process.env.CI)) },
);
