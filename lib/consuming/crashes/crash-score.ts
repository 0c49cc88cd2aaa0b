// A message's crash score adds up the crashes that happened while it ran. A crash weighs more when the message is its
// likely cause.
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { CRASHES } from '../../util/tuning/consuming.js';

/** How a suspect runs. */
export type Precaution =
  | { kind: 'noted' }
  /** No other suspect starts for that long, so a crash in that time is most likely this one's. */
  | { kind: 'staggered'; headStart: number }
  | { kind: 'alone' };

export function precautionFor(score: number): Precaution {
  const { staggeredFrom, aloneFrom, headStart, headStartGrowth } = CRASHES;
  if (score < staggeredFrom) return { kind: 'noted' };
  if (score >= aloneFrom) return { kind: 'alone' };
  return { kind: 'staggered', headStart: headStart * headStartGrowth ** (score - staggeredFrom) };
}

export const mustLeaveBatch = ({ crashScore = 0 }: ReceivedMessage): boolean => crashScore >= CRASHES.staggeredFrom;
export const keepsCrashing = ({ crashScore = 0 }: ReceivedMessage): boolean => crashScore >= CRASHES.deadLetterFrom;

/**
 * Whether a message has come back often enough to be looked up in the journal. A classic queue does not tell how often,
 * so there it is any redelivery, except those that follow this consumer's own lost channel.
 */
export function isSuspect(message: ReceivedMessage, followsOwnLoss: boolean): boolean {
  const { redelivered, properties } = message.delivery;
  // A call that crashes its server ends at its deadline, and should not have to wait for the journal.
  if (!redelivered || (properties.replyTo && properties.expiration !== undefined)) return false;
  const { 'x-delivery-count': deliveries, 'x-acquired-count': acquisitions } = message.wireHeaders;
  return (deliveries ?? acquisitions) === undefined ? !followsOwnLoss : message.deliveryCount >= CRASHES.suspectFrom;
}
