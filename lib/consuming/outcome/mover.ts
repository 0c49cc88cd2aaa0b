import type { Delayer } from '../../delay/delayer.js';
import type { ForwardingServices } from '../../forwarding/forwarder.js';
import type { Parking } from '../../forwarding/parking.js';
import {
  hasAllHeaders,
  preservedDeathHeaders,
  queueAddress,
  originalAddressHeaders,
} from '../../forwarding/republisher.js';
import { describeMessage } from '../../message/describe.js';
import type { SendTerms } from '../../publishing/publisher.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { formatDuration } from '../../util/duration.js';
import { rejection, type Outcome } from './outcome.js';

const TOO_LARGE = 'A retry could not carry all its headers and properties.';

/**
 * Carries out retries and dead-lettering, by publishing a copy of the message. The original is acked once the copy is
 * confirmed.
 */
export class Mover {
  constructor(
    private readonly services: ForwardingServices & { delayer: Delayer },
    private readonly parking: Parking,
  ) {}

  /**
   * The caller must have set the message's outcome with `claim`. A retry is not published until `after` resolves.
   * Resolves to false if the message stays in its queue.
   */
  async move(message: ReceivedMessage, outcome: Outcome, after?: Promise<void>): Promise<boolean> {
    if (outcome.kind === 'dead-lettered') return this.parking.park(message, outcome.error, outcome.reason);
    const { republisher, delayer, connector, logger } = this.services;
    const { delay, kind, headers } = outcome;
    const attempt = kind === 'retried' ? message.attempt + 1 : message.attempt;
    // It goes to its queue alone. Through the exchange, every other subscriber would get it again.
    const added = Object.assign(originalAddressHeaders(message, attempt), preservedDeathHeaders(message), headers);
    const copy = republisher.copy(message, queueAddress(message.queue), added);
    if (!hasAllHeaders(copy, message)) {
      message.outcome = 'dead-lettered';
      logger.error(`Cannot retry ${describeMessage(message)}: ${TOO_LARGE} — ${this.describe(message)}.`);
      return this.move(message, rejection(TOO_LARGE));
    }
    const send = (terms: SendTerms): Promise<void> => {
      // Time during which the broker refused the copy counts towards the delay.
      const left = message.dueAt === undefined ? delay : Math.max(1, message.dueAt - connector.clock.now());
      if (delay > 0) message.dueAt ??= connector.clock.after(delay);
      return delayer.send(copy, left, terms);
    };
    if (after) await after;
    return republisher.move(message, send);
  }

  /** What happens to a message that has just been retried or dead-lettered, for a log line. */
  describe(message: ReceivedMessage, delay = 0): string {
    const { outcome } = message;
    if (outcome === 'dead-lettered') return `dead-lettered to ${this.parking.describe(message)}`;
    return `retrying in ${formatDuration(delay)}${outcome === 'deferred' ? ', with no attempt used' : ''}`;
  }
}
