// docs/memory-broker.md has the command for longer runs.
import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { MODELLED } from '../conformance/suite.js';
import { createVhost } from '../support/rabbit/management.js';
import { describeOnSharedNodes } from '../support/rabbit/suites.js';
import { compare } from './compare.js';
import { sequences } from './steps.js';

const RUNS = Number(process.env.WARREN_DIFFERENTIAL_RUNS ?? 64);
const SEED = Number(process.env.WARREN_DIFFERENTIAL_SEED ?? 1);
/** A sequence mostly waits for RabbitMQ, so several run side by side. */
const LANES = 4;
const SHRINKING_TIME = 60_000;

const QUICK = { patience: 1000, pause: 0 };
const CAREFUL = { patience: 10_000, pause: 50 };

describeOnSharedNodes('random sequences', (node) => {
  if (!MODELLED.includes(node.version)) {
    return test.skip(`need RabbitMQ ${MODELLED.join(' or ')}: the memory broker does not model ${node.version}`, () => {});
  }

  test(
    'look the same to a client as on the memory broker',
    async () => {
      const vhost = await createVhost(node, crypto.randomUUID().slice(0, 6));
      const total = { sequences: 0, steps: 0, replays: 0 };
      let giveUpShrinkingAt = Infinity;

      const property = fc.asyncProperty(sequences, async (steps) => {
        if (performance.now() > giveUpShrinkingAt) return;
        let { played, difference } = await compare(steps, node.version, vhost, QUICK);
        if (difference) {
          // A step can overtake work that the one before left inside RabbitMQ, where no client sees it end.
          total.replays++;
          ({ played, difference } = await compare(steps, node.version, vhost, CAREFUL));
        }
        total.sequences++;
        total.steps += played.length;
        if (!difference) return;
        giveUpShrinkingAt = Math.min(giveUpShrinkingAt, performance.now() + SHRINKING_TIME);
        const step = played.at(-1);
        expect({ step, seen: difference.memory }).toEqual({ step, seen: difference.rabbit });
      });

      const lanes = await Promise.allSettled(
        Array.from({ length: LANES }, (_, lane) =>
          fc.assert(property, {
            seed: SEED * LANES + lane,
            numRuns: Math.ceil(RUNS / LANES),
            includeErrorInReport: true,
          }),
        ),
      );
      await vhost.delete();
      for (const lane of lanes) if (lane.status === 'rejected') throw lane.reason;
      expect(total.sequences).toBeGreaterThanOrEqual(RUNS);
      if (process.env.WARREN_DIFFERENTIAL_RUNS) console.log(`RabbitMQ ${node.fullVersion}, seed ${SEED}:`, total);
    },
    3 * SHRINKING_TIME + RUNS * 1000,
  );
});
