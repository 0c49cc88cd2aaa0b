import { checkDelay } from '../../delay/ladder.js';
import { describeError } from '../../message/describe.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { DEFAULTS } from '../../util/defaults.js';
import { toMilliseconds, type Duration } from '../../util/duration.js';
import { NonRetryableError } from '../../util/errors.js';
import { framesOf, type Log } from '../../util/logger.js';
import type { Settlement } from '../context.js';
import type { Breaker, Run } from '../dispatch/breaker.js';
import { rejection, type Outcome, type RunAgain } from './outcome.js';
import type { RetrySchedule } from './retry-schedule.js';

export interface FailureRules {
  /** The handler, in logs. */
  name: string;
  schedule: RetrySchedule;
  retryIf?(error: Error): boolean;
  /** A retry keeps its place, and later messages of its key wait. */
  keepsOrder: boolean;
  breaker?: Pick<Breaker, 'countsAsAttempt' | 'delayAfterFailure'>;
  /** Whether the consumer can still reach other messages while it holds those that an outage has failed. */
  canHoldFailures: boolean;
}

type Attempt = Pick<ReceivedMessage, 'attempt' | 'isAckedEarly'>;

const ONE_ATTEMPT = rejection("A retry was asked for, but ack: 'on-delivery' allows one attempt.");
const RETRY_REQUEST = rejection('A retry was asked for.').error;

const toDelay = (delay: Duration, method: string): number =>
  checkDelay(toMilliseconds(delay, `The delay of context.${method}()`));

/** Decides between a retry and the dead-letter queue, for one handler. It changes no message. */
export class FailurePolicy {
  constructor(
    private readonly rules: FailureRules,
    private readonly logger: Log,
  ) {}

  isRetryable(error: unknown): boolean {
    const { name, schedule, breaker, retryIf } = this.rules;
    if ((schedule.retries === 0 && !breaker) || error instanceof NonRetryableError) return false;
    try {
      return retryIf?.(error as Error) ?? !retryIf;
    } catch (problem) {
      const line = `The retryIf of ${name} threw, which counts as false: ${describeError(problem)}`;
      this.logger.error(line, framesOf(problem));
      return false;
    }
  }

  /** For an error that is retryable. */
  afterFailure(run: Run, message: Attempt, error: unknown): Outcome {
    const { schedule, breaker, keepsOrder, canHoldFailures } = this.rules;
    const delay = message.isAckedEarly ? undefined : schedule.delayAfter(message.attempt);
    // A queue can fill up during an outage, and would then refuse a copy.
    if (breaker?.countsAsAttempt(run, error) === false)
      return { kind: 'deferred', delay: breaker.delayAfterFailure(delay), isInPlace: keepsOrder || canHoldFailures };
    return delay === undefined ? { kind: 'dead-lettered', error } : this.runAgain('retried', delay);
  }

  /** For what a handler asks through its context. Throws for a delay that is not valid. */
  afterSettlement(run: Run, message: Attempt, settlement: Exclude<Settlement, { kind: 'ack' }>): Outcome {
    if (settlement.kind === 'reject') return rejection(settlement.reason ?? 'The handler gave no reason.');
    if (message.isAckedEarly) return ONE_ATTEMPT;
    if (settlement.kind === 'defer')
      return { ...this.runAgain('deferred', toDelay(settlement.delay, 'defer')), holdsKey: true };

    const { schedule, breaker } = this.rules;
    const asked = settlement.delay === undefined ? undefined : toDelay(settlement.delay, 'retry');
    const delay = asked ?? schedule.delayAfter(message.attempt) ?? DEFAULTS.retry.delay;
    if (breaker?.countsAsAttempt(run, RETRY_REQUEST) === false) return this.runAgain('deferred', delay);
    const attempts = schedule.retries > 0 ? schedule.retries + 1 : DEFAULTS.attemptsWithoutPolicy;
    if (message.attempt < attempts) return this.runAgain('retried', delay);
    return rejection(`A retry was asked for, but all ${attempts} attempts are used.`);
  }

  private runAgain(kind: 'retried' | 'deferred', delay: number): RunAgain {
    return { kind, delay, isInPlace: this.rules.keepsOrder };
  }
}
