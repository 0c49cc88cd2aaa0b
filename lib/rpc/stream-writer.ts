import type { Limits } from '../util/limits.js';
import { Condition } from '../util/waiting.js';
import { STREAM_WINDOW, type ReplyBody } from './protocol.js';

/** Holds a stream's items while its caller is a window behind. */
export class StreamWriter {
  /** The items so far, sent or not. */
  count = 0;
  private sent = 0;
  private taken = 0;
  private heldBytes = 0;
  private readonly held = new Map<number, ReplyBody>();
  private readonly progress = new Condition();
  private isFlowing = false;

  constructor(
    private readonly send: (body: ReplyBody) => void,
    private readonly limits: Limits,
  ) {}

  get isHolding(): boolean {
    return this.held.size > 0;
  }

  /** An Observable cannot be asked to wait, so one that outruns its caller for long is an error. */
  write(body: ReplyBody): void {
    if (
      this.held.size >= this.limits.bufferedMessages ||
      this.heldBytes + body.content.length > this.limits.bufferedBytes
    ) {
      throw new Error('The stream is too far ahead of its caller. Return an async iterable, which waits for it.');
    }
    this.held.set(this.count++, body);
    this.heldBytes += body.content.length;
    this.flow();
  }

  /** Resolves when all held items are sent. Returns `undefined` if none is held. */
  flushed(): Promise<unknown> | undefined {
    return this.held.size === 0 ? undefined : this.progress.until(() => this.held.size === 0);
  }

  acknowledge(taken: number): void {
    this.taken = Math.max(this.taken, taken);
    this.flow();
  }

  discard(): void {
    this.held.clear();
    this.progress.changed();
  }

  private flow(): void {
    if (this.isFlowing) return;
    this.isFlowing = true;
    for (let body; this.sent - this.taken < STREAM_WINDOW && (body = this.held.get(this.sent));) {
      this.held.delete(this.sent++);
      this.heldBytes -= body.content.length;
      this.send(body);
    }
    this.isFlowing = false;
    this.progress.changed();
  }
}
