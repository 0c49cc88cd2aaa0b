import { hasSingleActiveConsumer } from '../../topology/plan/topology.js';
import { OrderedSource } from './ordered-source.js';
import { QueueSource } from './queue-source.js';
import { SerialSource } from './serial-source.js';
import type { Source, SourceHost, SourceServices, SourceSettings } from './source.js';

/** Call it once the topology is declared: a queue that someone else made may have a single active consumer. */
export function createSource(
  services: SourceServices,
  host: SourceHost,
  settings: SourceSettings,
  isOrdered: boolean,
): Source {
  const { least, most } = settings.prefetch;
  if (hasSingleActiveConsumer(services.topology.queue(settings.name))) {
    // If a consumer that a higher priority has outranked ends with a message unacked, RabbitMQ 4.3 stalls the queue.
    const options = { consumerTag: settings.options.consumerTag };
    return new OrderedSource(services, host, { ...settings, options, prefetch: { least: most, most } });
  }
  if (!isOrdered) return new QueueSource(services, host, settings);
  return new (least < most ? SerialSource : OrderedSource)(services, host, settings);
}
