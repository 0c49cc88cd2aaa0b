// Replies that are ready for one caller at the same moment travel as one message, which costs the broker far less.
import { DIRECT_REPLY_TO, type Delivery } from '../broker/port.js';
import type { WireMessage } from '../message/message.js';
import { SENDING } from '../util/tuning/publishing.js';

/** A caller that reads bundles starts its correlation ids with this. A header would cost more than bundles gain. */
export const READS_BUNDLES = 'wb1:';

const BUNDLE_TYPE = 'application/vnd.warren.replies';
const JSON_TYPE = 'application/json';
/** Before each reply: the length of its correlation id in one byte, and that of its body in two. */
const ENTRY_HEAD = 3;

/** Only a small, plain JSON result: it has no property that a bundle would lose. */
export function canBundle({ routingKey, content, properties }: WireMessage): boolean {
  return (
    content.length <= SENDING.maxBundledReplySize &&
    properties.correlationId?.startsWith(READS_BUNDLES) === true &&
    properties.headers === undefined &&
    properties.contentType === JSON_TYPE &&
    Buffer.byteLength(properties.correlationId) <= 255 &&
    routingKey.startsWith(DIRECT_REPLY_TO)
  );
}

export function bundle(replies: readonly WireMessage[]): WireMessage {
  let size = 0;
  for (const { content, properties } of replies)
    size += ENTRY_HEAD + Buffer.byteLength(properties.correlationId!) + content.length;
  const bytes = Buffer.allocUnsafe(size);
  let offset = 0;
  for (const { content, properties } of replies) {
    const idLength = bytes.write(properties.correlationId!, offset + ENTRY_HEAD);
    bytes[offset] = idLength;
    bytes.writeUInt16BE(content.length, offset + 1);
    offset += ENTRY_HEAD + idLength;
    offset += content.copy(bytes, offset);
  }
  return { exchange: '', routingKey: replies[0]!.routingKey, content: bytes, properties: { contentType: BUNDLE_TYPE } };
}

export const isBundle = ({ properties }: Delivery): boolean => properties.contentType === BUNDLE_TYPE;

/** Gives each reply as if it had come alone. An entry that is cut short ends the bundle. */
export function unbundle(delivery: Delivery, receive: (reply: Delivery) => void): void {
  const bytes = delivery.content;
  for (let offset = 0; offset + ENTRY_HEAD <= bytes.length;) {
    const body = offset + ENTRY_HEAD + bytes[offset]!;
    const end = body + bytes.readUInt16BE(offset + 1);
    if (end > bytes.length) return;
    const properties = { contentType: JSON_TYPE, correlationId: bytes.toString('utf8', offset + ENTRY_HEAD, body) };
    receive({ ...delivery, content: bytes.subarray(body, end), properties });
    offset = end;
  }
}
