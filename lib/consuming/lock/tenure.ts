import { randomUUID } from 'node:crypto';
import type { WireMessage } from '../../message/message.js';
import type { Committer, Staged } from '../../publishing/commit.js';
import type { Publisher } from '../../publishing/publisher.js';
import type { ConsumerChannel } from '../../receiving/consumer-channel.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import type { SubscriptionServices } from '../../receiving/subscription.js';
import { systemClock } from '../../util/clock.js';
import { PublishError, UnroutableError } from '../../util/errors.js';
import { Mutex } from '../../util/mutex.js';
import { realNow } from '../../util/real-time.js';
import { STATE_LOCK } from '../../util/tuning/state-lock.js';
import { Condition, ignore } from '../../util/waiting.js';
import { messageFor, outranks, PROBE, recordIn, type StateRecord } from './state-queues.js';

export interface LockServices extends SubscriptionServices {
  publisher: Publisher;
}

export const lockLost = (): PublishError =>
  new PublishError('The transaction was not committed: the lock was lost.', 'not-sent');

type Send = (message: WireMessage) => Promise<void>;

interface Written {
  /** The newest record that came before it, or nothing if the tenure ended first. */
  arrived: Promise<StateRecord | undefined>;
  confirmed: Promise<void>;
}

/**
 * One instance's time as the active consumer of a lock's queue. It keeps the newest record unacked, for the next holder
 * to receive, and acks the others. A record of its own that comes back shows that it was still active when it sent that.
 */
export class Tenure {
  isHeld = false;
  /** The newest record that has arrived. */
  newest = PROBE;
  /** When the broker delivered that, on the broker's clock. */
  heldSince = 0;
  readonly startedAt = realNow();
  private isOver = false;
  private unacked?: ReceivedMessage;
  private lastSent = PROBE;
  private readonly awaited = new Map<string | undefined, (before?: StateRecord) => void>();
  /** A record is sent only when the one before has arrived, so that none builds on one that failed. */
  private readonly writes = new Mutex();
  private waiting?: { state: unknown; done: Promise<boolean> };
  private lastCopy?: Promise<void>;
  /** In real time, like the heartbeats by which the broker decides that a holder is dead. */
  private leaseFrom = -Infinity;
  private isProbing = false;
  /** How many probes in a row came back after the lease that they asked for had ended. */
  private lateProbes = 0;
  private readonly lease = new Condition();

  constructor(
    private readonly services: LockServices,
    private readonly name: string,
    private readonly channel: ConsumerChannel,
    /** The lock must be given up. */
    private readonly failed: (cause: unknown) => void,
    private readonly stalled: () => void,
  ) {}

  /** Whether the broker answers too slowly for any lease to begin. */
  get isStalled(): boolean {
    return this.lateProbes >= STATE_LOCK.lateRenewalsUntilWarning;
  }

  get mayWork(): boolean {
    if (!this.isHeld) return false;
    const age = realNow() - this.leaseFrom;
    if (age >= STATE_LOCK.lease / 2 && !this.isProbing) void this.probe();
    return age < STATE_LOCK.lease;
  }

  async whenMayWork(): Promise<boolean> {
    await this.lease.until(() => !this.isHeld || this.mayWork);
    return this.isHeld;
  }

  receive(message: ReceivedMessage): void {
    const before = this.newest;
    const record = recordIn(message.delivery);
    if (outranks(before, record)) {
      message.ack();
    } else {
      this.unacked?.ack();
      this.unacked = message;
      this.newest = record;
      this.heldSince = this.services.connector.clock.now();
    }
    // The queue was made again, and the holder from before has put its record back.
    if (this.isHeld && outranks(record, this.lastSent)) return this.failed(new Error('A newer state has arrived.'));
    this.awaited.get(message.delivery.properties.messageId)?.(before);
  }

  /** Reads up to a barrier of its own, and then takes the next epoch. From then on, earlier holders' records are ignored. */
  async acquire(): Promise<boolean> {
    const claim = (base: StateRecord): Promise<StateRecord | undefined> =>
      this.write((this.lastSent = { ...base, epoch: this.newest.epoch + 1, sequence: 0 })).arrived;
    const base = await this.write(PROBE).arrived;
    const before = base && (await claim(base));
    // The last holder's commit may have been held up beside the barrier, by an alarm for example. Its messages are out.
    if (base && before && outranks(before, base)) await claim(before);
    if (this.isOver) return false;
    this.copy();
    return (this.isHeld = true);
  }

  commit(state: unknown): Promise<boolean> {
    if (this.waiting) {
      this.waiting.state = state;
      return this.waiting.done;
    }
    const done: Promise<boolean> = this.append(() => {
      this.waiting = undefined;
      return { state: waiting.state, committedAt: this.services.connector.clock.now() };
    }).catch(() => false);
    const waiting = (this.waiting = { state, done });
    return done;
  }

  async commitWith(state: unknown, messages: Staged[], committer: Committer): Promise<void> {
    // The committer asks again just before it publishes.
    const prerequisite = (): Promise<void> | undefined =>
      this.mayWork ? undefined : this.whenMayWork().then((isHeld) => (isHeld ? undefined : Promise.reject(lockLost())));
    let isSent = false;
    const send: Send = (message) => {
      isSent = true;
      const staged = [...messages, { message, terms: { mandatory: true, prerequisite } }];
      return committer.commit(staged, STATE_LOCK.transactionTimeout);
    };
    await this.append(() => ({ state, committedAt: this.services.connector.clock.now() }), send);
    if (!isSent) throw lockLost();
  }

  /** Replaces the unacked record by an equal one, before the broker's ack timeout. */
  refresh(): void {
    if (this.isHeld) this.append(() => ({})).catch(ignore);
  }

  /** Resolves when the commits so far have arrived. */
  flushed(): Promise<void> {
    return this.writes.run(ignore);
  }

  async copied(): Promise<void> {
    await this.flushed();
    await this.lastCopy;
  }

  end(): void {
    this.isOver = true;
    this.isHeld = false;
    for (const arrive of this.awaited.values()) arrive();
    this.lease.changed();
  }

  private async probe(): Promise<void> {
    const { connector } = this.services;
    this.isProbing = true;
    if (connector.status !== 'blocked') {
      let stopListening: () => void = ignore;
      await new Promise((resolve) => {
        stopListening = connector.events.on('blocked', resolve);
        void this.write(PROBE).arrived.then(resolve);
      });
      stopListening();
    }
    if (connector.status === 'blocked') await this.renewLeaseInAlarm();
    this.isProbing = false;
    if (this.isHeld && realNow() - this.leaseFrom >= STATE_LOCK.lease) {
      this.lateProbes++;
      if (this.isStalled) this.stalled();
    }
    if (this.channel.isOpen) this.lease.changed();
  }

  /** A probe cannot pass an alarm. But neither can another instance's barrier, so a live connection is proof enough. */
  private async renewLeaseInAlarm(): Promise<void> {
    const since = realNow();
    await this.channel.confirmSettlements().then(() => this.extendLease(since), ignore);
  }

  private extendLease(since: number): void {
    this.leaseFrom = Math.max(this.leaseFrom, since);
    if (realNow() - since < STATE_LOCK.lease) this.lateProbes = 0;
    this.lease.changed();
  }

  /** Resolves to whether the record came back, once the broker has confirmed it. */
  private async append(change: () => Partial<StateRecord>, send = this.publisherOf(false)): Promise<boolean> {
    const { confirmed, hasArrived } = await this.writes.run(async () => {
      const record = { ...this.lastSent, ...change(), sequence: this.lastSent.sequence + 1 };
      if (this.isOver) return { hasArrived: false };
      const written = this.write((this.lastSent = record), send);
      const before = await written.arrived;
      if (before) this.copy();
      return { confirmed: written.confirmed, hasArrived: before !== undefined };
    });
    await confirmed;
    return hasArrived;
  }

  private write(record: StateRecord, send = this.publisherOf(true)): Written {
    if (this.isOver) return { arrived: Promise.resolve(undefined), confirmed: Promise.resolve() };
    const id = randomUUID();
    const since = realNow();
    const arrived = new Promise<StateRecord | undefined>((resolve) =>
      this.awaited.set(id, (before) => {
        this.awaited.delete(id);
        if (before) this.extendLease(since);
        resolve(before);
      }),
    );
    const confirmed = send(messageFor(this.services.topology.names.state(this.name), record, id));
    const fail = (cause: unknown): void => (this.isOver ? undefined : this.failed(cause));
    // A cluster can make another consumer the active one without telling this one.
    const expectArrival = (): void => {
      if (!this.awaited.has(id)) return;
      const timer = systemClock.setTimer(STATE_LOCK.recordTimeout, () =>
        fail(new Error('Its record did not come back.')),
      );
      void arrived.then(() => timer.cancel());
    };
    confirmed.then(expectArrival, fail);
    return { arrived, confirmed };
  }

  private publisherOf(isExpendable: boolean): Send {
    return (message) =>
      this.services.publisher.send(message, { mandatory: true, isExpendable, isWanted: () => !this.isOver });
  }

  private copy(): void {
    const queue = this.services.topology.names.stateCopy(this.name);
    this.lastCopy = this.publisherOf(true)(messageFor(queue, this.newest)).catch((error: unknown) => {
      if (error instanceof UnroutableError) void this.services.topology.repair();
    });
  }
}
