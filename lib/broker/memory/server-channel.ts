import { DIRECT_REPLY_TO, type ChannelEvents, type ConsumeOptions, type Deliver, type Delivery } from '../port.js';
import type { WireMessage } from '../../message/message.js';
import { knownArguments, parseConsumerArguments } from './arguments.js';
import type { EncodedMessage } from './encoding.js';
import type { Batch, Consumer, Outcome, Queue, Target } from './queue.js';
import type { QuorumQueue } from './quorum-queue.js';
import type { Entry } from './ready-list.js';
import { preconditionFailed, refusal, resource } from './refusals.js';
import { toQueuedMessage, toDelivery } from './queued-message.js';
import { generatedName, TopologyMethods, type Encoded } from './topology-methods.js';
import { Transaction, type Publication } from './transaction.js';
import { inSettlingOrder, toBatches, Unacked, type Pending } from './unacked.js';
import type { VirtualHost } from './virtual-host.js';
import type { Frame } from './wire.js';

/** Every connection counts as this login. */
export const MEMORY_USER = 'guest';

/** The broker's view of the client at the other end of a channel. */
export interface Peer {
  readonly connection: object;
  readonly number: number;
  readonly events: ChannelEvents;
  send(frame: Frame): void;
  close(error: Error): void;
  /** Runs at the client's end. */
  cancelled(consumerTag: string): void;
  /** Runs once the broker has read everything that has arrived. */
  whenRead(task: () => void): void;
  published: ((message: WireMessage) => void) | undefined;
}

type Subscription = Pick<Consumer, 'tag' | 'isGet' | 'noAck' | 'exclusive' | 'priority' | 'start'> & {
  ackTimeout?: number;
};

const ackTimedOut = (channel: number, timeout: number): Error =>
  preconditionFailed(
    `delivery acknowledgement on channel ${channel} timed out. Timeout value used: ${timeout} ms. ` +
      'This timeout value can be configured, see consumers doc guide to learn more',
  );

/** The broker's end of a channel. A refusal is thrown. */
export class ServerChannel {
  readonly topology: TopologyMethods;
  prefetch = 0;
  isOpen = true;

  private readonly consumers = new Map<string, Consumer>();
  private readonly unacked: Unacked;
  private directReplies: { tag: string; address: string } | undefined;
  private transaction: Transaction | undefined;
  private lastTag = 0;

  private confirms = false;
  private lastPublished = 0;
  private lastConfirmed = 0;

  constructor(
    private readonly host: VirtualHost,
    private readonly peer: Peer,
  ) {
    this.topology = new TopologyMethods(host, peer.connection);
    this.unacked = new Unacked(host, (late) => this.timeOut(late));
  }

  enableConfirms(): void {
    if (this.transaction) throw preconditionFailed('cannot switch from tx to confirm mode');
    this.confirms = true;
  }

  enableTransactions(): void {
    if (this.confirms) throw preconditionFailed('cannot switch from confirm to tx mode');
    this.transaction ??= new Transaction(this.host);
  }

  commit(): void {
    this.openTransaction().commit(
      (publication) => this.enqueue(publication),
      (deliveries, outcome) => this.applySettlement(deliveries, outcome),
    );
    this.transaction = new Transaction(this.host);
  }

  rollback(): void {
    for (const pending of this.openTransaction().settled) this.unacked.add(pending);
    this.transaction = new Transaction(this.host);
  }

  publish(published: EncodedMessage, mandatory: boolean): void {
    const { maxBodySize } = this.host.traits;
    const { length } = published.content;
    if (length > maxBodySize) {
      throw preconditionFailed(`message size ${length} is larger than configured max size ${maxBodySize}`);
    }
    const exchange = this.topology.exchange(published.exchange);
    const { userId = MEMORY_USER } = published.properties;
    if (userId !== MEMORY_USER) {
      throw preconditionFailed(`user_id property set to '${userId}' but authenticated user was '${MEMORY_USER}'`);
    }
    if (exchange.identity.internal) {
      throw refusal('accessRefused', `cannot publish to internal ${resource('exchange', exchange.name)}`);
    }
    const message = toQueuedMessage(published, this.replyAddress(published.properties.replyTo));
    const publication = { published, message, mandatory, targets: this.host.route(exchange, message) };
    if (this.transaction) return this.transaction.publish(publication);
    const refusers = this.enqueue(publication);
    if (this.confirms) this.confirm(!refusers);
  }

  consume(queueName: string, options: Encoded<ConsumeOptions>, deliver: Deliver, started: (tag: string) => void): void {
    const tag = options.consumerTag || generatedName('amq.ctag-');
    if (this.consumers.has(tag)) throw refusal('notAllowed', `attempt to reuse consumer tag '${tag}'`);
    const { noAck = false, exclusive = false } = options;
    if (queueName === DIRECT_REPLY_TO) {
      if (!noAck) throw preconditionFailed('reply consumer cannot acknowledge');
      if (this.directReplies) throw preconditionFailed('reply consumer already set');
      this.directReplies = { tag, address: generatedName(`${DIRECT_REPLY_TO}.`) };
      this.host.callers.set(this.directReplies.address, (reply) => {
        const delivery = toDelivery(reply, this.lastTag + 1, false);
        if (this.host.traits.repliesTakeTags) this.lastTag++;
        this.peer.send(() => deliver(delivery, tag));
      });
      return started(tag);
    }
    const queue = this.topology.queue(queueName);
    const { traits } = this.host;
    const stated = parseConsumerArguments(queue, knownArguments(options.arguments, traits), traits);
    const consumer = this.newConsumer(queue, { tag, isGet: false, noAck, exclusive, ...stated }, (delivery) =>
      this.peer.send(() => deliver(delivery, tag)),
    );
    queue.subscribe(consumer, () => {
      this.consumers.set(tag, consumer);
      started(tag);
    });
  }

  cancel(tag: string): void {
    if (this.directReplies?.tag === tag) return this.endDirectReplies();
    const consumer = this.consumers.get(tag);
    this.consumers.delete(tag);
    consumer?.queue.unsubscribe(consumer);
  }

  get(queueName: string, noAck: boolean): Delivery | undefined {
    const queue = this.topology.queue(queueName);
    let taken: Delivery | undefined;
    const holder = { tag: String(this.lastTag + 1), isGet: true, noAck, exclusive: false, priority: 0 };
    queue.get(this.newConsumer(queue, holder, (delivery) => (taken = delivery)));
    return taken;
  }

  settle(tag: number, multiple: boolean, outcome: Outcome): void {
    const deliveries = this.unacked.take(tag, multiple);
    if (this.transaction) this.transaction.settle(deliveries, outcome);
    else this.applySettlement(deliveries, outcome);
  }

  silence(): void {
    for (const consumer of this.consumers.values()) consumer.queue.silence(consumer);
  }

  close(): void {
    if (!this.isOpen) return;
    this.isOpen = false;
    if (this.transaction) this.rollback();
    this.endDirectReplies();
    const byQueue = new Map<Queue, Batch[]>();
    for (const batch of toBatches(this.unacked.takeAll(), this.consumers.values())) {
      const { queue } = batch.consumer;
      if (!byQueue.get(queue)?.push(batch)) byQueue.set(queue, [batch]);
    }
    this.consumers.clear();
    for (const [queue, batches] of byQueue) if (!queue.isDeleted) queue.release(batches);
  }

  private newConsumer(queue: Queue, subscription: Subscription, pass: (delivery: Delivery) => void): Consumer {
    const { clock, traits, ackTimeout: byDefault } = this.host;
    const isTimed = queue.type === 'quorum' || !traits.queuesTimeOutAcks;
    const consumer: Consumer = {
      ...subscription,
      ackTimeout: isTimed ? (subscription.ackTimeout ?? queue.settings.ackTimeout ?? byDefault) : Infinity,
      overdue: 0,
      queue,
      sequence: this.host.consumersMade++,
      prefetch: this.prefetch,
      unacked: 0,
      inRotation: false,
      isSilenced: false,
      deliver: (entry: Entry) => {
        const tag = ++this.lastTag;
        if (!consumer.noAck) {
          this.unacked.add({ tag, consumer, entry, deadline: clock.now() + consumer.ackTimeout, isOverdue: false });
        }
        pass(queue.toDelivery(entry, tag, consumer.isGet));
      },
      cancelled: () => {
        this.consumers.delete(consumer.tag);
        this.peer.send(() => this.peer.cancelled(consumer.tag));
      },
    };
    return consumer;
  }

  private applySettlement(deliveries: Pending[], outcome: Outcome): void {
    for (const batch of toBatches(deliveries).sort(inSettlingOrder)) {
      const { queue } = batch.consumer;
      if (!queue.isDeleted) queue.settle(batch, outcome);
    }
    for (const { consumer, isOverdue } of deliveries) {
      if (isOverdue && !consumer.queue.isDeleted) (consumer.queue as QuorumQueue).settleOverdue(consumer);
    }
  }

  private timeOut(late: Pending[]): void {
    if (!this.host.traits.queuesTimeOutAcks)
      return this.peer.close(ackTimedOut(this.peer.number, this.host.ackTimeout));
    const batches = toBatches(late).filter(({ consumer }) => !consumer.queue.isDeleted);
    for (const pending of late) pending.isOverdue = true;
    for (const batch of batches) (batch.consumer.queue as QuorumQueue).timeOut(batch);
    for (const { consumer } of batches) {
      // With no consumer to cancel, as after a `get`, only closing the channel can tell the client.
      if (!this.consumers.has(consumer.tag)) return this.peer.close(ackTimedOut(this.peer.number, -1));
      this.peer.send(() => this.peer.cancelled(consumer.tag));
    }
  }

  private replyAddress(replyTo: string | undefined): string | undefined {
    if (replyTo !== DIRECT_REPLY_TO) return replyTo;
    if (!this.directReplies) throw preconditionFailed('fast reply consumer does not exist');
    return this.directReplies.address;
  }

  private endDirectReplies(): void {
    if (this.directReplies) this.host.callers.delete(this.directReplies.address);
    this.directReplies = undefined;
  }

  private openTransaction(): Transaction {
    if (!this.transaction) throw preconditionFailed('channel is not transactional');
    return this.transaction;
  }

  /** Returns the queues that refused the message, if any did. */
  private enqueue({ published, message, mandatory, targets }: Publication): Target[] | undefined {
    if (mandatory && targets.length === 0) {
      const returned = toDelivery(message, 0, false);
      this.peer.send(() => this.peer.events.returned?.(returned));
      return undefined;
    }
    let refusers: Target[] | undefined;
    for (const target of targets) if (!target.publish(message, this)) (refusers ??= []).push(target);
    if (!refusers) this.peer.published?.(published);
    return refusers;
  }

  /** Like RabbitMQ, acks what arrived together with one `multiple` confirm. */
  private confirm(accepted: boolean): void {
    if (accepted) {
      if (this.lastPublished++ === this.lastConfirmed) this.peer.whenRead(() => this.sendConfirm(true));
      return;
    }
    this.sendConfirm(true);
    this.lastPublished++;
    this.sendConfirm(false);
  }

  private sendConfirm(accepted: boolean): void {
    const sequence = this.lastPublished;
    const count = sequence - this.lastConfirmed;
    this.lastConfirmed = sequence;
    if (count > 0 && this.isOpen) this.peer.send(() => this.peer.events.confirmed?.(sequence, count > 1, accepted));
  }
}
