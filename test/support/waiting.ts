import { setTimeout as sleep } from 'node:timers/promises';

export { sleep };

/** Tries until `check` neither throws nor returns false, and fails with its last error. */
export async function until(check: () => unknown, timeout = 10_000) {
  const deadline = performance.now() + timeout;
  for (let pause = 1; ; pause = Math.min(pause * 2, 50)) {
    try {
      if ((await check()) === false) throw new Error(`This never became true: ${check}`);
      return;
    } catch (error) {
      if (performance.now() > deadline) throw error;
    }
    await sleep(pause);
  }
}

export function deferred<T = void>() {
  let resolve!: (value: T) => void;
  let reject!: (error: unknown) => void;
  const promise = new Promise<T>((...settlers) => ([resolve, reject] = settlers));
  return { promise, resolve, reject };
}

/** The error that a promise rejects with. Fails if it resolves. */
export async function failureOf(promise: Promise<unknown>): Promise<any> {
  const outcome = await promise.then(
    (value) => ({ value }),
    (error) => ({ error }),
  );
  if ('error' in outcome) return outcome.error;
  throw new Error(`Expected a rejection, but got ${JSON.stringify(outcome.value)}`);
}
