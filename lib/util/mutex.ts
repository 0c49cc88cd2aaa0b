import { ignore } from './waiting.js';

/** Runs tasks one at a time, in the order of the calls. A task that fails does not stop the next. */
export class Mutex {
  private last: Promise<unknown> = Promise.resolve();

  run<T>(task: () => T | PromiseLike<T>): Promise<T> {
    const result = this.last.then(task);
    this.last = result.catch(ignore);
    return result;
  }
}
