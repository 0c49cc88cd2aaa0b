import { systemClock, type Clock } from './clock.js';

export const ignore = (): void => undefined;

/** Doubles from 50 ms up to `longest`, with jitter so that instances do not return in step. */
export function backoff(failures: number, longest = 1000): number {
  return failures === 0 ? 0 : Math.min(longest, 25 * 2 ** failures) * (0.5 + Math.random() / 2);
}

export const sleep = (milliseconds: number, clock: Clock = systemClock): Promise<void> =>
  new Promise((resolve) => clock.setTimer(milliseconds, resolve));

/** True if the promise settled in time. It is left running otherwise. */
export function settlesWithin(
  milliseconds: number,
  promise: Promise<unknown>,
  clock: Clock = systemClock,
): Promise<boolean> {
  return new Promise((resolve) => {
    const timer = clock.setTimer(milliseconds, () => resolve(false));
    const settled = (): void => {
      timer.cancel();
      resolve(true);
    };
    promise.then(settled, settled);
  });
}

/** Lets callers wait for a state that its owner announces each time it may have changed. */
export class Condition {
  private readonly waiters = new Set<() => void>();

  /** Resolves to true once `holds` does, or to false after `timeout`. */
  until(holds: () => boolean, timeout = Infinity, clock: Clock = systemClock): Promise<boolean> {
    if (holds()) return Promise.resolve(true);
    return new Promise((resolve) => {
      const finish = (held: boolean): void => {
        this.waiters.delete(check);
        timer?.cancel();
        resolve(held);
      };
      const check = (): void => {
        if (holds()) finish(true);
      };
      const timer = timeout === Infinity ? undefined : clock.setTimer(timeout, () => finish(false));
      this.waiters.add(check);
    });
  }

  changed(): void {
    if (this.waiters.size > 0) for (const check of this.waiters) check();
  }
}

const abortListeners = new WeakMap<AbortSignal, Set<() => void>>();

/** A function of its own, or the signal would keep its first caller's listener for as long as it lives. */
function listenersOf(signal: AbortSignal): Set<() => void> {
  const listeners = new Set<() => void>();
  abortListeners.set(signal, listeners);
  signal.addEventListener('abort', () => listeners.forEach((each) => each()), { once: true });
  return listeners;
}

/** One listener per signal serves any number of calls; Node would warn at eleven, and search them all on removal. */
export function onAbort(signal: AbortSignal, listener: () => void): () => void {
  const listeners = abortListeners.get(signal) ?? listenersOf(signal);
  listeners.add(listener);
  return () => listeners.delete(listener);
}
