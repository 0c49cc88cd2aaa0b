import type { ConsumeOptions, Delivery } from '../../broker/port.js';
import type { Connector } from '../../connection/connector.js';
import { STREAM_OFFSET } from '../../message/stored-format.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import type { Subscription } from '../../receiving/subscription.js';
import { notAStream } from '../../topology/reconcile/checks.js';
import type { Timer } from '../../util/clock.js';
import { Fifo } from '../../util/fifo.js';
import { STREAMS } from '../../util/tuning/streams.js';
import { ignore } from '../../util/waiting.js';
import { anchorAt, offsetOf, type Anchor, type Position } from './position.js';
import { endsBefore, probe } from './probe.js';

/**
 * A stream's deliveries in order, each once, whatever happens to its channel. An ack only asks a stream for more, so it
 * is sent when a delivery is taken, and no handler is subject to the broker's ack timeout.
 */
export class Feed {
  /** The offset of the latest delivery. */
  lastOffset = -1;
  /** Nothing more comes, because the stream is no longer the one that was being read. */
  isRecreated = false;
  problem?: Error;
  private waiting = new Fifo<ReceivedMessage>();
  private waitingBytes = 0;
  private from?: Position;
  private last?: Delivery;
  /** What the running consumer has yet to deliver first. */
  private awaited?: Anchor;
  /** An anchor that the stream did not deliver, while the reason is being found. */
  private missed?: Anchor;
  /** The stream is known to begin after this offset. */
  private deletedUntil = -1;
  private prefetch: number = STREAMS.firstPrefetch;
  private averageSize = 0;
  private arrivals = 0;
  /** It has given up its consumer until its deliveries have been taken. */
  private isResting = false;
  private restTimer?: Timer;
  private silenceTimer?: Timer;

  constructor(
    private readonly connector: Connector,
    private readonly subscription: Subscription,
    private readonly stream: string,
    /** The bytes that may be on their way. As many again may wait here. */
    private readonly budget: number,
    private readonly changed: () => void,
  ) {}

  get first(): ReceivedMessage | undefined {
    return this.waiting.first;
  }

  get isConsuming(): boolean {
    if (this.problem) return false;
    return this.subscription.isWanted ? this.subscription.isConsumingOrAboutTo : this.connector.pair !== undefined;
  }

  /** Resolves after one attempt. */
  start(from: Position): Promise<void> {
    this.from = from;
    return this.consume();
  }

  stop(): Promise<void> {
    this.waiting = new Fifo();
    this.waitingBytes = 0;
    this.lastOffset = this.deletedUntil = -1;
    this.from = this.last = this.problem = undefined;
    this.isRecreated = this.isResting = false;
    return this.leave();
  }

  /** Removes `first`. */
  shift(): void {
    const message = this.waiting.shift();
    if (!message) return;
    this.waitingBytes -= message.size;
    message.ack();
    if (this.isResting && this.waiting.length === 0) void this.consume();
  }

  /** Call it for each new consumer. It begins at a message that is known, to see that the stream is still the same. */
  optionsForConsumer(): ConsumeOptions {
    const { last, from } = this;
    this.awaited = last ? anchorAt(this.lastOffset, last) : from?.anchor;
    this.arrivals = 0;
    this.watchSilence();
    return { arguments: { [STREAM_OFFSET]: this.awaited?.offset ?? from?.open[0]?.[0] ?? from?.next } };
  }

  receive(message: ReceivedMessage): void {
    const { delivery, size } = message;
    const offset = offsetOf(delivery);
    if (offset === undefined) {
      this.problem = notAStream(this.stream);
      return void this.leave();
    }
    const { awaited } = this;
    if (awaited && offset > awaited.offset && awaited.offset > this.deletedUntil) return void this.explain(awaited);
    if (awaited && !this.isSameStream(awaited, offset, delivery)) return this.recreated();
    if (offset <= this.lastOffset) return message.ack();
    this.averageSize += (size - this.averageSize) / Math.min(++this.arrivals, STREAMS.firstPrefetch);
    this.lastOffset = offset;
    this.last = delivery;
    this.waiting.push(message);
    this.waitingBytes += size;
    this.changed();
    if (this.waiting.length > 0) this.restTimer ??= this.restLater();
    if (this.waitingBytes > 2 * this.budget) this.rest();
    else if (this.arrivals % STREAMS.firstPrefetch === 0) this.resize();
  }

  /** AMQP bounds a prefetch by count alone, so it starts small and follows the size of the bodies. */
  private get fittingPrefetch(): number {
    return Math.max(1, Math.min(STREAMS.maxPrefetch, Math.floor(this.budget / (this.averageSize + 1))));
  }

  private resize(): void {
    const { prefetch, fittingPrefetch: fitting } = this;
    if (!this.subscription.isWanted || (fitting < prefetch * 4 && fitting * 4 > prefetch)) return;
    this.rest();
  }

  private consume(): Promise<void> {
    this.isResting = false;
    this.missed = undefined;
    this.subscription.setPrefetch(this.prefetch);
    return this.subscription.start();
  }

  private leave(): Promise<void> {
    this.restTimer?.cancel();
    this.silenceTimer?.cancel();
    this.restTimer = this.silenceTimer = this.awaited = this.missed = undefined;
    return this.subscription.leave();
  }

  /** Whatever is on its way is dropped, and read again by the next consumer. */
  private rest(): void {
    void this.leave();
    this.prefetch = this.fittingPrefetch;
    this.isResting = true;
    if (this.waiting.length === 0) void this.consume();
  }

  /** RabbitMQ would end a consumer that leaves a delivery unacked for long. */
  private restLater(): Timer {
    const { lastOffset } = this;
    return this.connector.clock.setTimer(STREAMS.maxAckDelay, () => {
      const { first } = this;
      this.restTimer = undefined;
      if (first && (offsetOf(first.delivery) ?? 0) <= lastOffset) this.rest();
      else if (first) this.restTimer = this.restLater();
    });
  }

  /** Retention deletes from the start. A stream that still begins before the anchor has a hole there, so it is another one. */
  private async explain(anchor: Anchor): Promise<void> {
    const { connector, stream } = this;
    void this.leave();
    // A copy, because a later turn may miss the same anchor.
    const missed = (this.missed = { ...anchor });
    const head = await probe(connector, stream, 'first').catch(ignore);
    if (this.missed !== missed) return;
    if (head?.message && head.message.offset < anchor.offset) return this.recreated();
    if (head?.message) {
      this.deletedUntil = anchor.offset;
      return this.consume();
    }
    this.silenceTimer = connector.clock.setTimer(STREAMS.probeInterval, () => void this.consume());
  }

  /** A later offset means that retention has deleted the anchor, which the reader deals with. */
  private isSameStream(anchor: Anchor, offset: number, delivery: Delivery): boolean {
    this.awaited = undefined;
    this.silenceTimer?.cancel();
    return offset !== anchor.offset || anchorAt(offset, delivery).fingerprint === anchor.fingerprint;
  }

  /** An offset past the end of a stream waits in silence. It takes two looks, since the leader's count lags. */
  private watchSilence(wasShort = false): void {
    const { awaited, connector, stream } = this;
    this.silenceTimer?.cancel();
    if (!awaited) return;
    const look = async (): Promise<void> => {
      const isShort =
        this.subscription.isConsuming && (await endsBefore(connector, stream, awaited.offset).catch(() => false));
      if (this.awaited !== awaited) return;
      if (isShort && wasShort) this.recreated();
      else this.watchSilence(isShort);
    };
    this.silenceTimer = connector.clock.setTimer(STREAMS.probeInterval, () => void look());
  }

  private recreated(): void {
    this.isRecreated = true;
    void this.leave();
    this.changed();
  }
}
