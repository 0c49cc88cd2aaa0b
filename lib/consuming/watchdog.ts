import type { Reconciler } from '../topology/reconcile/reconciler.js';
import type { Clock, Timer } from '../util/clock.js';
import { CONSUMING } from '../util/defaults.js';
import { sleep } from '../util/waiting.js';
import { AckTimeout } from './source/ack-timeout.js';
import type { Breaker } from './dispatch/breaker.js';
import { EventJob } from './pipeline/event-job.js';
import type { Intake } from './intake.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { Workload } from './workload.js';

/** What a watchdog needs of its consumer. */
interface WatchedConsumer {
  readonly services: { topology: Reconciler };
  readonly settings: { sources: readonly string[]; isKeyed: boolean; keyOf?: unknown };
  readonly clock: Clock;
  readonly intakes: ReadonlyMap<string, Intake>;
  readonly workload: Workload;
  readonly breaker?: Breaker;
  readonly isPaused: boolean;
  readonly isOrdered: boolean;
}

const arrivalOf = (messages: readonly ReceivedMessage[]): number =>
  messages.reduce((first, { receivedAt }) => Math.min(first, receivedAt), Infinity);

/** Keeps a consumer from holding more than it can handle: too many bytes, or messages that would wait too long. */
export class Watchdog {
  private readonly ackTimeout: AckTimeout;
  /** An ack timeout that the broker may have applied. The next delivery tells. */
  private suspected?: number;
  private timer?: Timer;
  private turn: Promise<unknown> = Promise.resolve();
  private isClosed = false;

  constructor(private readonly consumer: WatchedConsumer) {
    const { services, settings } = consumer;
    this.ackTimeout = new AckTimeout(() => services.topology.queue(settings.sources[0]!));
  }

  received({ delivery, receivedAt }: ReceivedMessage, intake: Intake): void {
    const { reader } = this.consumer.workload;
    if (this.suspected !== undefined && delivery.redelivered) this.learn(this.suspected);
    this.suspected = undefined;
    if (reader.waiting.length === 0) return;
    this.watch();
    if (reader.waitingBytes <= reader.budget) return;
    // AMQP bounds a prefetch by count alone.
    const size = reader.waitingBytes / reader.waiting.length;
    intake.prefetch.limit(reader.budget / size / this.consumer.intakes.size, receivedAt + CONSUMING.byteLimitHolds);
    intake.renew();
  }

  /** Call it when a message may have begun to wait. */
  watch(): void {
    if (this.timer || this.isClosed || !this.consumer.workload.hasWaiting) return;
    this.lookIn(Math.min(CONSUMING.slotWait, this.ackTimeout.longestWait));
  }

  /** A handler that has outlasted the ack timeout has failed. Its message says so when it comes again. */
  lost(intake: Intake, cause: Error): void {
    const { workload, clock } = this.consumer;
    const running = workload.runningOf(intake.source);
    const now = clock.now();
    const held = now - arrivalOf([...running.flatMap((job) => job.messages), ...workload.waitingOf(intake.source)]);
    const timeout = held > 0 ? this.ackTimeout.in(cause, held) : undefined;
    if (timeout === undefined) return;
    this.suspected = timeout;
    for (const job of running) {
      if (!(job instanceof EventJob) || now - job.startedAt < timeout * CONSUMING.shareOfAckTimeout) continue;
      if (job.messages.every(({ outcome, isAckedEarly }) => outcome !== undefined || isAckedEarly)) continue;
      const error = this.ackTimeout.errorFor(job.handler.name, timeout);
      const ended = job.timeOut(error);
      workload.returns.keepFailed(job, () => ended.then(() => Promise.reject(error)));
    }
  }

  /** Lets those that wait for room have it one by one, each with a moment to fill it. */
  inTurn(room: () => Promise<unknown>): Promise<void> {
    const mine = this.turn.then(room);
    this.turn = mine.then(() => sleep(CONSUMING.turnGap, this.consumer.clock));
    return mine.then();
  }

  close(): void {
    this.isClosed = true;
    this.timer?.cancel();
  }

  private learn(timeout: number): void {
    this.ackTimeout.learn(timeout);
    this.timer?.cancel();
    this.timer = undefined;
    this.watch();
  }

  private lookIn(delay: number): void {
    this.timer = this.consumer.clock.setTimer(Math.ceil(delay), () => this.look());
  }

  private look(): void {
    const { consumer } = this;
    const { longestWait } = this.ackTimeout;
    const { isKeyed, keyOf } = consumer.settings;
    const now = consumer.clock.now();
    const isBlocked = consumer.breaker?.isOpen === true;
    const slotWait = consumer.isOrdered ? Math.min(CONSUMING.orderedSlotWait, longestWait / 2) : CONSUMING.slotWait;
    let next = Infinity;
    for (const intake of consumer.intakes.values()) {
      const waited = now - arrivalOf(consumer.workload.waitingOf(intake.source));
      if (waited < 0) continue;
      if (waited >= longestWait) this.giveBack(intake, isBlocked, now + longestWait);
      else if (waited >= slotWait && !isKeyed && !keyOf && !consumer.isPaused) {
        if (isBlocked || consumer.workload.scheduler.freeSlots === 0) intake.prefetch.slowDown(isBlocked);
        intake.resize();
      }
      const usual = waited < slotWait ? slotWait - waited : waited / 2;
      next = Math.min(next, usual, waited < longestWait ? longestWait - waited : CONSUMING.slotWait);
    }
    this.timer = undefined;
    if (next < Infinity) this.lookIn(next);
  }

  private giveBack(intake: Intake, isBlocked: boolean, until: number): void {
    if (this.consumer.isPaused) return void intake.stop();
    const { prefetch } = intake;
    const { isOrdered, workload, clock } = this.consumer;
    // What waits for a breaker or a retry would wait as long among fewer.
    const isBusy = !isBlocked && workload.scheduler.waiting().every(({ notBefore }) => notBefore <= clock.now());
    const returns = Math.max(...workload.waitingOf(intake.source).map(({ deliveryCount }) => deliveryCount));
    if (isBusy && !isOrdered) prefetch.limit(prefetch.size / CONSUMING.cutBy, until);
    // A smaller prefetch hides other keys and lets a crash reorder, so it is the last resort before the delivery limit.
    else if (isBusy && returns >= CONSUMING.quarantine.until) prefetch.limit(1, until);
    intake.renew();
  }
}
