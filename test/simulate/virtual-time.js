// Replaces this process's clocks, timers and sources of chance, so that a scenario always runs the same way.
import crypto from 'node:crypto';
import { syncBuiltinESMExports } from 'node:module';
import timers from 'node:timers';
import { Heap } from '../../lib/broker/memory/heap.js';

const EPOCH = Date.UTC(2030, 0, 1);
const BUFFER_SEED = 123_456_789;
const realSetImmediate = timers.setImmediate;

/**
 * A poll that runs four times a second would make a day cost seconds. So when no handler has run and nothing has been
 * done for a while, the library's timers in this range fire late, as on a busy machine. All others are exact.
 */
const POLLS = { shortest: 100, longest: 5000, exactFor: 3000, latest: 120_000 };

/** No scenario needs nearly so many turns of the event loop, unless the library is in a loop. */
const MOST_TURNS = { atOneMoment: 20_000, inAll: 1_000_000 };

/** How late a poll may fire when nothing has happened for that long. */
export const pollLateness = (quiet) => (quiet < POLLS.exactFor ? 0 : Math.min(quiet, POLLS.latest));

export class BusyLoopError extends Error {}

const byDueTime = (a, b) => a.due - b.due || a.sequence - b.sequence;

class Timer {
  heapIndex = -1;

  constructor(heap, due, sequence, fire) {
    Object.assign(this, { heap, due, sequence, fire });
    heap.add(this);
  }

  cancel() {
    this.heap.remove(this);
  }

  ref() {
    return this;
  }

  unref() {
    return this;
  }
}

class VirtualTime {
  #immediates = 0;
  #exact;
  #polls;
  #timersSet;
  #lastActivity;
  #randomState;

  constructor() {
    this.reset();
  }

  /** Forgets every timer, and starts time and chance from the beginning. */
  reset() {
    /** Milliseconds since the scenario began. */
    this.now = 0;
    this.#exact = new Heap(byDueTime);
    this.#polls = new Heap(byDueTime);
    this.#timersSet = 0;
    this.#lastActivity = 0;
    this.#randomState = 1;
  }

  /**
   * Nest cuts its module ids from a buffer of random text, which outlives a scenario. The next scenario draws the same
   * numbers, so it could draw the same buffer and get an id twice. This leaves a buffer made from other numbers.
   */
  renewBuffer(nextId) {
    const state = this.#randomState;
    for (this.#randomState = BUFFER_SEED; this.#randomState === BUFFER_SEED;) nextId();
    this.#randomState = state;
  }

  /** The `Clock` of the broker port. */
  clock = {
    now: () => EPOCH + this.now,
    after: (delay) => EPOCH + this.now + delay,
    setTimer: (delay, fire) => {
      const isPoll = delay >= POLLS.shortest && delay <= POLLS.longest;
      return this.#setTimer(isPoll ? this.#polls : this.#exact, delay, fire);
    },
    defer: (task) => void this.setImmediate(task),
  };

  /** A timer of the simulation's own, which is never late. */
  after(delay, fire) {
    return this.#setTimer(this.#exact, delay, fire);
  }

  sleep(delay) {
    return new Promise((resolve) => this.after(delay, resolve));
  }

  /** Makes the library's polls exact again. */
  noteActivity() {
    this.#lastActivity = this.now;
  }

  setImmediate(task, ...args) {
    this.#immediates++;
    return realSetImmediate(() => {
      this.#immediates--;
      task(...args);
    });
  }

  /** A Lehmer generator: jitter needs nothing better. */
  random() {
    this.#randomState = (this.#randomState * 48_271) % 0x7fffffff;
    return this.#randomState / 0x7fffffff;
  }

  /** Moves time on until `work` has ended. Time moves only when nothing else is left to run. */
  run(work) {
    return new Promise((resolve, reject) => {
      let hasEnded = false;
      work.then(resolve, reject).finally(() => (hasEnded = true));
      const turns = { atOneMoment: 0, inAll: 0 };
      const turn = () => {
        if (hasEnded) return;
        if (++turns.atOneMoment > MOST_TURNS.atOneMoment || ++turns.inAll > MOST_TURNS.inAll)
          return reject(new BusyLoopError(`The process never came to rest in ${turns.inAll} turns of its event loop.`));
        const before = this.now;
        try {
          if (this.#immediates === 0) this.#fireNext();
        } finally {
          if (this.now > before) turns.atOneMoment = 0;
          realSetImmediate(turn);
        }
      };
      realSetImmediate(turn);
    });
  }

  #setTimer(heap, delay, fire) {
    return new Timer(heap, this.now + (delay > 0 ? Math.ceil(delay) : 0), this.#timersSet++, fire);
  }

  #fireNext() {
    const exact = this.#exact.first;
    const poll = this.#polls.first;
    const timer = exact && poll ? (byDueTime(exact, poll) < 0 ? exact : poll) : (exact ?? poll);
    if (!timer) return;
    if (timer.due > this.now) {
      const leastStep = pollLateness(this.now - this.#lastActivity);
      this.now = Math.min(exact?.due ?? Infinity, Math.max(timer.due, this.now + leastStep));
    }
    timer.cancel();
    timer.fire();
  }
}

export const time = new VirtualTime();

export function takeOverProcess() {
  const fakeTimers = {
    setTimeout: (fire, delay, ...args) => time.clock.setTimer(Math.max(1, delay ?? 1), () => fire(...args)),
    clearTimeout: (timer) => timer?.cancel(),
    setImmediate: (task, ...args) => time.setImmediate(task, ...args),
  };
  Object.assign(timers, fakeTimers);
  Object.assign(globalThis, fakeTimers);
  Date.now = time.clock.now;
  Object.defineProperties(performance, { timeOrigin: { value: EPOCH }, now: { value: () => time.now } });

  // RabbitMQ 3.10 requeues in the order of its random consumer tags, so even names decide what happens.
  Math.random = () => time.random();
  crypto.randomBytes = (size) => Buffer.from(Array.from({ length: size }, () => time.random() * 256));
  crypto.randomUUID = () =>
    crypto
      .randomBytes(16)
      .toString('hex')
      .replace(/(.{8})(.{4})(.{4})(.{4})/, '$1-$2-$3-$4-');
  syncBuiltinESMExports();
}
