import { hasSingleActiveConsumer } from '../../topology/plan/topology.js';
import { DEFAULTS } from '../../util/defaults.js';
import { ReplaySource } from '../stream/replay-source.js';
import { StreamSource, type StreamSettings } from '../stream/stream-source.js';
import { LookAheadSource } from './look-ahead-source.js';
import { OrderedSource } from './ordered-source.js';
import { QueueSource } from './queue-source.js';
import { SerialSource } from './serial-source.js';
import type { Source, SourceHost, SourceServices, SourceSettings } from './source.js';

const SOURCES = { none: QueueSource, delivery: SerialSource, keys: OrderedSource };

/** What the options promise: no order, first attempts in the order of delivery, or the order of each key. */
export type Order = keyof typeof SOURCES;

/** Call it once the topology is declared: a queue that someone else made may have a single active consumer. */
export function createSource(
  services: SourceServices,
  host: SourceHost,
  settings: SourceSettings,
  { order, looksAhead, stream }: { order: Order; looksAhead: boolean; stream?: StreamSettings },
): Source {
  const { most } = settings.prefetch;
  if (stream) {
    // A group's second source is its own queue.
    const [reader] = host.sources.values();
    if (!(reader instanceof StreamSource)) return new StreamSource(services, host, settings, stream);
    const prefetch = { least: DEFAULTS.prefetch, most: DEFAULTS.prefetch };
    return new ReplaySource(services, host, { ...settings, prefetch }, reader);
  }
  // A queue that is being replaced is not in the plan, and its last consumer may have looked ahead too.
  if (looksAhead || hasSingleActiveConsumer(services.topology.queue(settings.name))) {
    // If a consumer that a higher priority has outranked ends with a message unacked, RabbitMQ 4.3 stalls the queue.
    const options = { consumerTag: settings.options.consumerTag };
    return new (looksAhead ? LookAheadSource : OrderedSource)(services, host, {
      ...settings,
      options,
      prefetch: { least: most, most },
    });
  }
  return new SOURCES[order](services, host, settings);
}
