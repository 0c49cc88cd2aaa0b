import type { Clock } from '../util/clock.js';
import type { Delayed } from './delayed.js';

/** What one process knows of the delayed messages that are due and have not arrived. */
export interface DelayHealth {
  /** Whether this process is among those that deliver them. */
  relaying: boolean;
  /** The messages in the due queue, and those that this process is delivering or has postponed. */
  due: number;
  /** Milliseconds since the oldest of those that this process has seen fell due; 0 if there is none. */
  oldestAge: number;
}

/** Counts the due messages. */
export class Backlog {
  /** The number of messages in the due queue at the last check. */
  queued = 0;
  readonly sending = new Set<Delayed>();
  /** Postponed messages, grouped by the tenth of a second in which they are tried again. */
  private readonly postponed = new Map<number, { count: number; dueAt: number }>();

  constructor(private readonly clock: Clock) {}

  postpone(dueAt: number, until: number): void {
    const key = Math.floor(until / 100) * 100;
    const group = this.postponed.get(key);
    if (!group) this.forgetExpired();
    this.postponed.set(key, { count: (group?.count ?? 0) + 1, dueAt: Math.min(group?.dueAt ?? dueAt, dueAt) });
  }

  read(): Omit<DelayHealth, 'relaying'> {
    this.forgetExpired();
    const now = this.clock.now();
    let due = this.queued + this.sending.size;
    let oldest = now;
    for (const { count } of this.postponed.values()) due += count;
    for (const { dueAt } of [...this.sending, ...this.postponed.values()]) oldest = Math.min(oldest, dueAt);
    return { due, oldestAge: now - oldest };
  }

  private forgetExpired(): void {
    const now = this.clock.now();
    for (const until of this.postponed.keys()) if (until <= now) this.postponed.delete(until);
  }
}
