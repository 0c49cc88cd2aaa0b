import { isRecord } from '../util/checks.js';
import { realNow } from '../util/real-time.js';
import type { ErrorSummary } from '../message/describe.js';
import { asCount, asText, asTexts } from '../message/headers.js';
import type { FieldTable } from '../message/message.js';
import { Header, isDelayQueue, isDueQueue, logicalQueueOf } from '../message/stored-format.js';
import { fieldsOf } from '../util/errors.js';

const REASONS = ['rejected', 'expired', 'maxlen', 'delivery_limit', 'unroutable'] as const;

/** Why and where a message became a dead letter. */
export interface DeadLetterInfo {
  /** `rejected` by a handler or the library; the next three by the broker; `unroutable` when a delay ended. */
  reason: (typeof REASONS)[number];
  /** The queue that it left. */
  queue: string;
  /** The exchange that it was published to. */
  exchange: string;
  /** The key that it was published with. */
  routingKey: string;
  /** How many attempts were begun. */
  attempts: number;
  /** When it was dead-lettered. */
  time: Date;
  /** What the last attempt threw, cut to fit. */
  error?: ErrorSummary;
}

export function deathHeaders(death: DeadLetterInfo): FieldTable {
  return {
    [Header.deadReason]: death.reason,
    [Header.deadQueue]: death.queue,
    [Header.deadExchange]: death.exchange,
    [Header.deadRoutingKey]: death.routingKey,
    [Header.deadAttempts]: death.attempts,
    [Header.deadTime]: death.time.toISOString(),
    [Header.deadErrorName]: death.error?.name,
    [Header.deadErrorMessage]: death.error?.message,
    [Header.deadErrorStack]: death.error?.stack,
    [Header.deadErrorDetails]: death.error?.details,
    [Header.deadErrorCause]: death.error?.cause,
  };
}

/** Microseconds since 1970, and always more than `previous`. It orders the deaths of one millisecond. */
export const nextDeathOrder = (previous: number): number => Math.max(previous + 1, Math.floor(realNow() * 1000));

const reasonIn = (value: unknown): DeadLetterInfo['reason'] | undefined => REASONS.find((reason) => reason === value);
const timeAt = (value: string | number): Date => new Date(new Date(value).getTime() || 0);

/** One entry of the `x-death` header. */
type BrokerDeath = Record<string, unknown> & { queue: string };

function newestDeath(headers: FieldTable): BrokerDeath | undefined {
  const deaths = headers['x-death'];
  const newest: unknown = Array.isArray(deaths) ? deaths[0] : undefined;
  return isRecord(newest) && typeof newest.queue === 'string' ? { ...newest, queue: newest.queue } : undefined;
}

/** The broker's newest `x-death` entry, unless it only marks the end of a delay. */
export function brokerDeath(headers: FieldTable): BrokerDeath | undefined {
  const newest = newestDeath(headers);
  return newest && !isDelayQueue(newest.queue) ? newest : undefined;
}

/** A policy may make the broker give up on a message in the due queue, which then goes to the parking queue as it is. */
function deathWhileDue(headers: FieldTable): BrokerDeath | undefined {
  const newest = newestDeath(headers);
  if (!newest || !isDueQueue(newest.queue)) return undefined;
  // A migrated delay has no header for its key, and travels under it.
  const key = headers[Header.delayKey] ?? asTexts(newest['routing-keys'])?.[0];
  return { ...newest, exchange: headers[Header.delayTo], 'routing-keys': [key] };
}

function fromBroker(death: BrokerDeath, headers: FieldTable): DeadLetterInfo | undefined {
  const reason = reasonIn(death.reason);
  if (!reason) return undefined;
  const exchange = asText(death.exchange) ?? '';
  const routingKey = asTexts(death['routing-keys'])?.[0] ?? '';
  const copy = exchange === '' && routingKey === death.queue ? headers : {};
  const attempt = asCount(copy[Header.attempt]) || 1;
  return {
    reason,
    queue: logicalQueueOf(death.queue),
    exchange: asText(copy[Header.exchange]) ?? exchange,
    routingKey: asText(copy[Header.routingKey]) ?? routingKey,
    attempts: reason === 'expired' || reason === 'maxlen' ? attempt - 1 : attempt,
    time: timeAt((asCount(fieldsOf(death.time).value) ?? 0) * 1000),
  };
}

function fromLibrary(headers: FieldTable): DeadLetterInfo | undefined {
  const text = (name: string): string => asText(headers[name]) ?? '';
  const reason = reasonIn(headers[Header.deadReason]);
  if (!reason) return undefined;
  const name = asText(headers[Header.deadErrorName]);
  const [details, cause] = [asText(headers[Header.deadErrorDetails]), asText(headers[Header.deadErrorCause])];
  return {
    reason,
    queue: text(Header.deadQueue),
    exchange: text(Header.deadExchange),
    routingKey: text(Header.deadRoutingKey),
    attempts: asCount(headers[Header.deadAttempts]) ?? 0,
    time: timeAt(text(Header.deadTime)),
    error:
      name === undefined
        ? undefined
        : {
            name,
            message: text(Header.deadErrorMessage),
            stack: asText(headers[Header.deadErrorStack]),
            ...(details !== undefined && { details }),
            ...(cause !== undefined && { cause }),
          },
  };
}

/** Every copy that the library makes drops `x-death`, so where both records are present the broker's is the newer. */
export function readDeath(headers: FieldTable | undefined): DeadLetterInfo | undefined {
  if (!headers) return undefined;
  const death = brokerDeath(headers) ?? deathWhileDue(headers);
  return (death && fromBroker(death, headers)) ?? fromLibrary(headers);
}
