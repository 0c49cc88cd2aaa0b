import { expect, test } from '@jest/globals';
import { describeOnVersions, newest } from '../support/rabbit/suites.js';
import { runChaos } from './chaos.js';
import { FAULTS } from './faults.js';

const kinds = Object.keys(FAULTS);
/** By default a delay whose hop met a dying node waits three minutes for RabbitMQ to try again. */
const advancedConfig = '[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 2000}]}].';

describeOnVersions(
  'under chaos',
  (version) => {
    test('a cluster that meets every kind of fault loses nothing, and no promise is broken', async () => {
      const report = await runChaos({ version, advancedConfig, seed: 1, messages: 5000, faults: kinds.length });
      expect(report.violations).toEqual([]);
      expect(Object.keys(report.faults).sort()).toEqual(kinds.toSorted());
      expect(report.publishes.confirmed).toBeGreaterThanOrEqual(5000);
      // Each check had something to judge.
      const judged = [
        report.publishes['not-sent'],
        report.requests.replied,
        report.parked['as planned'],
        ...['keyed', 'streamed', 'feature', 'slow', 'stray', 'hot', 'waiting', 'limited', 'bystander'].map(
          (kind) => report.confirmedByKind[kind],
        ),
        report.delayLatenessMs.count,
        report.retryLatenessMs.count,
        report.ticks,
      ];
      for (const count of judged) expect(count).toBeGreaterThan(0);
    }, 600_000);

    test('the ledger finds what a handler loses by acking first, and the disorder that comes of leaving keys out', async () => {
      const twoKills = { nodes: 1, kinds: ['kill a consumer'], faults: 2, messages: 4000, patience: 5000 };
      const { violations } = await runChaos({ version, ...twoKills, ackFirst: true, ignoreKeys: true });
      expect(violations).toMatchObject([{ what: 'lost' }, { what: expect.stringContaining('of its key') }]);
    }, 120_000);
  },
  { only: newest },
);
