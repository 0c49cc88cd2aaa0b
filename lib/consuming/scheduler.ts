import { AsyncResource } from 'node:async_hooks';
import { detached, MANUAL_DESTROY } from '../util/async-context.js';
import type { Clock, Timer } from '../util/clock.js';

/** What the scheduler needs of a job. */
export interface Schedulable {
  /** Jobs with the same key run one after another. */
  key?: string;
  /** It keeps its place, but does not start before this time. */
  notBefore: number;
  /** It goes before the jobs of its key that have not run yet. */
  isRepeat: boolean;
  /** The scheduler's own: its turn among those that wait, and its index among those that run. */
  position: number;
  start(): void;
}

/** A condition for starting a job. One that says no calls `Scheduler.wake` when it may say yes. */
export interface Gate<Job> {
  /** `startable` jobs have a slot, this one among them. */
  admits(job: Job, startable: number): boolean;
  /** Every gate has admitted it. */
  started?(job: Job): void;
}

/** Starts jobs in order of arrival, up to a limit, one at a time for each key, and only past every gate. */
export class Scheduler<Job extends Schedulable> {
  /** Those that have started and not ended, in no order. As a rule each holds a slot. */
  readonly running: Job[] = [];
  freeSlots: number;
  private ready: Job[] = [];
  private readonly resting = new Map<Job, Timer>();
  /** For each key that is running, resting or ready, the jobs behind it. */
  private readonly behind = new Map<string, Job[]>();
  private turns = 0;
  private isStarting = false;
  private waitingCount = 0;

  constructor(
    concurrency: number,
    private readonly gates: readonly Gate<Job>[],
    private readonly clock: Clock,
  ) {
    this.freeSlots = concurrency;
  }

  get hasWaiting(): boolean {
    return this.waitingCount > 0;
  }

  /** A job that arrived now would wait for no other but those of its key. */
  get hasRoom(): boolean {
    return this.freeSlots > 0 && this.ready.length === 0;
  }

  waiting(): Job[] {
    return [...this.ready, ...this.resting.keys(), ...[...this.behind.values()].flat()];
  }

  add(job: Job): void {
    job.position = this.turns++;
    this.waitingCount++;
    const line = job.key === undefined ? undefined : this.behind.get(job.key);
    if (line) return void line.splice(job.isRepeat ? line.findLastIndex(isRepeat) + 1 : line.length, 0, job);
    if (job.key !== undefined) this.behind.set(job.key, []);
    this.makeReady(job);
    this.startReady();
  }

  ended({ position }: Job): void {
    const last = this.running.pop()!;
    if (position === this.running.length) return;
    this.running[position] = last;
    last.position = position;
  }

  /** Frees the job's slot and key. */
  release(job: Job): void {
    this.freeSlots++;
    this.passKey(job);
    this.wake();
  }

  readonly wake = (): void => {
    if (this.ready.length > 0) detached(this.startReady);
  };

  /** Removes these of the jobs that have not started. */
  remove(isUnwanted: (job: Job) => boolean): Job[] {
    const removed = new Set(this.waiting().filter(isUnwanted));
    const isKept = (job: Job): boolean => !removed.has(job);
    const heads = [...this.ready, ...this.resting.keys()].filter(isUnwanted);
    this.waitingCount -= removed.size;
    this.ready = this.ready.filter(isKept);
    for (const [key, line] of this.behind) this.behind.set(key, line.filter(isKept));
    for (const job of heads) {
      this.resting.get(job)?.cancel();
      this.resting.delete(job);
      this.passKey(job);
    }
    this.wake();
    return [...removed];
  }

  private passKey({ key }: Job): void {
    if (key === undefined) return;
    const next = this.behind.get(key)?.shift();
    if (next) this.makeReady(next);
    else this.behind.delete(key);
  }

  private makeReady(job: Job): void {
    const rest = job.notBefore && job.notBefore - this.clock.now();
    if (rest > 0)
      return void this.resting.set(
        job,
        this.clock.setTimer(rest, () => this.rested(job)),
      );
    let index = this.ready.length;
    while (index > 0 && this.ready[index - 1]!.position > job.position) index--;
    if (index === this.ready.length) this.ready.push(job);
    else this.ready.splice(index, 0, job);
  }

  private rested(job: Job): void {
    this.resting.delete(job);
    // A new turn, so that a job that keeps failing does not keep the other keys waiting.
    job.position = this.turns++;
    this.makeReady(job);
    this.wake();
  }

  private isAdmitted(job: Job): boolean {
    for (const gate of this.gates) if (!gate.admits(job, Math.min(this.ready.length, this.freeSlots))) return false;
    return true;
  }

  private takeAdmitted(): Job | undefined {
    const { ready } = this;
    for (let index = 0; index < ready.length; index++) {
      if (!this.isAdmitted(ready[index]!)) continue;
      return index === ready.length - 1 ? ready.pop() : index === 0 ? ready.shift() : ready.splice(index, 1)[0];
    }
    return undefined;
  }

  private readonly startReady = (): void => {
    // A job may finish inside `start`; the loop below carries on, so the stack stays flat.
    if (this.isStarting) return;
    this.isStarting = true;
    while (this.ready.length > 0 && this.freeSlots > 0) {
      const job = this.takeAdmitted();
      if (!job) break;
      this.freeSlots--;
      this.waitingCount--;
      job.position = this.running.push(job) - 1;
      for (const gate of this.gates) gate.started?.(job);
      // A scope of its own, or what one handler sets with `enterWith` would reach the next.
      const scope = new AsyncResource('nestjs-warren', MANUAL_DESTROY);
      scope.runInAsyncScope(job.start, job);
      scope.emitDestroy();
    }
    this.isStarting = false;
  };
}

const isRepeat = (job: Schedulable): boolean => job.isRepeat;
