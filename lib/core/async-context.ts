import { AsyncResource } from 'node:async_hooks';

const OUTSIDE_ANY_REQUEST = new AsyncResource('nestjs-warren');

/** Runs `task` outside its caller's async context, so that one message's `AsyncLocalStorage` values never reach another. */
export function detached<T>(task: () => T): T {
  return OUTSIDE_ANY_REQUEST.runInAsyncScope(task);
}
