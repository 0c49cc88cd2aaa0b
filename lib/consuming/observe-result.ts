import { isObservable, type Observable } from 'rxjs';
import { systemClock } from '../core/clock.js';
import type { Job } from './job.js';

/** An iterator that never waits would otherwise keep timers and sockets from their turn. */
const ITEMS_PER_TURN = 256;

const isAsyncIterable = (value: unknown): value is AsyncIterable<unknown> =>
  typeof value === 'object' && value !== null && Symbol.asyncIterator in value;

async function pump(source: AsyncIterable<unknown>, job: Job): Promise<void> {
  let count = 0;
  for await (const value of source) {
    if (!job.isDone) await job.next(value);
    if (++count % ITEMS_PER_TURN === 0) await new Promise<void>((resolve) => systemClock.defer(resolve));
    if (job.isDone) return;
  }
}

function completeAfter(work: Promise<void>, job: Job): void {
  work.then(
    () => job.complete(),
    (error: unknown) => job.error(error),
  );
}

function subscribe(source: Observable<unknown>, job: Job): void {
  // Behind an interceptor, a handler's async iterable arrives as a value.
  let pumping: Promise<void> | undefined;
  const subscription = source.subscribe({
    next: (value) => {
      if (!isAsyncIterable(value)) return void job.next(value);
      pumping = (pumping ?? Promise.resolve()).then(() => pump(value, job)).catch((error: unknown) => job.error(error));
    },
    error: (error: unknown) => job.error(error),
    complete: () => (pumping ? completeAfter(pumping, job) : job.complete()),
  });
  if (job.isDone) subscription.unsubscribe();
  else job.unsubscribe = () => subscription.unsubscribe();
}

/** Follows what a handler returned to its end. An Observable or a generator does nothing until then. */
export function observeResult(result: unknown, job: Job): void {
  if (typeof result !== 'object') job.result(result);
  else if (isObservable(result)) subscribe(result, job);
  else if (isAsyncIterable(result)) completeAfter(pump(result, job), job);
  else job.result(result);
}

export function observePromise(result: Promise<unknown>, job: Job): Promise<void> {
  return result.then(
    (value) => observeResult(value, job),
    (error: unknown) => job.error(error),
  );
}
