import type { BrokerChannel, ChannelEvents } from '../broker/port.js';
import type { Connector } from '../connection/connector.js';
import type { WireMessage } from '../message/message.js';
import { systemClock, type Timer } from '../util/clock.js';
import { backoff } from '../util/waiting.js';
import { framed } from './frame-room.js';
import type { Preflight } from './preflight.js';
import { causedChannelError, refusalOf } from './refusals.js';

export interface Sendable {
  readonly message: WireMessage;
  /** Items with the same `line` are sent in order. An item that must wait blocks only its own line. */
  readonly line: string;
  fail(error: unknown): void;
}

/**
 * `done` means sent or failed. `later` means try again at the next `flow`. A promise means try again when it resolves.
 */
export type SendResult = 'done' | 'later' | Promise<unknown>;

export interface Sender<Item> extends Pick<ChannelEvents, 'confirmed' | 'returned'> {
  /** Nothing would be lost if the channel closed now. */
  readonly isIdle: boolean;
  /** Readies each new channel. */
  setUp(channel: BrokerChannel): Promise<unknown>;
  /** Sends the item with `SendChannel.publish`, if `SendChannel.check` returns `undefined`. Must not throw. */
  send(item: Item): SendResult;
  /** The channel is gone. The error is the broker's, if it closed this channel alone. */
  closed?(error?: Error): void;
}

interface Line<Item> {
  items: Set<Item>;
  /** Its first item, and the promise that it waits for. */
  hold?: { item: Item };
}

/** A publishing channel that opens on demand, and the items that wait for it. */
export class SendChannel<Item extends Sendable> {
  private readonly lines = new Map<string, Line<Item>>();
  /** The lines that are not held, in the order of their turns. */
  private readonly movable = new Set<Line<Item>>();
  private channel?: BrokerChannel;
  private hasRoom = true;
  private isOpening = false;
  private failures = 0;
  private retry?: Timer;

  constructor(
    private readonly connector: Connector,
    private readonly preflight: Preflight,
    private readonly owner: Sender<Item>,
  ) {
    connector.events.on('status', (status) => {
      if (status === 'disconnected') for (const line of this.lines.values()) this.release(line);
      this.flow();
    });
    connector.channels.onShortage(() => {
      // A line that is held may be waiting for the preflight, which needs a channel itself.
      if (this.movable.size === 0 && owner.isIdle) this.closeChannel();
    });
  }

  get isEmpty(): boolean {
    return this.lines.size === 0;
  }

  waiting(): Item[] {
    return [...this.lines.values()].flatMap(({ items }) => [...items]);
  }

  add(item: Item): void {
    const isFirst = this.lines.size === 0 || !this.lines.has(item.line);
    const result = isFirst && this.isReady ? this.owner.send(item) : 'later';
    if (result === 'done') return;
    const line = this.lineOf(item);
    line.items.add(item);
    if (result !== 'later') this.hold(line, item, result);
    else if (!this.channel) this.flow();
  }

  /** Removes an item, so that it is never sent and blocks no other. */
  remove(item: Item): void {
    const line = this.lines.get(item.line);
    if (!line?.items.delete(item)) return;
    if (line.items.size === 0) {
      this.lines.delete(item.line);
      this.movable.delete(line);
    } else if (line.hold?.item === item) {
      this.release(line);
      void Promise.resolve().then(() => this.flow());
    }
  }

  /** Puts items back in front of those that wait. */
  putBack(items: Item[]): void {
    const fronts = new Map<Line<Item>, Set<Item>>();
    for (const item of items) {
      const line = this.lineOf(item);
      fronts.set(line, (fronts.get(line) ?? new Set<Item>()).add(item));
    }
    for (const [line, front] of fronts) {
      line.items = new Set([...front, ...line.items]);
      this.release(line);
    }
  }

  /**
   * Returns `undefined` if the broker is known to accept such a message. Otherwise it fails the item, or starts a
   * preflight check.
   */
  check(item: Item): SendResult | undefined {
    const verdict = this.preflight.check(item.message);
    if (!verdict) return undefined;
    if (verdict instanceof Promise) return verdict.then((refusal) => refusal && this.refuse(item, refusal));
    item.fail(refusalOf(item.message, verdict));
    return 'done';
  }

  /** Throws if the message cannot be encoded. */
  publish(message: WireMessage, mandatory: boolean): void {
    this.hasRoom = this.channel!.publish(framed(message, this.connector.pair?.publishing.frameSize), mandatory);
  }

  flow(): void {
    if (this.movable.size === 0) return;
    if (!this.channel) return void this.open();
    for (const line of [...this.movable]) {
      if (!this.isReady) return;
      this.flowLine(line);
      // To the back, so that a long line cannot starve the others.
      if (this.movable.delete(line)) this.movable.add(line);
    }
  }

  /** Another opens when there is something to send. */
  closeChannel(): void {
    void this.channel?.close();
  }

  async close(): Promise<void> {
    this.retry?.cancel();
    this.lines.clear();
    this.movable.clear();
    await this.channel?.close();
  }

  private get isReady(): boolean {
    return this.hasRoom && this.channel?.isOpen === true && this.connector.status === 'connected';
  }

  private lineOf(item: Item): Line<Item> {
    let line = this.lines.get(item.line);
    if (!line) {
      this.lines.set(item.line, (line = { items: new Set() }));
      this.movable.add(line);
    }
    return line;
  }

  private flowLine(line: Line<Item>): void {
    for (const item of line.items) {
      const result = this.isReady && !line.hold ? this.owner.send(item) : 'later';
      if (result === 'later') return;
      if (result !== 'done') return this.hold(line, item, result);
      this.remove(item);
    }
  }

  private hold(line: Line<Item>, item: Item, until: Promise<unknown>): void {
    const hold = (line.hold = { item });
    this.movable.delete(line);
    void until.then(() => {
      if (line.hold !== hold) return;
      this.release(line);
      this.flow();
    });
  }

  private release(line: Line<Item>): void {
    line.hold = undefined;
    if (line.items.size > 0) this.movable.add(line);
  }

  /** Fails every waiting item to which the same refusal applies. */
  private refuse(asked: Item, refusal: Error): void {
    const waiting = [...(this.lines.get(asked.line)?.items ?? [])];
    for (const item of waiting.filter((each) => each === asked || causedChannelError(each.message, refusal))) {
      this.remove(item);
      item.fail(refusalOf(item.message, refusal));
    }
  }

  private async open(): Promise<void> {
    this.connector.open();
    const { pair } = this.connector;
    if (!pair || this.isOpening) return;
    this.isOpening = true;
    let channel: BrokerChannel | undefined;
    try {
      channel = await pair.publishing.openChannel({
        confirmed: (sequence, multiple, accepted) => this.owner.confirmed?.(sequence, multiple, accepted),
        returned: (message) => this.owner.returned?.(message),
        drained: () => {
          this.hasRoom = true;
          this.flow();
        },
        closed: (error) => {
          if (!channel || channel !== this.channel) return;
          this.channel = undefined;
          if (error) this.preflight.forget();
          this.owner.closed?.(error);
          // Channels hear of a lost connection before the connector does.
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
      if (!this.isEmpty) this.retry = systemClock.setTimer(backoff(this.failures++), () => this.flow());
    }
  }
}
