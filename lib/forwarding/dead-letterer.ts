import { destinationOf } from '../message/compose.js';
import { summarize } from '../message/describe.js';
import type { FieldTable, WireMessage } from '../message/message.js';
import { Header, isDeadLetterQueue } from '../message/stored-format.js';
import type { SendTerms } from '../publishing/publisher.js';
import { deathHeaders, nextDeathOrder, type DeadLetterInfo } from '../receiving/death-record.js';
import { StoredMessage } from '../receiving/stored-message.js';
import { generatedQueue } from '../topology/plan/topology.js';
import { messageOf, printable, quote } from '../util/errors.js';
import type { ForwardingServices } from './forwarder.js';
import { queueAddress, type Address } from './republisher.js';

/** Why and where a message is dead-lettered. `error` is what was thrown. */
export type Death = Omit<DeadLetterInfo, 'time' | 'error'> & { error: unknown };

/** A place to try before the namespace's parking queue. */
export interface FirstChoice {
  address: Address;
  send: (copy: WireMessage) => Promise<void>;
  /** Whether the parking queue takes the message after this failure. If not, the caller gets the error. */
  fallsBackAfter(error: unknown): boolean;
}

/** What RabbitMQ 4.3 gives a message that has no priority. */
const DEFAULT_PRIORITY = 4;

/** A lower priority would hide an old dead letter behind all newer ones, where `peek` does not read. It moves to a header. */
function withoutLowPriority(copy: WireMessage): WireMessage {
  const { priority = DEFAULT_PRIORITY, ...properties } = copy.properties;
  if (priority >= DEFAULT_PRIORITY) return copy;
  return { ...copy, properties: { ...properties, headers: { ...properties.headers, [Header.priority]: priority } } };
}

/** Writes dead letters, for consumers, the relay of delays and the outbox alike. */
export class DeadLetterer {
  private declaring?: Promise<void>;
  private lastOrder = 0;

  constructor(private readonly services: ForwardingServices) {}

  /** A copy of the message, with headers that say why it was dead-lettered. */
  copy(message: StoredMessage, death: Death, added?: FieldTable): WireMessage {
    const { republisher, connector } = this.services;
    const record = deathHeaders({ ...death, time: new Date(connector.clock.now()), error: summarize(death.error) });
    this.lastOrder = nextDeathOrder(this.lastOrder);
    return republisher.copy(message, message, { ...record, [Header.deadOrder]: this.lastOrder, ...added });
  }

  /** Resolves to the place that took the copy. */
  async send(copy: WireMessage, terms: SendTerms, first?: FirstChoice): Promise<Address> {
    const { publisher, topology } = this.services;
    if (first) {
      try {
        const { exchange, routingKey } = first.address;
        const isOwnQueue = exchange === '' && isDeadLetterQueue(routingKey);
        await first.send({ ...(isOwnQueue ? withoutLowPriority(copy) : copy), ...first.address });
        return first.address;
      } catch (error) {
        if (!first.fallsBackAfter(error)) throw error;
      }
    }
    const parked = queueAddress(topology.names.parked);
    this.declaring ??= topology
      .ensure({ queues: [generatedQueue(parked.routingKey)] })
      .finally(() => (this.declaring = undefined));
    await this.declaring;
    await publisher.send({ ...withoutLowPriority(copy), ...parked }, terms);
    return parked;
  }

  /** For a message that never reached its destination. No handler will report it, so this logs each one. */
  async parkUndelivered(
    kind: 'delayed' | 'outbox',
    message: WireMessage,
    death: Death,
    terms: SendTerms,
    first?: FirstChoice,
  ): Promise<void> {
    const { headers, messageId } = message.properties;
    const stored = new StoredMessage(death.queue, { ...message, tag: 0, redelivered: false });
    const { routingKey: queue } = await this.send(
      this.copy(stored, death, { [Header.bcc]: headers?.BCC }),
      terms,
      first,
    );
    const id = messageId === undefined ? 'with no id' : quote(messageId);
    this.services.logger.warn(
      `The ${kind} message ${id} for ${destinationOf(message)} is parked in ${quote(queue)} as ${death.reason}. ${printable(messageOf(death.error))}`,
    );
  }
}
