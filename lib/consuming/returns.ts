import { CONSUMING } from '../util/defaults.js';
import { RecentMap } from '../util/recent-map.js';
import type { EventJob } from './pipeline/event-job.js';
import type { Job } from './pipeline/job.js';

interface Note {
  attempt: number;
  notBefore: number;
  /** Its run has failed, though the broker took it back before that could be settled. */
  fail?: () => Promise<never>;
}

/** Whether it has an attempt or a time that only this consumer knows. */
export const keepsPlace = ({ isRepeat, notBefore }: Job): boolean => isRepeat || notBefore > 0;

/** What a consumer knew of messages that went back to their queue, for when they come again. */
export class Returns {
  private readonly notes = new RecentMap<string, Note>(CONSUMING.remembered);

  /** For a job that has not started, so that a retry in place keeps its attempt and its time. */
  keep(job: Job): void {
    if (keepsPlace(job)) this.note(job);
  }

  keepFailed(job: Job, fail: Note['fail']): void {
    this.note(job, fail);
  }

  /** True if the job's message was remembered. */
  restore(job: EventJob): boolean {
    const message = job.messages[0]!;
    const note = this.notes.size > 0 && message.delivery.redelivered && this.notes.get(message.identity);
    if (!note) return false;
    this.notes.delete(message.identity);
    message.attempt = note.attempt;
    job.notBefore = note.notBefore;
    job.load = note.fail;
    return true;
  }

  private note({ messages, notBefore }: Job, fail?: Note['fail']): void {
    for (const { identity, attempt } of messages) this.notes.set(identity, { attempt, notBefore, fail });
  }
}
