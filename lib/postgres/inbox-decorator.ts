import { declareOnMethod } from '../nest/discovery/declarations.js';
import type { InboxOptions } from '../runtime/database.js';

/**
 * Runs a consumer method in a database transaction, `context.transaction`, once for each queue and `messageId`. What it
 * gives to `context.publish` commits with that transaction, and the message is acked afterwards.
 */
export function Inbox<Payload = unknown>(options: InboxOptions<Payload> = {}): MethodDecorator {
  return (prototype, key, descriptor) =>
    declareOnMethod(prototype, key, descriptor.value as object, { decorator: 'Inbox', options });
}
