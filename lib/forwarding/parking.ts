import { hasAllHeaders, preservedDeathHeaders, queueAddress, type Address } from './republisher.js';
import { deathHeaders, type DeadLetterInfo } from '../receiving/death-record.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { DeadLetterer } from './dead-letterer.js';
import type { ForwarderSettings, ForwardingServices } from './forwarder.js';
import { destinationOf } from '../message/compose.js';
import { describeMessage } from '../message/describe.js';
import { quote, TopologyError, UnroutableError } from '../util/errors.js';
import { DEAD_LETTERS } from '../util/tuning/consuming.js';
import { asCount } from '../message/headers.js';
import type { WireMessage } from '../message/message.js';
import { Header } from '../message/stored-format.js';
import type { SendTerms } from '../publishing/publisher.js';
import { routingTypeOf, takesKey } from '../topology/plan/plan-exchange.js';
import { brokerDeadLetterQueue } from '../topology/plan/plan-topology.js';

/** Where a queue's dead letters go. With no key, an exchange gets each under its own. */
export type DeadLetterTarget = { exchange: string; routingKey?: string };

/** Takes one queue's dead letters to their target. */
export class Parking {
  private readonly deadLetterer: DeadLetterer;

  constructor(
    private readonly services: ForwardingServices,
    readonly queue: string,
    private readonly targetOf: () => DeadLetterTarget,
  ) {
    this.deadLetterer = new DeadLetterer(services);
  }

  /** It may depend on what is found on the broker. */
  get target(): DeadLetterTarget {
    return this.targetOf();
  }

  /** Whether the queue has a dead-letter exchange. A queue that someone else declared usually has none. */
  get isBackedByBroker(): boolean {
    return this.services.topology.queue(this.queue)?.arguments['x-dead-letter-exchange'] !== undefined;
  }

  /** Where `park` takes this message, for a log line. */
  describe(message: ReceivedMessage): string {
    return destinationOf(this.addressFor(message, message.routingKey));
  }

  /** The caller has claimed the message, and logs why. Resolves to true once it is parked, or false if it stays in its queue. */
  async park(
    message: ReceivedMessage,
    error: unknown,
    reason: DeadLetterInfo['reason'] = 'rejected',
  ): Promise<boolean> {
    const { queue, exchange, routingKey, attempt: attempts, death: earlier } = message;
    const history = earlier && {
      [Header.deadBefore]: deathHeaders(earlier),
      [Header.deadCount]: (asCount(message.wireHeaders[Header.deadCount]) ?? 1) + 1,
    };
    const newCopy = (): WireMessage =>
      this.deadLetterer.copy(message, { reason, queue, exchange, routingKey, attempts, error }, history);
    // A message that was acked on delivery survives a reconnect. The next connection may have less room for headers, so
    // its copy is made for each try.
    const copy = message.isAckedEarly ? undefined : newCopy();
    // The broker can move headers that are too large for us to write.
    if (copy && !hasAllHeaders(copy, message) && this.isBackedByBroker) {
      message.channel.reject(message.delivery.tag);
      return message.channel.isOpen;
    }
    return this.services.republisher.move(message, (terms) => this.send(message, routingKey, copy ?? newCopy(), terms));
  }

  /**
   * The broker's own dead letters always land in `<queue>.dlq`, since a queue's arguments cannot change.
   * Where the target is another, a forwarder takes them on.
   */
  forwarding(): ForwarderSettings {
    const { republisher, topology, logger } = this.services;
    const source = brokerDeadLetterQueue(this.queue, topology.names);
    return {
      queue: source,
      send: (message, terms) => {
        const copy = republisher.copy(message, message, preservedDeathHeaders(message));
        return this.send(message, (message.death ?? message).routingKey, copy, terms);
      },
      endsAt: ({ delivery }) => {
        const cameFromTarget = this.target.exchange !== '' && delivery.exchange === this.target.exchange;
        if (cameFromTarget) logger.warn(`${quote(source)} is bound to its own target, so its messages stay in it.`);
        return cameFromTarget;
      },
    };
  }

  private addressFor(message: ReceivedMessage, ownKey: string): Address {
    // Dead-letter targets may feed each other, across applications that no plan sees.
    if ((asCount(message.wireHeaders[Header.deadCount]) ?? 0) >= DEAD_LETTERS.maxDeaths)
      return queueAddress(this.services.topology.names.parked);
    const { exchange, routingKey } = this.target;
    if (routingKey !== undefined) return { exchange, routingKey };
    return {
      exchange,
      routingKey: ownKey === message.delivery.routingKey || this.couldArriveBy(ownKey) ? ownKey : this.queue,
    };
  }

  /** A key that comes from a header may be forged, so it counts only if it could have brought the message here. */
  private couldArriveBy(key: string): boolean {
    const { topology } = this.services;
    if (Buffer.byteLength(key) > 255) return false;
    return topology
      .bindingsTo(this.queue)
      .some(({ source, routingKey }) => takesKey(routingTypeOf(topology.exchange(source)), routingKey, key));
  }

  private async send(message: ReceivedMessage, ownKey: string, copy: WireMessage, terms: SendTerms): Promise<void> {
    const { publisher, topology, logger } = this.services;
    const address = this.addressFor(message, ownKey);
    const isParkingQueue = address.exchange === '' && address.routingKey === topology.names.parked;
    // The caller declares a missing queue of the plan again. The library cannot repair the bindings of a user's
    // exchange.
    const isRepairable = address.exchange === '' && !isParkingQueue && topology.queue(address.routingKey) !== undefined;
    const taken = await this.deadLetterer.send(copy, terms, {
      address,
      send: (addressed) => publisher.send(addressed, terms),
      fallsBackAfter: (error) => !isRepairable && (error instanceof UnroutableError || error instanceof TopologyError),
    });
    if (taken !== address && !isParkingQueue)
      logger.warn(
        `No queue takes dead letters from ${destinationOf(address)}, so ${describeMessage(message)} is in ${quote(taken.routingKey)}.`,
      );
  }
}
