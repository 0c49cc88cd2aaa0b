import type { Clock, Timer } from './clock.js';
import { onAbort } from './waiting.js';

/** How long to wait, and the error for each way of giving up. */
export interface WaitLimits {
  clock: Clock;
  timeout: number;
  signal: AbortSignal | undefined;
  timedOut(): Error;
  aborted(reason: unknown): Error;
}

/** Settles as `work` does, unless the timeout or the signal comes first. The work is left running. */
export function inTime<T>(work: Promise<T>, { clock, timeout, signal, timedOut, aborted }: WaitLimits): Promise<T> {
  let stopListening: (() => void) | undefined;
  let timer: Timer;
  return new Promise<T>((resolve, reject) => {
    work.then(resolve, reject);
    timer = clock.setTimer(timeout, () => reject(timedOut()));
    if (signal?.aborted) reject(aborted(signal.reason));
    else if (signal) stopListening = onAbort(signal, () => reject(aborted(signal.reason)));
  }).finally(() => {
    timer.cancel();
    stopListening?.();
  });
}
