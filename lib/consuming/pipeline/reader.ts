import { detached } from '../../util/async-context.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';

/** Decodes a message, and settles it or schedules it. With a promise, later messages wait for it. Never fails. */
export type Read = (message: ReceivedMessage) => Promise<void> | undefined;

/** Has messages decoded in order of arrival, while the decoded ones fit a budget in bytes. One always fits. */
export class Reader {
  /** The bytes of the messages that wait undecoded. */
  waitingBytes = 0;
  /** The message that is being decoded off the event loop. */
  reading?: ReceivedMessage;
  waiting: ReceivedMessage[] = [];
  private usedBytes = 0;
  private isFlowing = false;

  constructor(
    readonly budget: number,
    /** The most bytes that the message may take once decoded. */
    private readonly costOf: (message: ReceivedMessage) => number,
    private readonly read: Read,
    /** Nothing more is decoded until something is released. */
    private readonly onFull: () => void,
  ) {}

  add(message: ReceivedMessage): void {
    message.budget = this;
    if (this.waiting.length === 0 && !this.reading && this.fits(message)) return this.begin(message);
    this.waiting.push(message);
    this.waitingBytes += message.delivery.content.length;
    this.flow();
  }

  /** Counts a decoded message against the budget, until it is released. */
  charge({ size }: ReceivedMessage): void {
    this.usedBytes += size;
  }

  release(messages: readonly ReceivedMessage[]): void {
    for (const { size } of messages) this.usedBytes -= size;
    if (this.waiting.length > 0) detached(this.flow);
  }

  /** Removes the messages of that queue that wait undecoded. */
  take(source: string): ReceivedMessage[] {
    const taken = this.waiting.filter((message) => message.source === source);
    this.waiting = this.waiting.filter((message) => message.source !== source);
    for (const { delivery } of taken) this.waitingBytes -= delivery.content.length;
    return taken;
  }

  private fits(message: ReceivedMessage): boolean {
    return this.usedBytes === 0 || this.usedBytes + this.costOf(message) <= this.budget;
  }

  private begin(message: ReceivedMessage): void {
    const pending = this.read(message);
    if (!pending) return;
    this.reading = message;
    void pending.then(() => {
      this.reading = undefined;
      this.flow();
    });
  }

  private readonly flow = (): void => {
    if (this.isFlowing) return;
    this.isFlowing = true;
    for (let message; !this.reading && (message = this.waiting[0]);) {
      if (!this.fits(message)) this.onFull();
      if (!this.fits(message)) break;
      this.waiting.shift();
      this.waitingBytes -= message.delivery.content.length;
      this.begin(message);
    }
    this.isFlowing = false;
  };
}
