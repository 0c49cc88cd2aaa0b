import type { ReceivedMessage } from '../receiving/received-message.js';
import type { Unclaimed } from './unclaimed.js';

/** Deals with the messages of a stream that no method here takes. They stay in the stream for other readers. */
export class PassedOver implements Pick<Unclaimed, 'add' | 'close'> {
  constructor(private readonly deadLetter: (message: ReceivedMessage, error: Error) => void) {}

  /** What comes from the group's own queue is a replay or a retry, and exists nowhere else. */
  add(message: ReceivedMessage, _isRequest: boolean, explain: () => Error): void {
    if (message.source === message.queue) this.deadLetter(message, explain());
    else message.ack();
  }

  close(): void {}
}
