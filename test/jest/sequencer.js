// With no record of an earlier run, as in CI, jest starts with the largest files. A small file that takes long would
// start last, and the other workers would have nothing to do while it runs.
import Sequencer from '@jest/test-sequencer';

const LONG_FOR_THEIR_SIZE = [
  /\/(chaos|transfers|install|hosted-broker|big-bodies|look-ahead\.slow|faults\/young-queues)\.test\.ts$/,
  /\/(simulate|webhooks|healthy-messages|ordered-retries|fair-keys|per-key-limits|adapters|inbox|tenant)\.test\.ts$/,
];

const isLong = ({ path }) => LONG_FOR_THEIR_SIZE.some((pattern) => pattern.test(path));

export default class extends Sequencer {
  sort(tests) {
    return super.sort(tests).sort((a, b) => isLong(b) - isLong(a));
  }
}
