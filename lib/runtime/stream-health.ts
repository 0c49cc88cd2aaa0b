import { ifRecent, progressAt } from '../admin/queues/groups.js';
import type { Consumer } from '../consuming/consumer.js';
import type { StreamGap } from '../consuming/stream/position.js';
import { StreamSource } from '../consuming/stream/stream-source.js';
import { destinationAttributes } from '../telemetry/attributes.js';
import { ignore } from '../util/waiting.js';
import type { Services } from './services.js';

export const streamSourceOf = ({ sources }: Consumer): StreamSource | undefined =>
  [...sources.values()].find((source) => source instanceof StreamSource);

/** Adds gaps to health, and lag to the gauges. Both come from the instance whose turn it is. */
export function reportStreamHealth({ health, telemetry, connector }: Services, consumers: () => Consumer[]): void {
  health.add(() => {
    const gaps = consumers().flatMap((consumer): [string, StreamGap][] => {
      const gap = ifRecent(streamSourceOf(consumer)?.gap, connector.clock.now());
      return gap ? [[consumer.queue, gap]] : [];
    });
    return { fields: gaps.length > 0 ? { streamGaps: Object.fromEntries(gaps) } : {} };
  });
  telemetry.gauge({
    name: 'warren.stream.lag',
    unit: '{message}',
    description: 'The messages of a stream that a reader has yet to finish.',
    observe: async (record) => {
      for (const consumer of consumers()) {
        const position = connector.pair && streamSourceOf(consumer)?.position;
        const progress = position && (await progressAt(connector, position).catch(ignore));
        if (progress)
          record(progress.lag, { ...destinationAttributes(consumer.queue), 'warren.stream': progress.stream });
      }
    },
  });
}
