// The attributes and span names of OpenTelemetry's messaging conventions.
import type { Attributes } from '@opentelemetry/api';
import type { WireMessage } from '../message/message.js';

const NAME = 'messaging.destination.name';
const TEMPLATE = 'messaging.destination.template';
/** Matches per-instance queues, and queues whose name the broker generates. */
const INSTANCE_QUEUE = /^(.+\.v\d+\.instance\.)[\da-f-]{36}/;
const BROKER_NAMED = /^(amq\.gen-|amq\.rabbitmq\.reply-to\.).+/;

/** What version 1.45 of the conventions renamed, by the earlier names. */
const RENAMED = new Map([
  ['messaging.system', 'messaging.system.name'],
  ['messaging.rabbitmq.destination.routing_key', 'rabbitmq.destination.routing_key'],
  ['messaging.rabbitmq.message.delivery_tag', 'rabbitmq.message.delivery_tag'],
]);

/**
 * Gives attributes the names that `OTEL_SEMCONV_STABILITY_OPT_IN` asks for. The conventions advise keeping the earlier
 * names by default until messaging is stable, so that dashboards go on working.
 */
export function attributeNaming(optIn = ''): (attributes: Attributes) => Attributes {
  const choices = optIn.split(',').map((choice) => choice.trim().toLowerCase());
  const keepsEarlier = choices.includes('messaging/dup');
  if (!keepsEarlier && !choices.includes('messaging')) return (attributes) => attributes;
  return (attributes) => {
    const named: Attributes = keepsEarlier ? { ...attributes } : {};
    for (const [name, value] of Object.entries(attributes)) named[RENAMED.get(name) ?? name] = value;
    return named;
  };
}

/** A generated name would make a new time series for each instance, so its template stands in for it. */
export function destinationAttributes(name: string): Attributes {
  const generated = INSTANCE_QUEUE.exec(name) ?? BROKER_NAMED.exec(name);
  if (!generated) return { [NAME]: name || 'amq.default' };
  return {
    [TEMPLATE]: `${generated[1]}{id}${name.slice(generated[0].length)}`,
    'messaging.destination.anonymous': true,
    'messaging.destination.temporary': true,
  };
}

export const spanName = (common: Attributes): string =>
  `${String(common['messaging.operation.name'])} ${String(common[TEMPLATE] ?? common[NAME])}`;

export function messageAttributes({
  routingKey,
  content,
  properties,
  tag,
}: WireMessage & { tag?: number }): Attributes {
  return {
    'messaging.rabbitmq.destination.routing_key': routingKey || undefined,
    'messaging.rabbitmq.message.delivery_tag': tag,
    'messaging.message.id': properties.messageId,
    'messaging.message.conversation_id': properties.correlationId,
    'messaging.message.body.size': content.length,
  };
}

export function serverAttributes(address: string): Attributes {
  const { hostname, port, protocol } = new URL(address);
  if (hostname === '') return {};
  return {
    'server.address': hostname.replace(/^\[|\]$/g, ''),
    'server.port': Number(port) || (protocol === 'amqps:' ? 5671 : 5672),
  };
}
