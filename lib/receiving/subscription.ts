import { BrokerError, hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { BrokerChannel, ConsumeOptions, QueueStatus } from '../broker/port.js';
import type { Connector } from '../connection/connector.js';
import type { ConnectionPair } from '../connection/connection-pair.js';
import { systemClock, type Timer } from '../util/clock.js';
import { messageOf, printable, quote, TopologyError } from '../util/errors.js';
import { ThrottledLog, type Log } from '../util/logger.js';
import { Mutex } from '../util/mutex.js';
import { realNow } from '../util/real-time.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import { backoff, ignore } from '../util/waiting.js';
import { awaitedStream, missingReplica } from '../topology/reconcile/checks.js';
import type { Reconciler } from '../topology/reconcile/reconciler.js';
import { ConsumerChannel } from './consumer-channel.js';
import { ReceivedMessage } from './received-message.js';

export interface SubscriptionServices {
  connector: Connector;
  topology: Reconciler;
  logger: Log;
}

/** The broker cancelled a consumer. AMQP does not say why, so the message lists the possible causes. */
export class ConsumerCancelled extends Error {
  override readonly message = 'the queue was deleted, its node was lost, or an ack timed out';
}

export interface SubscriptionSettings {
  queue: string;
  prefetch: number;
  /** Called each time that a consumer has started. */
  started?(): void;
  /** Must not throw. */
  receive(message: ReceivedMessage<ConsumerChannel>): void;
  /** The broker has taken back every unsettled message. */
  lost?(cause: Error, channel: ConsumerChannel): void;
  /** An attempt to consume has failed with this error. Another follows, unless it is stopped. */
  refused?(error: unknown): void;
  options?(): ConsumeOptions;
  /** The name in its events, if that is not `queue`. */
  name?: string;
  /** Declares the queue again; the whole plan by default. */
  repair?(): Promise<void>;
  /** Whether it reads a stream from an offset. Without this, consuming a stream is refused. */
  readsStream?: boolean;
  /** The library's own consumers raise no events. */
  isInternal?: boolean;
  /** Whether to stop silently if the broker refuses the consumer. */
  isOptional?(): boolean;
}

/** Keeps exactly one consumer on a queue, on a channel of its own, for as long as it is wanted. */
export class Subscription {
  isWanted = false;
  /** Why it is not consuming, when the connection is not the reason. */
  problem?: Error;
  /** Whether the `consume` event has been emitted. A restart that only changes the prefetch does not emit it again. */
  isAnnounced = false;
  /**
   * Whether the current consumer has had a delivery. That is the only sign that it is a queue's single active consumer.
   */
  hasDelivered = false;
  /** The open channel, on which the messages that it has delivered are settled. */
  channel?: ConsumerChannel;
  private consumerTag?: string;
  /** The last channel's close. The connection's must wait for it, or it would overtake that channel's acks. */
  private dropped?: Promise<void>;
  private prefetch: number;
  private consumerPrefetch = 0;
  private needsRepair = false;
  private failures = 0;
  private consumingSince = 0;
  private retry?: Timer;
  /** Steps run one at a time, so that no two consumes overlap. */
  private readonly steps = new Mutex();
  private readonly warnings: ThrottledLog;
  private readonly cleanUps: (() => void)[];

  constructor(
    private readonly services: SubscriptionServices,
    private readonly settings: SubscriptionSettings,
  ) {
    const { connector, logger } = services;
    this.prefetch = settings.prefetch;
    this.warnings = new ThrottledLog(logger);
    this.cleanUps = [
      connector.events.on('connect', () => void this.reconcile()),
      connector.track(() =>
        this.isWanted && !this.isConsuming
          ? [
              {
                description: `starting to consume ${quote(settings.queue)}. ${this.problem?.message ?? ''}`,
                kind: 'recovering',
              },
            ]
          : [],
      ),
    ];
  }

  get isConsuming(): boolean {
    return this.consumerTag !== undefined;
  }

  /** True also in the moment between two consumers. */
  get isConsumingOrAboutTo(): boolean {
    return this.isConsuming || (this.isAnnounced && !this.problem && this.services.connector.pair !== undefined);
  }

  /** Resolves after one attempt, whatever came of it; see `problem`. Further attempts follow by themselves. */
  start(): Promise<void> {
    this.isWanted = true;
    return this.reconcile();
  }

  /** Resolves when no more will be delivered. The channel stays open for settlements. */
  stop(): Promise<void> {
    this.isWanted = false;
    return this.reconcile();
  }

  /** Stops by closing the channel, so that the broker takes back its messages and ends the consumer in one step. */
  leave(): Promise<void> {
    this.isWanted = false;
    const closed = this.closeChannel();
    return this.steps.run(() => closed);
  }

  /**
   * Replaces the consumer and its channel, and goes on holding their messages. It must be the queue's single active
   * consumer, with no other in line. `choosePrefetch` is called between the two. Resolves to false if some of the messages
   * did not come again.
   */
  renew(choosePrefetch: (port: BrokerChannel) => Promise<number>): Promise<boolean> {
    return this.steps.run(async () => {
      const { channel } = this;
      const { pair } = this.services.connector;
      if (!channel || !pair || !this.isWanted || !this.isConsuming) return true;
      // A quorum queue's channel holds back a burst of acks until the queue has stored the first, and drops them when it
      // closes. The queue must store a new consumer too, so that waits long enough. This one only stands in line.
      const saveAcks = (): Promise<string> => channel.port.consume(this.settings.queue, {}, ignore);
      const consume = async (): Promise<void> => {
        this.prefetch = await choosePrefetch(channel.port);
        await this.consumeOn(channel);
      };
      return channel
        .renew({ saveAcks, open: () => this.openPort(pair, () => channel), consume })
        .catch((error: Error) => {
          this.interrupted(channel, pair.isOpen ? error : undefined);
          return true;
        });
    });
  }

  /** The queue's message and consumer counts, or `undefined` if it is not consuming. */
  async status(): Promise<QueueStatus | void> {
    while (this.channel?.renewal) await this.channel.renewal;
    if (this.isConsuming) return this.channel?.port.checkQueue(this.settings.queue).catch(ignore);
  }

  /** AMQP fixes a consumer's prefetch when it starts, so this replaces the consumer. */
  setPrefetch(count: number): void {
    this.prefetch = count;
    void this.reconcile();
  }

  /** Sends the last acks; the broker takes back the rest. */
  async close(): Promise<void> {
    this.isWanted = false;
    this.retry?.cancel();
    for (const cleanUp of this.cleanUps) cleanUp();
    await this.closeChannel();
  }

  /** During a renewal, acks wait for their deliveries to come again. */
  private closeChannel(): Promise<void> | undefined {
    return this.channel?.renewal?.then(() => this.dropChannel()) ?? this.dropChannel();
  }

  private dropChannel(): Promise<void> | undefined {
    const { channel } = this;
    this.channel = this.consumerTag = undefined;
    return (this.dropped = channel?.close() ?? this.dropped);
  }

  private reconcile(): Promise<void> {
    this.retry?.cancel();
    return this.steps.run(() => this.step());
  }

  private async step(): Promise<void> {
    const { channel, consumerTag } = this;
    if (consumerTag !== undefined && (!this.isWanted || this.consumerPrefetch !== this.prefetch)) {
      await channel?.port.cancel(consumerTag).catch(ignore);
      this.consumerTag = undefined;
    }
    const { pair } = this.services.connector;
    if (!pair || !this.isWanted || this.isConsuming) return;
    try {
      await this.consume(pair);
    } catch (error) {
      if (pair.isOpen) this.failed(error);
    }
  }

  private async consume(pair: ConnectionPair): Promise<void> {
    const { queue, isInternal, repair = () => this.services.topology.repair(queue) } = this.settings;
    if (this.needsRepair) await repair();
    const { topology } = this.services;
    const problem =
      (this.settings.readsStream ? undefined : topology.consumeError(queue)) ?? topology.outageError(queue);
    if (problem) throw problem;
    if (!(await this.consumeOn(this.channel ?? (await this.openChannel(pair))))) return;
    this.consumingSince = realNow();
    this.needsRepair = false;
    this.problem = undefined;
    if (!isInternal && !this.isAnnounced) this.services.connector.events.emit('consume', this.settings.name ?? queue);
    this.isAnnounced = true;
    this.settings.started?.();
  }

  /** Resolves to false if the channel has been dropped meanwhile. */
  private async consumeOn(channel: ConsumerChannel): Promise<boolean> {
    const { queue } = this.settings;
    const { port } = channel;
    await channel.setPrefetch((this.consumerPrefetch = this.prefetch));
    this.hasDelivered = false;
    const consumerTag = await port.consume(queue, this.settings.options?.() ?? {}, (delivery, tag) => {
      // A channel that is closing may still deliver, and the broker takes those back.
      if (channel !== this.channel || !channel.uses(port)) return;
      this.hasDelivered = true;
      if (channel.received(delivery)) this.settings.receive(new ReceivedMessage(queue, delivery, channel, tag));
    });
    if (channel === this.channel) this.consumerTag = consumerTag;
    return channel === this.channel;
  }

  private async openPort(pair: ConnectionPair, channel: () => ConsumerChannel): Promise<BrokerChannel> {
    const interrupt = (cause?: Error): void => void (channel().uses(port) && this.interrupted(channel(), cause));
    const port: BrokerChannel = await pair.consuming.openChannel({
      closed: interrupt,
      // RabbitMQ 4.3 keeps a timed-out consumer half alive, so the channel is replaced too.
      cancelled: () => interrupt(new ConsumerCancelled()),
    });
    return port;
  }

  private async openChannel(pair: ConnectionPair): Promise<ConsumerChannel> {
    const port = await this.openPort(pair, () => channel);
    const { clock } = this.services.connector;
    const channel: ConsumerChannel = new ConsumerChannel(port, this.prefetch, clock);
    if (this.isWanted) return (this.channel = channel);
    await port.close();
    throw new Error('No longer wanted');
  }

  /** With no cause, the connection was lost. The connector reports that and reconnects. */
  private interrupted(channel: ConsumerChannel, cause?: Error): void {
    if (channel !== this.channel) return;
    const wasConsuming = this.isConsuming;
    void this.dropChannel();
    this.isAnnounced = false;
    this.settings.lost?.(cause ?? new Error('the connection was lost'), channel);
    // A refused consume is reported by the step that made it.
    if (!cause || (!wasConsuming && cause instanceof BrokerError)) return;

    const { queue, isInternal } = this.settings;
    this.problem = cause;
    this.needsRepair = true;
    this.warnings.report(
      `RabbitMQ ended the consumer of ${quote(queue)}: ${printable(cause.message)}. Its unacked messages are requeued, and the consumer will be restarted.`,
    );
    if (!isInternal) this.services.connector.events.emit('cancel', this.settings.name ?? queue, cause);
    if (realNow() - this.consumingSince >= CONSUMING.stableAfter) this.failures = 0;
    this.tryAgain();
  }

  private failed(error: unknown): void {
    if (this.settings.isOptional?.() && error instanceof BrokerError) this.isWanted = false;
    if (!this.isWanted) return;
    this.problem =
      error instanceof TopologyError
        ? error
        : (awaitedStream(this.services.topology, this.settings.queue, error) ??
          missingReplica(this.settings.queue, error) ??
          new TopologyError(`Cannot consume ${quote(this.settings.queue)}: ${printable(messageOf(error))}.`, {
            cause: error,
          }));
    this.needsRepair ||= hasReplyCode(error, ReplyCode.notFound);
    this.warnings.report(this.problem.message);
    this.tryAgain();
    this.settings.refused?.(error);
  }

  private tryAgain(): void {
    this.retry?.cancel();
    this.retry = systemClock.setTimer(backoff(this.failures++), () => void this.reconcile());
  }
}
