import { Fifo } from '../util/fifo.js';
import { DIRECT_REPLY_TO } from '../broker/port.js';
import type { DeadLetterInfo } from '../receiving/death-record.js';
import { StoredMessage } from '../receiving/stored-message.js';
import type { Codecs } from '../message/codecs.js';
import type { FieldTable, MessageProperties, WireMessage } from '../message/message.js';
import { Header, isCounterQueue } from '../message/stored-format.js';
import { readStreamDelivery } from '../message/stream-headers.js';
import { TEST_KIT } from '../util/tuning/test-kit.js';

/** A message that the memory broker has seen. */
export interface BrokerMessage<T = unknown> {
  /** The decoded body, or its bytes if it cannot be decoded. */
  payload: T;
  /** The exchange that it was first published to. */
  exchange: string;
  /** The key that it was first published with. */
  routingKey: string;
  /** As they travel, with the library's own. */
  headers: FieldTable;
  /** Its AMQP properties. */
  properties: MessageProperties;
  /** The body's bytes. */
  content: Buffer;
  /** Why it is a dead letter, if it is one. */
  deadLetter?: DeadLetterInfo;
}

/** Picks published messages by their address. */
export interface PublishedFilter {
  /** Exactly this one; empty for the default exchange. */
  exchange?: string;
  /** Exactly this key. */
  routingKey?: string;
}

/** Copied, so that a test cannot change what a queue holds. */
export function toBrokerMessage<T>(message: WireMessage, codecs: Codecs, queue?: string): BrokerMessage<T> {
  const content = Buffer.from(message.content);
  const properties = { ...message.properties, headers: { ...message.properties.headers } };
  readStreamDelivery({ properties });
  const { headers } = properties;
  const stored = queue === undefined ? undefined : new StoredMessage(queue, { ...message, tag: 0, redelivered: false });
  const deadLetter = stored?.death;
  const { exchange, routingKey } = deadLetter ?? stored ?? message;
  const payload = codecs.decodeOrBytes({ content, properties }) as T;
  return { payload, exchange, routingKey, headers, properties, content, ...(deadLetter && { deadLetter }) };
}

/** A delay on its way in, a retry, a parked or replayed copy, or a reply. */
function isPlumbing({ exchange, routingKey, properties: { headers } }: WireMessage): boolean {
  if (headers?.[Header.delayTo] !== undefined) return true;
  if (exchange !== '') return false;
  if (isCounterQueue(routingKey)) return true;
  return (
    headers?.[Header.attempt] !== undefined ||
    headers?.[Header.deadReason] !== undefined ||
    headers?.[Header.scan] !== undefined ||
    headers?.[Header.rateMark] !== undefined ||
    (headers?.[Header.journalName] ?? headers?.[Header.journalMarker] ?? headers?.[Header.lockPrefetch]) !==
      undefined ||
    isCounterQueue(routingKey) ||
    routingKey.startsWith(DIRECT_REPLY_TO)
  );
}

/** The latest messages that applications published. */
export class History {
  private messages = new Fifo<WireMessage>();
  private bytes = 0;

  constructor(private readonly capacity: number) {}

  record(message: WireMessage): void {
    if (isPlumbing(message)) return;
    this.messages.push(message);
    this.bytes += message.content.length;
    while (this.messages.length > this.capacity || this.bytes > TEST_KIT.historyBytes)
      this.bytes -= this.messages.shift()!.content.length;
  }

  list(): WireMessage[] {
    return this.messages.toArray();
  }

  clear(): void {
    this.messages = new Fifo();
    this.bytes = 0;
  }
}
