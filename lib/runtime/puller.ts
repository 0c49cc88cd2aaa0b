import type { Delivery } from '../broker/port.js';
import type { ConnectionPair } from '../connection/connection-pair.js';
import { ConsumerChannel } from '../receiving/consumer-channel.js';
import { MessageView } from '../consuming/context.js';
import { ReceivedMessage } from '../receiving/received-message.js';
import type { Codecs } from '../message/codecs.js';
import { describeError, describeMessage } from '../message/describe.js';
import { ConnectionError, quote, TopologyError } from '../util/errors.js';
import { isDeadLetterQueue, logicalQueueOf } from '../message/stored-format.js';
import { DEFAULTS } from '../util/defaults.js';
import { Mutex } from '../util/mutex.js';
import { Condition, ignore } from '../util/waiting.js';
import { hideFields } from '../util/hidden-fields.js';
import type { RelayServices } from '../delay/relay.js';
import { partitionsOf } from '../topology/plan/partitions.js';
import { generatedQueue } from '../topology/plan/topology.js';
import type { Parking } from '../forwarding/parking.js';

/**
 * A message from `RabbitClient.pull`. It is yours until you settle it or the connection ends. The first settlement wins.
 * Each resolves once the broker has it, and rejects with a `ConnectionError` if the message went back first.
 */
export class PulledMessage<T = unknown> extends MessageView {
  private readonly message: ReceivedMessage;
  private readonly park: (reason: unknown) => Promise<void>;
  private settlement?: Promise<void>;

  /** @internal */
  constructor(
    message: ReceivedMessage,
    /** The decoded body. */
    readonly payload: T,
    park: (reason: unknown) => Promise<void>,
  ) {
    super(message);
    this.message = message;
    this.park = park;
    hideFields(this, 'payload');
  }

  /** The message is handled. */
  ack(): Promise<void> {
    return this.settle(() => this.message.ack());
  }

  /** Dead-letters the message, recording the reason. */
  reject(reason: unknown = 'The caller gave no reason.'): Promise<void> {
    return this.settle(() => this.park(reason));
  }

  /** Puts the message back in its queue. */
  requeue(): Promise<void> {
    return this.settle(() => this.message.requeue());
  }

  private settle(settle: () => void | Promise<void>): Promise<void> {
    this.settlement ??= (async () => {
      await settle();
      await this.message.channel.confirmSettlements().catch((cause: unknown) => {
        throw new ConnectionError(`The channel closed first, so the message may be back in ${quote(this.queue)}.`, {
          cause,
        });
      });
    })();
    // Not awaiting a settlement is fine, and must not end the process.
    this.settlement.catch(ignore);
    return this.settlement;
  }
}

/** RabbitMQ refuses `get` on a quorum queue with a single active consumer, so this is that consumer for a moment. */
async function consumeOne({ port }: ConsumerChannel, queue: string): Promise<Delivery | undefined> {
  const isEmpty = async (): Promise<boolean> => (await port.checkQueue(queue)).messages === 0;
  if (await isEmpty()) return undefined;
  let delivery: Delivery | undefined;
  const arrival = new Condition();
  await port.setPrefetch(1);
  const tag = await port.consume(queue, {}, (first) => {
    delivery = first;
    arrival.changed();
  });
  await arrival.until(() => delivery !== undefined, DEFAULTS.pullWait);
  await port.cancel(tag);
  if (delivery || (await isEmpty())) return delivery;
  throw new TopologyError(
    `Cannot pull from ${quote(logicalQueueOf(queue))}: its messages wait for a consumer that has their partition.`,
  );
}

/** Takes messages one at a time. Each queue has its own channel, since a missing one closes it. */
export class Puller {
  private readonly channels = new Map<string, Promise<ConsumerChannel>>();
  /** Two pulls from partitions at once would take each other for a consumer. */
  private readonly mutex = new Mutex();

  constructor(
    private readonly services: RelayServices & { codecs: Codecs },
    private readonly parkingFor: (queue: string) => Parking,
  ) {}

  pull<T>(queue: string, raw: boolean): Promise<PulledMessage<T> | undefined> {
    const { connector, topology } = this.services;
    return connector.withConnection(`pull from ${quote(queue)}`, async (pair) => {
      await topology.refuseStream(queue, 'pull');
      const partitions = partitionsOf(queue, (await topology.findPartitions(queue)) ?? 0);
      const channel = await this.channelFor(queue, pair);
      if (partitions.length === 0) return this.take<T>(channel, queue, queue, raw, () => channel.port.get(queue));
      // Each pull starts at another partition, so that a busy one starves none.
      const first = Math.floor(Math.random() * partitions.length);
      for (const source of [...partitions.slice(first), ...partitions.slice(0, first), queue]) {
        const pulled = await this.take<T>(channel, source, queue, raw, () =>
          this.mutex.run(() => consumeOne(channel, source)),
        );
        if (pulled) return pulled;
      }
      return undefined;
    });
  }

  private async take<T>(
    channel: ConsumerChannel,
    source: string,
    queue: string,
    raw: boolean,
    next: () => Promise<Delivery | undefined>,
  ): Promise<PulledMessage<T> | undefined> {
    const { codecs } = this.services;
    for (let delivery; (delivery = await next());) {
      channel.received(delivery);
      const message = Object.assign(new ReceivedMessage(source, delivery, channel), { queue });
      try {
        const payload =
          isDeadLetterQueue(queue) && !raw ? codecs.decodeOrBytes(delivery) : codecs.decode(delivery, raw);
        return new PulledMessage(message, payload as T, (reason) => this.park(message, reason));
      } catch (error) {
        await this.park(message, error, true);
      }
    }
    return undefined;
  }

  async close(): Promise<void> {
    await Promise.allSettled(Array.from(this.channels.values(), async (channel) => (await channel).close()));
  }

  private async park(message: ReceivedMessage, reason: unknown, isUnreadable = false): Promise<void> {
    const { topology, logger } = this.services;
    const parking = this.parkingFor(message.queue);
    const { exchange, routingKey = '' } = parking.target;
    if (!message.claim('dead-lettered')) return;
    try {
      if (exchange === '' && !topology.queue(routingKey))
        await topology.ensure({ queues: [generatedQueue(routingKey)] });
    } catch (error) {
      if (!message.channel.isOpen) return;
      message.channel.requeue([message.delivery.tag]);
      throw error;
    }
    logger[isUnreadable ? 'error' : 'warn'](
      `pull ${isUnreadable ? 'cannot take' : 'rejected'} ${describeMessage(message)}: ${describeError(reason)} — dead-lettered to ${parking.describe(message)}.`,
    );
    await parking.park(message, reason);
  }

  private channelFor(queue: string, pair: ConnectionPair): Promise<ConsumerChannel> {
    let channel = this.channels.get(queue);
    if (!channel) {
      const forget = (): void => void this.channels.delete(queue);
      channel = pair.consuming
        .openChannel({ closed: forget })
        .then((port) => new ConsumerChannel(port, 1, this.services.connector.clock));
      channel.catch(forget);
      this.channels.set(queue, channel);
    }
    return channel;
  }
}
