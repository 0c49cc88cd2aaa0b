import type { Activity } from '../broker/port.js';
import { quote } from '../util/errors.js';
import { Condition } from '../util/waiting.js';
import type { Batches } from './dispatch/batches.js';
import type { Job } from './pipeline/job.js';
import type { Reader } from './pipeline/reader.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { Returns } from './returns.js';
import type { Scheduler } from './scheduler.js';

export const sourceOf = (job: Job): string => job.messages[0]!.source;

/** All that a consumer holds: messages that wait to be decoded, part batches, and jobs that wait or run. */
export class Workload {
  readonly returns = new Returns();
  /** Jobs whose outcome is decided, and that still have their slot. */
  readonly lingering = new Set<Job>();
  /** Changes when a slot comes free, or messages that waited have gone. */
  readonly progress = new Condition();

  constructor(
    readonly reader: Reader,
    readonly batches: Batches,
    readonly scheduler: Scheduler<Job>,
  ) {}

  get hasWaiting(): boolean {
    return this.scheduler.hasWaiting || this.reader.waiting.length > 0;
  }

  /** A further message would not have to wait. */
  get hasRoom(): boolean {
    return this.scheduler.hasRoom && this.reader.waiting.length === 0;
  }

  /** The `Reader` has been charged for its messages. */
  add(job: Job): void {
    if (!job.isRepeat || job.messages[0]!.channel.isOpen) this.scheduler.add(job);
    else this.discard(job);
  }

  release(job: Job): void {
    if (this.lingering.size > 0) this.lingering.delete(job);
    this.scheduler.release(job);
    this.reader.release(job.messages);
    this.progress.changed();
  }

  /** Removes the source's messages that have not started. */
  takeWaiting(source: string): ReceivedMessage[] {
    const undecoded = this.reader.take(source);
    const batched = this.batches.take(source);
    const jobs = this.scheduler.remove((job) => sourceOf(job) === source);
    for (const job of jobs) this.discard(job);
    this.reader.release(batched);
    // Another partition may be waiting for room, and behind a closed gate no job ends to tell it.
    this.progress.changed();
    return [...jobs.flatMap((job) => job.messages), ...batched, ...undecoded];
  }

  /** Not those of a part batch, which wait for their own time. */
  waitingOf(source: string): ReceivedMessage[] {
    const messages = [...this.scheduler.waiting().flatMap((job) => job.messages), ...this.reader.waiting];
    return messages.filter((message) => message.source === source);
  }

  runningOf(source: string): Job[] {
    return this.scheduler.running.filter((job) => sourceOf(job) === source);
  }

  /** The source's jobs whose handlers may still be running. */
  slotHoldersOf(source: string): Job[] {
    return [...this.scheduler.running, ...this.lingering].filter((job) => job.holdsSlot && sourceOf(job) === source);
  }

  isBusy(source: string): boolean {
    return this.slotHoldersOf(source).length > 0;
  }

  activities(queue: string): Activity[] {
    const name = quote(queue);
    const activities = this.scheduler.running.map((job): Activity => ({
      description: `${job.handler.name} on ${name}`,
      kind: job.activityKind,
      subject: job,
    }));
    if (this.reader.reading) activities.push({ description: `decoding a message of ${name}`, kind: 'running' });
    if (this.batches.isAboutToFlush) activities.push({ description: `a part batch on ${name}`, kind: 'waiting' });
    return activities;
  }

  private discard(job: Job): void {
    this.returns.keep(job);
    this.reader.release(job.messages);
  }
}
