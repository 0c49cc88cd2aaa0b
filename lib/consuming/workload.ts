import type { Activity } from '../broker/port.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { quote } from '../util/errors.js';
import { LOOK_AHEAD } from '../util/tuning/dispatch.js';
import type { Batches } from './dispatch/batches.js';
import type { Dispatcher } from './dispatch/dispatcher.js';
import type { Job } from './pipeline/job.js';
import type { Reader } from './pipeline/reader.js';
import { RequeuedJobs } from './pipeline/requeued-jobs.js';
import type { SavedWaits } from './saved-waits.js';
import type { BlockingKey, HeldMessages, Source } from './source/source.js';

/**
 * Everything that a consumer holds: messages that wait to be decoded, incomplete batches, and jobs that are waiting or
 * running.
 */
export class Workload implements HeldMessages {
  readonly requeued = new RequeuedJobs();
  /** For each source, the turns of the keys that were ready when it last requeued its messages. */
  private readonly turns = new WeakMap<Source, Map<string, number>>();

  constructor(
    readonly reader: Reader,
    readonly batches: Batches,
    readonly dispatcher: Dispatcher<Job>,
    private readonly savedWaits?: Pick<SavedWaits, 'saveRetry'>,
  ) {}

  get hasWaiting(): boolean {
    return this.dispatcher.hasWaiting || this.reader.waitingCount > 0;
  }

  get isEmpty(): boolean {
    return this.dispatcher.running.size === 0 && !this.hasWaiting;
  }

  /** Whether messages wait because the handlers are slow, and not for a gate or a time. */
  get isBusy(): boolean {
    return !this.dispatcher.hasFreeSlot;
  }

  /**
   * The source's messages that have not started. Those in an incomplete batch are left out, since the batch has its own
   * timer.
   */
  waitingOf({ name }: Source): ReceivedMessage[] {
    const scheduled = this.dispatcher.waiting().flatMap((job) => (job.source.name === name ? job.messages : []));
    return [...scheduled, ...this.reader.waitingOf(name)];
  }

  runningOf(source: Source): Job[] {
    return [...this.dispatcher.running].filter((job) => job.source === source);
  }

  /** How many of the source's keys have a job that runs, or that waits only for a slot. An undecoded message counts as one. */
  runnableKeys(source: Source): number {
    const { reader, dispatcher } = this;
    const jobs = [...dispatcher.running, ...dispatcher.ready].filter((job) => job.source === source);
    return new Set(jobs.map((job) => job.key ?? job)).size + reader.underWayOf(source.name);
  }

  /** When the oldest of the source's running handlers started. */
  busySince(source: Source): number {
    return this.runningOf(source).reduce((first, { startedAt }) => Math.min(first, startedAt), Number.MAX_VALUE);
  }

  /** The source's keys that have the most messages waiting. */
  blockingKeys(source: Source): BlockingKey[] {
    const counts = new Map<string, number>();
    for (const { key, source: owner } of this.dispatcher.waiting())
      if (key !== undefined && owner === source) counts.set(key, (counts.get(key) ?? 0) + 1);
    const keys = Array.from(counts, ([key, messages]) => ({ key, messages }));
    return keys.sort((a, b) => b.messages - a.messages).slice(0, LOOK_AHEAD.keysReported);
  }

  /** Whether a handler that has ended has yet to settle one of the source's messages. */
  awaitsManualAck(source: Source): boolean {
    const running = this.runningOf(source).flatMap((job) => job.messages);
    const held = [...running, ...this.waitingOf(source), ...this.batches.messagesOf(source.name)];
    return source.unsettledCount > held.filter(({ outcome }) => outcome === undefined).length;
  }

  /** A key whose messages were requeued keeps its turn. Otherwise the keys at the front of a queue would always win. */
  add(job: Job): void {
    const turns = this.turns.get(job.source);
    if (turns?.size && job.key !== undefined) {
      job.turn = turns.get(job.key) ?? 0;
      turns.delete(job.key);
    }
    this.dispatcher.add(job);
  }

  /** Takes out the source's messages that have not started. */
  withdraw(source: Source): ReceivedMessage[] {
    const undecoded = this.reader.take(source.name);
    const batched = this.batches.take(source.name);
    const jobs = this.dispatcher.withdraw((job) => job.source === source);
    const turns = jobs.flatMap(({ key, turn }) => (turn && key !== undefined ? [[key, turn] as const] : []));
    this.turns.set(source, new Map(turns));
    const scheduled = jobs.flatMap((job) => this.discard(job));
    this.reader.release(batched);
    return [...scheduled, ...batched, ...undecoded];
  }

  /** For a job that will not start. Returns its messages. */
  discard(job: Job): readonly ReceivedMessage[] {
    if (job.isRepeat) this.requeued.remember(job);
    // The record is written again, in case the broker has lost it or was not taking publishes.
    for (const message of job.messages)
      if (message.savedWait && message.channel.isOpen) this.savedWaits?.saveRetry(message, job.key, message.savedWait);
    this.reader.release(job.messages);
    return job.messages;
  }

  activities(queue: string): Activity[] {
    const name = quote(queue);
    const activities = [...this.dispatcher.running]
      .filter((job) => !job.isDone)
      .map((job): Activity => ({
        description: `${job.handler.name} on ${name}`,
        kind: job.activityKind,
        subject: job,
      }));
    for (const kind of this.reader.activityKinds)
      activities.push({ description: `decoding a message of ${name}`, kind });
    if (this.batches.isAboutToFlush) activities.push({ description: `a part batch on ${name}`, kind: 'waiting' });
    return activities;
  }
}
