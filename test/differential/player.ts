// Plays steps on one broker, and writes down everything that a client can see.
import { BrokerError } from '../../lib/broker/broker-error.js';
import type { BindingDefinition, Broker, BrokerChannel, BrokerConnection, Delivery } from '../../lib/broker/port.js';
import { ALONE, CHANNELS, EXCHANGES, QUEUES, TRANSACTIONAL } from './steps.js';

const POOLED_NAMES = new Set([...QUEUES, ...EXCHANGES]);

interface Slot {
  channel?: BrokerChannel;
  /** One at a time: RabbitMQ does not order the deliveries to two consumers on one channel. */
  consumer?: string;
  held: number[];
  settledInTransaction: number[];
  deliveries: (Omit<Delivery, 'content'> & { content: string })[];
  /** Returns, confirms, cancellations and closures, in their order. */
  notices: unknown[];
}

const describeError = (error: unknown) =>
  error instanceof BrokerError ? `${error.replyCode} ${error.message}` : 'ended';

export class Player {
  private readonly connections: (BrokerConnection | undefined)[] = [];
  private readonly slots = CHANNELS.map((): Slot => ({
    held: [],
    settledInTransaction: [],
    deliveries: [],
    notices: [],
  }));
  private readonly bindings: BindingDefinition[] = [];
  private observer?: BrokerChannel;
  private played = 0;
  private result: unknown;

  /** `prefix` keeps sequences apart that share a virtual host. */
  constructor(
    private readonly broker: Pick<Broker, 'connect'>,
    private readonly prefix: string,
    private readonly vhost = '/',
  ) {}

  /** False for a step that has nothing to act on. */
  applies(step): boolean {
    const { held, consumer, channel } = this.slotFor(step);
    if (step.kind === 'settle') return held.length > 0 || step.unknownTag;
    if (step.kind === 'consume') return !consumer;
    if (step.kind === 'closeChannel' || step.kind === 'closeConnection') return channel?.isOpen ?? false;
    return step.kind !== 'unbind' || this.bindings.length > 0;
  }

  async play(template): Promise<void> {
    const step = JSON.parse(JSON.stringify(template), (_, value) =>
      POOLED_NAMES.has(value) ? this.prefix + value : value,
    );
    this.played++;
    for (const slot of this.slots) slot.deliveries.length = slot.notices.length = 0;
    const slot = this.slotFor(step);
    const channel = await this.open(slot);
    this.result = await this[step.kind](step, channel, slot).catch(describeError);
    // The broker has read a publish or a settlement once it has answered the method after it.
    if (step.kind === 'publish' || step.kind === 'settle') await channel.setPrefetch(0).catch(() => undefined);
  }

  /** What the last step has led to so far, with the counts of these queues. */
  async observe(queues: string[]): Promise<unknown> {
    const counts = {};
    for (const name of queues) counts[name] = await (await this.observing()).checkQueue(name).catch(describeError);
    // The result of a `get` reaches its caller later than a delivery that came behind it in the same read.
    const channels = this.slots.map(({ deliveries, notices }) => ({
      deliveries: deliveries.toSorted((a, b) => a.tag - b.tag),
      notices,
    }));
    const text = JSON.stringify({ result: this.result, channels, counts }, (name, value) =>
      name === 'time' ? 'a time' : value,
    );
    return JSON.parse(text.replaceAll(`vhost '${this.vhost}'`, "vhost '/'"));
  }

  async cleanUp(): Promise<void> {
    // Closing first would set dead letters moving between queues that are about to go.
    for (const name of QUEUES) await (await this.observing()).deleteQueue(this.prefix + name).catch(describeError);
    for (const name of EXCHANGES) await (await this.observing()).deleteExchange(this.prefix + name);
    for (const connection of this.connections) await connection?.close();
  }

  declareExchange = (step, channel) => channel.declareExchange(step);
  deleteExchange = (step, channel) => channel.deleteExchange(step.exchange);
  declareQueue = (step, channel) => channel.declareQueue(step);
  deleteQueue = (step, channel) => channel.deleteQueue(step.queue);
  purge = (step, channel) => channel.purgeQueue(step.queue);
  closeChannel = (_step, channel) => channel.close();

  async closeConnection() {
    await this.connections[1]!.close();
  }

  async bind(step, channel) {
    const binding = { ...step, destinationType: /q\d$/.test(step.destination) ? 'queue' : 'exchange' };
    this.bindings.push(binding);
    await channel.bind(binding);
  }

  async unbind({ which }, channel) {
    await channel.unbind(this.bindings[which % this.bindings.length]);
  }

  async publish(step, channel) {
    channel.publish({ ...step, content: Buffer.from(`m${this.played}${'.'.repeat(step.padding)}`) }, step.mandatory);
  }

  async get({ queue, noAck }, channel, slot) {
    const delivery = await channel.get(queue, { noAck });
    if (delivery) this.receive(slot, delivery, noAck);
  }

  async consume({ queue, prefetch, noAck, exclusive, priority }, channel, slot) {
    await channel.setPrefetch(prefetch);
    const options = { noAck, exclusive, consumerTag: `c${this.played}`, arguments: { 'x-priority': priority } };
    slot.consumer = options.consumerTag;
    return channel.consume(queue, options, (delivery) => this.receive(slot, delivery, noAck));
  }

  async cancel(_step, channel, slot) {
    await channel.cancel(slot.consumer ?? 'unknown');
    slot.consumer = undefined;
  }

  async settle({ which, how, multiple, requeue, unknownTag }, channel, slot) {
    const tag = unknownTag ? 1000 : slot.held.toSorted((a, b) => a - b)[which % slot.held.length];
    const isSettled = (held) => held === tag || (multiple && how !== 'reject' && held < tag);
    slot.settledInTransaction.push(...slot.held.filter(isSettled));
    slot.held = slot.held.filter((held) => !isSettled(held));
    if (how === 'ack') channel.ack(tag, multiple);
    else if (how === 'nack') channel.nack(tag, multiple, requeue);
    else channel.reject(tag, requeue);
  }

  async commit(_step, channel, slot) {
    slot.settledInTransaction = [];
    await channel.commit();
  }

  async rollback(_step, channel, slot) {
    slot.held.push(...slot.settledInTransaction.splice(0));
    await channel.rollback();
  }

  /** A settlement goes to a channel that holds something, if there is one. */
  private slotFor({ kind, channel }): Slot {
    const wanted = this.slots[channel]!;
    const holding = this.slots.find(({ held }) => held.length > 0);
    return kind === 'settle' && wanted.held.length === 0 ? (holding ?? wanted) : wanted;
  }

  private receive(slot: Slot, delivery: Delivery, noAck: boolean): void {
    if (!noAck) slot.held.push(delivery.tag);
    slot.deliveries.push({ ...delivery, content: delivery.content.toString() });
  }

  private async connection(index: number): Promise<BrokerConnection> {
    const events = { closed: () => (this.connections[index] = undefined), blocked() {}, unblocked() {} };
    return (this.connections[index] ??= await this.broker.connect({ address: 0, name: this.prefix }, events));
  }

  private async observing(): Promise<BrokerChannel> {
    if (!this.observer?.isOpen) this.observer = await (await this.connection(0)).openChannel();
    return this.observer;
  }

  private async open(slot: Slot): Promise<BrokerChannel> {
    if (slot.channel?.isOpen) return slot.channel;
    const index = this.slots.indexOf(slot);
    const connection = await this.connection(index === ALONE ? 1 : 0);
    const channel = await connection.openChannel({
      confirmed: (sequence, _multiple, accepted) => slot.notices.push({ sequence, accepted }),
      returned: ({ exchange, routingKey, properties }) => slot.notices.push({ exchange, routingKey, properties }),
      cancelled(tag) {
        slot.consumer = undefined;
        slot.notices.push({ cancelled: tag });
      },
      closed(error) {
        Object.assign(slot, { consumer: undefined, held: [], settledInTransaction: [] });
        slot.notices.push({ closed: describeError(error) });
      },
    });
    await (index === TRANSACTIONAL ? channel.enableTransactions() : channel.enableConfirms());
    return (slot.channel = channel);
  }
}
