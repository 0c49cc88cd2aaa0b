import type { QueueStatus } from '../broker/port.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { ForwardingServices } from '../forwarding/forwarder.js';
import { queueAddress, type Send } from '../forwarding/republisher.js';
import { Subscription } from '../receiving/subscription.js';
import { systemClock, type Timer } from '../util/clock.js';
import { messageOf, printable, quote, TopologyError } from '../util/errors.js';
import { DELAYS } from '../util/tuning/delays.js';
import { backoff, ignore } from '../util/waiting.js';
import { Backlog, type DelayHealth } from './backlog.js';
import { unwrap, unwrapMigrated, type Delayed } from './delayed.js';
import { Hold } from './hold.js';
import { Hops } from './hops.js';
import { DUE, queueOf, type Ladder } from './ladder.js';
import type { LastHops } from './last-hops.js';
import { isForbidden } from './retry-policy.js';

export type RelayServices = ForwardingServices;

interface Held {
  dueAt: number;
  delayed: Delayed;
  received: ReceivedMessage;
}

const sizeOf = ({ delivery }: ReceivedMessage): number => delivery.content.length;

/**
 * Consumes the namespace's due queue, which all applications share. A message with a second or more left goes to
 * another delay queue. One with less is held in memory, and published when it is due.
 */
export class Relay {
  /** This application has delays of its own, so it matters to it that somebody relays. */
  isNeeded = false;
  private readonly queue: string;
  private readonly subscription: Subscription;
  private readonly hold: Hold<Held>;
  private readonly hops: Hops;
  private readonly backlog: Backlog;
  private state: 'new' | 'started' | 'forbidden' | 'stopped' = 'new';
  /** What has been received and not yet settled. */
  private readonly unsettled = { count: 0, bytes: 0, mostBytes: 0 };
  private prefetch: number = DELAYS.prefetch;
  private isPaused = false;
  private isUnattended = false;
  private refusals = 0;
  private retry?: Timer;
  private watch?: Timer;

  constructor(
    private readonly services: RelayServices,
    private readonly ladder: Ladder,
    private readonly lastHops: LastHops,
  ) {
    const { connector, topology } = services;
    this.queue = topology.names.dueQueue;
    this.backlog = new Backlog(connector.clock);
    this.hops = new Hops(services, ladder, this.backlog, lastHops);
    this.hold = new Hold(connector.clock, ({ received, delayed }) => this.deliver(received, delayed));
    this.subscription = new Subscription(services, {
      queue: this.queue,
      prefetch: this.prefetch,
      isInternal: true,
      isOptional: () => true,
      receive: (received) => this.receive(received),
      lost: () => {
        this.requeueHeld();
        this.subscribeLater();
      },
    });
    connector.events.on('connect', () => void this.subscribe());
  }

  get health(): DelayHealth {
    return { relaying: this.subscription.isConsuming || this.isPaused, ...this.backlog.read() };
  }

  /** Set while this application's delays are stuck. */
  get problem(): string | undefined {
    if (!this.isUnattended || this.subscription.isConsuming) return undefined;
    return `Nobody relays the delayed messages in ${quote(this.queue)}. Let this user read it, or run "warren relay".`;
  }

  /** Resolves to the broker's refusal, if any. */
  start(): Promise<TopologyError | undefined> {
    if (this.state === 'new') this.state = 'started';
    return this.subscribe();
  }

  /** The application is sending a delay, perhaps before it has booted. */
  use(): void {
    this.isNeeded = true;
    if (this.state === 'new') void this.start();
  }

  /** Stops consuming. Publishes in flight continue, and held messages are requeued for other relays. */
  stop(): void {
    this.state = 'stopped';
    this.retry?.cancel();
    this.watch?.cancel();
    void this.subscription.stop().then(() => this.requeueHeld());
  }

  async close(): Promise<void> {
    await Promise.all([this.subscription.close(), this.lastHops.close()]);
  }

  /** The counts of the due queue, or `undefined` if the broker cannot be asked. */
  async queueStatus(): Promise<QueueStatus | undefined> {
    const { connector } = this.services;
    if (!connector.pair) return undefined;
    return connector
      .withChannel('count due messages', (channel) => channel.checkQueue(this.queue))
      .catch(() => undefined);
  }

  /** If this user may not relay, the application still runs, and tries again from time to time. */
  private async subscribe(): Promise<TopologyError | undefined> {
    const { connector, topology, logger } = this.services;
    const isWanted = (): boolean => this.state === 'started' && connector.pair !== undefined;
    this.retry?.cancel();
    if (this.state === 'forbidden') await this.checkWritePermission();
    if (!isWanted()) return;
    // Only this queue: the others cost nothing until there is a delay.
    const declare = async (): Promise<void> =>
      topology.use('relay', () => ({ queues: [queueOf(topology.names, DUE)] }));
    const declareError = await connector.withConnection('declare the due queue', declare).then(ignore, messageOf);
    if (!isWanted() || this.isPaused) return;
    await this.subscription.start();
    if (!isWanted() || this.subscription.isWanted || this.isPaused) return;

    const reason = printable(declareError ?? `The user may not read ${quote(this.queue)}.`);
    const refusal = new TopologyError(`This process relays no delayed messages. ${reason}`);
    if (this.refusals++ === 0) logger[this.isNeeded ? 'warn' : 'log'](refusal.message);
    this.subscribeLater();
    this.scheduleTick();
    return refusal;
  }

  /** Checks the permission without consuming a message, whose requeue would count against its delivery limit. */
  private async checkWritePermission(): Promise<void> {
    try {
      await this.services.publisher.checkAddress(queueAddress(this.queue));
      if (this.state === 'forbidden') this.state = 'started';
    } catch {
      this.refusals++;
      this.subscribeLater();
    }
  }

  private subscribeLater(): void {
    this.retry?.cancel();
    if (this.state === 'stopped' || !this.services.connector.pair) return;
    this.retry = systemClock.setTimer(backoff(this.refusals + 5, DELAYS.maxAccessBackoff), () => void this.subscribe());
  }

  private receive(received: ReceivedMessage): void {
    const { count, bytes } = this.unsettled;
    if (bytes + sizeOf(received) > DELAYS.maxUnsettledBytes && count > 0) return this.requeueAndPause(received);
    this.count(received, 1);
    const delayed = unwrap(received) ?? unwrapMigrated(received, this.services.connector.clock.now());
    if (!delayed) {
      const error = new Error('It lacks the headers of a delayed message.');
      return this.move(received, (terms) => this.hops.park(received, received.delivery, error, terms));
    }
    received.dueAt = delayed.dueAt;
    // Half of the room is kept for those that are due, so that none waits behind what is held.
    const isCrowded = this.hold.size * 2 >= this.prefetch || bytes * 2 >= DELAYS.maxUnsettledBytes;
    const choose = (): number => this.ladder.choose(delayed.dueAt - this.services.connector.clock.now(), isCrowded);
    if (choose() === DUE) this.hold.add({ dueAt: delayed.dueAt, delayed, received });
    else this.move(received, (terms) => this.hops.wait(delayed, choose, terms));
  }

  private deliver(received: ReceivedMessage, delayed: Delayed): void {
    this.backlog.sending.add(delayed);
    this.move(received, (terms) => this.hops.deliver(received, delayed, terms), delayed);
  }

  private move(received: ReceivedMessage, hop: Send, due?: Delayed): void {
    const send: Send = (terms) =>
      hop(terms).catch(async (error: unknown) => {
        if (isForbidden(error)) await this.giveUp(error);
        throw error;
      });
    void this.services.republisher.move(received, send).then(() => {
      if (due) this.backlog.sending.delete(due);
      this.count(received, -1);
    });
  }

  /**
   * Stops relaying, because a user that may not write to the default exchange can neither postpone a message nor park
   * it.
   */
  private async giveUp(error: unknown): Promise<void> {
    if (this.state === 'started') {
      this.state = 'forbidden';
      this.services.logger.warn(`This application leaves delayed messages to others. ${messageOf(error)}`);
    }
    await this.subscription.leave();
    this.requeueHeld();
    this.subscribeLater();
  }

  private requeueHeld(): void {
    for (const { received } of this.hold.takeAll()) {
      received.requeue();
      this.count(received, -1);
    }
  }

  /**
   * Prefetch counts messages, not bytes. So large messages are requeued until there is room, and the prefetch is
   * lowered.
   */
  private requeueAndPause(received: ReceivedMessage): void {
    this.isPaused = true;
    void this.subscription.stop();
    this.setPrefetch(Math.min(this.prefetch, Math.ceil(DELAYS.maxUnsettledBytes / 2 / (sizeOf(received) + 1))));
    received.requeue();
  }

  private setPrefetch(count: number): void {
    if (count !== this.prefetch) this.subscription.setPrefetch((this.prefetch = count));
  }

  private count(received: ReceivedMessage, change: 1 | -1): void {
    const { unsettled } = this;
    unsettled.count += change;
    unsettled.bytes += change * sizeOf(received);
    unsettled.mostBytes = Math.max(unsettled.mostBytes, unsettled.bytes);
    if (change > 0) return this.scheduleTick();
    if (!this.isPaused || unsettled.bytes * 2 > DELAYS.maxUnsettledBytes) return;
    this.isPaused = false;
    if (this.state === 'started') void this.subscription.start();
  }

  private scheduleTick(): void {
    if (this.state !== 'stopped') this.watch ??= systemClock.setTimer(DELAYS.tick, () => void this.tick());
  }

  /** Runs while there is work. The due queue is empty as long as this relay has room, so then the broker is not asked. */
  private async tick(): Promise<void> {
    const { unsettled, backlog } = this;
    const isNotRelaying = this.isNeeded && !this.health.relaying;
    const isBehind = this.isPaused || unsettled.count * 2 >= this.prefetch || backlog.queued > 0;
    if (this.services.connector.status === 'connected') this.lastHops.tick();
    if (unsettled.mostBytes * 8 < DELAYS.maxUnsettledBytes) this.setPrefetch(DELAYS.prefetch);
    unsettled.mostBytes = unsettled.bytes;

    const status = isNotRelaying || isBehind ? await this.queueStatus() : undefined;
    backlog.queued = status?.messages ?? 0;
    this.isUnattended = isNotRelaying && backlog.queued > 0 && status?.consumers === 0;
    this.watch = undefined;
    if (isNotRelaying || backlog.queued > 0 || unsettled.count > 0 || this.prefetch < DELAYS.prefetch)
      this.scheduleTick();
  }
}
