import type { FieldTable } from '../../message/message.js';
import type { DeadLetterInfo } from '../../receiving/death-record.js';

/** The message runs again later. A retry uses up an attempt, and a deferral does not. */
export interface RunAgain {
  kind: 'retried' | 'deferred';
  delay: number;
  /** It stays unacked in this instance. Otherwise a copy waits in the broker, and comes back at the end of the queue. */
  isInPlace?: boolean;
  /** The handler has asked for it with `context.defer`, so its whole key waits. */
  holdsKey?: boolean;
  /** Added to the copy. */
  headers?: FieldTable;
}

export interface DeadLetter {
  kind: 'dead-lettered';
  error: unknown;
  reason?: DeadLetterInfo['reason'];
}

/** What is to happen to a message that is not acked. */
export type Outcome = RunAgain | DeadLetter;

/** A reason that is given as a string is recorded without a stack trace. */
export const rejection = (reason: unknown): DeadLetter => ({
  kind: 'dead-lettered',
  error: typeof reason === 'string' ? { name: 'Rejected', message: reason } : reason,
});
