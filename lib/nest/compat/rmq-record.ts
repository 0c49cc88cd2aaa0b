import type { RmqRecordOptions } from '@nestjs/microservices';
import { options } from '../../util/checks.js';
import { PUBLISH_CHECKS, type PublishOptions } from '../../message/compose.js';
import { toFieldTable } from '../../message/headers.js';
import { PERSISTENT, TRANSIENT, type MessageProperties } from '../../message/message.js';

const checkOptions = options(PUBLISH_CHECKS);
const keys = (value?: string | string[]): string[] | undefined => (value === undefined ? undefined : [value].flat());

/** Converts the options of an `RmqRecord`, which are amqplib's, to this library's. */
export function publishOptionsOf(record: RmqRecordOptions): PublishOptions & { ttl?: number; headers: object } {
  const { expiration, deliveryMode, persistent, CC, BCC, headers, ...same } = record;
  return {
    ...same,
    ttl: expiration === undefined ? undefined : Number(expiration),
    persistent: persistent ?? (deliveryMode === undefined ? undefined : deliveryMode === true || deliveryMode === 2),
    headers: { ...headers, CC: keys(CC), BCC: keys(BCC) },
  };
}

/**
 * Validates the properties and omits `userId`. A property that the broker refuses would close the channel that all
 * replies share.
 */
export function replyPropertiesOf(record: RmqRecordOptions): MessageProperties {
  const chosen = publishOptionsOf(record);
  checkOptions(chosen, "The RmqRecord's options");
  const { headers, ttl, persistent, priority, contentType, contentEncoding, messageId, type, appId } = chosen;
  return {
    headers: toFieldTable(headers),
    expiration: ttl === undefined ? undefined : String(Math.ceil(ttl)),
    deliveryMode: persistent === undefined ? undefined : persistent ? PERSISTENT : TRANSIENT,
    timestamp: record.timestamp === undefined ? undefined : Math.floor(record.timestamp),
    priority,
    contentType,
    contentEncoding,
    messageId,
    type,
    appId,
  };
}
