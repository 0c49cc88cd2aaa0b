import type { Activity } from '../../broker/port.js';
import type { Codecs } from '../../message/codecs.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { detached } from '../../util/async-context.js';
import type { Limits } from '../../util/limits.js';
import { Fifo } from '../../util/fifo.js';
import type { CrashGuard } from '../crashes/crash-guard.js';

/** Decodes a message, and settles it or schedules it. With a promise, later messages wait for it. Never fails. */
export type Read = (message: ReceivedMessage) => Promise<void> | undefined;

export interface ReaderServices {
  codecs: Pick<Codecs, 'isCompressed'>;
  limits: Pick<Limits, 'consumerBytes' | 'decompressedSize'>;
  crashGuard: Pick<CrashGuard, 'watchDecoding'>;
}

/** One source's messages that are waiting to be decoded. */
class Line {
  waiting = new Fifo<ReceivedMessage>();
  usedBytes = 0;
  /** Set while a message is being decoded off the event loop, or waits for its look-up. */
  reading?: Activity['kind'];
}

/**
 * Passes each source's messages to `read` in order of arrival, as long as the decoded bodies fit a budget in bytes.
 *
 * One message always fits, however large. Each source may also always use its even share of the budget. Otherwise one
 * partition's large bodies would stop all the others.
 */
export class Reader {
  readonly budget: number;
  /** The even share of one source. */
  readonly share: number;
  waitingCount = 0;
  private readonly lines = new Map<string, Line>();
  private waitingBytes = 0;
  private usedBytes = 0;
  private readonly lookUps = new Map<ReceivedMessage, Promise<unknown>>();
  private isFlowing = false;

  constructor(
    private readonly services: ReaderServices,
    sourceCount: number,
    private readonly read: Read,
    /** Called when the budget is full, so that nothing more is decoded until something is released. */
    private readonly onFull: () => void,
  ) {
    this.budget = services.limits.consumerBytes;
    this.share = this.budget / sourceCount;
  }

  get activityKinds(): Activity['kind'][] {
    return [...this.lines.values()].flatMap(({ reading }) => reading ?? []);
  }

  /** As many bytes may wait undecoded as may be decoded. */
  hasRoomFor({ size }: ReceivedMessage): boolean {
    return this.waitingCount === 0 || this.waitingBytes + size <= this.budget;
  }

  /** Whether the source's messages wait undecoded for lack of room. */
  isFullFor(source: string): boolean {
    const { waiting, reading } = this.lineOf(source);
    return waiting.length > 0 && !reading;
  }

  /** How many of the source's messages will be decoded without waiting for room. */
  underWayOf(source: string): number {
    const { waiting, reading } = this.lineOf(source);
    return reading ? waiting.length + 1 : 0;
  }

  waitingOf(source: string): ReceivedMessage[] {
    return this.lineOf(source).waiting.toArray();
  }

  /** Decoding waits for `lookUp`, which reads the message's journal entries. */
  add(message: ReceivedMessage, lookUp?: Promise<unknown>): void {
    const line = this.lineOf(message.source);
    if (lookUp) this.lookUps.set(message, lookUp);
    if (line.waiting.length === 0 && !line.reading && this.fits(message, line)) return this.begin(message, line);
    line.waiting.push(message);
    this.count(message, 1);
    if (!line.reading) this.flow();
  }

  /** Counts a decoded message against the budget, until it is released. */
  charge({ source, size }: ReceivedMessage): void {
    this.use(this.lineOf(source), size);
  }

  release(messages: readonly ReceivedMessage[]): void {
    for (const { source, size } of messages) this.use(this.lineOf(source), -size);
    if (this.waitingCount > 0) detached(this.flow);
  }

  /** Removes the source's messages that wait undecoded. */
  take(source: string): ReceivedMessage[] {
    const taken = this.waitingOf(source);
    this.lineOf(source).waiting = new Fifo();
    for (const message of taken) {
      this.count(message, -1);
      this.lookUps.delete(message);
    }
    return taken;
  }

  private lineOf(source: string): Line {
    let line = this.lines.get(source);
    if (!line) this.lines.set(source, (line = new Line()));
    return line;
  }

  private count({ size }: ReceivedMessage, change: 1 | -1): void {
    this.waitingCount += change;
    this.waitingBytes += change * size;
  }

  private use(line: Line, bytes: number): void {
    line.usedBytes += bytes;
    this.usedBytes += bytes;
  }

  /** The most bytes that the message may take once it is decoded. */
  private costOf({ delivery, size }: ReceivedMessage): number {
    const { codecs, limits } = this.services;
    return codecs.isCompressed(delivery.properties) ? limits.decompressedSize : size;
  }

  private fits(message: ReceivedMessage, line: Line): boolean {
    if (this.usedBytes === 0) return true;
    const cost = this.costOf(message);
    return this.usedBytes + cost <= this.budget || line.usedBytes + cost <= this.share;
  }

  private begin(message: ReceivedMessage, line: Line): void {
    const lookUp = this.lookUps.size > 0 ? this.lookUps.get(message) : undefined;
    const pending = lookUp ? this.readAfter(message, lookUp) : this.read(message);
    if (!pending) return;
    // Other sources decode meanwhile, so its room is set aside.
    const reserved = this.costOf(message);
    this.use(line, reserved);
    line.reading = lookUp ? 'running-to-deadline' : 'running';
    void pending.then(() => {
      this.use(line, -reserved);
      line.reading = undefined;
      this.flow();
    });
  }

  private async readAfter(message: ReceivedMessage, lookUp: Promise<unknown>): Promise<void> {
    await lookUp;
    this.lookUps.delete(message);
    if (message.isSuspect) await this.services.crashGuard.watchDecoding(message, () => this.read(message));
    else await this.read(message);
  }

  private readonly flow = (): void => {
    if (this.isFlowing) return;
    this.isFlowing = true;
    for (const line of this.lines.values()) {
      for (let message; !line.reading && (message = line.waiting.first);) {
        if (!this.fits(message, line)) this.onFull();
        if (!this.fits(message, line)) break;
        line.waiting.shift();
        this.count(message, -1);
        this.begin(message, line);
      }
    }
    this.isFlowing = false;
  };
}
