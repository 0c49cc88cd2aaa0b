import { CONSUMING } from '../../util/defaults.js';
import { RecentMap } from '../../util/recent-map.js';
import type { EventJob } from './event-job.js';
import type { Job } from './job.js';

interface Note {
  attempt: number;
  notBefore: number;
  /** Its run has failed, though the broker took it back before that could be settled. */
  fail?: () => Promise<never>;
}

/** What a consumer knew of messages that went back to their queue, for when they come again. */
export class RequeuedJobs {
  private readonly notes = new RecentMap<string, Note>(CONSUMING.remembered);

  /** A retry in place keeps its attempt and its time this way. */
  remember({ messages, notBefore }: Job, fail?: Note['fail']): void {
    for (const { identity, attempt } of messages) this.notes.set(identity, { attempt, notBefore, fail });
  }

  /** Returns whether the job's message was remembered. */
  restore(job: EventJob): boolean {
    const message = job.first;
    const note = this.notes.size > 0 && message.delivery.redelivered && this.notes.get(message.identity);
    if (!note) return false;
    this.notes.delete(message.identity);
    message.attempt = note.attempt;
    job.notBefore = note.notBefore;
    job.load = note.fail;
    return true;
  }
}
