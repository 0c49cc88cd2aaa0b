import type { BrokerChannel, ChannelEvents } from '../broker/port.js';
import type { Link } from '../connection/link.js';
import { systemClock, type Timer } from '../core/clock.js';
import type { WireMessage } from '../core/message.js';
import { backoff } from '../core/waiting.js';
import { refuseOversizedFrame } from './frame-room.js';

export interface OutletOwner<Item> extends Pick<ChannelEvents, 'confirmed' | 'returned'> {
  /** Readies each new channel. */
  setUp(channel: BrokerChannel): Promise<unknown>;
  /** Sends the item with `Outlet.publish`. False keeps it, and all behind it, waiting until the next `flow`. Must not throw. */
  send(item: Item): boolean;
  /** The channel is gone. The error is the broker's, if it closed this channel alone. */
  closed?(error?: Error): void;
}

/** A publishing channel that opens on demand, and the items that wait, in order, for it to have room. */
export class Outlet<Item> {
  waiting = new Set<Item>();
  private channel?: BrokerChannel;
  private hasRoom = true;
  private isOpening = false;
  private failures = 0;
  private retry?: Timer;
  private readonly stopListening: () => void;

  constructor(
    private readonly link: Link,
    private readonly owner: OutletOwner<Item>,
  ) {
    this.stopListening = link.events.on('status', () => this.flow());
  }

  add(item: Item): void {
    if (this.waiting.size === 0 && this.isReady && this.owner.send(item)) return;
    this.waiting.add(item);
    if (!this.channel) this.flow();
  }

  /** Puts items back in front of those that wait. */
  putBack(items: Item[]): void {
    if (items.length > 0) this.waiting = new Set([...items, ...this.waiting]);
  }

  /** Throws if the message cannot be encoded. */
  publish(message: WireMessage, mandatory: boolean): void {
    refuseOversizedFrame(message, this.link.session?.publishing.frameSize);
    this.hasRoom = this.channel!.publish(message, mandatory);
  }

  flow(): void {
    if (this.waiting.size === 0) return;
    if (!this.channel) return void this.open();
    for (const item of this.waiting) {
      if (!this.isReady || !this.owner.send(item)) return;
      this.waiting.delete(item);
    }
  }

  async close(): Promise<void> {
    this.stopListening();
    this.retry?.cancel();
    this.waiting.clear();
    await this.channel?.close();
  }

  private get isReady(): boolean {
    return this.hasRoom && this.channel?.isOpen === true && this.link.status === 'connected';
  }

  private async open(): Promise<void> {
    this.link.open();
    const { session } = this.link;
    if (!session || this.isOpening) return;
    this.isOpening = true;
    let channel: BrokerChannel | undefined;
    try {
      channel = await session.publishing.openChannel({
        confirmed: (sequence, multiple, accepted) => this.owner.confirmed?.(sequence, multiple, accepted),
        returned: (message) => this.owner.returned?.(message),
        drained: () => {
          this.hasRoom = true;
          this.flow();
        },
        closed: (error) => {
          if (!channel || channel !== this.channel) return;
          this.channel = undefined;
          this.owner.closed?.(error);
          // Channels hear of a lost connection before the link does.
          systemClock.defer(() => this.flow());
        },
      });
      await this.owner.setUp(channel);
      if (!channel.isOpen) throw new Error('The channel closed');
      this.channel = channel;
      this.hasRoom = true;
      this.failures = 0;
      this.isOpening = false;
      this.flow();
    } catch {
      this.isOpening = false;
      this.retry?.cancel();
      if (this.waiting.size > 0) this.retry = systemClock.setTimer(backoff(this.failures++), () => this.flow());
    }
  }
}
