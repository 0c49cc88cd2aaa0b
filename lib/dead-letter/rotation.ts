import { randomUUID } from 'node:crypto';
import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { ConnectionPair } from '../connection/connection-pair.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { isWhole, queueAddress } from '../forwarding/republisher.js';
import type { RelayServices } from '../delay/relay.js';
import { EMPTY_BODY } from '../message/codecs.js';
import { encodedSize, omitHeaders } from '../message/headers.js';
import type { WireMessage } from '../message/message.js';
import { Header, isDeliveryCount } from '../message/stored-format.js';
import { systemClock } from '../util/clock.js';
import { DEAD_LETTERS, DEFAULTS } from '../util/defaults.js';
import { formatDuration } from '../util/duration.js';
import { PublishError, quote } from '../util/errors.js';
import { backoff, settlesWithin } from '../util/waiting.js';
import { sendBurst, type Replacement } from './burst.js';
import type { TakeMore } from './scan.js';

const weightOf = ({ delivery, wireHeaders }: ReceivedMessage): number =>
  delivery.content.length + encodedSize(wireHeaders) + DEAD_LETTERS.overheadBytes;

/** From RabbitMQ 4.3, a nack does not count against a delivery limit. */
const countsNacks = (version: string): boolean => version.localeCompare('4.3', 'en', { numeric: true }) < 0;

/**
 * Puts back the dead letters that a scan has looked at. Requeuing them is not safe: on a quorum queue, a policy that
 * AMQP cannot read may drop or hide what is returned. So each goes to the back as a copy, and then the rest follow.
 *
 * A length limit does not count what is unacked, so a letter whose copy is refused is held until the scan has taken
 * enough to make room. A queue that is over its limit cannot take all back that way. It gets the others by a requeue,
 * but only as fresh copies, so that returns never add up.
 */
export class Rotation {
  /** A letter has been left in place, so the order is right only once all have gone round. */
  hasBegun = false;
  private readonly id = randomUUID();
  private makesCopies = false;
  /** Those that wait for their copies, in order. */
  private held: ReceivedMessage[] = [];
  private heldBytes = 0;
  /** One more return might be too many for some letter. */
  private hasMetReturned = false;

  constructor(
    private readonly services: RelayServices,
    private readonly pair: ConnectionPair,
    private readonly queue: string,
  ) {}

  /** Call it before taking any letter: it rejects if they could not be put back safely. */
  async prepare(action: string): Promise<void> {
    if (await this.isPlainClassic(action)) return;
    const obstacle = await this.obstacleToCopies(action);
    this.makesCopies = obstacle === undefined;
    if (this.makesCopies || !countsNacks(this.pair.consuming.version)) return;
    throw new PublishError(
      `Cannot ${action} in ${quote(this.queue)}: ${obstacle}. They go back as copies, since a delivery limit ` +
        'may delete what is requeued. None was touched.',
      'not-sent',
    );
  }

  isOwnCopy({ wireHeaders }: ReceivedMessage): boolean {
    return wireHeaders[Header.scan] === this.id;
  }

  /** A copy that its priority has brought to the front again. It goes back once more, with the lowest. */
  hasOvertaken(message: ReceivedMessage): boolean {
    return this.isOwnCopy(message) && message.delivery.properties.priority !== 0;
  }

  /** Copies as many as the queue has room for, and holds the rest. What is never copied is requeued by the scan. */
  async putBack(letters: ReceivedMessage[]): Promise<void> {
    if (!this.makesCopies) return;
    for (const letter of letters) {
      this.hasBegun = true;
      this.hasMetReturned ||= letter.deliveryCount > 0;
      this.held.push(letter);
      this.heldBytes += weightOf(letter);
    }
    while (this.held.length > 0 && (await this.copyOldest()));
    if (this.heldBytes > DEAD_LETTERS.mostHeldBytes && !this.hasMetReturned) throw this.tooFull();
  }

  /** After the last page, makes room for those that are still held by taking the first copies out again. */
  async finish(takeMore: TakeMore): Promise<void> {
    for (let refusals = 0; this.held.length > 0;) {
      if (refusals > DEAD_LETTERS.mostRefusals) throw this.tooFull();
      const before = this.heldBytes;
      const taken = await takeMore(this.held.length * 2 ** refusals);
      if (taken.length === 0) await new Promise<void>((resolve) => systemClock.defer(resolve, backoff(refusals, 100)));
      await this.putBack(taken.filter((letter) => letter.deliveryCount > 0));
      refusals = this.heldBytes < before ? 0 : refusals + 1;
    }
  }

  private tooFull(): PublishError {
    return new PublishError(
      `Queue ${quote(this.queue)} is too far over its length limit to take its dead letters back as copies. They were ` +
        'requeued, which can count against a delivery limit, so raise the length limit before you look again.',
      'refused',
    );
  }

  /** A page of them at most. False if the queue refused any. */
  private async copyOldest(): Promise<boolean> {
    let bytes = 0;
    const beyond = this.held.findIndex((letter, index) => {
      bytes += letter.delivery.content.length;
      return index >= DEAD_LETTERS.largestPage || (index > 0 && bytes > DEAD_LETTERS.pageBytes);
    });
    const letters = this.held.splice(0, beyond < 0 ? Infinity : beyond);
    const sending = this.replacementsFor(letters).then((replacements) => sendBurst(this.pair, replacements));
    const { connector } = this.services;
    if (!(await settlesWithin(DEFAULTS.publishTimeout, sending, connector.clock))) {
      throw new PublishError(
        `The copies of the dead letters in ${quote(this.queue)} were not confirmed within ` +
          `${formatDuration(DEFAULTS.publishTimeout)}, and may still arrive.${connector.hindrance}`,
        'unknown',
      );
    }
    const refused = await sending;
    this.held = refused.concat(this.held);
    for (const letter of letters) this.heldBytes -= weightOf(letter);
    for (const letter of refused) this.heldBytes += weightOf(letter);
    return refused.length === 0;
  }

  private async replacementsFor(letters: ReceivedMessage[]): Promise<Replacement[]> {
    const replacements: Replacement[] = [];
    for (const original of letters) {
      const copy = this.copyOf(original);
      if (!copy) continue;
      // One that is over the broker's size limit would close the channel.
      let verdict;
      while (this.pair.isOpen && (verdict = this.services.publisher.check(copy)) instanceof Promise) await verdict;
      if (!verdict) replacements.push({ original, copy });
    }
    return replacements;
  }

  /** Nothing, if it would lose a header. */
  private copyOf(message: ReceivedMessage): WireMessage | undefined {
    const { republisher } = this.services;
    const priority = this.isOwnCopy(message) ? 0 : message.delivery.properties.priority;
    const kept = {
      ...omitHeaders(message.wireHeaders, (name) => name === 'CC' || name === 'BCC' || isDeliveryCount(name)),
      [Header.scan]: this.id,
      [Header.priority]: priority === message.priority ? undefined : (message.priority ?? null),
    };
    const copy = republisher.copy(message, queueAddress(this.queue), kept);
    copy.properties.priority = priority;
    return isWhole(copy, message) ? copy : undefined;
  }

  /** Declaring it again changes nothing. */
  private isPlainClassic(action: string): Promise<boolean> {
    const classic = { name: this.queue, durable: true, exclusive: false, autoDelete: false };
    return this.services.connector.withChannel(action, async (channel) => {
      try {
        await channel.checkQueue(this.queue);
        await channel.declareQueue({ ...classic, arguments: { 'x-queue-type': 'classic' } });
        return true;
      } catch (error) {
        if (hasReplyCode(error, ReplyCode.preconditionFailed) || hasReplyCode(error, ReplyCode.accessRefused))
          return false;
        throw error;
      }
    });
  }

  /** Tried afresh, and rolled back: the broker tells a connection of an alarm only when it publishes. */
  private async obstacleToCopies(action: string): Promise<string | undefined> {
    const { connector } = this.services;
    const blocked = 'RabbitMQ is blocking publishes';
    if (connector.status === 'blocked') return blocked;
    let refusal: Error | undefined;
    const trial = connector.withChannel(
      action,
      async (channel) => {
        try {
          await channel.enableTransactions();
          channel.publish({ ...queueAddress(''), content: EMPTY_BODY, properties: {} }, false);
          await channel.rollback();
          return undefined;
        } catch (error) {
          if (hasReplyCode(refusal, ReplyCode.accessRefused)) return 'this user may not write to "amq.default"';
          throw error;
        }
      },
      { side: 'publishing', events: { closed: (error) => (refusal = error) } },
    );
    let stopListening: (() => void) | undefined;
    const alarm = new Promise<string>(
      (resolve) => (stopListening = connector.events.on('blocked', () => resolve(blocked))),
    );
    return Promise.race([trial, alarm]).finally(stopListening);
  }
}
