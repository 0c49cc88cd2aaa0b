import { randomUUID } from 'node:crypto';
import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import { isForbidden } from '../../delay/retry-policy.js';
import type { ForwardingServices } from '../../forwarding/forwarder.js';
import { EMPTY_BODY } from '../../message/codecs.js';
import { asCount } from '../../message/headers.js';
import { PERSISTENT } from '../../message/message.js';
import { Header } from '../../message/stored-format.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { ConsumerCancelled, Subscription } from '../../receiving/subscription.js';
import { isMissing } from '../../topology/reconcile/declarer.js';
import type { Timer } from '../../util/clock.js';
import { DEFAULTS } from '../../util/defaults.js';
import { LARGEST_PREFETCH } from '../../util/limits.js';
import { planExclusiveReading } from '../journal.js';
import { AckTimeout } from './ack-timeout.js';
import { fieldsOf } from '../../util/errors.js';

export interface LockHolder {
  /** `wasHeld` says whether any instance has had the lock before. */
  acquired(prefetch: number, wasHeld: boolean): void;
  lost(): void;
  /** The broker does not let this user have the lock. */
  refused(reason: unknown): void;
}

const prefetchIn = ({ wireHeaders }: ReceivedMessage): number =>
  Math.min(LARGEST_PREFETCH, asCount(wireHeaders[Header.lockPrefetch]) ?? 0);

/** Whether the lock's queue is forbidden, is missing and may not be declared, or would have too long a name. */
function isNotAllowed(error: unknown, queue: string): boolean {
  const { cause } = fieldsOf(error);
  return hasReplyCode(cause, ReplyCode.accessRefused) || isMissing(cause) || Buffer.byteLength(queue) > 255;
}

/**
 * Decides which instance consumes an ordered queue, and tells that instance the prefetch that the last one used.
 *
 * The lock is a queue with a single active consumer. AMQP does not say who that is, so each instance that joins publishes
 * a token, and whoever receives one holds the lock. The holder keeps one token unacked, which the next holder then gets.
 */
export class SourceLock {
  readonly subscription: Subscription;
  isHeld = false;
  private readonly queue: string;
  private readonly ackTimeout: AckTimeout;
  private token?: ReceivedMessage;
  private recording?: { id: string; done(isRecorded: boolean): void };
  /**
   * The prefetch in its token when it lost the lock. If the lock's queue was deleted, this is the only record of it.
   */
  private lostPrefetch = 0;
  private wasCancelledInLine = false;
  private timer?: Timer;
  private isWanted = false;

  constructor(
    private readonly services: ForwardingServices,
    { source, queue }: { source: string; queue: string },
    private readonly usualPrefetch: number,
    private readonly holder: LockHolder,
  ) {
    this.queue = services.topology.names.lock(source);
    this.ackTimeout = new AckTimeout(() => planExclusiveReading(this.queue));
    this.subscription = new Subscription(services, {
      queue: this.queue,
      name: queue,
      prefetch: DEFAULTS.prefetch,
      // After a deletion, the last holder's token must come first.
      started: () => (this.wasCancelledInLine ? this.renewIn(DEFAULTS.closeGrace) : this.renew()),
      receive: (token) => this.receive(token),
      repair: () => services.topology.ensure({ queues: [planExclusiveReading(this.queue)] }),
      lost: (cause) => {
        const { token, isHeld } = this;
        if (token) this.ackTimeout.suspect(cause, services.connector.clock.now() - token.receivedAt);
        this.lostPrefetch = token ? prefetchIn(token) : this.lostPrefetch;
        this.wasCancelledInLine = !token && cause instanceof ConsumerCancelled;
        this.forget();
        if (isHeld) holder.lost();
      },
    });
  }

  /** Resolves after one attempt to subscribe to the lock's queue. */
  async join(): Promise<void> {
    const { topology } = this.services;
    const { subscription, queue } = this;
    if (this.isWanted) return;
    this.isWanted = true;
    try {
      await topology.use(queue, () => ({ queues: [planExclusiveReading(queue)] }));
    } catch (error) {
      // The subscription tries again after any other failure. Consuming without the lock beside its holder could reorder a key.
      if (isNotAllowed(error, queue)) return this.holder.refused(error);
    }
    if (!this.isWanted) return;
    await subscription.start();
    if (hasReplyCode(subscription.problem?.cause, ReplyCode.accessRefused)) this.holder.refused(subscription.problem);
  }

  leave(): Promise<void> {
    this.isWanted = false;
    this.forget();
    return this.subscription.leave();
  }

  close(): Promise<void> {
    this.isWanted = false;
    this.forget();
    return this.subscription.close();
  }

  /** Resolves to whether the next holder will be told this prefetch. */
  record(prefetch: number): Promise<boolean> {
    this.recording?.done(false);
    if (!this.isHeld) return Promise.resolve(false);
    return new Promise((done) => {
      this.recording = { id: randomUUID(), done };
      this.publish(prefetch, this.recording.id);
    });
  }

  /**
   * The holder must replace its token within the ack timeout. A standby instance publishes another, in case a policy
   * dropped the last.
   */
  private renew(): void {
    if (this.token && !this.recording) void this.record(prefetchIn(this.token));
    else this.publish(Math.max(this.usualPrefetch, this.lostPrefetch), randomUUID());
    this.lostPrefetch = 0;
    this.wasCancelledInLine = false;
    this.renewIn(this.ackTimeout.longestWait);
  }

  private renewIn(delay: number): void {
    this.timer?.cancel();
    if (this.subscription.isConsuming) this.timer = this.services.connector.clock.setTimer(delay, () => this.renew());
  }

  private publish(prefetch: number, messageId: string): void {
    const { channel } = this.subscription;
    const properties = { messageId, deliveryMode: PERSISTENT, headers: { [Header.lockPrefetch]: prefetch } };
    const message = { exchange: '', routingKey: this.queue, content: EMPTY_BODY, properties };
    const isWanted = (): boolean => channel?.isOpen === true;
    this.services.publisher.send(message, { mandatory: true, isExpendable: true, isWanted }).catch((error: unknown) => {
      if (!isWanted()) return;
      if (isForbidden(error)) return this.holder.refused(error);
      if (this.recording?.id === messageId) this.endRecording(false);
      this.renewIn(DEFAULTS.closeGrace);
    });
  }

  /** Of two tokens it keeps the one that it has just recorded, and otherwise the one with the larger prefetch. */
  private receive(token: ReceivedMessage): void {
    const held = this.token;
    const isRecorded = this.recording !== undefined && token.delivery.properties.messageId === this.recording.id;
    token.receivedAt = this.services.connector.clock.now();
    if (this.ackTimeout.isConfirmedBy(token)) this.renewIn(this.ackTimeout.longestWait);
    if (held && !isRecorded && prefetchIn(token) < prefetchIn(held)) return token.ack();
    this.token = token;
    held?.ack();
    if (isRecorded) this.endRecording(true);
    if (!held) void this.acquire(token);
  }

  /** A holder that died while it recorded has left two tokens, which arrive together. */
  private async acquire(first: ReceivedMessage): Promise<void> {
    await first.channel.confirmSettlements().catch(() => undefined);
    if (this.token?.channel !== first.channel) return;
    this.isHeld = true;
    this.holder.acquired(prefetchIn(this.token), first.delivery.redelivered);
  }

  private endRecording(isRecorded: boolean): void {
    this.recording?.done(isRecorded);
    this.recording = undefined;
  }

  private forget(): void {
    this.timer?.cancel();
    this.token = undefined;
    this.isHeld = false;
    this.endRecording(false);
  }
}
