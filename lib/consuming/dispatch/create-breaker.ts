import type { ForwardingServices } from '../../forwarding/forwarder.js';
import { describeError } from '../../message/describe.js';
import { formatDuration } from '../../util/duration.js';
import { quote } from '../../util/errors.js';
import type { Source } from '../source/source.js';
import { Breaker, type BreakerHost, type BreakerRule } from './breaker.js';

/** A queue's breaker, which tells the log and the application of each change, and has the sources look for probes. */
export function createBreaker(
  { connector, logger }: ForwardingServices,
  queue: string,
  rule: BreakerRule,
  host: Pick<BreakerHost, 'promote' | 'wake' | 'hasOtherWork'> & { sources: ReadonlyMap<string, Source> },
): Breaker {
  const lookFurther = (): void => host.sources.forEach((source) => source.lookFurther());
  return new Breaker(rule, {
    ...host,
    clock: connector.clock,
    stayedOpen: lookFurther,
    opened(error) {
      logger.warn(
        `The breaker of ${quote(queue)} is open after ${rule.failures} failures in a row, and tries one message every ${formatDuration(rule.coolDown)}. ${describeError(error)}`,
      );
      connector.events.emit('breaker', queue, 'open');
      lookFurther();
    },
    closed() {
      logger.log(`The breaker of ${quote(queue)} is closed again.`);
      connector.events.emit('breaker', queue, 'closed');
      host.sources.forEach((source) => source.endLookAhead());
    },
  });
}
