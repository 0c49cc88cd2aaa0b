import { detached } from '../../util/async-context.js';
import { setImmediate } from '../../util/real-time.js';
import { Fifo } from '../../util/fifo.js';

export type Frame = () => void;

/**
 * Carries frames between clients and the broker. One turn of the event loop takes what clients have sent to the
 * broker, and its answers back; what they send meanwhile waits for the next turn, so timers and I/O get theirs.
 */
export class Wire {
  private readonly inbound = new Fifo<Frame>();
  private readonly outbound = new Fifo<Frame>();
  private scheduled = false;

  get hasTraffic(): boolean {
    return this.scheduled;
  }

  toBroker(frame: Frame): void {
    this.inbound.push(frame);
    this.schedule();
  }

  toClient(frame: Frame): void {
    this.outbound.push(frame);
    this.schedule();
  }

  private schedule(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    // A socket would not carry the publisher's async context to the handler either.
    detached(() => setImmediate(() => this.turn()));
  }

  private turn(): void {
    try {
      for (let frame = this.inbound.shift(); frame; frame = this.inbound.shift()) frame();
      for (let left = this.outbound.length; left > 0; left--) this.outbound.shift()!();
    } finally {
      this.scheduled = false;
      if (this.inbound.length + this.outbound.length > 0) this.schedule();
    }
  }
}
