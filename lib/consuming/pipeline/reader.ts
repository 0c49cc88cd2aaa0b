import type { Activity } from '../../broker/port.js';
import type { Codecs } from '../../message/codecs.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { detached } from '../../util/async-context.js';
import { Fifo } from '../../util/fifo.js';
import type { Limits } from '../../util/defaults.js';
import type { CrashGuard } from '../crashes/crash-guard.js';

/** Decodes a message, and settles it or schedules it. With a promise, later messages wait for it. Never fails. */
export type Read = (message: ReceivedMessage) => Promise<void> | undefined;

export interface ReaderServices {
  codecs: Pick<Codecs, 'isCompressed'>;
  limits: Pick<Limits, 'consumerBytes' | 'decompressedSize'>;
  crashGuard: Pick<CrashGuard, 'watchDecoding'>;
}

/** Has messages decoded in order of arrival, while the decoded ones fit a budget in bytes. One always fits. */
export class Reader {
  readonly budget: number;
  waiting = new Fifo<ReceivedMessage>();
  private waitingBytes = 0;
  private usedBytes = 0;
  /** The message that is being decoded off the event loop, or that waits for its look-up. */
  private reading?: ReceivedMessage;
  private readonly lookUps = new Map<ReceivedMessage, Promise<unknown>>();
  private isFlowing = false;

  constructor(
    private readonly services: ReaderServices,
    private readonly read: Read,
    /** Nothing more is decoded until something is released. */
    private readonly onFull: () => void,
  ) {
    this.budget = services.limits.consumerBytes;
  }

  /** As many bytes may wait undecoded as may be decoded. */
  hasRoomFor({ size }: ReceivedMessage): boolean {
    return this.waiting.length === 0 || this.waitingBytes + size <= this.budget;
  }

  /** Whether messages wait undecoded for lack of room. */
  get isFull(): boolean {
    return this.waiting.length > 0 && !this.reading;
  }

  get activityKind(): Activity['kind'] | undefined {
    return this.reading && (this.lookUps.has(this.reading) ? 'running-to-deadline' : 'running');
  }

  /** `lookUp` ends when the message carries what the broker has on record for it. */
  add(message: ReceivedMessage, lookUp?: Promise<unknown>): void {
    if (lookUp) this.lookUps.set(message, lookUp);
    if (this.waiting.length === 0 && !this.reading && this.fits(message)) return this.begin(message);
    this.waiting.push(message);
    this.waitingBytes += message.size;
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
    const all = this.waiting.toArray();
    const taken = all.filter((message) => message.source === source);
    this.waiting = new Fifo();
    for (const message of all) if (message.source !== source) this.waiting.push(message);
    for (const message of taken) {
      this.waitingBytes -= message.size;
      this.lookUps.delete(message);
    }
    return taken;
  }

  private fits({ delivery, size }: ReceivedMessage): boolean {
    const { codecs, limits } = this.services;
    if (this.usedBytes === 0) return true;
    return this.usedBytes + (codecs.isCompressed(delivery.properties) ? limits.decompressedSize : size) <= this.budget;
  }

  private begin(message: ReceivedMessage): void {
    const lookUp = this.lookUps.size > 0 ? this.lookUps.get(message) : undefined;
    const pending = lookUp ? this.readAfter(message, lookUp) : this.read(message);
    if (!pending) return;
    this.reading = message;
    void pending.then(() => {
      this.reading = undefined;
      this.flow();
    });
  }

  private async readAfter(message: ReceivedMessage, lookUp: Promise<unknown>): Promise<void> {
    await lookUp;
    await (message.isSuspect
      ? this.services.crashGuard.watchDecoding(message, () => this.read(message))
      : this.read(message));
    this.lookUps.delete(message);
  }

  private readonly flow = (): void => {
    if (this.isFlowing) return;
    this.isFlowing = true;
    for (let message; !this.reading && (message = this.waiting.first);) {
      if (!this.fits(message)) this.onFull();
      if (!this.fits(message)) break;
      this.waiting.shift();
      this.waitingBytes -= message.size;
      this.begin(message);
    }
    this.isFlowing = false;
  };
}
