import { AsyncResource } from 'node:async_hooks';
import { detached, MANUAL_DESTROY } from '../../util/async-context.js';
import type { Clock, Timer } from '../../util/clock.js';
import { JobList, type Linked } from './job-list.js';

/** What the dispatcher needs of a job. */
export interface Dispatchable<Job> extends Linked<Job> {
  /** Jobs with the same key start in order, and at most `keyConcurrency` of them run at once. */
  readonly key?: string;
  readonly keyConcurrency: number;
  /** Rises with the order in which the messages arrived. */
  readonly sequence: number;
  /** It keeps its place, but does not start before this time. */
  readonly notBefore: number;
  /** Its place among the ready jobs. A job that is added with one goes back to that place. */
  turn: number;
  start(): void;
}

/**
 * A condition for starting the next job. A gate that refuses a job must call `Dispatcher.wake` when its answer may have
 * changed.
 */
export interface Gate<Job> {
  /** `startable` jobs have a slot, and this one is the first of them. */
  admits(job: Job, startable: number): boolean;
  /** Every gate has admitted the job. */
  started?(job: Job): void;
}

export interface DispatchRules<Job> {
  concurrency: number;
  /** They are checked in this order, until one refuses. */
  gates: readonly Gate<Job>[];
  /** Whether a key's next job starts before later jobs of other keys. Otherwise the keys take turns. */
  followsArrival?: boolean;
  /** How long a job whose turn has come must still wait for its key. Other keys go on meanwhile. */
  delayOf?(job: Job): number;
}

/** The jobs of one key. It exists only while the key has any. */
class Lane<Job extends Dispatchable<Job>> extends JobList<Job> {
  /** How many are running, ready or delayed. The list holds those behind them. */
  active = 0;
  /** At most one is ready at a time, so that a key has one turn in each round, whatever its concurrency. */
  hasReady = false;

  hasRoomFor(job: { keyConcurrency: number }): boolean {
    return !this.hasReady && this.active < job.keyConcurrency;
  }

  /** Only a retry is older than the jobs that wait, and it belongs near the front. */
  enqueue(job: Job): void {
    const isNewest = !this.last || this.last.sequence < job.sequence;
    this.insert(job, isNewest ? undefined : this.find((other) => other.sequence > job.sequence));
  }
}

/** Starts jobs: up to a limit at once, up to a limit for each key, and only past every gate. */
export class Dispatcher<Job extends Dispatchable<Job>> {
  /** The jobs that hold a slot. */
  readonly running = new JobList<Job>();
  /** The jobs that need only a slot and the gates. */
  readonly ready = new JobList<Job>();
  /** The jobs that wait for their `notBefore`. */
  private readonly delayed = new Map<Job, Timer>();
  private readonly lanes = new Map<string, Lane<Job>>();
  private lastTurn = 0;
  private isStarting = false;

  constructor(
    private readonly rules: DispatchRules<Job>,
    private readonly clock: Clock,
  ) {}

  get hasFreeSlot(): boolean {
    return this.running.size < this.rules.concurrency;
  }

  get hasWaiting(): boolean {
    return this.ready.size + this.delayed.size > 0 || [...this.lanes.values()].some((lane) => lane.size > 0);
  }

  /** The jobs that have not started. */
  waiting(): Job[] {
    return [...this.ready, ...this.delayed.keys(), ...[...this.lanes.values()].flatMap((lane) => [...lane])];
  }

  add(job: Job): void {
    const { key } = job;
    if (key !== undefined) {
      const lane = this.lanes.get(key) ?? new Lane<Job>();
      if (lane.first || !lane.hasRoomFor(job)) return lane.enqueue(job);
      if (lane.active++ === 0) this.lanes.set(key, lane);
    }
    this.makeReady(job);
    this.startReady();
  }

  /** Frees the job's slot and key. */
  release(job: Job): void {
    this.running.remove(job);
    this.passKey(job);
    this.wake();
  }

  readonly wake = (): void => {
    if (this.ready.size > 0 && !this.isStarting) detached(this.startReady);
  };

  /** Lets the oldest or newest ready job that matches start next. Returns false if none matches. */
  promote(matches: (job: Job) => boolean, from: 'oldest' | 'newest'): boolean {
    const { ready } = this;
    const job = from === 'oldest' ? ready.find(matches) : ready.findLast(matches);
    if (!job) return false;
    ready.remove(job);
    ready.insert(job, ready.first);
    return true;
  }

  /** Removes the jobs that match and have not started. */
  withdraw(matches: (job: Job) => boolean): Job[] {
    const behind = [...this.lanes.values()].flatMap((lane) => {
      const taken = [...lane].filter(matches);
      for (const job of taken) lane.remove(job);
      return taken;
    });
    const firsts = [...this.ready, ...this.delayed.keys()].filter(matches);
    for (const job of firsts) {
      this.delayed.get(job)?.cancel();
      if (!this.delayed.delete(job)) this.takeReady(job);
      this.passKey(job);
    }
    this.wake();
    return [...firsts, ...behind];
  }

  private passKey({ key }: Job): void {
    const lane = key === undefined ? undefined : this.lanes.get(key);
    if (key === undefined || !lane) return;
    lane.active--;
    this.advance(lane);
    if (lane.active === 0) this.lanes.delete(key);
  }

  private laneOf({ key }: Job): Lane<Job> | undefined {
    return key === undefined ? undefined : this.lanes.get(key);
  }

  /** Its key's next job, if that may run beside it, goes to the end of the line. */
  private takeReady(job: Job): void {
    this.ready.remove(job);
    const lane = this.laneOf(job);
    if (!lane) return;
    lane.hasReady = false;
    this.advance(lane);
  }

  private advance(lane: Lane<Job>): void {
    while (lane.first && lane.hasRoomFor(lane.first)) {
      const next = lane.first;
      lane.remove(next);
      lane.active++;
      this.makeReady(next, this.rules.followsArrival ? (other) => other.sequence > next.sequence : undefined);
    }
  }

  private makeReady(job: Job, goesBefore?: (other: Job) => boolean): void {
    const wait = job.notBefore && job.notBefore - this.clock.now();
    const { ready } = this;
    if (wait > 0) return this.delay(job, wait);
    const lane = this.laneOf(job);
    if (lane?.hasReady) {
      lane.active--;
      return lane.enqueue(job);
    }
    if (lane) lane.hasReady = true;
    if (goesBefore || !job.turn) {
      job.turn = ++this.lastTurn;
      return ready.insert(job, goesBefore && ready.find(goesBefore));
    }
    const previous = ready.findLast((other) => other.turn < job.turn);
    ready.insert(job, previous ? previous.behind : ready.first);
  }

  private delay(job: Job, wait: number): void {
    job.turn = 0;
    const timer = this.clock.setTimer(wait, () => {
      this.delayed.delete(job);
      this.makeReady(job);
      this.wake();
    });
    this.delayed.set(job, timer);
  }

  /** The first ready job that its key lets start. */
  private nextReady(): Job | undefined {
    for (let job; (job = this.ready.first);) {
      const wait = this.rules.delayOf?.(job) ?? 0;
      if (wait <= 0) return job;
      this.takeReady(job);
      this.delay(job, wait);
    }
    return undefined;
  }

  private isAdmitted(job: Job): boolean {
    const lane = job.keyConcurrency > 1 ? this.laneOf(job) : undefined;
    const following = lane ? Math.max(0, Math.min(lane.size, job.keyConcurrency - lane.active)) : 0;
    const startable = Math.min(this.ready.size + following, this.rules.concurrency - this.running.size);
    for (const gate of this.rules.gates) if (!gate.admits(job, startable)) return false;
    return true;
  }

  private readonly startReady = (): void => {
    // A job may finish inside `start`. The loop below carries on, so the stack stays flat.
    if (this.isStarting) return;
    this.isStarting = true;
    for (let job; this.hasFreeSlot && (job = this.nextReady()) && this.isAdmitted(job);) {
      this.takeReady(job);
      this.running.insert(job);
      for (const gate of this.rules.gates) gate.started?.(job);
      // Each job gets its own async scope, or what one handler sets with `enterWith` would reach the next.
      const scope = new AsyncResource('nestjs-warren', MANUAL_DESTROY);
      scope.runInAsyncScope(job.start, job);
      scope.emitDestroy();
    }
    this.isStarting = false;
  };
}
