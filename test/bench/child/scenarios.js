// The same code drives every contender. `start({ onEvent, onRequest })` boots it; a handler may return a promise.
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { closedLoop, HeapWatch, inTurns, openLoop, percentiles, startPhase } from './measure.js';
import { Arrivals, backlogOf, leadIn, payloads } from './messages.js';

/** Deep enough that a socket's delayed acks do not starve a contender of its warm-up. */
const WARM_UP_IN_FLIGHT = 200;
const REFILL_TIME = 50;

function handlerOf({ batch, wait, keys, retry }, arrive) {
  if (batch) return (items) => items.forEach(({ id }) => arrive(id));
  if (wait) return ({ id }) => sleep(wait).then(() => arrive(id));
  if (retry) {
    const failed = new Set();
    return ({ id }) => {
      if (failed.delete(id)) return arrive(id);
      failed.add(id);
      throw new Error('The first attempt fails.');
    };
  }
  if (!keys) return ({ id }) => arrive(id);
  const next = Array.from({ length: keys }, (_, key) => key);
  return async ({ id }) => {
    await nextTurn();
    // An id out of order counts as one that was never sent.
    arrive(next[id % keys] === id ? id : -1);
    next[id % keys] += keys;
  };
}

/** Drains the queue that the parent has filled. Between its turns, the handler waits. */
export async function consume(job, start) {
  const total = backlogOf(job);
  const arrivals = new Arrivals(total);
  let [from, to] = [job.warmUp, job.warmUp + job.count];
  let end, gate, open, onEnd;
  const endOfTurn = () => new Promise((resolve) => (onEnd = resolve));
  const arrive = (id) => {
    arrivals.add(id);
    if (arrivals.count === from) end = startPhase(job);
    if (arrivals.count !== to) return;
    if (job.turns) gate = new Promise((resolve) => (open = resolve));
    onEnd(end?.(job.count));
  };
  if (job.turns) [from, to] = [0, job.warmUp];
  const handle = handlerOf(job, arrive);
  const first = endOfTurn();
  await start({ onEvent: (payload) => (gate ? gate.then(() => handle(payload)) : handle(payload)) });
  let result = await first;
  if (job.turns)
    result = await inTurns(job, async () => {
      from = to + leadIn(job);
      to = from + job.count;
      const phase = endOfTurn();
      gate = undefined;
      open();
      // Its prefetch fills again before the next contender starts.
      return phase.finally(() => sleep(REFILL_TIME));
    });
  await arrivals.reach(total);
  await nextTurn();
  return result;
}

/** Drains what was published with partition keys. Each key must come in order, and each instance must take a share. */
export async function keyed(job, start) {
  const { warmUp, count, partitionKeys, instances = 1 } = job;
  const payloadOf = payloads(job);
  const arrivals = new Arrivals(warmUp + count);
  const next = Array.from({ length: partitionKeys }, (_, key) => key);
  const shares = Array(instances).fill(0);
  const apps = [];
  let end;
  for (const instance of shares.keys()) {
    const arrive = (id) => {
      arrivals.add(next[id % partitionKeys] === id ? id : -1);
      next[id % partitionKeys] += partitionKeys;
      if (end) shares[instance]++;
      if (arrivals.count === warmUp) end = startPhase(job);
    };
    apps.push(await start({ onEvent: handlerOf(job, arrive) }));
    await apps.at(-1).pause();
  }
  await closedLoop({ count: warmUp + count, inFlight: 500 }, (id) => apps[0].publish(payloadOf(id)));
  await Promise.all(apps.map((app) => app.resume()));
  await arrivals.reach(warmUp + count);
  const result = end(count);
  if (shares.includes(0)) throw new Error(`An instance took no share: ${shares.join(', ')}.`);
  await nextTurn();
  return result;
}

/** From before the first import until each queue has delivered the one message that the parent left in it. */
export async function boot(job, start) {
  const arrivals = new Arrivals(job.queues);
  const end = startPhase(job);
  const starting = start({ onEvent: ({ id }) => arrivals.add(id) });
  await arrivals.reach(job.queues);
  const result = end(1);
  await starting;
  await nextTurn();
  return { ...result, p50: 1000 / result.rate };
}

async function timeCalls(job, send) {
  const inFlight = Math.min(Math.max(job.inFlight, WARM_UP_IN_FLIGHT), Math.ceil(job.warmUp / 2));
  let sent = job.warmUp;
  await closedLoop({ count: sent, inFlight }, send);
  const result = await inTurns(job, async () => {
    const end = startPhase(job);
    const times = await closedLoop({ ...job, first: sent }, send);
    sent += times.length;
    return { ...end(times.length), ...percentiles(times) };
  });
  return { ...result, sent };
}

/** The parent then reads the queue, and checks that it holds what was sent. */
export async function publish(job, start) {
  const payloadOf = payloads(job);
  const app = await start();
  const { sent, ...result } = await timeCalls(job, (id) => app.publish(payloadOf(id)));
  return { ...result, queued: sent };
}

export async function rpc(job, start) {
  const payloadOf = payloads(job);
  const arrivals = new Arrivals(job.warmUp + job.turns * job.count);
  const app = await start({ onRequest: (payload) => (arrivals.add(payload.id), payload) });
  const { sent, ...result } = await timeCalls(job, async (id) => {
    const reply = await app.request(payloadOf(id));
    if (reply.id !== id) throw new Error(`Call ${id} got the reply to ${reply.id}.`);
  });
  await arrivals.reach(sent);
  return result;
}

/** Boots a contender whose `send` publishes to its own handler, and notes how long after its due time each arrives. */
async function loopback(job, start, size) {
  const payloadOf = payloads(job);
  const arrivals = new Arrivals(size);
  const times = new Float64Array(size);
  const onEvent = handlerOf(job, (id) => {
    times[id] = performance.now() - times[id];
    arrivals.add(id);
  });
  const app = await start({ onEvent });
  const send = (id, delay = job.delay) => {
    times[id] = performance.now() + (delay ?? 0);
    return app.publish(payloadOf(id), delay && { delay });
  };
  return { arrivals, times, send };
}

async function timeDeliveries(job, start, loop) {
  const { warmUp, count } = job;
  const { arrivals, times, send } = await loopback(job, start, warmUp + count);
  await closedLoop({ count: warmUp, inFlight: WARM_UP_IN_FLIGHT }, send);
  await arrivals.reach(warmUp);
  const end = startPhase(job);
  await loop({ ...job, first: warmUp }, send);
  await arrivals.reach(warmUp + count);
  return { ...end(count), ...percentiles(times.subarray(warmUp)) };
}

export const latency = (job, start) => timeDeliveries(job, start, openLoop);
export const throughput = (job, start) => timeDeliveries(job, start, closedLoop);

export async function lateness(job, start) {
  const { count, shortest, longest } = job;
  // Each whole second has a queue of its own.
  const everyQueue = Array.from({ length: 10 }, (_, index) => (index + 1) * 1000);
  const warmUp = job.isWarm ? everyQueue.filter((delay) => delay <= longest) : [];
  const { arrivals, times, send } = await loopback(job, start, warmUp.length + count);
  await Promise.all(warmUp.map((delay, id) => send(id, delay)));

  // Steps of the golden ratio spread the delays evenly, the same way on every run.
  const delayOf = (id) => Math.round(shortest + ((id * 0.618_033_988_75) % 1) * (longest - shortest));
  const end = startPhase(job);
  await openLoop({ ...job, first: warmUp.length }, (id) => send(id, delayOf(id)));
  await arrivals.reach(warmUp.length + count);
  const measured = times.subarray(warmUp.length);
  return { ...end(count), ...percentiles(measured), early: measured.filter((time) => time < 0).length };
}

/** All fall due in the second that starts `longest` after the first is published. The phase starts then. */
export async function burst(job, start) {
  const payloadOf = payloads(job);
  const arrivals = new Arrivals(job.count);
  const heap = new HeapWatch(job.count);
  const app = await start({ onEvent: ({ id }) => (arrivals.add(id), heap.tick()) });
  const dueAt = Date.now() + job.longest;
  await closedLoop({ ...job, inFlight: 500 }, (id) => app.publish(payloadOf(id), { deliverAt: dueAt + (id % 1000) }));
  if (Date.now() > dueAt) throw new Error('The first were due before the last was published.');
  await sleep(dueAt - Date.now());
  const end = startPhase(job);
  await arrivals.reach(job.count);
  return { ...end(job.count), ...heap.halves };
}

export async function backlog(job, start) {
  const arrivals = new Arrivals(job.count);
  const heap = new HeapWatch(job.count);
  const end = startPhase(job);
  const onEvent = ({ id }) => {
    arrivals.add(id);
    heap.tick();
  };
  await start({ onEvent });
  await arrivals.reach(job.count);
  return { ...end(job.count), ...heap.halves };
}

/** Publishes as fast as it can. What does not fit the buffer is refused; all the rest must be in the queue. */
export async function outrun(job, start) {
  const payloadOf = payloads(job);
  const app = await start();
  const heap = new HeapWatch(job.count);
  let queued = 0;
  let refused = 0;
  const onConfirm = () => queued++;
  const onFailure = (error) => {
    if (error.outcome !== 'not-sent') throw error;
    refused++;
  };
  const end = startPhase(job);
  for (let id = 0; id < job.count; id++) {
    app.publish(payloadOf(id)).then(onConfirm, onFailure);
    heap.tick();
    if (id % 1000 === 999) await nextTurn();
  }
  while (queued + refused < job.count) await sleep(10);
  return { ...end(job.count), ...heap.halves, queued, refused };
}

export async function waiting(job, start) {
  const payloadOf = payloads(job);
  const app = await start();
  const heap = new HeapWatch(job.count);
  const end = startPhase(job);
  await closedLoop({ ...job, inFlight: 500 }, (id) =>
    app.publish(payloadOf(id), { delay: job.delay }).then(() => heap.tick()),
  );
  return { ...end(job.count), ...heap.halves };
}
