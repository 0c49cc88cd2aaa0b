import type { Wait } from '../../receiving/received-message.js';
import { RecentMap } from '../../util/recent-map.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import type { EventJob } from './event-job.js';
import type { Job } from './job.js';

interface Note extends Wait {
  /** Set if its run failed, but the broker requeued the message before the failure could be settled. */
  fail?: () => Promise<never>;
}

/** A publisher may send one message id to many keys. */
const nameOf = (identity: string, key?: string): string => `${identity}\n${key}`;

const isFurther = (a: Wait, b?: Wait): boolean => !b || (a.attempt - b.attempt || a.dueAt - b.dueAt) >= 0;

/** Remembers the attempt and due time of requeued messages, for when they are redelivered. */
export class RequeuedJobs {
  private readonly notes = new RecentMap<string, Note>(CONSUMING.messageCacheSize);

  /** A retry in place keeps its attempt and its time this way. */
  remember({ messages, key, notBefore: dueAt, holdsKey }: Job, fail?: Note['fail']): void {
    for (const { identity, attempt } of messages)
      this.notes.set(nameOf(identity, key), { attempt, dueAt, holdsKey, fail });
  }

  /** Returns whether the job's message was remembered, here or in the broker. Another instance may have tried it since. */
  restore(job: EventJob): boolean {
    const message = job.first;
    const { savedWait } = message;
    const own =
      this.notes.size > 0 && message.delivery.redelivered
        ? this.notes.get(nameOf(message.identity, job.key))
        : undefined;
    if (own) this.notes.delete(nameOf(message.identity, job.key));
    const note: Note | undefined = own && isFurther(own, savedWait) ? own : savedWait;
    if (!note) return false;
    message.attempt = note.attempt;
    job.notBefore = note.dueAt;
    job.holdsKey = note.holdsKey;
    job.load = note.fail;
    return true;
  }
}
