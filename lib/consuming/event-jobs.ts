import type { Consumer } from './consumer.js';
import { EventJob, type EventHandler, type KeyOf } from './pipeline/event-job.js';
import type { ReceivedMessage } from '../receiving/received-message.js';

/** Decodes the message again: a handler may have changed its payload. */
export type Reload = (message: ReceivedMessage) => Promise<unknown>;

/** By value, so that 7 and '7', or two equal arrays, are one key. */
function keyBy(read: KeyOf | undefined, payload: unknown, { context }: EventJob): string | undefined {
  const key = read?.(payload as never, context);
  if (key === undefined || key === null) return undefined;
  return typeof key === 'object' ? JSON.stringify(key) : (key as string | number).toString();
}

/** Makes one handler's events into jobs: keys them, batches them, and repeats them in place. */
export class EventJobs {
  constructor(
    private readonly consumer: Consumer,
    private readonly handler: EventHandler,
    private readonly reload: Reload,
  ) {}

  add(message: ReceivedMessage, payload: unknown): void {
    const { consumer, handler } = this;
    const { workload } = consumer;
    const { batch } = handler;
    const job = new EventJob(consumer, handler, [message], batch ? [payload] : payload);
    let batchKey: string | undefined;
    try {
      job.key = keyBy(handler.orderBy, payload, job) ?? consumer.settings.keyOf?.(message);
      batchKey = keyBy(batch?.by, payload, job);
    } catch (error) {
      return handler.failures.turnAway(message, error);
    }
    const { key } = job;
    if (key !== undefined && handler.keepsOrder) this.keepPlace(message, key);
    // A part batch of another method holds earlier messages.
    if (key !== undefined) workload.batches.flush(message.source, batch);
    workload.reader.charge(message);
    // One that has been here before runs alone, as it may have to wait or to fail.
    if (workload.returns.restore(job) || !batch) return consumer.schedule(job);
    workload.batches.add(batch, batchKey, message, payload, (messages, payloads) =>
      consumer.schedule(Object.assign(new EventJob(consumer, handler, messages, payloads), { key })),
    );
  }

  private keepPlace(message: ReceivedMessage, key: string): void {
    const { consumer, handler } = this;
    message.repeatInPlace = (attempt, delay) => {
      const again = message.again(attempt);
      const job = new EventJob(consumer, handler, [again], undefined);
      job.key = key;
      job.isRepeat = true;
      job.notBefore = delay && consumer.clock.now() + delay;
      job.load = () => this.reload(again).then((payload) => (handler.batch ? [payload] : payload));
      this.keepPlace(again, key);
      consumer.workload.reader.charge(again);
      consumer.schedule(job);
    };
  }
}
