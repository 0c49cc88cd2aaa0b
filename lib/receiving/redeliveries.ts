import { createHash } from 'node:crypto';
import type { Delivery } from '../broker/port.js';
import { isDeliveryCount } from '../message/stored-format.js';

/** Above every tag that a broker gives, so that tags still rise in the order of delivery. */
const FIRST_TEMPORARY_TAG = 2 ** 48;

/** What is to be done with a delivery, given its new tag. */
export type Settle = (tag: number) => void;

/**
 * Leaves out the counters that the broker raises on each delivery. The broker may also sort the headers. The body is
 * hashed only where no id tells messages apart.
 */
function envelopeOf({ exchange, routingKey, content, properties: { headers = {}, ...properties } }: Delivery): string {
  const names = Object.keys(headers).filter((name) => !isDeliveryCount(name));
  const digest = properties.messageId ?? createHash('sha256').update(content).digest('base64');
  return JSON.stringify([exchange, routingKey, digest, properties, names.sort().map((name) => [name, headers[name]])]);
}

/** Deliveries whose channel has closed while the process goes on holding them. Each has a temporary tag until it comes again. */
export class Redeliveries {
  /** How many have yet to come. */
  size = 0;
  private readonly byEnvelope = new Map<string, Set<Delivery>>();
  private readonly unsettled = new Set<number>();
  private readonly settlements = new Map<number, Settle>();

  constructor(deliveries: readonly Delivery[]) {
    for (const delivery of deliveries) {
      const envelope = envelopeOf(delivery);
      this.byEnvelope.set(envelope, (this.byEnvelope.get(envelope) ?? new Set()).add(delivery));
      this.unsettled.add((delivery.tag = FIRST_TEMPORARY_TAG + this.size++));
    }
  }

  get unsettledCount(): number {
    return this.unsettled.size;
  }

  settleOnArrival(tag: number, settle: Settle): void {
    if (this.unsettled.delete(tag)) this.settlements.set(tag, settle);
  }

  /** Finds the delivery that this one repeats, and gives it the new tag. Identical messages are interchangeable. */
  match(arrived: Delivery): { held: Delivery; settle?: Settle } | undefined {
    const candidates = arrived.redelivered ? this.byEnvelope.get(envelopeOf(arrived)) : undefined;
    for (const held of candidates ?? []) {
      if (!held.content.equals(arrived.content)) continue;
      const settle = this.settlements.get(held.tag);
      candidates?.delete(held);
      this.unsettled.delete(held.tag);
      this.size--;
      held.tag = arrived.tag;
      return { held, settle };
    }
    return undefined;
  }
}
