// The message that replays a dead letter.
import { types } from 'node:util';
import { asTtl, unwrap, wrap } from '../../delay/delayed.js';
import type { RelayServices } from '../../delay/relay.js';
import { queueAddress } from '../../forwarding/republisher.js';
import { NO_PAYLOAD, type Codecs } from '../../message/codecs.js';
import { asTexts, omitHeaders } from '../../message/headers.js';
import type { WireMessage } from '../../message/message.js';
import { Header, isDeadHeader, isWayStation } from '../../message/stored-format.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { isRecord, refuse } from '../../util/checks.js';
import { messageOf } from '../../util/errors.js';

/** With no `source`, it goes to the queue that its record names. */
export function replayOf(message: ReceivedMessage, source: string | undefined, services: RelayServices): WireMessage {
  const { republisher, topology } = services;
  const { death, wireHeaders } = message;
  const { exchange, routingKey } = death ?? message;
  const queue = source ?? death?.queue ?? '';
  // The broker took it out of the due queue, perhaps before its time.
  const delayed = queue === topology.names.dueQueue && unwrap(message);
  if (delayed) {
    const waiting = wrap(delayed, queue);
    republisher.makePublishable(waiting.properties);
    return waiting;
  }
  if (isWayStation(queue)) {
    const keys = { CC: message.cc, BCC: asTexts(wireHeaders[Header.bcc]) };
    const asProperties = { [Header.cc]: undefined, [Header.expiration]: undefined };
    const due = republisher.copy(message, { exchange, routingKey }, { ...keys, ...asProperties });
    due.properties.expiration = asTtl(message.expiration);
    return due;
  }
  // One that a dead-letter handler failed on goes back with its first record.
  const earlier = wireHeaders[Header.deadBefore];
  const record = omitHeaders(isRecord(earlier) ? earlier : {}, (name) => !isDeadHeader(name));
  const origin = { [Header.attempt]: 1, [Header.exchange]: exchange, [Header.routingKey]: routingKey };
  return republisher.copy(message, queueAddress(queue), { ...record, ...(death && origin) });
}

/** The same message with another payload. Bytes are sent as they are, and any other value in the message's own format. */
export function withPayload(message: WireMessage, payload: unknown, codecs: Codecs): WireMessage {
  if (payload === undefined)
    refuse('transform returned nothing. Return the new payload, or letter.payload to keep it.');
  const isBytes = types.isUint8Array(payload);
  if (isBytes && message.content.equals(payload)) return message;
  const own = { ...message.properties };
  if (own.contentType === NO_PAYLOAD.contentType) own.contentType = 'application/json';
  const plain = { ...own, contentType: own.contentType?.split(';', 1)[0], contentEncoding: undefined };
  let failure: unknown;
  // Its charset or compression may be one that the library cannot write, and may be why it died.
  for (const properties of isBytes ? [plain] : [own, plain]) {
    try {
      return { ...message, content: codecs.encode(payload, properties), properties };
    } catch (error) {
      failure = error;
    }
  }
  refuse(`The new payload cannot be sent. ${messageOf(failure)}`);
}
