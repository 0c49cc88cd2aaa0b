import { messageOf, printable, quote } from '../util/errors.js';
import { encodedSize, omitHeaders } from '../message/headers.js';
import { ThrottledLog } from '../util/logger.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import { SENDING } from '../util/tuning/publishing.js';
import { PERSISTENT, type FieldTable, type MessageProperties, type WireMessage } from '../message/message.js';
import { Header, isBrokerHeader, isLastingHeader, isOwnHeader } from '../message/stored-format.js';
import { backoff, Condition } from '../util/waiting.js';
import { roomForHeaders } from '../publishing/frame-room.js';
import type { SendTerms } from '../publishing/publisher.js';
import { deathHeaders } from '../receiving/death-record.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { StoredMessage } from '../receiving/stored-message.js';
import type { SubscriptionServices } from '../receiving/subscription.js';
import { forward, type Recovery } from './forward.js';
import { dropLargest, dropOverlong } from './trimming.js';

export type Address = Pick<WireMessage, 'exchange' | 'routingKey'>;

/** Publishes a message's copy, and resolves when the broker has confirmed it. */
export type Send = (terms: SendTerms) => Promise<void>;

export const queueAddress = (queue: string): Address => ({ exchange: '', routingKey: queue });

const isKept = (name: string): boolean =>
  isLastingHeader(name) || name === Header.userId || name === Header.droppedHeaders;
const isOmittedFromCopy = (name: string): boolean =>
  isOwnHeader(name) ? !isKept(name) : isBrokerHeader(name) || name === 'CC' || name === 'BCC';

/** Kept free for the headers that a delay adds. */
const DELAY_ROOM = 1024;

/** The headers that keep a dead letter's record on a copy of it. */
export function preservedDeathHeaders({ death, wireHeaders }: ReceivedMessage): FieldTable {
  return death
    ? {
        ...deathHeaders(death),
        [Header.deadOrder]: wireHeaders[Header.deadOrder],
        [Header.deadBefore]: wireHeaders[Header.deadBefore],
        [Header.deadCount]: wireHeaders[Header.deadCount],
      }
    : {};
}

/** The headers with which a copy that is addressed to the queue reads as the message itself. */
export const originalAddressHeaders = ({ exchange, routingKey }: StoredMessage, attempt: number): FieldTable => ({
  [Header.attempt]: attempt,
  [Header.exchange]: exchange,
  [Header.routingKey]: routingKey,
});

/** Whether the copy had room for all of the message's headers and properties. */
export const hasAllHeaders = (copy: WireMessage, { wireHeaders }: StoredMessage): boolean =>
  copy.properties.headers?.[Header.droppedHeaders] === wireHeaders[Header.droppedHeaders];

const isOurs = (message: ReceivedMessage): boolean => message.isAckedEarly || message.channel.isOpen;

/** Moves a message by publishing a copy, and acks the original only once the copy is confirmed and routed. */
export class Republisher {
  /** The messages whose copies keep failing, with the reason. */
  readonly stuck = new Map<ReceivedMessage, string>();
  private readonly moving = new Set<ReceivedMessage>();
  /** Those whose copies are confirmed, and wait only for a young queue to be saved. */
  private readonly unsaved = new Set<ReceivedMessage>();
  private readonly state = new Condition();
  private readonly warnings: ThrottledLog;
  private isClosing = false;

  constructor(private readonly services: SubscriptionServices) {
    const { connector, logger } = services;
    this.warnings = new ThrottledLog(logger);
    connector.events.on('status', () => this.state.changed());
    connector.track(() =>
      Array.from(this.moving, ({ queue }) => ({
        description: `moving a message out of ${quote(queue)}`,
        kind: connector.activityKind,
      })),
    );
  }

  /**
   * The message for `address`, with `added` headers. What would harm a copy moves into headers of ours: `CC` would
   * route more copies, and `expiration` would end a wait or empty a dead-letter queue.
   */
  copy(message: StoredMessage, address: Address, added: FieldTable): WireMessage {
    const { wireHeaders, delivery } = message;
    const headers = omitHeaders(wireHeaders, isOmittedFromCopy);
    const { cc, expiration, offset } = message;
    if (offset !== undefined) headers[Header.offset] = offset;
    if (cc) headers[Header.cc] = cc;
    if (expiration !== undefined) headers[Header.expiration] = expiration;
    const properties = {
      ...delivery.properties,
      expiration: undefined,
      priority: message.priority,
      deliveryMode: PERSISTENT,
      headers: Object.assign(headers, added),
    };
    this.makePublishable(properties, DELAY_ROOM);
    return { exchange: address.exchange, routingKey: address.routingKey, content: delivery.content, properties };
  }

  /** The broker refuses another login's user id, and headers that overflow a frame. */
  makePublishable(properties: MessageProperties, keptFree = 0): void {
    const { connector } = this.services;
    const { userId } = properties;
    const headers = (properties.headers ??= {});
    if (userId !== undefined && userId !== connector.broker.user) {
      headers[Header.userId] = userId;
      properties.userId = undefined;
    }
    const room = roomForHeaders(properties, connector.pair?.publishing.frameSize) - keptFree;
    const dropped = dropOverlong(properties, headers);
    if (encodedSize(headers) > room) dropped.push(...dropLargest(headers, room));
    if (dropped.length > 0) headers[Header.droppedHeaders] = dropped.join(', ').slice(0, 128);
  }

  /**
   * While `send` fails the message stays unacked, so the broker keeps it and no handler runs again.
   * By default it is tried for as long as its channel is open. Resolves to whether the message was moved.
   */
  async move(
    message: ReceivedMessage,
    send: Send,
    recover: Recovery = (error, failures) => this.recover(message, error, failures),
  ): Promise<boolean> {
    const isWanted = (): boolean => isOurs(message);
    const terms = { mandatory: true, isWanted, onUnsaved: () => void this.unsaved.add(message) };
    const acknowledge = (): void => message.sendAck();
    this.moving.add(message);
    try {
      return await forward({ isWanted, send: () => send(terms), acknowledge, recover });
    } finally {
      this.moving.delete(message);
      this.unsaved.delete(message);
      this.stuck.delete(message);
      this.state.changed();
    }
  }

  /**
   * Waits for the moves that can finish, out of one queue or partition or out of all. The broker still has the original
   * of any other. A copy that is already in a young queue gets more time, or its original would become a duplicate.
   */
  async finish(timeout: number, queue?: string): Promise<void> {
    this.isClosing ||= queue === undefined;
    this.state.changed();
    const isConcerned = (message: ReceivedMessage): boolean =>
      queue === undefined || message.queue === queue || message.source === queue;
    const isOver = (messages: Set<ReceivedMessage>): boolean =>
      this.services.connector.status !== 'connected' || ![...messages].some(isConcerned);
    if (!(await this.state.until(() => isOver(this.moving), timeout)))
      await this.state.until(() => isOver(this.unsaved), SENDING.queueSaveGrace);
  }

  private async recover(message: ReceivedMessage, error: unknown, failures: number): Promise<boolean> {
    const { connector, topology } = this.services;
    if (connector.isClosed) return false;
    const reason = printable(messageOf(error));
    if (failures + 1 >= SENDING.failuresUntilDown) this.stuck.set(message, reason);
    this.warnings.report(`A message stays in ${quote(message.queue)} until it can be republished. ${reason}`);
    if (this.isClosing && failures > 0) return false;
    if (failures % CONSUMING.repairEvery === 0) await topology.repair();
    // A message that is due skips the delay queues. So the pause ends at its due time, and a full delay queue cannot
    // make it late.
    const left = (message.dueAt ?? 0) - connector.clock.now();
    const pause = Math.min(backoff(failures, CONSUMING.maxCopyBackoff), left > 0 ? left : Infinity);
    await this.state.until(() => this.isClosing || !isOurs(message), pause);
    return true;
  }
}
