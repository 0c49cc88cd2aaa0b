import { isObservable, Observable } from 'rxjs';
import { systemClock } from '../../util/clock.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import { ignore } from '../../util/waiting.js';
import type { Job } from './job.js';
import { failureOfNack, isNack } from './returned-nack.js';

export const isAsyncIterable = (value: unknown): value is AsyncIterable<unknown> =>
  typeof value === 'object' && value !== null && Symbol.asyncIterator in value;

/**
 * Unlike rxjs's `from`, it waits while the job's caller is behind, and can close an iterator that is waiting for its
 * next item.
 */
export function pacedBy(job: Job, source: AsyncIterable<unknown>): Observable<unknown> {
  return new Observable((subscriber) => {
    const iterator = source[Symbol.asyncIterator]();
    const pump = async (): Promise<void> => {
      for (let count = 1; !subscriber.closed; count++) {
        const step = await iterator.next();
        if (step.done) return subscriber.complete();
        subscriber.next(step.value);
        await job.backlog();
        if (count % CONSUMING.itemsPerTurn === 0) await new Promise<void>((resolve) => systemClock.defer(resolve));
      }
    };
    pump().catch((error: unknown) => subscriber.error(error));
    return () => {
      Promise.resolve(iterator.return?.()).catch(ignore);
      // A Node stream's iterator is a generator, which hears of `return` only at its next item.
      (source as { destroy?(): void }).destroy?.();
    };
  });
}

function subscribe(source: Observable<unknown>, job: Job): void {
  let open = 0;
  const follow = (each: Observable<unknown>): void => {
    open++;
    const subscription = each.subscribe({
      next(value) {
        // Behind an interceptor, an async iterable that a plain method returned arrives as a value.
        if (isAsyncIterable(value)) follow(pacedBy(job, value));
        else if (isNack(value)) job.caught = { error: failureOfNack(value) };
        else job.next(value);
      },
      error: (error: unknown) => job.error(error),
      complete: () => --open === 0 && job.complete(),
    });
    if (!subscription.closed) job.follow(subscription);
  };
  follow(source);
}

/** Follows what a handler returned to its end. An Observable or a generator does nothing until then. */
function observeResult(result: unknown, job: Job): void {
  if (typeof result !== 'object') job.result(result);
  else if (isObservable(result)) subscribe(result, job);
  else if (isAsyncIterable(result)) subscribe(pacedBy(job, result), job);
  else if (isNack(result)) job.error(failureOfNack(result));
  else job.result(result);
}

export function observePromise(result: Promise<unknown>, job: Job): Promise<void> {
  return result.then(
    (value) => observeResult(value, job),
    (error: unknown) => job.error(error),
  );
}
