import type { ConnectionPair } from '../../connection/connection-pair.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import type { WireMessage } from '../../message/message.js';
import { UnroutableError } from '../../util/errors.js';
import { Condition } from '../../util/waiting.js';

export interface Replacement {
  original: ReceivedMessage;
  copy: WireMessage;
}

/**
 * Publishes the copies at once, acks the original of each that is confirmed, and resolves to those of the refused.
 * It takes a new channel: a quorum queue that has been full goes on refusing the channels that it knew until it is a
 * fifth empty, but lets a new one fill it, and overshoot.
 */
export async function sendBurst(pair: ConnectionPair, replacements: Replacement[]): Promise<ReceivedMessage[]> {
  const unconfirmed = new Map(replacements.map(({ original }, index) => [index + 1, original]));
  const refused = new Set<ReceivedMessage>();
  const progress = new Condition();
  let failure: Error | undefined;
  const fail = (error: Error): void => {
    failure ??= error;
    progress.changed();
  };
  const channel = await pair.publishing.openChannel({
    closed: (error) => fail(error ?? new Error('the channel closed')),
    returned: ({ exchange, routingKey }) => fail(new UnroutableError(exchange, routingKey)),
    confirmed: (sequence, multiple, accepted) => {
      for (const each of multiple ? unconfirmed.keys() : [sequence]) {
        const original = unconfirmed.get(each);
        if (!original || each > sequence || failure) break;
        unconfirmed.delete(each);
        if (accepted) original.ack();
        else refused.add(original);
      }
      progress.changed();
    },
  });
  try {
    await channel.enableConfirms();
    for (const { original, copy } of replacements) {
      if (!original.channel.isOpen) throw new Error('the channel closed');
      channel.publish(copy, true);
    }
    await progress.until(() => unconfirmed.size === 0 || failure !== undefined);
    if (failure && unconfirmed.size > 0) throw failure;
  } finally {
    await channel.close();
  }
  return replacements.map(({ original }) => original).filter((original) => refused.has(original));
}
