import { omitHeaders } from '../message/headers.js';
import type { WireMessage } from '../message/message.js';
import { partitionHeaders } from '../message/partition-key.js';
import { isOwnHeader, partitionNames } from '../message/stored-format.js';
import type { Publisher, SendTerms } from '../publishing/publisher.js';
import { partitionOf } from '../topology/plan/partitions.js';
import { DEFAULTS } from '../util/defaults.js';
import type { Limits } from '../util/limits.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { queueAddress, originalAddressHeaders, type Republisher } from './republisher.js';
import { Subscription, type SubscriptionServices } from '../receiving/subscription.js';

export interface ForwardingServices extends SubscriptionServices {
  publisher: Publisher;
  republisher: Republisher;
}

export interface ForwarderServices extends ForwardingServices {
  limits: Limits;
}

export interface ForwarderSettings {
  queue: string;
  send(message: ReceivedMessage, terms: SendTerms): Promise<void>;
  /** True ends the forwarder, and leaves the message in its queue. */
  endsAt?(message: ReceivedMessage): boolean;
  /** The queue is not in the plan: if it is missing or goes, the forwarder ends. */
  isOptional?: boolean;
}

/** The message for another queue, where it reads as it would have here. */
export function forwarded(republisher: Republisher, message: ReceivedMessage, queue: string): WireMessage {
  const copy = republisher.copy(message, queueAddress(queue), {
    ...omitHeaders(message.wireHeaders, (name) => !isOwnHeader(name)),
    ...originalAddressHeaders(message, message.attempt),
  });
  copy.properties.expiration = message.delivery.properties.expiration;
  return copy;
}

/**
 * Republishes a queue's messages elsewhere. Messages with the same partition key go one at a time, so that a refused
 * copy cannot reorder them.
 */
export class Forwarder {
  readonly subscription: Subscription;
  /** For each key, whether the copy of its latest message has been confirmed. */
  private readonly latest = new Map<string, Promise<boolean>>();
  private held = 0;
  private heldBytes = 0;
  /** Set while its prefetch is small, after too many bytes. */
  private limitedAt?: number;
  /** Set while it finishes its current messages, before it restarts with this prefetch. */
  private nextPrefetch?: number;
  private isStopped = false;

  constructor(
    private readonly services: ForwarderServices,
    private readonly settings: ForwarderSettings,
  ) {
    const { queue, isOptional } = settings;
    this.subscription = new Subscription(services, {
      queue,
      prefetch: DEFAULTS.prefetch,
      isInternal: true,
      receive: (message) => this.receive(message),
      lost: () => this.latest.clear(),
      ...(isOptional && { isOptional: () => true, repair: () => Promise.resolve() }),
    });
  }

  /** Resolves after one attempt. */
  async start(): Promise<void> {
    if (!this.isStopped && !this.subscription.isWanted) await this.subscription.start();
  }

  /** There is no cancel first: the next consumer would overtake the messages that this one holds. */
  async close(): Promise<void> {
    this.isStopped = true;
    await this.services.republisher.finish(DEFAULTS.closeGrace, this.settings.queue);
    await this.subscription.close();
  }

  private receive(message: ReceivedMessage): void {
    if (this.isStopped || this.nextPrefetch !== undefined) return;
    if (this.settings.endsAt?.(message)) return void this.close();
    this.held++;
    this.heldBytes += message.size;
    const key = message.partitionKey;
    const before = key === undefined ? undefined : this.latest.get(key);
    const arrived = before?.then((isNext) => isNext && this.move(message)) ?? this.move(message);
    if (key !== undefined) this.latest.set(key, arrived);
    void arrived.then((isDone) => {
      if (key !== undefined && isDone && this.latest.get(key) === arrived) this.latest.delete(key);
      this.heldBytes -= message.size;
      if (--this.held === 0 && this.nextPrefetch !== undefined) void this.restart(this.nextPrefetch);
    });
    this.pace(message);
  }

  /**
   * AMQP limits a prefetch by count, not by bytes. Deliveries past the byte budget are ignored, and are requeued when
   * the channel closes.
   */
  private pace({ delivery }: ReceivedMessage): void {
    const { consumerBytes, bodySize } = this.services.limits;
    const now = this.services.connector.clock.now();
    if (this.limitedAt === undefined) {
      if (this.heldBytes <= consumerBytes) return;
      this.limitedAt = now;
      this.nextPrefetch = Math.min(DEFAULTS.prefetch, Math.max(1, Math.floor(consumerBytes / bodySize)));
    } else if (!delivery.redelivered && now - this.limitedAt >= CONSUMING.byteLimitTtl) {
      this.limitedAt = undefined;
      this.nextPrefetch = DEFAULTS.prefetch;
    }
  }

  private async restart(prefetch: number): Promise<void> {
    void this.subscription.leave();
    this.nextPrefetch = undefined;
    this.subscription.setPrefetch(prefetch);
    await this.start();
  }

  private async move(message: ReceivedMessage): Promise<boolean> {
    return !this.isStopped && this.services.republisher.move(message, (terms) => this.settings.send(message, terms));
  }
}

/**
 * Routes messages that are sent to a partitioned queue's own name to the partition of their key. Those with no key go
 * to the first.
 */
export function partitioner(services: ForwarderServices, queue: string, count: number, isOptional = false): Forwarder {
  const { partition } = partitionNames(queue);
  const send: ForwarderSettings['send'] = (message, terms) => {
    const key = message.partitionKey;
    const index = key === undefined ? 0 : partitionOf(partitionHeaders(key), count);
    return services.publisher.send(forwarded(services.republisher, message, partition(index, count)), terms);
  };
  return new Forwarder(services, { queue, send, isOptional });
}
