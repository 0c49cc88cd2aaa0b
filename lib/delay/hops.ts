import { DeadLetterer, type Death, type FirstChoice } from '../forwarding/dead-letterer.js';
import type { ForwardingServices } from '../forwarding/forwarder.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { queueAddress } from '../forwarding/republisher.js';
import { asCount, asText } from '../message/headers.js';
import type { FieldTable, WireMessage } from '../message/message.js';
import { deadLetterQueueOf, Header, logicalQueueOf } from '../message/stored-format.js';
import type { SendTerms } from '../publishing/publisher.js';
import { messageOf, printable, PublishError, UnroutableError } from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
import type { Backlog } from './backlog.js';
import { wrap, type Delayed } from './delayed.js';
import type { Ladder, Rung } from './ladder.js';
import type { LastHops } from './last-hops.js';
import { isForbidden, nextTry } from './retry-policy.js';

/** The steps that a relay can take with a message. Each method resolves once the broker has confirmed the copy. */
export class Hops {
  private readonly warnings: ThrottledLog;
  private readonly deadLetterer: DeadLetterer;

  constructor(
    private readonly services: ForwardingServices,
    private readonly ladder: Ladder,
    private readonly backlog: Backlog,
    private readonly lastHops: LastHops,
  ) {
    this.warnings = new ThrottledLog(services.logger);
    this.deadLetterer = new DeadLetterer(services);
  }

  /**
   * Publishes it to the delay queue that `choose` picks. If it has to wait for that queue to be declared, it picks
   * again.
   */
  async wait(delayed: Delayed, choose: () => Rung, terms: SendTerms, added?: FieldTable): Promise<void> {
    let rung = choose();
    for (let pending; (pending = this.ladder.prepare(rung)); rung = choose()) await pending;
    const waiting = wrap(delayed, '', added);
    this.ladder.address(waiting, rung);
    await this.services.publisher.send(this.publishable(waiting), terms);
  }

  /**
   * Publishes it to its destination. If that fails, it goes back to a delay queue, so that it blocks no other message.
   */
  async deliver(received: ReceivedMessage, delayed: Delayed, terms: SendTerms): Promise<void> {
    const { message, mandatory } = delayed;
    try {
      await this.lastHops.send(this.publishable(message), { ...terms, mandatory });
    } catch (error) {
      if (terms.isWanted?.() === false) throw error;
      await this.postpone(received, delayed, error, terms);
    }
  }

  /** Moves it to a dead-letter queue or the parking queue. */
  park(received: ReceivedMessage, due: WireMessage, error: unknown, terms: SendTerms): Promise<void> {
    const { wireHeaders } = received;
    const attempt = due.exchange === '' ? asCount(wireHeaders[Header.attempt]) : undefined;
    // A retry belongs to its queue, so its record names that queue and the address that it first came by.
    const death: Death = {
      reason: attempt && error instanceof PublishError ? 'maxlen' : 'unroutable',
      queue: attempt ? logicalQueueOf(due.routingKey) : received.queue,
      exchange: (attempt ? asText(wireHeaders[Header.exchange]) : undefined) ?? due.exchange,
      routingKey: (attempt ? asText(wireHeaders[Header.routingKey]) : undefined) ?? due.routingKey,
      attempts: attempt ? attempt - 1 : 0,
      error,
    };
    const ownDeadLetterQueue: FirstChoice = {
      address: queueAddress(deadLetterQueueOf(death.queue)),
      send: (copy) => this.lastHops.send(copy, terms),
      fallsBackAfter: () => true,
    };
    const first = death.reason === 'maxlen' ? ownDeadLetterQueue : undefined;
    return this.deadLetterer.parkUndelivered('delayed', due, death, terms, first);
  }

  private async postpone(received: ReceivedMessage, delayed: Delayed, error: unknown, terms: SendTerms): Promise<void> {
    const now = this.services.connector.clock.now();
    const { wait, headers, shouldPark } = nextTry(received.wireHeaders, error, now);
    if (shouldPark) {
      try {
        return await this.park(received, delayed.message, error, terms);
      } catch (failure) {
        // A parking queue that is full must not hold up the others either.
        if (failure instanceof UnroutableError || terms.isWanted?.() === false) throw failure;
        this.warnings.report(
          `A delayed message cannot be parked, so it stays in a delay queue. ${printable(messageOf(failure))}`,
        );
      }
    }
    await this.wait(delayed, () => this.ladder.choose(wait), terms, headers);
    if (wait === 0) return;
    this.backlog.postpone(delayed.dueAt, now + this.ladder.choose(wait));
    if (shouldPark || error instanceof UnroutableError) return;
    const fate = isForbidden(error) ? 'waits for a relay that may publish it' : 'will be tried again';
    this.warnings.report(`A delayed message is due, and ${fate}. ${printable(messageOf(error))}`);
  }

  private publishable(message: WireMessage): WireMessage {
    this.services.republisher.makePublishable(message.properties);
    return message;
  }
}
