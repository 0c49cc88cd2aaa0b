// Why a due message did not get through, and how long to keep trying.
import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import { asCount } from '../message/headers.js';
import type { FieldTable, WireMessage } from '../message/message.js';
import { Header } from '../message/stored-format.js';
import type { Clock } from '../util/clock.js';
import { fieldsOf, PublishError, TopologyError, UnroutableError } from '../util/errors.js';
import { DELAYS } from '../util/tuning/delays.js';

type Kind = keyof typeof DELAYS.retryLimits;

const KINDS = Object.keys(DELAYS.retryLimits) as Kind[];

/** Whether the publish failed because this user lacks a permission. */
export const isForbidden = (error: unknown): boolean =>
  error instanceof PublishError && hasReplyCode(error.cause, ReplyCode.accessRefused);

const isMissingExchange = (error: unknown): boolean =>
  error instanceof TopologyError && hasReplyCode(error.cause, ReplyCode.notFound);

/**
 * Returns `undefined` for a permanent failure. amqplib throws a `TypeError` or `RangeError` for a message that it
 * cannot encode.
 */
function kindOf(error: unknown): Kind | undefined {
  if (error instanceof UnroutableError || isMissingExchange(error)) return 'unrouted';
  if (isForbidden(error)) return 'forbidden';
  const { cause } = fieldsOf(error);
  const isFinal =
    hasReplyCode(cause, ReplyCode.preconditionFailed) || /^(Type|Range)Error$/.test(String(fieldsOf(cause).name));
  return error instanceof PublishError && isFinal ? undefined : 'refused';
}

export interface NextTry {
  wait: number;
  /** Headers that record when each kind of failure began. The message carries them while it waits. */
  headers: FieldTable;
  /** It has been retried for long enough. `wait` then applies only if it cannot be parked. */
  shouldPark: boolean;
}

/** Plans the next try. Each wait is as long as the failures have lasted so far, so the waits double, up to a limit. */
export function nextTry(stored: FieldTable, error: unknown, now: number): NextTry {
  const kind = kindOf(error);
  const headers: Record<string, number | undefined> = {};
  for (const each of KINDS) headers[Header.delaySince(each)] = asCount(stored[Header.delaySince(each)]);
  if (!kind) return { wait: DELAYS.retryLimits.refused.maxWait, headers, shouldPark: true };

  const { total, maxWait } = DELAYS.retryLimits[kind];
  const lasted = now - (headers[Header.delaySince(kind)] ??= now);
  const next = { wait: Math.max(1000, Math.min(lasted, maxWait)), headers, shouldPark: lasted >= total };
  const passes = (asCount(stored[Header.delayPasses]) ?? 0) + 1;
  if (kind !== 'forbidden' || next.shouldPark || passes > DELAYS.offersToOtherRelays) return next;
  // Relays take turns, and the next may have the right that this one lacks.
  headers[Header.delayPasses] = passes;
  return { ...next, wait: 0 };
}

const addressOf = ({ exchange, routingKey }: WireMessage): string => `${exchange}\n${routingKey}`;

/** An entry is kept until the postponed messages have been retried. */
const isStale = (until: number, now: number): boolean => until + DELAYS.retryLimits.refused.maxWait <= now;

/** Skips failing destinations for a while, when each try would close a channel or wait for a timeout. */
export class DestinationBackoff {
  private readonly entries = new Map<string, { error: unknown; until: number; timedOut: boolean }>();

  constructor(private readonly clock: Clock) {}

  /**
   * The error to fail the message with, if its destination is backed off. After a timeout, one message at a time tests
   * whether it has recovered.
   */
  errorFor(message: WireMessage): unknown {
    if (this.entries.size === 0) return undefined;
    const entry = this.entries.get(message.exchange) ?? this.entries.get(addressOf(message));
    const now = this.clock.now();
    if (entry && entry.until > now) return entry.error;
    if (entry?.timedOut && !isStale(entry.until, now)) entry.until = now + DELAYS.destinationBackoff;
    return undefined;
  }

  /**
   * Call it on a disconnect. The lost connection may have caused the errors, and their stacks would keep it in memory.
   */
  forget(): void {
    this.entries.clear();
  }

  /** Records the result of a try. `error` is `undefined` if the message was confirmed. */
  note(message: WireMessage, error: unknown, timedOut: boolean): void {
    const { entries } = this;
    if (entries.size > 0) for (const key of [message.exchange, addressOf(message)]) entries.delete(key);
    const isExchange = isMissingExchange(error) || (isForbidden(error) && !String(error).includes('access to topic'));
    if (!isExchange && !isForbidden(error) && !timedOut) return;
    const now = this.clock.now();
    // The oldest come first, so this keeps the map small without a timer.
    for (const [key, { until }] of entries) if (!isStale(until, now) || !entries.delete(key)) break;
    const until = now + (isMissingExchange(error) ? DELAYS.missingExchangeBackoff : DELAYS.destinationBackoff);
    entries.set(isExchange ? message.exchange : addressOf(message), { error, until, timedOut });
  }
}
