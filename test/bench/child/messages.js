// What every contender sends and where, and the check that each message arrived.

export const QUEUE = 'work';
export const EXCHANGE = 'events';

export const queueNames = ({ queues }) =>
  queues ? Array.from({ length: queues }, (_, index) => `boot-${index}`) : [QUEUE];

export const routingKeys = ({ handlers }) =>
  handlers ? Array.from({ length: handlers }, (_, index) => `event.${index}`) : [QUEUE];

/** What a turn consumes before it is timed: the messages that were prefetched meanwhile, and as many again. */
export const leadIn = ({ prefetch }) => 2 * prefetch;

export const backlogOf = (job) => job.warmUp + (job.turns ? job.turns * (leadIn(job) + job.count) : job.count);

/** `handle` for the method at `index`. The parent sends ids to the keys in turn, so any other id was routed wrongly. */
export const forMethod = ({ handlers }, handle, index) =>
  handlers ? (payload) => handle(payload.id % handlers === index ? payload : { id: -1 }) : handle;

/** Returns a function from an id to a payload of about `bytes` as JSON. */
export function payloads({ bytes }) {
  const text = 'x'.repeat(bytes - JSON.stringify({ id: 10_000, text: '' }).length);
  return (id) => ({ id, text });
}

/** The properties that nestjs-warren gives an event by default, as amqplib's options. A prefilled queue's ids are UUIDs. */
export const eventProperties = (messageId = crypto.randomUUID(), headers) => ({
  headers,
  contentType: 'application/json',
  persistent: true,
  mandatory: true,
  messageId,
  timestamp: Math.floor(Date.now() / 1000),
});

/** Ticks off ids below `size`. A second arrival of one is an error. */
export class Arrivals {
  count = 0;
  #seen;
  #awaited = -1;
  #resolve;

  constructor(size) {
    this.#seen = new Uint8Array(size);
  }

  add(id) {
    if (this.#seen[id] !== 0) this.error ??= new Error(`Message ${id} arrived twice, or was never sent.`);
    this.#seen[id] = 1;
    if (++this.count === this.#awaited) this.#resolve();
  }

  /** Resolves when exactly the ids below `count` have arrived. */
  async reach(count) {
    this.#awaited = count;
    if (this.count < count) await new Promise((resolve) => (this.#resolve = resolve));
    if (this.error) throw this.error;
    const missing = this.#seen.subarray(0, count).indexOf(0);
    if (missing >= 0) throw new Error(`Message ${missing} did not arrive.`);
  }
}
