import type { Delivery } from '../broker/port.js';
import { asCount, asText, asTexts, omitHeaders } from '../message/headers.js';
import type { FieldTable, MessageProperties } from '../message/message.js';
import { Header, isOwnHeader, logicalQueueOf, STREAM_OFFSET } from '../message/stored-format.js';
import { brokerDeath, readDeath, type DeadLetterInfo } from './death-record.js';

const NO_HEADERS: FieldTable = Object.freeze({});

/** A delivery as its publisher meant it, whatever retries and delays it has been through. */
export class StoredMessage {
  /** The address by which it first reached this queue. */
  readonly exchange: string;
  readonly routingKey: string;
  readonly attempt: number = 1;
  /** The headers as they were delivered, including the library's own. */
  readonly wireHeaders: FieldTable;

  constructor(
    readonly queue: string,
    readonly delivery: Delivery,
  ) {
    const headers = (this.wireHeaders = delivery.properties.headers ?? NO_HEADERS);
    this.exchange = delivery.exchange;
    this.routingKey = delivery.routingKey;
    // A retry or replay is addressed to the queue alone. On any other message these headers are not ours.
    if (delivery.exchange !== '' || delivery.routingKey !== queue) return;
    if (headers[Header.attempt] !== undefined) {
      this.attempt = asCount(headers[Header.attempt]) || 1;
      this.exchange = asText(headers[Header.exchange]) ?? '';
      this.routingKey = asText(headers[Header.routingKey]) ?? queue;
    } else if (headers[Header.deadQueue] !== undefined || headers['x-death'] !== undefined) {
      // A dead letter that an operator has shovelled back.
      const death = readDeath(headers);
      if (death?.queue === logicalQueueOf(queue)) ({ exchange: this.exchange, routingKey: this.routingKey } = death);
    }
  }

  get death(): DeadLetterInfo | undefined {
    return readDeath(this.delivery.properties.headers);
  }

  /** How many times a quorum queue has requeued it. */
  get deliveryCount(): number {
    return this.delivery.redelivered ? (asCount(this.wireHeaders['x-delivery-count']) ?? 0) : 0;
  }

  /** Other clients may send a number as one, and text as bytes. */
  get partitionKey(): string | undefined {
    const key = this.wireHeaders[Header.partitionKey];
    return typeof key === 'number' || Buffer.isBuffer(key) ? key.toString() : asText(key);
  }

  /** Its place in the stream that delivered it, or that it was copied from. */
  get offset(): number | undefined {
    return asCount(this.wireHeaders[STREAM_OFFSET] ?? this.wireHeaders[Header.offset]);
  }

  /** The further routing keys that it was published with. */
  get cc(): string[] | undefined {
    const { wireHeaders } = this;
    const keys =
      asTexts(wireHeaders.CC ?? wireHeaders[Header.cc]) ??
      asTexts(brokerDeath(wireHeaders)?.['routing-keys'])?.slice(1);
    return keys?.length ? keys : undefined;
  }

  get expiration(): string | undefined {
    const { wireHeaders } = this;
    return (
      this.delivery.properties.expiration ??
      asText(wireHeaders[Header.expiration] ?? brokerDeath(wireHeaders)?.['original-expiration'])
    );
  }

  get priority(): number | undefined {
    const saved = this.wireHeaders[Header.priority];
    if (saved === undefined) return this.delivery.properties.priority;
    const priority = asCount(saved);
    return priority === undefined ? undefined : Math.min(priority, 255);
  }

  originalProperties(): MessageProperties & { headers: FieldTable } {
    const headers = omitHeaders(this.wireHeaders, (name) => isOwnHeader(name) || name === STREAM_OFFSET);
    const { cc } = this;
    if (cc) headers.CC = cc;
    return { ...this.delivery.properties, expiration: this.expiration, priority: this.priority, headers };
  }
}
