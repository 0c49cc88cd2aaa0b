import { encodedSize } from '../message/headers.js';
import type { MessageProperties, WireMessage } from '../message/message.js';
import { needsCarrier, withCarrier } from '../message/stream-headers.js';

/** The most that amqplib encodes. */
const LARGEST_TABLE = 65_536;
/** With RabbitMQ's default frame, amqplib's own bound is the lower one. */
const ROOMY_FRAME = 2 * LARGEST_TABLE;
/** The frame's own fields and the numeric properties. */
const FRAME_OVERHEAD = 64;

/** The carrier of a stream's headers leaves the rest of the room to what delays and dead-lettering add. */
const CARRIER_SHARE = 7 / 8;

/** The bytes left for headers: all properties must fit one frame. */
export function roomForHeaders(properties: MessageProperties, frameSize = Infinity): number {
  if (frameSize >= ROOMY_FRAME) return LARGEST_TABLE;
  const texts = Object.values(properties).filter((value) => typeof value === 'string');
  return Math.min(LARGEST_TABLE, frameSize - FRAME_OVERHEAD - encodedSize(texts));
}

/** The broker would close the whole connection for it, on every resend. */
function refuseOversizedFrame({ properties }: WireMessage, frameSize = Infinity): void {
  if (frameSize >= ROOMY_FRAME || encodedSize(properties.headers) <= roomForHeaders(properties, frameSize)) return;
  throw new Error(
    `The headers do not fit the connection's frame of ${frameSize} bytes. Shorten them, or raise frame_max.`,
  );
}

/** The message as it goes on the wire. Throws if it does not fit a frame. */
export function framed(message: WireMessage, frameSize?: number): WireMessage {
  const sent = needsCarrier(message)
    ? withCarrier(message, roomForHeaders(message.properties, frameSize) * CARRIER_SHARE)
    : message;
  refuseOversizedFrame(sent, frameSize);
  return sent;
}
