import { crc32 } from 'node:zlib';
import { asCount } from '../message/headers.js';
import type { WireMessage } from '../message/message.js';
import { Header } from '../message/stored-format.js';
import { SequenceMap } from '../util/sequence-map.js';
import { SENDING } from '../util/tuning/publishing.js';

export interface Sent {
  readonly message: WireMessage;
  /** Set by `Unconfirmed` while a return would be matched to this publish by its id. */
  returnKey?: string | number;
}

const SURROGATE = /[\ud800-\udfff]/;

/** Half of a surrogate pair cannot be encoded, so such text comes back from the broker changed. */
const asReturned = (text: string): string => (SURROGATE.test(text) ? Buffer.from(text).toString() : text);

const keyOf = ({ properties: { messageId }, content }: WireMessage): string | number =>
  messageId === undefined ? crc32(content) : asReturned(messageId);

const haveSameAddress = (one: WireMessage, other: WireMessage): boolean =>
  asReturned(one.exchange) === asReturned(other.exchange) &&
  asReturned(one.routingKey) === asReturned(other.routingKey);

const numberOf = ({ properties }: WireMessage): unknown => properties.headers?.[Header.publishNumber];

function numbered(message: WireMessage, sequence: number): WireMessage {
  const { properties } = message;
  const headers = { ...properties.headers, [Header.publishNumber]: sequence };
  return { ...message, properties: { ...properties, headers } };
}

/**
 * The publishes that one channel has sent and the broker has not confirmed.
 *
 * A `basic.return` has no sequence number, and the two publishes that it might belong to can have different fates even
 * if every byte is the same. So no two mandatory publishes here look alike: a message is known by its id (or its body,
 * if it has no id) and its address, and one that would be confused with another gets its sequence number in a header.
 */
export class Unconfirmed<Publish extends Sent> {
  private readonly window = new SequenceMap<Publish>();
  private lastSequence = 0;
  /** The sequence numbers of the mandatory publishes that were sent without the header. */
  private readonly byKey = new Map<string | number, number[]>();

  get size(): number {
    return this.window.size;
  }

  /** The lowest sequence number that is present, or `Infinity`. */
  get first(): number {
    return this.window.first;
  }

  values(): Publish[] {
    return this.window.values();
  }

  /** Gives `channel` the message to send. If that throws, nothing is recorded. */
  send(publish: Publish, mandatory: boolean, channel: { publish(message: WireMessage, mandatory: boolean): void }) {
    const { message } = publish;
    const sequence = this.lastSequence + 1;
    const key = mandatory ? keyOf(message) : undefined;
    const others = key === undefined ? undefined : this.byKey.get(key);
    // A number left over from an earlier hop would point at the wrong publish.
    const needsNumber = mandatory && (numberOf(message) !== undefined || this.isAmbiguous(message, others));
    channel.publish(needsNumber ? numbered(message, sequence) : message, mandatory);
    this.window.add((this.lastSequence = sequence), publish);
    publish.returnKey = needsNumber ? undefined : key;
    if (publish.returnKey === undefined) return;
    if (others) others.push(sequence);
    else this.byKey.set(publish.returnKey, [sequence]);
  }

  take(sequence: number): Publish | undefined {
    const publish = this.window.take(sequence);
    if (publish?.returnKey === undefined) return publish;
    const sequences = this.byKey.get(publish.returnKey);
    if (sequences && sequences.length > 1) sequences.splice(sequences.indexOf(sequence), 1);
    else this.byKey.delete(publish.returnKey);
    return publish;
  }

  /** The publish that a returned message belongs to. */
  ownerOf(returned: WireMessage): Publish | undefined {
    const sequence = asCount(numberOf(returned));
    if (sequence !== undefined) return this.window.get(sequence);
    return this.withAddressOf(returned, this.byKey.get(keyOf(returned)) ?? []);
  }

  private isAmbiguous(message: WireMessage, others?: number[]): boolean {
    if (!others) return false;
    return others.length >= SENDING.addressesPerId || this.withAddressOf(message, others) !== undefined;
  }

  private withAddressOf(message: WireMessage, sequences: number[]): Publish | undefined {
    return sequences
      .map((sequence) => this.window.get(sequence))
      .find((publish) => publish && haveSameAddress(publish.message, message));
  }
}
