import { AsyncResource } from 'node:async_hooks';

export const MANUAL_DESTROY = { requireManualDestroy: true };

// Marked as ended, which changes nothing but keeps test runners from reporting it as an open handle.
const OUTSIDE_ANY_REQUEST = new AsyncResource('nestjs-warren').emitDestroy();

/** Runs `task` outside its caller's async context, so that one message's `AsyncLocalStorage` values never reach another. */
export function detached<T>(task: () => T): T {
  return OUTSIDE_ANY_REQUEST.runInAsyncScope(task);
}

/** Makes `callback` run in the present async context, whoever calls it. `AsyncResource.bind` costs far more. */
export function keepingContext<T>(callback: (value: T) => void): (value: T) => void {
  const scope = new AsyncResource('nestjs-warren', MANUAL_DESTROY).emitDestroy();
  return (value) => scope.runInAsyncScope(callback, undefined, value);
}
