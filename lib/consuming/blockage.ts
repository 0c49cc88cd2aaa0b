import { quote } from '../util/errors.js';
import type { Consumer } from './consumer.js';
import type { Intake } from './intake.js';

/** For health. Set while the consumer runs nothing, because messages that cannot be retried or parked take up its room. */
export function blockageOf({ services, queue, intakes, workload, isPaused }: Consumer): string | undefined {
  const { scheduler, reader } = workload;
  const stuck = [...services.republisher.stuck].filter(([{ budget }]) => budget === reader);
  if (stuck.length === 0 || scheduler.running.length > 0 || isPaused) return undefined;
  const isFull = ({ source, prefetch }: Intake): boolean =>
    stuck.filter(([message]) => message.source === source).length >= prefetch.size;
  return workload.hasWaiting || [...intakes.values()].some(isFull)
    ? `${quote(queue)} is held up by messages that cannot be moved on. ${stuck[0]![1]}`
    : undefined;
}
