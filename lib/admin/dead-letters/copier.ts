import { randomUUID } from 'node:crypto';
import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import { isAtLeast } from '../../broker/version.js';
import type { ConnectionPair } from '../../connection/connection-pair.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { hasAllHeaders, queueAddress, type Republisher } from '../../forwarding/republisher.js';
import type { RelayServices } from '../../delay/relay.js';
import { EMPTY_BODY } from '../../message/codecs.js';
import { encodedSize, omitHeaders } from '../../message/headers.js';
import type { FieldTable, WireMessage } from '../../message/message.js';
import { Header, isDeliveryCount } from '../../message/stored-format.js';
import { DEFAULTS } from '../../util/defaults.js';
import { formatDuration } from '../../util/duration.js';
import { PublishError, quote } from '../../util/errors.js';
import { backoff, settlesWithin } from '../../util/waiting.js';
import { sendBurst, type Replacement } from './burst.js';
import { BROWSING } from './limits.js';
import { pause, type QueueReader } from './queue-reader.js';

export const memorySizeOf = ({ delivery, wireHeaders }: ReceivedMessage): number =>
  delivery.content.length + encodedSize(wireHeaders) + BROWSING.overheadBytes;

/** From RabbitMQ 4.3, a nack does not count against a delivery limit. */
export const countsNacks = ({ consuming }: ConnectionPair): boolean => !isAtLeast(consuming.version, '4.3');

/**
 * A copy of the dead letter, addressed to its own queue, with `added` headers. Undefined if the copy would lose a
 * header.
 */
export function copyOf(
  message: ReceivedMessage,
  republisher: Republisher,
  added: FieldTable,
  priority = message.delivery.properties.priority,
): WireMessage | undefined {
  const copy = republisher.copy(message, queueAddress(message.source), {
    ...omitHeaders(message.wireHeaders, (name) => name === 'CC' || name === 'BCC' || isDeliveryCount(name)),
    ...added,
    [Header.priority]: priority === message.priority ? undefined : (message.priority ?? null),
  });
  copy.properties.priority = priority;
  return hasAllHeaders(copy, message) ? copy : undefined;
}

/**
 * Puts dead letters back in a quorum queue before RabbitMQ 4.3. There, every requeue counts against a delivery limit,
 * which a policy can set and AMQP cannot read. So each goes to the back of the queue as a copy.
 *
 * A length limit does not count what is unacked, so a dead letter whose copy is refused is held until the reader has taken
 * enough to make room. A queue that is over its limit cannot take all back that way. It gets the others by a requeue,
 * but only as fresh copies, so that requeues never add up.
 */
export class Copier {
  private readonly id = randomUUID();
  /** Those that wait for their copies, in order. */
  private held: ReceivedMessage[] = [];
  private heldBytes = 0;
  private readonly addedHeaders = new WeakMap<ReceivedMessage, FieldTable>();
  /** A message that was requeued before has been seen. One more requeue might exceed its delivery limit. */
  private hasSeenRequeued = false;

  private constructor(
    private readonly services: RelayServices,
    private readonly pair: ConnectionPair,
    private readonly queue: string,
  ) {}

  /**
   * Resolves to undefined if a plain requeue is safe. Call it before reading: it rejects if dead letters could not be
   * put back safely.
   */
  static async ifNeeded(
    services: RelayServices,
    pair: ConnectionPair,
    queue: string,
    action: string,
  ): Promise<Copier | undefined> {
    const copier = new Copier(services, pair, queue);
    if (!countsNacks(pair) || (await copier.isPlainClassic(action))) return undefined;
    const reason = await copier.blockedReason(action);
    if (reason === undefined) return copier;
    throw new PublishError(
      `Cannot ${action} in ${quote(queue)}: ${reason}. They go back as copies, since a delivery limit ` +
        'may delete what is requeued. None was touched.',
      'not-sent',
    );
  }

  isOwnCopy({ wireHeaders }: ReceivedMessage): boolean {
    return wireHeaders[Header.scan] === this.id;
  }

  /**
   * Whether this is a copy that its priority brought to the front again. It is then republished with the lowest
   * priority.
   */
  hasOvertaken(message: ReceivedMessage): boolean {
    return this.isOwnCopy(message) && message.delivery.properties.priority !== 0;
  }

  /** The next `flush` copies it. */
  add(letter: ReceivedMessage, headers: FieldTable = {}): void {
    this.hasSeenRequeued ||= letter.deliveryCount > 0;
    this.held.push(letter);
    this.heldBytes += memorySizeOf(letter);
    this.addedHeaders.set(letter, headers);
  }

  /** Copies as many as the queue has room for, and holds the rest. What is never copied is requeued by the reader. */
  async flush(): Promise<void> {
    while (this.held.length > 0 && (await this.copyOldest()));
    if (this.heldBytes > BROWSING.mostHeldBytes && !this.hasSeenRequeued) throw this.tooFull();
  }

  /** After the last page, makes room for those that are still held by taking the first copies out again. */
  async finish(reader: QueueReader): Promise<void> {
    for (let refusals = 0; this.held.length > 0;) {
      if (refusals > BROWSING.mostRefusals) throw this.tooFull();
      const before = this.heldBytes;
      let room = Math.min(this.held.length * 2 ** refusals, await reader.ready(), BROWSING.largestPage);
      if (room === 0) await pause(backoff(refusals, 100));
      while (room > 0) {
        const page = await reader.take(Math.min(room, BROWSING.largestOrderedNack));
        room = page.length === 0 ? 0 : room - page.length;
        for (const letter of page) if (letter.deliveryCount > 0) this.add(letter);
      }
      await this.flush();
      refusals = this.heldBytes < before ? 0 : refusals + 1;
    }
  }

  private tooFull(): PublishError {
    return new PublishError(
      `Queue ${quote(this.queue)} is too far over its length limit to take its dead letters back as copies. They were ` +
        'requeued, which can count against a delivery limit, so raise the length limit before you browse it again.',
      'refused',
    );
  }

  /** Republishes at most one page of the held messages. Resolves to false if the queue refused any. */
  private async copyOldest(): Promise<boolean> {
    let bytes = 0;
    const beyond = this.held.findIndex((letter, index) => {
      bytes += letter.delivery.content.length;
      return index >= BROWSING.largestPage || (index > 0 && bytes > BROWSING.pageBytes);
    });
    const letters = this.held.splice(0, beyond < 0 ? Infinity : beyond);
    const sending = this.replacementsFor(letters).then((replacements) => sendBurst(this.pair, replacements));
    const { connector } = this.services;
    if (!(await settlesWithin(DEFAULTS.publishTimeout, sending, connector.clock))) {
      throw new PublishError(
        `The copies of the dead letters in ${quote(this.queue)} were not confirmed within ` +
          `${formatDuration(DEFAULTS.publishTimeout)}, and may still arrive.${connector.blockedReason}`,
        'unknown',
      );
    }
    const refused = await sending;
    this.held = refused.concat(this.held);
    for (const letter of letters) this.heldBytes -= memorySizeOf(letter);
    for (const letter of refused) this.heldBytes += memorySizeOf(letter);
    return refused.length === 0;
  }

  private async replacementsFor(letters: ReceivedMessage[]): Promise<Replacement[]> {
    const replacements: Replacement[] = [];
    for (const original of letters) {
      const headers = { ...this.addedHeaders.get(original), [Header.scan]: this.id };
      const copy = copyOf(original, this.services.republisher, headers, this.isOwnCopy(original) ? 0 : undefined);
      if (!copy) continue;
      // One that is over the broker's size limit would close the channel.
      let problem;
      while (this.pair.isOpen && (problem = this.services.publisher.check(copy)) instanceof Promise) await problem;
      if (!problem) replacements.push({ original, copy });
    }
    return replacements;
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

  /**
   * Tests publishing in a transaction that is rolled back, because the broker reports an alarm only to a connection
   * that publishes.
   */
  private async blockedReason(action: string): Promise<string | undefined> {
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
