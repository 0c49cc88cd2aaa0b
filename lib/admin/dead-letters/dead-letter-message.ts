import { MessageView } from '../../consuming/context.js';
import type { Codecs } from '../../message/codecs.js';
import { omitHeaders } from '../../message/headers.js';
import type { FieldTable, MessageProperties } from '../../message/message.js';
import { Header, isDeliveryCount } from '../../message/stored-format.js';
import type { DeadLetterInfo } from '../../receiving/death-record.js';
import { StoredMessage } from '../../receiving/stored-message.js';
import { addHiddenField } from '../../util/hidden-fields.js';

/** The carrier for streams repeats other headers, so it would show what `redact` removes from them. */
const isHidden = (name: string): boolean => isDeliveryCount(name) || name === Header.streamHeaders;

/** A dead letter as plain data. */
export interface DeadLetterData<T = unknown> {
  /** Tells it from every other dead letter in its queue. */
  id: string;
  /** The queue that holds it. */
  queue: string;
  /** The exchange that it was published to. */
  exchange: string;
  /** The key that it was published with. */
  routingKey: string;
  /** The `partitionKey` that it was published with. */
  partitionKey?: string;
  /** Its headers, without the library's own. */
  headers: FieldTable;
  /** Its other AMQP properties. */
  properties: Omit<MessageProperties, 'headers'>;
  /** The decoded body, or its bytes if it cannot be decoded. */
  payload: T;
  /** Why and when it died. */
  deadLetter?: DeadLetterInfo;
}

/** A message in a dead-letter queue. */
export class DeadLetterMessage<T = unknown> extends MessageView {
  /** Tells it from every other dead letter in its queue, and is the same on every read. */
  readonly id: string;
  declare private readonly decode: () => unknown;
  /** @internal The same dead letter, with nothing that was done to this one's payload or headers. */
  declare readonly reread: () => DeadLetterMessage<T>;

  /** @internal */
  constructor(message: StoredMessage, id: string, codecs: Codecs) {
    const { queue, delivery, wireHeaders } = message;
    // The broker's counts of deliveries change with every read.
    const properties = { ...delivery.properties, headers: omitHeaders(wireHeaders, isHidden) };
    const stored = new StoredMessage(queue, { ...delivery, properties });
    super(stored);
    this.id = id;
    addHiddenField(this, 'reread', () => new DeadLetterMessage(stored, id, codecs));
    let decoded: { payload: unknown } | undefined;
    addHiddenField(this, 'decode', () => {
      if (decoded) return decoded.payload;
      const payload = codecs.decodeOrBytes(delivery);
      return (decoded = { payload: payload === delivery.content ? this.content : payload }).payload;
    });
  }

  /** The decoded body, or its bytes if it cannot be decoded. */
  get payload(): T {
    return this.decode() as T;
  }

  /** What `JSON.stringify` writes. */
  toJSON(): DeadLetterData<T> {
    const { id, queue, exchange, routingKey, partitionKey, payload, deadLetter } = this;
    const { headers, ...properties } = this.properties;
    return { id, queue, exchange, routingKey, partitionKey, headers, properties, payload, deadLetter };
  }
}
