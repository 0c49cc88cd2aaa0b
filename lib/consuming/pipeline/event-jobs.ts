import type { ReceivedMessage } from '../../receiving/received-message.js';
import { isRecord } from '../../util/checks.js';
import { listOf } from '../../util/non-empty.js';
import type { Consumer } from '../consumer.js';
import { mustLeaveBatch } from '../crashes/crash-score.js';
import { EventJob, type EventHandler, type KeyOf } from './event-job.js';

const withSortedProperties = (_name: string, value: unknown): unknown =>
  isRecord(value) ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1))) : value;

/** Keys are compared by value, so that 7 and '7', or `{ a, b }` and `{ b, a }`, are one key. */
function keyBy(read: KeyOf | undefined, payload: unknown, { context }: EventJob): string | undefined {
  const key = read?.(payload as never, context);
  if (key === undefined || key === null) return undefined;
  return typeof key === 'object' ? JSON.stringify(key, withSortedProperties) : (key as string | number).toString();
}

/** Makes an event into a job, or adds it to a batch. Throws what the handler's `orderBy` or `batch.by` throws. */
export function scheduleEvent(
  consumer: Consumer,
  handler: EventHandler,
  message: ReceivedMessage,
  payload: unknown,
): void {
  const { batches, reader, requeued } = consumer.workload;
  const { batch } = handler;
  const job = new EventJob(consumer, handler, listOf(message), batch ? [payload] : payload);
  const key = (job.key = keyBy(handler.orderBy, payload, job) ?? consumer.settings.keyOf?.(message));
  let batchKey = keyBy(batch?.by, payload, job);
  // A breaker needs batches that hold no message that has failed, to tell whether the provider is up.
  if (batch && !handler.keepsOrder && consumer.breaker?.hasFailed(message)) batchKey = `failed\n${batchKey}`;
  message.savedWait = consumer.savedWaits?.retryOf(message, key);
  // A message that may have to wait, fail or crash runs without the others of its batch.
  const sharedBatch = requeued.restore(job) || mustLeaveBatch(message) ? undefined : batch;
  // An incomplete batch may hold earlier messages, which must run first.
  if (key !== undefined || sharedBatch !== batch) batches.flush(message.source, sharedBatch);
  reader.charge(message);
  if (!sharedBatch) return consumer.schedule(job);
  batches.add(sharedBatch, batchKey, message, payload, (messages, payloads) =>
    consumer.schedule(Object.assign(new EventJob(consumer, handler, messages, payloads), { key })),
  );
}
