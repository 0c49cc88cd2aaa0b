import type { Connector } from '../connection/connector.js';
import type { WireMessage } from '../message/message.js';
import type { Publisher, SendTerms } from '../publishing/publisher.js';
import { gaveUp } from '../publishing/refusals.js';
import { DELAYS } from '../util/tuning/delays.js';
import { DestinationBackoff } from './retry-policy.js';

interface Hop {
  message: WireMessage;
  terms: SendTerms;
  resolve(): void;
  reject(error: unknown): void;
  /** Its sequence number among the messages that have been sent. */
  number: number;
  /** How many ticks it has waited for its confirm. */
  ticks: number;
}

const hasTimedOut = ({ ticks }: Hop): boolean => ticks >= DELAYS.confirmTimeoutTicks;

/**
 * Publishes due messages to their destinations, which may belong to any application, on a dedicated channel.
 *
 * A quorum queue without a majority confirms nothing. Once a channel has a few dozen messages unconfirmed there, the
 * broker reads only a few hundred more from that channel, and then stops reading the whole connection. This class stays
 * below that limit. It fails the publishes that remain unconfirmed, and continues on a new channel.
 */
export class LastHops {
  private readonly waiting: Hop[] = [];
  /** Oldest first. */
  private readonly unconfirmed = new Set<Hop>();
  private readonly backoff: DestinationBackoff;
  private sent = 0;

  constructor(
    private readonly connector: Connector,
    private readonly publisher: Publisher,
  ) {
    this.backoff = new DestinationBackoff(connector.clock);
    connector.events.on('disconnect', () => this.backoff.forget());
  }

  send(message: WireMessage, terms: SendTerms): Promise<void> {
    return new Promise((resolve, reject) => {
      if (this.waiting.push({ message, terms, resolve, reject, number: 0, ticks: 0 }) === 1) this.flow();
    });
  }

  /**
   * Call it regularly while the broker accepts publishes. Unlike a timeout, ticks do not count the time in which
   * publishes are blocked.
   */
  tick(): void {
    for (const hop of this.unconfirmed) {
      if (++hop.ticks !== DELAYS.confirmTimeoutTicks) continue;
      const error = gaveUp(hop.message, true, `there was no answer.${this.connector.blockedReason}`);
      this.backoff.note(hop.message, error, true);
      hop.reject(error);
    }
    this.publisher.dropUnwanted();
    this.flow();
  }

  close(): Promise<void> {
    return this.publisher.close(0);
  }

  private flow(): void {
    while (this.waiting.length > 0 && this.makeRoom()) this.start(this.waiting.shift()!);
  }

  private makeRoom(): boolean {
    let stragglers = 0;
    for (const hop of this.unconfirmed) {
      if (this.sent - hop.number < DELAYS.maxSentPastUnconfirmed) return true;
      if (++stragglers < DELAYS.maxUnconfirmedAtQueue) continue;
      if (!hasTimedOut(hop)) return false;
      this.publisher.replaceChannel();
      for (const each of this.unconfirmed) if (hasTimedOut(each)) this.unconfirmed.delete(each);
      return this.makeRoom();
    }
    return true;
  }

  private start(hop: Hop): void {
    const { message, terms } = hop;
    const verdict = this.backoff.errorFor(message);
    if (verdict !== undefined) return hop.reject(verdict);
    hop.number = ++this.sent;
    this.unconfirmed.add(hop);
    const isWanted = (): boolean => !hasTimedOut(hop) && terms.isWanted?.() !== false;
    const settle = (error?: unknown): void => {
      this.unconfirmed.delete(hop);
      if (error === undefined || isWanted()) this.backoff.note(message, error, false);
      if (error === undefined) hop.resolve();
      else hop.reject(error);
      this.flow();
    };
    // The broker has answered, so the hop is no straggler and uses none of the channel's credit.
    const onUnsaved = (): void => {
      this.unconfirmed.delete(hop);
      terms.onUnsaved?.();
      void Promise.resolve().then(() => this.flow());
    };
    this.publisher.send(message, { mandatory: terms.mandatory, isWanted, onUnsaved }).then(settle, settle);
  }
}
