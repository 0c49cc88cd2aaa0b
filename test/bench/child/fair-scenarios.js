// Scenarios in which some keys of one partition wait or have a backlog, while other keys should go on.
import { setTimeout as sleep } from 'node:timers/promises';
import { closedLoop, openLoop, percentiles, startPhase } from './measure.js';
import { Arrivals, payloads } from './messages.js';

const DEAD = 'dead';
const BUSY = 'busy';

/**
 * The handler and the publisher of one partition. Until `drain` is called, the key DEAD fails on every attempt and the key
 * BUSY takes `job.wait` ms for each message. Every message must arrive once, and in the order of its key.
 */
class Partition {
  #job;
  #payloadOf;
  #arrivals;
  #sent = 0;
  #isDraining = false;
  #lastIds = new Map();
  #onStart = new Map();
  failures = 0;

  constructor(job, size) {
    this.#job = job;
    this.#payloadOf = payloads(job);
    this.#arrivals = new Arrivals(size);
  }

  get waiting() {
    return this.#sent - this.#arrivals.count;
  }

  onEvent = ({ id, key }) => {
    if (key === DEAD && !this.#isDraining) {
      this.failures++;
      throw new Error('This key is down.');
    }
    this.#onStart.get(id)?.(performance.now());
    // An id out of order counts as one that was never sent.
    this.#arrivals.add(id > (this.#lastIds.get(key) ?? -1) ? id : -1);
    this.#lastIds.set(key, id);
    if (key === BUSY && !this.#isDraining) return sleep(this.#job.wait);
  };

  #publish(app, key) {
    return app.publish({ ...this.#payloadOf(this.#sent++), key }, { partitionKey: key });
  }

  fill(app, key, count) {
    return closedLoop({ count, inFlight: this.#job.inFlight }, () => this.#publish(app, key));
  }

  /** Publishes a message with a key of its own. Resolves to the milliseconds from `since` until its handler starts. */
  async probe(app, since = performance.now()) {
    const started = new Promise((resolve) => this.#onStart.set(this.#sent, resolve));
    await this.#publish(app, `other-${this.#sent}`);
    return (await started) - since;
  }

  drain() {
    if (this.failures === 0) throw new Error('The dead key was never tried.');
    this.#isDraining = true;
    return this.#arrivals.reach(this.#sent);
  }
}

/** An instance that is paused, so that it finds the whole backlog when it resumes. */
async function startPaused(start, { onEvent }) {
  const app = await start({ onEvent });
  await app.pause();
  return app;
}

/** How long other keys' messages take to start, behind a dead key and the backlog of a busy key. */
export async function behindBacklog(job, start) {
  const { depth, count } = job;
  // The busy key works through some of its backlog during the trial.
  const [dead, busy] = [100, depth + 2000];
  const partition = new Partition(job, dead + busy + 1 + count);
  const app = await startPaused(start, partition);
  await partition.fill(app, DEAD, dead);
  await partition.fill(app, BUSY, busy);

  const resumedAt = performance.now();
  await app.resume();
  const opening = await partition.probe(app, resumedAt);

  const times = [];
  const end = startPhase(job);
  await openLoop(job, async () => times.push(await partition.probe(app)));
  const result = { ...end(count), ...percentiles(times), opening };
  if (partition.waiting - dead < depth) throw new Error(`The busy key's backlog fell below ${depth}.`);
  await partition.drain();
  return result;
}

/** A backlog waits behind a dead key for `job.hold` ms, and is then worked off. The peak covers the whole process. */
export async function heldBacklog(job, start) {
  const partition = new Partition(job, job.count);
  const app = await startPaused(start, partition);
  await partition.fill(app, DEAD, job.count);
  await app.resume();
  await sleep(job.hold);
  const end = startPhase(job);
  await partition.drain();
  return end(job.count);
}

/** From the start of one instance's shutdown until the next instance starts a message that is behind the whole backlog. */
export async function handover(job, start) {
  const partition = new Partition(job, job.depth + 2);
  const first = await startPaused(start, partition);
  await partition.fill(first, DEAD, job.depth);
  await first.resume();
  // Once this message has started, the first instance holds all that came before it.
  const opening = await partition.probe(first);
  const second = await start({ onEvent: partition.onEvent });

  const end = startPhase(job);
  const closingAt = performance.now();
  await first.close();
  const handover = await partition.probe(second, closingAt);
  const result = { ...end(job.depth), opening, handover };
  await partition.drain();
  return result;
}
