import type { Activity } from '../../broker/port.js';
import type { Codecs } from '../../message/codecs.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { detached } from '../../util/async-context.js';
import type { Limits } from '../../util/defaults.js';
import type { CrashGuard } from '../crashes/crash-guard.js';

/** Decodes a message, and settles it or schedules it. With a promise, later messages wait for it. Never fails. */
export type Read = (message: ReceivedMessage) => Promise<void> | undefined;

export interface ReaderServices {
  codecs: Pick<Codecs, 'isCompressed'>;
  limits: Pick<Limits, 'consumerBytes' | 'decompressedSize'>;
  crashGuard: Pick<CrashGuard, 'inspect' | 'watchDecoding'>;
}

/** Has messages decoded in order of arrival, while the decoded ones fit a budget in bytes. One always fits. */
export class Reader {
  readonly budget: number;
  waiting: ReceivedMessage[] = [];
  private waitingBytes = 0;
  private usedBytes = 0;
  /** The message that is being decoded off the event loop, or that waits for the crash guard. */
  private reading?: ReceivedMessage;
  private readonly inspections = new WeakMap<ReceivedMessage, Promise<void>>();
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

  get activityKind(): Activity['kind'] | undefined {
    return this.reading && (this.inspections.has(this.reading) ? 'running-to-deadline' : 'running');
  }

  add(message: ReceivedMessage): void {
    if (message.isSuspect) this.inspections.set(message, this.services.crashGuard.inspect(message));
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
    const taken = this.waiting.filter((message) => message.source === source);
    this.waiting = this.waiting.filter((message) => message.source !== source);
    for (const { size } of taken) this.waitingBytes -= size;
    return taken;
  }

  private fits({ delivery, size }: ReceivedMessage): boolean {
    const { codecs, limits } = this.services;
    if (this.usedBytes === 0) return true;
    return this.usedBytes + (codecs.isCompressed(delivery.properties) ? limits.decompressedSize : size) <= this.budget;
  }

  private begin(message: ReceivedMessage): void {
    const inspection = message.isSuspect ? this.inspections.get(message) : undefined;
    const pending = inspection ? this.readSuspect(message, inspection) : this.read(message);
    if (!pending) return;
    this.reading = message;
    void pending.then(() => {
      this.reading = undefined;
      this.flow();
    });
  }

  private async readSuspect(message: ReceivedMessage, inspection: Promise<void>): Promise<void> {
    await inspection;
    await this.services.crashGuard.watchDecoding(message, () => this.read(message));
  }

  private readonly flow = (): void => {
    if (this.isFlowing) return;
    this.isFlowing = true;
    for (let message; !this.reading && (message = this.waiting[0]);) {
      if (!this.fits(message)) this.onFull();
      if (!this.fits(message)) break;
      this.waiting.shift();
      this.waitingBytes -= message.size;
      this.begin(message);
    }
    this.isFlowing = false;
  };
}
