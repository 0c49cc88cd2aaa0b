import type { BrokerChannel, Delivery } from '../broker/port.js';
import type { Clock } from '../util/clock.js';
import { SequenceMap } from '../util/sequence-map.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import { Condition, ignore } from '../util/waiting.js';
import { Redeliveries } from './redeliveries.js';

/** What `ConsumerChannel.renew` asks of the broker, in this order. */
export interface RenewalSteps {
  /** Resolves when the queue has taken the acks that were sent on the old port. */
  saveAcks(): Promise<unknown>;
  open(): Promise<BrokerChannel>;
  /** Starts a consumer on the new port. */
  consume(): Promise<unknown>;
}

/** The deliveries of one channel. A tag means nothing on another, so each is settled here or not at all. */
export class ConsumerChannel {
  /** Changes whenever `unsettledCount` falls. */
  readonly settled = new Condition();
  /** Set while `renew` is at work. It never rejects. */
  renewal?: Promise<unknown>;
  /** In delivery order, which is tag order. */
  private unsettled = new SequenceMap<Delivery>();
  /** The unsettled deliveries that will not be settled here. The broker requeues them when the channel closes. */
  private readonly abandoned = new Set<number>();
  private awaited?: Redeliveries;
  private isBetweenPorts = false;
  private acks: number[] = [];
  private flush: 'none' | 'delayed' | 'next-turn' = 'none';
  private hasTimer = false;
  private isHolding = false;
  private roundTrip?: Promise<void>;

  constructor(
    public port: BrokerChannel,
    private prefetch: number,
    private readonly clock: Clock,
  ) {}

  get isOpen(): boolean {
    return this.port.isOpen || this.isBetweenPorts;
  }

  get unsettledCount(): number {
    return this.unsettled.size + (this.awaited?.unsettledCount ?? 0);
  }

  /** Whether it holds nothing but abandoned deliveries. */
  get isSettled(): boolean {
    return this.unsettledCount === this.abandoned.size;
  }

  /** False for a port that `renew` has given up. */
  uses(port: BrokerChannel): boolean {
    return port === this.port && !this.isBetweenPorts;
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

  /** Returns false if the delivery repeats one that was held through `renew`. */
  received(delivery: Delivery): boolean {
    const repeated = this.awaited?.match(delivery);
    this.unsettled.add(delivery.tag, repeated?.held ?? delivery);
    if (this.flush === 'delayed') this.scheduleFlush();
    if (!repeated) return true;
    repeated.settle?.(delivery.tag);
    if (this.awaited?.size === 0) this.awaited = undefined;
    this.settled.changed();
    return false;
  }

  ack(tag: number): void {
    if (!this.remove(tag)) return this.settleOnArrival(tag, (next) => this.ack(next));
    if (this.acks.push(tag) >= CONSUMING.ackBatchSize) this.flushAcks();
    else if (this.flush !== 'next-turn') this.scheduleFlush();
    this.settled.changed();
  }

  /**
   * Requeues with a nack, which RabbitMQ 4.3 does not count against the delivery limit. Returns how many it requeued.
   *
   * It sends one `multiple` nack if that covers no other delivery. A quorum queue delays a burst of single nacks, and a
   * new consumer could overtake them.
   */
  requeue(tags: readonly number[]): number {
    this.flushAcks();
    if (this.awaited) for (const tag of tags) this.settleOnArrival(tag, (next) => this.requeue([next]));
    const held = tags.filter((tag) => this.remove(tag)).sort((a, b) => a - b);
    const highest = held.at(-1);
    if (highest !== undefined && highest < this.unsettled.first) this.port.nack(highest, true, true);
    else for (const tag of held) this.port.nack(tag, false, true);
    this.settled.changed();
    return held.length;
  }

  /** Leaves it to the queue's own dead-letter exchange. */
  reject(tag: number): void {
    if (!this.remove(tag)) return this.settleOnArrival(tag, (next) => this.reject(next));
    this.port.reject(tag, false);
    this.settled.changed();
  }

  /** Leaves it unacked until the channel closes, which is the only way to requeue in order. */
  abandon(tag: number): void {
    if (this.unsettled.get(tag)) this.abandoned.add(tag);
    else this.settleOnArrival(tag, (next) => this.abandon(next));
  }

  /**
   * Gives every delivery back to the broker and receives it again, while its handler runs on or its job keeps waiting.
   * That restarts the broker's ack timeout, and lets a new consumer have another prefetch. Resolves to false if a delivery
   * did not come again, as when it has expired. Such a channel cannot be renewed again.
   */
  renew(steps: RenewalSteps): Promise<boolean> {
    // The missing delivery still has its temporary tag, which another would now be given.
    if (this.awaited) return Promise.resolve(false);
    const done = this.replacePort(steps)
      .then(() => steps.consume())
      .then(() => this.untilRedelivered())
      .finally(() => (this.renewal = undefined));
    this.renewal = done.catch(ignore);
    return done;
  }

  /** Resolves once the broker has read every settlement so far: a channel's methods are handled in order. */
  confirmSettlements(): Promise<void> {
    const ask = (): Promise<void> => {
      if (this.renewal) return this.renewal.then(ask);
      this.roundTrip = undefined;
      this.isHolding = false;
      this.flushAcks();
      return this.port.setPrefetch(this.prefetch);
    };
    return (this.roundTrip ??= new Promise<void>((resolve) => this.clock.defer(resolve)).then(ask));
  }

  close(): Promise<void> {
    this.forgetDeliveries();
    this.awaited = undefined;
    this.isBetweenPorts = false;
    this.settled.changed();
    return this.port.close();
  }

  private forgetDeliveries(): void {
    this.isHolding = false;
    this.flushAcks();
    this.unsettled = new SequenceMap();
    this.abandoned.clear();
  }

  /** An ack that is sent just before a close can be lost, so from the start each waits for its delivery to come again. */
  private async replacePort(steps: RenewalSteps): Promise<void> {
    const held = this.unsettled.values().filter(({ tag }) => !this.abandoned.has(tag));
    this.forgetDeliveries();
    this.awaited = held.length > 0 ? new Redeliveries(held) : undefined;
    this.isBetweenPorts = true;
    // This also waits behind the round trips that are under way, which closing would fail.
    await steps.saveAcks();
    await this.port.close();
    this.port = await steps.open();
    this.isBetweenPorts = false;
  }

  private async untilRedelivered(): Promise<boolean> {
    for (let left; (left = this.awaited?.size);) {
      await this.settled.until(() => !this.awaited, CONSUMING.redeliveryPause, this.clock);
      if (this.awaited?.size === left) return false;
    }
    return true;
  }

  /** Returns whether it was unsettled. */
  private remove(tag: number): boolean {
    return this.unsettled.take(tag) !== undefined;
  }

  private settleOnArrival(tag: number, settle: (tag: number) => void): void {
    this.awaited?.settleOnArrival(tag, settle);
    this.settled.changed();
  }

  private scheduleFlush(): void {
    if ((this.acks.length + this.unsettledCount) * 2 >= this.prefetch) {
      this.flush = 'next-turn';
      this.clock.defer(this.flushAcks);
    } else if (this.flush === 'none') {
      this.flush = 'delayed';
      // One timer is enough. If earlier acks have set it, it fires sooner than needed.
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
    const oldestUnsettled = this.unsettled.first;
    let covered = 0;
    for (const tag of acks) if (tag < oldestUnsettled && tag > covered) covered = tag;
    if (covered > 0) this.port.ack(covered, true);
    for (const tag of acks) if (tag > oldestUnsettled) this.port.ack(tag, false);
  };
}
