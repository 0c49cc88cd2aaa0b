import { isRecord } from '../util/checks.js';
import { quote, TopologyError } from '../util/errors.js';
import type { FieldTable } from '../message/message.js';
import { isBuiltInExchange, type Topology } from '../topology/plan/topology.js';

const fitsJson = (value: unknown): boolean =>
  typeof value !== 'object' ||
  value === null ||
  (!Buffer.isBuffer(value) && !(isRecord(value) && '!' in value) && Object.values(value).every(fitsJson));

function argumentsOf(owner: string, table: FieldTable): FieldTable {
  if (fitsJson(table)) return table;
  throw new TopologyError(
    `An argument for ${quote(owner)} holds bytes or a typed field, which definitions cannot express.`,
  );
}

/** What RabbitMQ imports. An exclusive queue belongs to a connection, so no operator can make it. */
export function toDefinitions({ exchanges, queues, bindings }: Topology, vhost: string): object {
  const exclusive = new Set(queues.filter((queue) => queue.exclusive).map(({ name }) => name));
  const common = ({
    name,
    durable,
    autoDelete,
    arguments: table,
  }: (typeof exchanges | typeof queues)[number]): object => ({
    name,
    vhost,
    durable,
    auto_delete: autoDelete,
    arguments: argumentsOf(name, table),
  });
  return {
    exchanges: exchanges
      .filter(({ name }) => !isBuiltInExchange(name))
      .map((exchange) => ({ ...common(exchange), type: exchange.type, internal: exchange.internal })),
    queues: queues.filter((queue) => !queue.exclusive && !queue.isExternal).map(common),
    bindings: bindings
      .filter(({ destination, destinationType }) => destinationType === 'exchange' || !exclusive.has(destination))
      .map((binding) => ({
        source: binding.source,
        vhost,
        destination: binding.destination,
        destination_type: binding.destinationType,
        routing_key: binding.routingKey,
        arguments: argumentsOf(binding.destination, binding.arguments),
      })),
  };
}
