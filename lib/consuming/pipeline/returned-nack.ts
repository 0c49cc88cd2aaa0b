// golevelup's handlers reject a message with `return new Nack(requeue)`. If one remains after a migration, it must not
// count as success.
import { NonRetryableError } from '../../util/errors.js';

/** Known by its field and its inherited getter, which no decoded body has. */
export const isNack = (value: unknown): value is { requeue: unknown } =>
  typeof value === 'object' &&
  value !== null &&
  '_requeue' in value &&
  'requeue' in value &&
  !Object.hasOwn(value, 'requeue');

export const failureOfNack = ({ requeue }: { requeue: unknown }): Error =>
  requeue
    ? new Error("The handler returned golevelup's Nack(true). Throw, or call context.retry().")
    : new NonRetryableError("The handler returned golevelup's Nack. Throw, or call context.reject().");

/** Passes a method's result on, unless it is or resolves to a `Nack`. */
export function failingOnNack(result: unknown): unknown {
  if (result instanceof Promise) return result.then(failingOnNack);
  if (isNack(result)) throw failureOfNack(result);
  return result;
}
