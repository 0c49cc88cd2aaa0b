// Gives each dead letter an id and a position in time. The queue's own order is unreliable once it has been browsed.
import { createHash } from 'node:crypto';
import { asCount, asText, omitHeaders } from '../../message/headers.js';
import type { FieldTable } from '../../message/message.js';
import { Header, isDeliveryCount } from '../../message/stored-format.js';
import { brokerDeath, nextDeathOrder } from '../../receiving/death-record.js';
import type { StoredMessage } from '../../receiving/stored-message.js';

/** A dead letter's id, and its place in the order of deaths. */
export interface Identity {
  id: string;
  /** The id that it shares with identical dead letters, if an earlier one has taken that id. */
  twinOf?: string;
  /** When it died, in milliseconds. */
  time: number;
  /** Orders the deaths of one millisecond. */
  order: number;
  /** When it was first read, in microseconds. Among those with no `order` of their own, that follows their arrival. */
  firstRead: number;
  /** How often RabbitMQ 4.3 has delivered it. Reading starts at the front, so an earlier arrival never has fewer. */
  reads: number;
}

export const byDeath = (one: Identity, other: Identity): number =>
  one.time - other.time || one.order - other.order || other.reads - one.reads || one.firstRead - other.firstRead;

export const shortHash = (...parts: (string | Buffer)[]): string =>
  parts
    .reduce((hash, part) => hash.update(part), createHash('sha256'))
    .digest()
    .toString('hex', 0, 10);

/** The headers with which a copy keeps the id and the place of its original. */
export const identityHeaders = ({ id, time, order, firstRead }: Identity): FieldTable => ({
  [Header.scanIdentity]: `${id} ${time} ${order} ${firstRead}`,
});

function fingerprint({ delivery, wireHeaders }: StoredMessage): string {
  const headers = Object.entries(omitHeaders(wireHeaders, isDeliveryCount)).sort(([a], [b]) => (a < b ? -1 : 1));
  return shortHash(JSON.stringify({ ...delivery.properties, headers }), delivery.content);
}

/** The first and the last millisecond in which it can have died. The broker records whole seconds. */
function spanOfDeath({ death, wireHeaders }: StoredMessage): [number, number] {
  if (!death) return [0, Infinity];
  const time = death.time.getTime();
  return [time, brokerDeath(wireHeaders) ? time + 999 : time];
}

/** Identifies the dead letters of one pass, in the order in which the queue delivers them. */
export class Identifier {
  /** For each id in use, how many dead letters have claimed it. */
  private readonly claims = new Map<string, number>();
  private latest = { time: 0, order: 0 };
  private lastRead = 0;

  identify(message: StoredMessage): Identity {
    const { wireHeaders } = message;
    const [from, to] = spanOfDeath(message);
    const fits = (time: number): boolean => from <= time && time <= to;
    const [, savedId, ...numbers] =
      /^(\w{20}) (\d+) (\d+) (\d+)$/.exec(asText(wireHeaders[Header.scanIdentity]) ?? '') ?? [];
    const [savedTime = NaN, savedOrder = 0, savedRead = 0] = numbers.map(Number);
    const ownOrder = from === to ? asCount(wireHeaders[Header.deadOrder]) : undefined;
    // A saved time that does not fit is from an earlier death.
    const isSaved = fits(savedTime);

    // If the record has no exact time, assume that it was dead-lettered after the messages ahead of it in the queue.
    let place = fits(this.latest.time) ? this.latest : { time: from, order: 0 };
    if (isSaved) place = { time: savedTime, order: savedOrder };
    else if (ownOrder !== undefined) place = { time: from, order: ownOrder };
    if ((place.time - this.latest.time || place.order - this.latest.order) > 0) this.latest = place;

    const wanted = (isSaved && savedId) || fingerprint(message);
    const id = this.claim(wanted);
    return {
      id,
      twinOf: id === wanted ? undefined : wanted,
      time: place.time,
      order: place.order,
      firstRead: isSaved ? savedRead : (this.lastRead = nextDeathOrder(this.lastRead)),
      // A copy starts its count again.
      reads: isSaved ? 0 : (asCount(wireHeaders['x-acquired-count']) ?? 0),
    };
  }

  private claim(wanted: string): string {
    let id = wanted;
    let claims = this.claims.get(wanted) ?? 0;
    while (this.claims.has(id)) id = shortHash(`${wanted} ${claims++}`);
    this.claims.set(wanted, claims).set(id, this.claims.get(id) ?? 0);
    return id;
  }
}
