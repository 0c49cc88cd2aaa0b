import type { BrokerChannel, BrokerConnection, ChannelEvents, ConnectionEvents } from '../port.js';
import { MemoryChannel, type SharedBroker } from './memory-channel.js';
import type { Frame } from './wire.js';

/** RabbitMQ's default `channel_max`. */
const MOST_CHANNELS = 2047;

/** What connections share. */
export interface BrokerState extends SharedBroker {
  /** While this is set, the broker stops reading a connection as soon as that connection publishes. */
  hasAlarm: boolean;
  disconnected(connection: MemoryConnection): void;
}

export class MemoryConnection implements BrokerConnection {
  readonly version: string;
  readonly channels = new Set<MemoryChannel>();
  /** As the client sees it. */
  isOpen = true;

  private isOpenAtBroker = true;
  private isLeaving = false;
  /** What the broker has not read, while it blocks this connection. */
  private unread: Frame[] | undefined;
  private readonly ended: Promise<void>;
  private markEnded!: () => void;

  constructor(
    readonly broker: BrokerState,
    private readonly events: ConnectionEvents,
  ) {
    this.version = broker.host.traits.release;
    this.ended = new Promise((resolve) => (this.markEnded = resolve));
  }

  async openChannel(events: ChannelEvents = {}): Promise<BrokerChannel> {
    if (!this.isOpen) throw new Error('Connection closed');
    if (this.channels.size >= MOST_CHANNELS) throw new Error('No channels left to allocate');
    const channel = new MemoryChannel(this, events);
    this.channels.add(channel);
    await channel.open();
    return channel;
  }

  close(): Promise<void> {
    this.toBroker(() => this.closeAtBroker());
    this.leave();
    return this.ended;
  }

  destroy(): void {
    this.leave();
    this.closeAtBroker();
  }

  toBroker(frame: Frame, isPublish = false): void {
    if (!this.isOpen) return;
    this.broker.wire.toBroker(() => {
      if (isPublish && this.broker.hasAlarm && !this.unread && this.isOpenAtBroker) {
        this.unread = [];
        this.toClient(() => this.events.blocked('low on memory'));
      }
      if (this.unread) this.unread.push(frame);
      else this.read(frame);
    });
  }

  toClient(frame: Frame): void {
    if (!this.isOpenAtBroker) return;
    this.broker.wire.toClient(() => {
      if (this.isOpen) frame();
    });
  }

  unblock(): void {
    const { unread } = this;
    if (!unread) return;
    this.unread = undefined;
    this.toClient(() => this.events.unblocked());
    for (const frame of unread) this.read(frame);
  }

  /** Queues stop delivering to this connection, which is about to close. */
  silence(): void {
    for (const channel of this.channels) channel.server.silence();
  }

  /** What the broker has not read by now is lost; what it has sent still arrives. */
  closeAtBroker(error?: Error): void {
    if (!this.isOpenAtBroker) return;
    const { host, wire } = this.broker;
    this.isOpenAtBroker = false;
    this.unread = undefined;
    this.silence();
    for (const channel of this.channels) channel.server.close();
    for (const queue of host.queues.values()) if (queue.identity.owner === this) host.deleteQueue(queue);
    host.runFollowUps();
    this.broker.disconnected(this);
    wire.toClient(() => {
      this.isOpen = false;
      for (const channel of this.channels) channel.end();
      this.events.closed(this.isLeaving ? undefined : error);
      this.markEnded();
    });
  }

  private leave(): void {
    this.isLeaving = true;
    this.isOpen = false;
  }

  private read(frame: Frame): void {
    if (!this.isOpenAtBroker) return;
    frame();
    this.broker.host.runFollowUps();
  }
}
