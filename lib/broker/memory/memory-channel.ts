import { BrokerError } from '../broker-error.js';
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
import { encodeArguments, encodeMessage, encodeName } from './encoding.js';
import { Fifo } from '../../util/fifo.js';
import type { Outcome } from './queue.js';
import { closesConnection } from './refusals.js';
import { ServerChannel } from './server-channel.js';
import type { Encoded } from './topology-methods.js';
import type { VirtualHost } from './virtual-host.js';
import type { Frame, Wire } from './wire.js';

/** As many unwritten messages as amqplib takes before it asks the caller to wait. */
const HIGH_WATER_MARK = 2047;
const LARGEST_PREFETCH = 65_535;

/** What the channels of all connections share. */
export interface SharedBroker {
  readonly host: VirtualHost;
  readonly wire: Wire;
  readonly published: ((message: WireMessage) => void) | undefined;
}

/** What a channel needs of its connection. */
interface ChannelConnection {
  readonly broker: SharedBroker;
  readonly channels: Set<MemoryChannel>;
  readonly isOpen: boolean;
  toBroker(frame: Frame, isPublish: boolean): void;
  toClient(frame: Frame): void;
  closeAtBroker(error: Error): void;
}

interface Call {
  readonly request: Frame;
  reject(error: Error): void;
}

function encodeBinding(binding: BindingDefinition): Encoded<BindingDefinition> {
  return {
    source: encodeName('exchange', binding.source),
    destination: encodeName(binding.destinationType, binding.destination),
    destinationType: binding.destinationType,
    routingKey: encodeName('routingKey', binding.routingKey),
    arguments: encodeArguments(binding.arguments),
  };
}

/** The client's end of a channel: it does what amqplib does, and reaches the broker's end only over the wire. */
export class MemoryChannel implements BrokerChannel {
  isOpen = true;
  readonly server: ServerChannel;
  /** Only the first call has been sent to the broker. Publishes and settlements do not wait behind the others. */
  private readonly calls = new Fifo<Call>();
  private readonly ended: Promise<void>;
  private markEnded: (() => void) | undefined;
  /** The broker may still know them, but the client no longer does. */
  private readonly cancelledTags = new Set<string>();
  private wasOpened = false;
  private unwritten = 0;
  private owesDrain = false;

  constructor(
    private readonly connection: ChannelConnection,
    private readonly events: ChannelEvents,
  ) {
    const { host, wire, published } = connection.broker;
    this.ended = new Promise((resolve) => (this.markEnded = resolve));
    this.server = new ServerChannel(host, {
      connection,
      number: connection.channels.size + 1,
      events,
      published,
      send: (frame) => this.receive(frame),
      close: (error) => this.closeAtBroker(error),
      cancelled: (tag) => this.cancelled(tag),
      whenRead: (task) => wire.toBroker(task),
    });
  }

  open(): Promise<void> {
    return this.request((reply) => {
      this.receive(() => (this.wasOpened = true));
      reply();
    });
  }

  async declareExchange({ name, type, durable, autoDelete, internal, ...rest }: ExchangeDefinition): Promise<void> {
    const names = { name: encodeName('exchange', name), type: encodeName('type', type) };
    const definition = { ...names, durable, autoDelete, internal, arguments: encodeArguments(rest.arguments) };
    return this.call(() => this.server.topology.declareExchange(definition));
  }

  checkExchange(name: string): Promise<void> {
    return this.callWithName('exchange', name, (sent) => this.server.topology.checkExchange(sent));
  }

  deleteExchange(name: string): Promise<void> {
    return this.callWithName('exchange', name, (sent) => this.server.topology.deleteExchange(sent));
  }

  async declareQueue(queue: QueueDefinition): Promise<QueueStatus> {
    const definition = { ...queue, name: encodeName('queue', queue.name), arguments: encodeArguments(queue.arguments) };
    return this.call(() => this.server.topology.declareQueue(definition));
  }

  checkQueue(name: string): Promise<QueueStatus> {
    return this.callWithName('queue', name, (sent) => this.server.topology.checkQueue(sent));
  }

  deleteQueue(name: string): Promise<number> {
    return this.callWithName('queue', name, (sent) => this.server.topology.deleteQueue(sent));
  }

  purgeQueue(name: string): Promise<number> {
    return this.callWithName('queue', name, (sent) => this.server.topology.queue(sent).purge());
  }

  async bind(binding: BindingDefinition): Promise<void> {
    const sent = encodeBinding(binding);
    return this.call(() => this.server.topology.bind(sent));
  }

  async unbind(binding: BindingDefinition): Promise<void> {
    const sent = encodeBinding(binding);
    return this.call(() => this.server.topology.unbind(sent));
  }

  enableConfirms(): Promise<void> {
    return this.call(() => this.server.enableConfirms());
  }

  enableTransactions(): Promise<void> {
    return this.call(() => this.server.enableTransactions());
  }

  commit(): Promise<void> {
    return this.call(() => this.server.commit());
  }

  rollback(): Promise<void> {
    return this.call(() => this.server.rollback());
  }

  publish(message: WireMessage, mandatory: boolean): boolean {
    this.assertOpen();
    const sent = encodeMessage(message);
    this.send(() => {
      if (--this.unwritten === 0 && this.owesDrain) {
        this.owesDrain = false;
        this.receive(() => this.events.drained?.());
      }
      this.server.publish(sent, mandatory);
    }, true);
    if (++this.unwritten >= HIGH_WATER_MARK) this.owesDrain = true;
    return this.unwritten < HIGH_WATER_MARK;
  }

  async setPrefetch(count: number): Promise<void> {
    if (count < 0 || count > LARGEST_PREFETCH) throw new RangeError(`A prefetch count of ${count} is out of range`);
    return this.call(() => void (this.server.prefetch = Math.trunc(count) || 0));
  }

  async consume(queue: string, options: ConsumeOptions, deliver: Deliver): Promise<string> {
    const name = encodeName('queue', queue);
    const consumerTag = encodeName('consumerTag', options.consumerTag ?? '');
    const sent = { ...options, consumerTag, arguments: encodeArguments(options.arguments) };
    let tag: string;
    const pass: Deliver = (delivery, deliveredTo) => {
      if (this.cancelledTags.has(tag)) this.abort(new Error(`Unknown consumer: ${tag}`));
      else deliver(delivery, deliveredTo);
    };
    return this.request((reply) =>
      this.server.consume(name, sent, pass, (started) => {
        this.receive(() => this.cancelledTags.delete((tag = started)));
        reply(started);
      }),
    );
  }

  cancel(consumerTag: string): Promise<void> {
    return this.callWithName('consumerTag', consumerTag, (sent) => this.server.cancel(sent));
  }

  get(queue: string, { noAck = false } = {}): Promise<Delivery | undefined> {
    return this.callWithName('queue', queue, (sent) => this.server.get(sent, noAck));
  }

  ack(tag: number, multiple: boolean): void {
    this.settle(tag, multiple, { action: 'ack', failed: false });
  }

  nack(tag: number, multiple: boolean, requeue: boolean): void {
    this.settle(tag, multiple, { action: requeue ? 'requeue' : 'discard', failed: false });
  }

  reject(tag: number, requeue: boolean): void {
    this.settle(tag, false, { action: requeue ? 'requeue' : 'discard', failed: true });
  }

  close(): Promise<void> {
    if (this.isOpen) {
      this.isOpen = false;
      this.send(() => this.closeAtBroker(undefined));
    }
    return this.ended;
  }

  /** The client learns that the channel is closed. */
  end(error?: Error): void {
    const { markEnded } = this;
    if (!markEnded) return;
    this.markEnded = undefined;
    // A client that is closing the channel itself no longer listens for the reason.
    const reason = this.isOpen ? error : undefined;
    this.isOpen = false;
    if (reason) this.calls.shift()?.reject(reason);
    for (let call = this.calls.shift(); call; call = this.calls.shift())
      call.reject(new Error('Channel ended, no reply will be forthcoming'));
    this.connection.channels.delete(this);
    if (this.wasOpened) this.events.closed?.(reason);
    markEnded();
  }

  private cancelled(tag: string): void {
    if (this.cancelledTags.has(tag)) return this.abort(new Error(`Unknown consumer: ${tag}`));
    this.cancelledTags.add(tag);
    this.events.cancelled?.(tag);
  }

  /** amqplib closes a channel when it receives a frame that it does not expect. */
  private abort(error: Error): void {
    this.end(error);
    this.send(() => this.server.close());
  }

  private closeAtBroker(error: Error | undefined): void {
    this.server.close();
    this.connection.toClient(() => this.end(error));
  }

  private assertOpen(): void {
    if (!this.isOpen || !this.connection.isOpen) throw new Error('Channel closed');
  }

  private settle(tag: number, multiple: boolean, outcome: Outcome): void {
    if (this.isOpen) this.send(() => this.server.settle(tag, multiple, outcome));
  }

  private send(method: Frame, isPublish = false): void {
    this.connection.toBroker(() => {
      try {
        if (this.server.isOpen) method();
      } catch (error) {
        if (!(error instanceof BrokerError)) throw error;
        if (closesConnection(error)) this.connection.closeAtBroker(error);
        else this.closeAtBroker(error);
      }
    }, isPublish);
  }

  private receive(frame: Frame): void {
    this.connection.toClient(() => {
      if (this.isOpen) frame();
    });
  }

  private async callWithName<T>(field: string, name: string, method: (name: string) => T): Promise<T> {
    const sent = encodeName(field, name);
    return this.call(() => method(sent));
  }

  private call<T>(method: () => T): Promise<T> {
    return this.request((reply) => reply(method()));
  }

  private request<T>(method: (reply: (result: T) => void) => void): Promise<T> {
    return new Promise((resolve, reject) => {
      this.assertOpen();
      const reply = (result: T): void =>
        this.receive(() => {
          this.calls.shift();
          if (this.calls.first) this.send(this.calls.first.request);
          resolve(result);
        });
      const request = (): void => method(reply);
      this.calls.push({ request, reject });
      if (this.calls.length === 1) this.send(request);
    });
  }
}
