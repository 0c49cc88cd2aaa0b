import type { BrokerChannel } from '../broker/port.js';
import type { Clock } from '../util/clock.js';
import { CONSUMING } from '../util/defaults.js';
import { Condition } from '../util/waiting.js';

/** The deliveries of one channel. A tag means nothing on another, so each is settled here or not at all. */
export class ConsumerChannel {
  /** Changes whenever `unsettledCount` falls. */
  readonly settled = new Condition();
  /** In delivery order, which is tag order. */
  private readonly unsettled = new Set<number>();
  private acks: number[] = [];
  private flush: 'none' | 'delayed' | 'next-turn' = 'none';
  private hasTimer = false;
  private isHolding = false;
  private roundTrip?: Promise<void>;

  constructor(
    readonly port: BrokerChannel,
    private prefetch: number,
    private readonly clock: Clock,
  ) {}

  get isOpen(): boolean {
    return this.port.isOpen;
  }

  get unsettledCount(): number {
    return this.unsettled.size;
  }

  /** The deliveries that the broker surely still counts against the prefetch. */
  get outstandingCount(): number {
    return this.unsettled.size + this.acks.length;
  }

  /** Sends no ack meanwhile, so that the broker delivers nothing new. */
  async holdAcksUntil(done: Promise<unknown>): Promise<void> {
    this.isHolding = true;
    await done;
    this.isHolding = false;
    this.flushAcks();
  }

  /** For the consumers that start afterwards. */
  setPrefetch(count: number): Promise<void> {
    return this.port.setPrefetch((this.prefetch = count));
  }

  received(tag: number): void {
    this.unsettled.add(tag);
    if (this.flush === 'delayed') this.scheduleFlush();
  }

  ack(tag: number): void {
    if (!this.unsettled.delete(tag)) return;
    if (this.acks.push(tag) >= CONSUMING.acksTogether) this.flushAcks();
    else if (this.flush !== 'next-turn') this.scheduleFlush();
    this.settled.changed();
  }

  /**
   * A nack, since RabbitMQ 4.3 does not count it against the delivery limit. One for all where that covers no other:
   * a quorum queue holds a burst of them back, and a new consumer could overtake those. Returns how many it requeued.
   */
  requeue(tags: readonly number[]): number {
    this.flushAcks();
    const held = tags.filter((tag) => this.unsettled.delete(tag)).sort((a, b) => a - b);
    const highest = held.at(-1);
    if (highest !== undefined && highest < this.oldestUnsettled) this.port.nack(highest, true, true);
    else for (const tag of held) this.port.nack(tag, false, true);
    this.settled.changed();
    return held.length;
  }

  /** Leaves it to the queue's own dead-letter exchange. */
  reject(tag: number): void {
    if (this.unsettled.delete(tag)) this.port.reject(tag, false);
    this.settled.changed();
  }

  /** Resolves once the broker has read every settlement so far: a channel's methods are handled in order. */
  confirmSettlements(): Promise<void> {
    return (this.roundTrip ??= new Promise<void>((resolve) => this.clock.defer(resolve)).then(() => {
      this.roundTrip = undefined;
      this.isHolding = false;
      this.flushAcks();
      return this.port.setPrefetch(this.prefetch);
    }));
  }

  close(): Promise<void> {
    this.isHolding = false;
    this.flushAcks();
    this.unsettled.clear();
    this.settled.changed();
    return this.port.close();
  }

  private get oldestUnsettled(): number {
    return this.unsettled.values().next().value ?? Infinity;
  }

  private scheduleFlush(): void {
    if ((this.acks.length + this.unsettled.size) * 2 >= this.prefetch) {
      this.flush = 'next-turn';
      this.clock.defer(this.flushAcks);
    } else if (this.flush === 'none') {
      this.flush = 'delayed';
      // One timer at a time. That of earlier acks is only sooner.
      if (!this.hasTimer) this.clock.defer(this.flushDelayed, CONSUMING.ackDelay);
      this.hasTimer = true;
    }
  }

  private readonly flushDelayed = (): void => {
    this.hasTimer = false;
    this.flushAcks();
  };

  /** One ack covers all that precede the oldest unfinished delivery. Those after it do not wait for it. */
  private readonly flushAcks = (): void => {
    const { acks } = this;
    this.flush = 'none';
    if (acks.length === 0 || this.isHolding) return;
    this.acks = [];
    const { oldestUnsettled } = this;
    let covered = 0;
    for (const tag of acks) if (tag < oldestUnsettled && tag > covered) covered = tag;
    if (covered > 0) this.port.ack(covered, true);
    for (const tag of acks) if (tag > oldestUnsettled) this.port.ack(tag, false);
  };
}
