import { expect, test } from '@jest/globals';
import { NonRetryableError } from 'nestjs-warren';
import { FailurePolicy } from '../../lib/consuming/outcome/failure-policy.js';
import { RetrySchedule } from '../../lib/consuming/outcome/retry-schedule.js';
import { fail } from '../support/handlers.js';
import { RecordingLogger } from '../support/recording-logger.js';

const error = new Error('boom');
const run = { messages: [] };
const attempt = (attempt: number) => ({ attempt, isAckedEarly: false });
const policyWith = (rules = {}, logger = new RecordingLogger()) =>
  new FailurePolicy(
    { name: 'H.m', schedule: new RetrySchedule([10, 20]), keepsOrder: false, canHoldFailures: true, ...rules },
    logger,
  );

test('a failure is retried by the schedule, and then dead-lettered', () => {
  expect([1, 2, 3].map((number) => policyWith().afterFailure(run, attempt(number), error))).toEqual([
    { kind: 'retried', delay: 10, isInPlace: false },
    { kind: 'retried', delay: 20, isInPlace: false },
    { kind: 'dead-lettered', error },
  ]);
});

test('a failure that the breaker does not count is deferred in place, even after the last attempt', () => {
  const breaker = { countsAsAttempt: () => false, delayAfterFailure: () => 7 };
  const outcome = policyWith({ breaker }).afterFailure(run, attempt(3), error);
  expect(outcome).toEqual({ kind: 'deferred', delay: 7, isInPlace: true });
});

test('what a handler asks for keeps its place where order is kept, and a retry needs an attempt', () => {
  const policy = policyWith({ keepsOrder: true });
  expect([
    policy.afterSettlement(run, attempt(3), { kind: 'defer', delay: '1s' }),
    policy.afterSettlement(run, attempt(2), { kind: 'retry' }),
    policy.afterSettlement(run, attempt(3), { kind: 'retry' }).kind,
  ]).toEqual([
    { kind: 'deferred', delay: 1000, isInPlace: true, holdsKey: true },
    { kind: 'retried', delay: 20, isInPlace: true },
    'dead-lettered',
  ]);
});

test('a NonRetryableError is not retried, nor is an error for which retryIf throws', () => {
  const logger = new RecordingLogger();
  expect([
    policyWith().isRetryable(error),
    policyWith().isRetryable(new NonRetryableError('no')),
    policyWith({ retryIf: () => fail() }, logger).isRetryable(error),
  ]).toEqual([true, false, false]);
  expect(logger.problems).toEqual([expect.stringContaining('The retryIf of H.m threw')]);
});
