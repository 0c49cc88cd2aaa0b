import type { Clock } from '../util/clock.js';
import type { FieldTable, MessageProperties, WireMessage } from '../message/message.js';

/** AMQP 0-9-1 in bytes and reply codes. Everything above it runs unchanged on RabbitMQ and in memory. */
export interface Broker {
  readonly clock: Clock;
  /** Where connections go, without credentials, in failover order. */
  readonly addresses: readonly string[];
  /** By address. */
  readonly virtualHosts: readonly string[];
  /** By address: how long a connect may take, where the URL says. */
  readonly connectTimeouts?: readonly (number | undefined)[];
  /** The login, when it is the same at every address. */
  readonly user?: string;
  /** A further cure for a message that no queue takes, which the `UnroutableError` adds to its own. */
  readonly unroutableAdvice?: { event: string; request: string };
  /** Rejects with a `BrokerError` when the broker refuses, and with any other error when it cannot be reached. */
  connect(request: ConnectRequest, events: ConnectionEvents): Promise<BrokerConnection>;
  /**
   * Lets a test broker ask an application what it is still doing. Before it trusts a quiet one, it calls `lookAround`,
   * for work that comes from elsewhere, such as a database. Returns a function that ends the watch.
   */
  watch(probe: () => Activity[], lookAround?: () => void): () => void;
}

/** Something that an application has begun and not finished. */
export interface Activity {
  description: string;
  /** Tells it from another of the same description. */
  subject?: object;
  /**
   * - `running`: ends by itself.
   * - `running-to-deadline`: ends by itself, or when a timer on the broker's clock fires.
   * - `waiting`: ends only when the broker acts or a timer on its clock fires.
   * - `recovering`: ends by itself, provided the broker is up.
   */
  kind: 'running' | 'running-to-deadline' | 'waiting' | 'recovering';
}

export interface Login {
  username?: string;
  password: string;
}

export interface ConnectRequest {
  /** An index into `Broker.addresses`. */
  address: number;
  name: string;
  /** Wins over the URL's. */
  login?: Login;
  /** Gives up the attempt. It has no effect once the connection is open. */
  signal?: AbortSignal;
}

export interface ConnectionEvents {
  /** Called once, after each channel's `closed`. There is no error after `close()` or `destroy()`. */
  closed(error?: Error): void;
  blocked(reason: string): void;
  unblocked(): void;
}

export interface BrokerConnection {
  /** The broker's version, such as `4.3.6`. */
  readonly version: string;
  /** The bytes that a message's properties may take, when the connection bounds them. */
  readonly frameSize?: number;
  /** How long a deleted queue must stay away before it is safe to declare again. */
  readonly repairPause?: number;
  /** For how long after a queue was made a crash can lose it, with the messages that it has confirmed. */
  readonly queueSaveTime?: number;
  openChannel(events?: ChannelEvents): Promise<BrokerChannel>;
  /** Replaces a password or token that would expire, on a broker that has logins. */
  updateSecret?(password: string): Promise<void>;
  /** May overtake what channels have not yet written, so close them first. Never rejects. */
  close(): Promise<void>;
  /** Drops the connection without a goodbye. */
  destroy(): void;
}

/** Listeners must not throw. */
export interface ChannelEvents {
  /** Called once. The error is a `BrokerError` when the broker closed this channel, and absent otherwise. */
  closed?(error?: Error): void;
  /** Publishes count from 1 after `enableConfirms`. With `multiple`, every earlier one is settled too. */
  confirmed?(sequence: number, multiple: boolean, accepted: boolean): void;
  /** A mandatory message reached no queue. Precedes its confirm. */
  returned?(message: WireMessage): void;
  /** The broker ended a consumer. */
  cancelled?(consumerTag: string): void;
  /** There is room again after `publish` returned false. */
  drained?(): void;
}

/**
 * A refusal rejects the call with a `BrokerError` and closes the channel. On a closed channel, asynchronous calls
 * reject, `publish` throws, and settlements and `close` do nothing.
 */
export interface BrokerChannel {
  readonly isOpen: boolean;

  declareExchange(exchange: ExchangeDefinition): Promise<void>;
  checkExchange(name: string): Promise<void>;
  deleteExchange(name: string): Promise<void>;
  /** An empty name asks the broker for one. */
  declareQueue(queue: QueueDefinition): Promise<QueueStatus>;
  checkQueue(name: string): Promise<QueueStatus>;
  /** Resolves to the number of messages deleted, as does `purgeQueue`. */
  deleteQueue(name: string): Promise<number>;
  purgeQueue(name: string): Promise<number>;
  bind(binding: BindingDefinition): Promise<void>;
  unbind(binding: BindingDefinition): Promise<void>;

  enableConfirms(): Promise<void>;
  enableTransactions(): Promise<void>;
  commit(): Promise<void>;
  rollback(): Promise<void>;
  /** Throws, having sent nothing, when the message cannot be encoded. False asks the caller to wait for `drained`. */
  publish(message: WireMessage, mandatory: boolean): boolean;

  /** Applies to each consumer that starts afterwards. */
  setPrefetch(count: number): Promise<void>;
  /** Resolves to the consumer tag; deliveries may come first. `deliver` must not throw. */
  consume(queue: string, options: ConsumeOptions, deliver: Deliver): Promise<string>;
  cancel(consumerTag: string): Promise<void>;
  get(queue: string, options?: { noAck?: boolean }): Promise<Delivery | undefined>;
  ack(tag: number, multiple: boolean): void;
  nack(tag: number, multiple: boolean, requeue: boolean): void;
  reject(tag: number, requeue: boolean): void;

  /** Writes what is buffered first. Never rejects. */
  close(): Promise<void>;
}

export interface ExchangeDefinition {
  /** Its name on the broker. */
  name: string;
  /** How it routes, such as `topic`. */
  type: string;
  /** Survives a broker restart. */
  durable: boolean;
  /** Goes with its last binding. */
  autoDelete: boolean;
  /** Only other exchanges may send to it. */
  internal: boolean;
  /** By their AMQP names. */
  arguments: FieldTable;
}

export interface QueueDefinition {
  /** Its name on the broker. */
  name: string;
  /** Survives a broker restart. */
  durable: boolean;
  /** Belongs to one connection, and goes with it. */
  exclusive: boolean;
  /** Goes with its last consumer. */
  autoDelete: boolean;
  /** By their AMQP names. */
  arguments: FieldTable;
}

export interface BindingDefinition {
  source: string;
  destination: string;
  destinationType: 'queue' | 'exchange';
  routingKey: string;
  arguments: FieldTable;
}

export interface QueueStatus {
  name: string;
  /** Ready messages: those that a consumer holds are not counted. */
  messages: number;
  consumers: number;
}

export interface ConsumeOptions {
  noAck?: boolean;
  exclusive?: boolean;
  consumerTag?: string;
  arguments?: FieldTable;
}

export interface Delivery {
  tag: number;
  redelivered: boolean;
  exchange: string;
  routingKey: string;
  content: Buffer;
  properties: MessageProperties;
}

export type Deliver = (delivery: Delivery, consumerTag: string) => void;

/** The pseudo-queue of direct reply-to. */
export const DIRECT_REPLY_TO = 'amq.rabbitmq.reply-to';
