import { isWhole, keptDeath, queueAddress } from '../forwarding/republisher.js';
import type { Breaker } from '../consuming/dispatch/breaker.js';
import type { Job } from '../consuming/pipeline/job.js';
import type { Failure } from '../consuming/pipeline/middleware-run.js';
import type { FieldTable } from '../message/message.js';
import { NonRetryableError } from '../util/errors.js';
import type { DeadLetterInfo } from '../receiving/death-record.js';
import type { FailurePath } from '../consuming/pipeline/event-job.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { DEFAULTS } from '../util/defaults.js';
import { describeError, describeMessage } from '../message/describe.js';
import { formatDuration, toMilliseconds, type Duration } from '../util/duration.js';
import { framesOf } from '../util/logger.js';
import { Header } from '../message/stored-format.js';
import type { Delayer } from '../delay/delayer.js';
import { checkDelay } from '../delay/ladder.js';
import type { RelayServices } from '../delay/relay.js';
import type { SendTerms } from '../publishing/publisher.js';
import type { Telemetry } from '../telemetry/telemetry.js';
import type { Parking } from '../forwarding/parking.js';
import type { RetrySchedule } from './retry-schedule.js';

export interface FailureServices extends RelayServices {
  delayer: Delayer;
  telemetry: Telemetry;
}

export interface FailureRules {
  /** Who failed, in logs. */
  name: string;
  parking: Parking;
  schedule: RetrySchedule;
  retryIf?(error: Error): boolean;
  breaker?: Breaker;
}

/** A reason that a handler gives is no place in the code, so it has no stack. */
const stated = (message: string): unknown => ({ name: 'Rejected', message });

const ONE_ATTEMPT = "A retry was asked for, but ack: 'on-delivery' allows one attempt.";

/** Decides between a retry and the dead-letter queue, and logs each failure once. */
export class FailurePolicy implements FailurePath {
  constructor(
    private readonly services: FailureServices,
    private readonly rules: FailureRules,
  ) {}

  failed(job: Job, { thrown, isRefused }: Failure, after?: Promise<void>): void {
    const { schedule, name } = this.rules;
    const { messages } = job;
    const isRetryable = !isRefused && this.isRetryable(thrown);
    const fates = new Set<string>();
    for (const message of messages) {
      const delay = isRetryable && !message.isAckedEarly ? schedule.delayAfter(message.attempt) : undefined;
      if (isRetryable && this.isExcused(job, message, thrown)) fates.add(this.excuse(message, delay, after));
      else if (delay === undefined) fates.add(this.park(message, thrown));
      else fates.add(this.comeBack(message, 'retried', delay, after));
    }
    const others = messages.length > 1 ? `, and ${messages.length - 1} more in its batch` : '';
    const line = `${name} failed on ${describeMessage(messages[0]!)}${others}: ${describeError(thrown)} — ${[...fates].slice(0, 3).join('; ')}.`;
    if (messages.some(({ outcome }) => outcome === 'dead-lettered')) this.services.logger.error(line, framesOf(thrown));
    // The breaker's own line stands for those of an outage.
    else if (!this.rules.breaker?.isOpen) this.services.logger.warn(line);
  }

  retry(job: Job, message: ReceivedMessage, delay?: Duration): void {
    const { schedule } = this.rules;
    const chosen = delay === undefined ? undefined : checkDelay(toMilliseconds(delay, 'The delay of context.retry()'));
    const wait = chosen ?? schedule.delayAfter(message.attempt) ?? DEFAULTS.retry.delay;
    const attempts = schedule.retries > 0 ? schedule.retries + 1 : DEFAULTS.attemptsWithoutPolicy;
    if (message.isAckedEarly) this.reject(message, ONE_ATTEMPT);
    else if (this.isExcused(job, message, stated('A retry was asked for.'))) this.comeBack(message, 'deferred', wait);
    else if (message.attempt >= attempts)
      this.reject(message, `A retry was asked for, but all ${attempts} attempts are used.`);
    else this.comeBack(message, 'retried', wait);
  }

  defer(message: ReceivedMessage, delay: Duration, added?: FieldTable): void {
    const wait = checkDelay(toMilliseconds(delay, 'The delay of context.defer()'));
    if (message.isAckedEarly) this.reject(message, ONE_ATTEMPT);
    else this.comeBack(message, 'deferred', wait, undefined, added);
  }

  reject(message: ReceivedMessage, reason: unknown = 'The handler gave no reason.'): void {
    if (message.outcome !== undefined) return;
    const error = typeof reason === 'string' ? stated(reason) : reason;
    this.services.logger.warn(
      `${this.rules.name} rejected ${describeMessage(message)}: ${describeError(error)} — ${this.park(message, error)}.`,
    );
  }

  turnAway(message: ReceivedMessage, error: unknown, reason?: DeadLetterInfo['reason']): void {
    const { logger, telemetry } = this.services;
    logger.error(
      `${this.rules.name} cannot take ${describeMessage(message)}: ${describeError(error)} — ${this.park(message, error, reason)}.`,
    );
    telemetry.process(message.queue, message.delivery, message.attempt)?.end('dead-lettered', error);
  }

  private isRetryable(error: unknown): boolean {
    const { schedule, breaker, retryIf } = this.rules;
    if ((schedule.retries === 0 && !breaker) || error instanceof NonRetryableError) return false;
    try {
      return retryIf?.(error as Error) ?? !retryIf;
    } catch (problem) {
      this.services.logger.error(
        `The retryIf of ${this.rules.name} threw, which counts as false: ${describeError(problem)}`,
        framesOf(problem),
      );
      return false;
    }
  }

  /** Whether the failure may be an outage's, and so uses up no attempt. */
  private isExcused(job: Job, message: ReceivedMessage, error: unknown): boolean {
    return message.outcome === undefined && this.rules.breaker?.blames(job, error) === false;
  }

  private excuse(message: ReceivedMessage, delay: number = DEFAULTS.retry.delay, after?: Promise<void>): string {
    const { isOpen, rule } = this.rules.breaker!;
    // An open breaker does the waiting.
    return `${this.comeBack(message, 'deferred', isOpen ? 1 : Math.min(delay, rule.coolDown), after)}, with no attempt used`;
  }

  /** This and `comeBack` return what happens next, for the log. */
  private park(message: ReceivedMessage, error: unknown, reason?: DeadLetterInfo['reason']): string {
    if (!message.claim('dead-lettered')) return unchanged(message);
    message.moved = this.rules.parking.park(message, error, reason);
    return `dead-lettered to ${this.rules.parking.describe(message)}`;
  }

  /** In its place, or else to its queue alone: through the exchange, every other subscriber would get it again. */
  private comeBack(
    message: ReceivedMessage,
    outcome: 'retried' | 'deferred',
    delay: number,
    after?: Promise<void>,
    further?: FieldTable,
  ): string {
    const { republisher, delayer, connector } = this.services;
    const attempt = outcome === 'retried' ? message.attempt + 1 : message.attempt;
    const fate = `retrying in ${formatDuration(delay)}`;
    if (message.repeatInPlace) {
      if (!message.claim(outcome)) return unchanged(message);
      message.repeatInPlace(attempt, delay);
      return fate;
    }
    const added = Object.assign(returnAddress(message, attempt), keptDeath(message), further);
    const copy = republisher.copy(message, queueAddress(message.queue), added);
    if (!isWhole(copy, message)) {
      return `${this.park(message, stated('A retry could not carry all its headers and properties.'))}, as a retry could not carry all its headers and properties`;
    }
    if (!message.claim(outcome)) return unchanged(message);
    const send = (terms: SendTerms): Promise<void> => {
      // The time for which its copy was refused counts as waited.
      const left = message.dueAt === undefined ? delay : Math.max(1, message.dueAt - connector.clock.now());
      if (delay > 0) message.dueAt ??= connector.clock.after(delay);
      return delayer.send(copy, left, terms);
    };
    if (after) void after.then(() => republisher.move(message, send));
    else void republisher.move(message, send);
    return fate;
  }
}

/** The headers with which a copy that is addressed to the queue reads as the message itself. */
export const returnAddress = ({ exchange, routingKey }: ReceivedMessage, attempt: number): FieldTable => ({
  [Header.attempt]: attempt,
  [Header.exchange]: exchange,
  [Header.routingKey]: routingKey,
});

function unchanged({ outcome }: ReceivedMessage): string {
  return outcome === 'handed-back' ? 'the broker has it back and will deliver it again' : `it was already ${outcome}`;
}
