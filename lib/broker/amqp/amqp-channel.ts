import type { Channel, ConsumeMessage, Message } from 'amqplib';
import type {
  BindingDefinition,
  BrokerChannel,
  ChannelEvents,
  ConsumeOptions,
  Deliver,
  Delivery,
  ExchangeDefinition,
  QueueDefinition,
  QueueStatus,
} from '../port.js';
import type { WireMessage } from '../../message/message.js';
import { messageSender, methodSender, translateError, withTag, type MethodName } from './internals.js';
import type { WriteBatcher } from './write-batcher.js';

/**
 * A class, because V8 allocates an object literal in the old generation once it has seen a burst of them survive. Each
 * delivery would then keep its body alive until a full collection, which costs a tenth of the speed of consuming.
 */
class AmqpDelivery implements Delivery {
  tag: number;
  readonly redelivered: boolean;
  readonly exchange: string;
  readonly routingKey: string;
  readonly content: Buffer;
  readonly properties: Delivery['properties'];

  constructor({ fields, properties, content }: Message) {
    this.tag = fields.deliveryTag;
    this.redelivered = fields.redelivered;
    this.exchange = fields.exchange;
    this.routingKey = fields.routingKey;
    this.content = content;
    // amqplib's own object is such a literal. It must not outlive this call.
    this.properties = { ...properties };
  }
}

/** amqplib always sends a table, so code that is written for it reads `headers` unchecked. */
const NO_HEADERS = {};

export class AmqpChannel implements BrokerChannel {
  isOpen = true;
  private readonly ended: Promise<void>;
  private readonly sendMethod: (name: MethodName) => Promise<unknown>;
  private readonly sendMessage: ReturnType<typeof messageSender>;

  constructor(
    private readonly channel: Channel,
    events: ChannelEvents,
    private readonly batcher: WriteBatcher,
  ) {
    this.sendMethod = methodSender(channel);
    this.sendMessage = messageSender(channel);
    let failure: Error | undefined;
    channel.on('error', (error: Error) => (failure = translateError(error)));
    channel.on('ack', (ack) => events.confirmed?.(ack.deliveryTag, ack.multiple, true));
    channel.on('nack', (nack) => events.confirmed?.(nack.deliveryTag, nack.multiple, false));
    channel.on('return', (message: Message) => events.returned?.(new AmqpDelivery(message)));
    channel.on('cancel', ({ consumerTag }) => events.cancelled?.(consumerTag));
    // It comes from within a read of the pending frames, which a publish may have caused. Jest can fake `nextTick`.
    channel.on('drain', () => void Promise.resolve().then(() => events.drained?.()));
    this.ended = new Promise((resolve) => {
      channel.once('close', () => {
        this.isOpen = false;
        events.closed?.(failure);
        resolve();
      });
    });
  }

  async declareExchange({ name, type, ...options }: ExchangeDefinition): Promise<void> {
    await this.call(() => this.channel.assertExchange(name, type, options));
  }

  async checkExchange(name: string): Promise<void> {
    await this.call(() => this.channel.checkExchange(name));
  }

  async deleteExchange(name: string): Promise<void> {
    await this.call(() => this.channel.deleteExchange(name));
  }

  declareQueue({ name, ...options }: QueueDefinition): Promise<QueueStatus> {
    return this.queueStatus(() => this.channel.assertQueue(name, options));
  }

  checkQueue(name: string): Promise<QueueStatus> {
    return this.queueStatus(() => this.channel.checkQueue(name));
  }

  async deleteQueue(name: string): Promise<number> {
    return (await this.call(() => this.channel.deleteQueue(name))).messageCount;
  }

  async purgeQueue(name: string): Promise<number> {
    return (await this.call(() => this.channel.purgeQueue(name))).messageCount;
  }

  bind(binding: BindingDefinition): Promise<void> {
    return this.changeBinding(binding.destinationType === 'queue' ? 'bindQueue' : 'bindExchange', binding);
  }

  unbind(binding: BindingDefinition): Promise<void> {
    return this.changeBinding(binding.destinationType === 'queue' ? 'unbindQueue' : 'unbindExchange', binding);
  }

  enableConfirms(): Promise<void> {
    return this.send('confirm.select');
  }

  enableTransactions(): Promise<void> {
    return this.send('tx.select');
  }

  commit(): Promise<void> {
    return this.send('tx.commit');
  }

  rollback(): Promise<void> {
    return this.send('tx.rollback');
  }

  publish({ exchange, routingKey, content, properties }: WireMessage, mandatory: boolean): boolean {
    // Spelt out so that amqplib always meets one object shape.
    const frames = {
      exchange,
      routingKey,
      mandatory,
      contentType: properties.contentType,
      contentEncoding: properties.contentEncoding,
      headers: properties.headers ?? NO_HEADERS,
      deliveryMode: properties.deliveryMode,
      priority: properties.priority,
      correlationId: properties.correlationId,
      replyTo: properties.replyTo,
      expiration: properties.expiration,
      messageId: properties.messageId,
      timestamp: properties.timestamp,
      type: properties.type,
      userId: properties.userId,
      appId: properties.appId,
    };
    const hasRoom = this.sendMessage(frames, content);
    this.batcher.written(content.length);
    return hasRoom;
  }

  async setPrefetch(count: number): Promise<void> {
    await this.call(() => this.channel.prefetch(count, false));
  }

  async consume(queue: string, options: ConsumeOptions, deliver: Deliver): Promise<string> {
    const onMessage = (message: ConsumeMessage | null): void => {
      if (message) deliver(new AmqpDelivery(message), message.fields.consumerTag);
    };
    return (await this.call(() => this.channel.consume(queue, onMessage, options))).consumerTag;
  }

  async cancel(consumerTag: string): Promise<void> {
    await this.call(() => this.channel.cancel(consumerTag));
  }

  async get(queue: string, options?: { noAck?: boolean }): Promise<Delivery | undefined> {
    const message = await this.call(() => this.channel.get(queue, options));
    return message ? new AmqpDelivery(message) : undefined;
  }

  ack(tag: number, multiple: boolean): void {
    this.settle(() => this.channel.ack(withTag(tag), multiple));
  }

  nack(tag: number, multiple: boolean, requeue: boolean): void {
    this.settle(() => this.channel.nack(withTag(tag), multiple, requeue));
  }

  reject(tag: number, requeue: boolean): void {
    this.settle(() => this.channel.reject(withTag(tag), requeue));
  }

  close(): Promise<void> {
    if (this.isOpen) {
      this.isOpen = false;
      this.channel.close().catch(() => undefined);
    }
    return this.ended;
  }

  private settle(send: () => void): void {
    try {
      if (this.isOpen) send();
      this.batcher.written();
    } catch {
      // The channel or its connection is closing, so the broker takes the delivery back.
    }
  }

  private async call<T>(method: () => Promise<T>): Promise<T> {
    try {
      return await method();
    } catch (error) {
      throw translateError(error as Error);
    }
  }

  private async send(name: MethodName): Promise<void> {
    await this.call(() => this.sendMethod(name));
  }

  private async queueStatus(method: () => ReturnType<Channel['checkQueue']>): Promise<QueueStatus> {
    const { queue, messageCount, consumerCount } = await this.call(method);
    return { name: queue, messages: messageCount, consumers: consumerCount };
  }

  private async changeBinding(
    method: 'bindQueue' | 'bindExchange' | 'unbindQueue' | 'unbindExchange',
    { destination, source, routingKey, arguments: args }: BindingDefinition,
  ): Promise<void> {
    await this.call(() => this.channel[method](destination, source, routingKey, args));
  }
}
