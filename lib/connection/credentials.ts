import { types } from 'node:util';
import type { Login } from '../broker/port.js';
import { isRecord, refuse } from '../util/checks.js';
import { systemClock, type Timer } from '../util/clock.js';
import { formatDuration } from '../util/duration.js';
import { messageOf, printable } from '../util/errors.js';
import { ThrottledLog, type Log } from '../util/logger.js';
import { CONNECTING } from '../util/tuning/connection.js';
import { onAbort } from '../util/waiting.js';

/** What the `credentials` option gives. */
export interface RabbitCredentials {
  /** The URL's by default. With OAuth 2, RabbitMQ ignores it. */
  username?: string;
  /** A password, or an OAuth 2 access token. */
  password: string;
  /** A `Date`, or milliseconds since 1970. New credentials are asked for before then. */
  expiresAt?: Date | number;
}

export type CredentialsProvider = () => RabbitCredentials | Promise<RabbitCredentials>;

export interface Lease extends Login {
  expiresAt: number;
}

/** No value is shown: any of them may be the secret. */
function leaseOf(given: unknown): Lease {
  const { username, password, expiresAt = Infinity } = isRecord(given) ? given : {};
  if (typeof password !== 'string' || (username !== undefined && typeof username !== 'string'))
    refuse('credentials must give { username?, password, expiresAt? }, with strings for the first two.');
  const time = types.isDate(expiresAt) ? expiresAt.getTime() : expiresAt;
  if (typeof time !== 'number' || !(time >= 1e11))
    refuse('credentials must give expiresAt as a Date, or as milliseconds since 1970; not as seconds.');
  if (time <= systemClock.now()) throw new Error('the credentials option gave ones that have expired');
  return { username, password, expiresAt: time };
}

/** Asks the provider, for a bounded time. */
export async function fetchLease(provider: CredentialsProvider, signal: AbortSignal): Promise<Lease> {
  let timer: Timer | undefined;
  let stopListening: (() => void) | undefined;
  try {
    const given = await new Promise((resolve, reject) => {
      const late = `no answer within ${formatDuration(CONNECTING.credentialsTimeout)}`;
      timer = systemClock.setTimer(CONNECTING.credentialsTimeout, () => reject(new Error(late)));
      stopListening = onAbort(signal, () => reject(new Error('the connection closed')));
      Promise.resolve(provider()).then(resolve, reject);
    }).catch((error: unknown) => {
      // Without its cause: an HTTP client's error holds the request, and so the client's secret.
      throw new Error(`the credentials option failed: ${printable(messageOf(error))}`);
    });
    return leaseOf(given);
  } finally {
    timer?.cancel();
    stopListening?.();
  }
}

interface Renewal {
  provider: CredentialsProvider;
  logger: Log;
  /** Aborts when the connection ends. */
  signal: AbortSignal;
  apply(password: string): Promise<unknown>;
  expired(): void;
}

/** Renews the secret of an open connection each time half of what is left of its life has passed. */
export function keepRenewed(expiresAt: number, { provider, logger, signal, apply, expired }: Renewal): void {
  const warnings = new ThrottledLog(logger);
  let timers: Timer[] = [];
  const cancel = (): void => timers.forEach((timer) => timer.cancel());
  const schedule = (longest = Infinity): void => {
    cancel();
    if (signal.aborted || expiresAt === Infinity) return;
    const left = Math.max(0, expiresAt - systemClock.now());
    const pause = Math.max(CONNECTING.minRenewalInterval, Math.min(longest, left / 2));
    // Some versions of RabbitMQ leave an expired connection open, and refuse all that it asks.
    timers = [systemClock.setTimer(pause, () => void renew()), systemClock.setTimer(left, expired)];
  };
  const renew = async (): Promise<void> => {
    try {
      const lease = await fetchLease(provider, signal);
      await apply(lease.password);
      ({ expiresAt } = lease);
      schedule();
    } catch (error) {
      if (!signal.aborted)
        warnings.report(`Cannot renew the credentials: ${printable(messageOf(error))}. Trying again.`);
      schedule(CONNECTING.renewalRetry);
    }
  };
  onAbort(signal, cancel);
  schedule();
}
