import type { ConsumeOptions } from '../broker/port.js';
import type { Publisher } from '../publishing/publisher.js';
import type { Telemetry } from '../telemetry/telemetry.js';
import { hasSingleActiveConsumer } from '../topology/plan/topology.js';
import type { Clock } from '../util/clock.js';
import { CONSUMING, DEFAULTS, type Limits } from '../util/defaults.js';
import { ConnectionError, printable, quote } from '../util/errors.js';
import { realNow } from '../util/real-time.js';
import type { Codecs } from '../message/codecs.js';
import { Balancer } from './source/balancer.js';
import { Batches } from './dispatch/batches.js';
import { Breaker, type BreakerRule } from './dispatch/breaker.js';
import { Intake, type IntakeHost } from './intake.js';
import type { Job, JobHost } from './pipeline/job.js';
import { Prefetch, type PrefetchRange } from './source/prefetch.js';
import { RateLimit, type RateRule } from './dispatch/rate-limit.js';
import { Reader, type Read } from './pipeline/reader.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { Republisher } from '../forwarding/republisher.js';
import { Scheduler } from './scheduler.js';
import type { SubscriptionServices } from '../receiving/subscription.js';
import { Watchdog } from './watchdog.js';
import { sourceOf, Workload } from './workload.js';

export interface ConsumerServices extends SubscriptionServices, Pick<JobHost, 'middleware' | 'outbound'> {
  telemetry: Telemetry;
  publisher: Publisher;
  republisher: Republisher;
  codecs: Codecs;
  limits: Limits;
}

export interface ConsumerSettings {
  /** The name that users know. */
  queue: string;
  /** The queues on the broker: that one, or its partitions. */
  sources: readonly string[];
  /** With partitions: the queue whose consumers are the instances that share them. */
  instances?: string;
  tag?: string;
  priority?: number;
  /** For each source. */
  prefetch: PrefetchRange;
  concurrency: number;
  /** Whether messages that keep coming back are taken one at a time. */
  quarantines: boolean;
  /** Whether its messages are promised an order, even with no single active consumer. */
  isOrdered: boolean;
  /** Whether messages may wait behind others of their key, and others pass them. */
  isKeyed: boolean;
  /** Whether a handler may end, and leave its message to be settled later. */
  isManual: boolean;
  /** A message's key, where its handler gives none. */
  keyOf?(message: ReceivedMessage): string | undefined;
  breaker?: BreakerRule;
  rateLimit?: RateRule;
}

/** `recovering` covers every time that it should be consuming and is not. */
export type ConsumerState = 'consuming' | 'paused' | 'recovering' | 'stopped';

/** Runs the handlers of one queue. A message goes from an `Intake` through the `Reader` and the `Scheduler` to a `Job`. */
export class Consumer implements JobHost, IntakeHost {
  readonly queue: string;
  readonly clock: Clock;
  readonly telemetry: Telemetry;
  readonly middleware: JobHost['middleware'];
  readonly outbound: JobHost['outbound'];
  readonly intakes = new Map<string, Intake>();
  readonly workload: Workload;
  readonly breaker?: Breaker;
  readonly rateLimit?: RateLimit;
  isPaused = false;
  private readonly watchdog: Watchdog;
  private readonly balancer?: Balancer;
  private readonly stopTracking: () => void;
  private drainingSince = Infinity;
  private phase: 'new' | 'started' | 'draining' | 'drained' = 'new';

  constructor(
    readonly services: ConsumerServices,
    readonly settings: ConsumerSettings,
    readerFor: (consumer: Consumer) => Read,
  ) {
    const { connector, codecs, limits } = services;
    this.queue = settings.queue;
    this.clock = connector.clock;
    this.telemetry = services.telemetry;
    this.middleware = services.middleware;
    this.outbound = services.outbound;
    const wake = (): void => this.workload.scheduler.wake();
    this.breaker = settings.breaker && new Breaker(services, this.queue, settings.breaker, wake);
    this.rateLimit = settings.rateLimit && new RateLimit(services, settings.rateLimit, wake);
    const lifeCycle = {
      admits: (job: Job) =>
        !this.isPaused && (this.phase === 'started' || (this.phase === 'draining' && this.outlastsDrain(job))),
      started: (job: Job) => void (job.startedAt = this.clock.now()),
    };
    // The rate limit comes last, so that it asks for no permit that another gate would waste.
    const gates = [lifeCycle, this.breaker ?? [], this.rateLimit ?? []].flat();
    const batches = new Batches(this.clock);
    const reader = new Reader(
      limits.consumerBytes,
      ({ delivery }) => (codecs.isCompressed(delivery.properties) ? limits.decompressedSize : delivery.content.length),
      readerFor(this),
      () => batches.flush(),
    );
    this.workload = new Workload(reader, batches, new Scheduler<Job>(settings.concurrency, gates, this.clock));
    this.watchdog = new Watchdog(this);
    for (const queue of settings.sources) {
      const prefetch = new Prefetch(settings.prefetch, () => settings.quarantines && !this.isSingleActive);
      this.intakes.set(queue, new Intake(services, this, queue, prefetch, () => this.consumeOptions()));
    }
    if (settings.instances) this.balancer = new Balancer(services, this, settings.instances);
    this.stopTracking = connector.track(() => this.workload.activities(this.queue));
  }

  get state(): ConsumerState {
    if (this.isPaused && !this.isEnding) return 'paused';
    if (this.phase !== 'started') return 'stopped';
    return [...this.intakes.values()].every((intake) => intake.isConsuming) ? 'consuming' : 'recovering';
  }

  /** Why the broker turns it down. */
  get problem(): Error | undefined {
    return [...this.intakes.values()].find(({ subscription }) => subscription.problem)?.subscription.problem;
  }

  private get isSingleActive(): boolean {
    return hasSingleActiveConsumer(this.services.topology.queue(this.settings.sources[0]!));
  }

  get isOrdered(): boolean {
    return this.settings.isOrdered || this.isSingleActive;
  }

  start(): Promise<void> {
    if (this.phase === 'new') this.phase = 'started';
    return this.isPaused ? Promise.resolve() : this.resume();
  }

  /** No handler starts after the call. It does not wait for those that run, so a handler may await it. */
  async pause(): Promise<void> {
    if (this.isEnding) return;
    this.isPaused = true;
    this.balancer?.leave();
    await this.eachIntake(async (intake) => {
      const { isPartial } = intake;
      if (isPartial) await intake.catchUp();
      // A further return could reorder them, or bring them near their delivery limit.
      const mustStay = ({ delivery, deliveryCount }: ReceivedMessage): boolean =>
        (isPartial && delivery.redelivered) || deliveryCount >= CONSUMING.returnsByPause;
      if (!this.isPaused || this.workload.waitingOf(intake.source).some(mustStay)) return;
      const returned = intake.stop();
      return this.isOrdered && this.workload.isBusy(intake.source) ? undefined : returned;
    });
  }

  async resume(): Promise<void> {
    this.isPaused = false;
    if (this.phase !== 'started') return;
    this.workload.scheduler.wake();
    await this.eachIntake((intake) => intake.start());
    if (this.phase === 'started' && !this.isPaused) await this.balancer?.join();
  }

  /** Resolves to the names of the handlers that were still running after `timeout`. */
  async drain(timeout: number): Promise<string[]> {
    const { scheduler, batches, lingering, progress } = this.workload;
    const { running } = scheduler;
    if (!this.isEnding) this.phase = 'draining';
    this.drainingSince = realNow();
    this.balancer?.leave();
    batches.flush();
    await this.eachIntake(async (intake) => {
      if (intake.isPartial) await intake.catchUp();
      void intake.stop(true);
    });
    await progress.until(() => running.length === 0 && lingering.size === 0, timeout);
    this.phase = 'drained';
    const late = running.map((job) => job.handler.name);
    // First, or a handler that returns early at the abort would have its unfinished message acked.
    for (const message of running.flatMap((job) => job.messages)) {
      if (this.isOrdered && !message.isAckedEarly) message.claim('handed-back');
      else message.requeue();
    }
    const error = new ConnectionError('The application is closing, and drainTimeout has passed.');
    for (const job of [...running]) job.abort(error);
    for (const job of [...lingering]) job.release();
    progress.changed();
    return late;
  }

  async close(): Promise<void> {
    this.stopTracking();
    for (const part of [this.watchdog, this.breaker, this.rateLimit]) part?.close();
    await Promise.all([this.eachIntake((intake) => intake.close()), this.balancer?.close()]);
    for (const source of this.intakes.keys()) this.workload.takeWaiting(source);
  }

  receive(message: ReceivedMessage, intake: Intake): void {
    this.workload.reader.add(message);
    // No second message will come to fill it.
    if (intake.prefetch.isQuarantined) this.workload.batches.flush();
    this.watchdog.received(message, intake);
    this.balancer?.watch();
  }

  /** False if the message has gone back to its queue while it was being decoded. */
  holds(message: ReceivedMessage): boolean {
    return message.channel.isOpen && !this.intakes.get(message.source)!.turnsBack(message);
  }

  /** The `Reader` has been charged for its messages. */
  schedule(job: Job): void {
    this.workload.add(job);
    this.watchdog.watch();
  }

  finished(job: Job): void {
    this.workload.scheduler.ended(job);
    this.breaker?.ended(job, job.hasSucceeded);
    const intake = this.intakes.get(sourceOf(job))!;
    if (this.breaker?.isOpen) return;
    if (intake.prefetch.mayGrow) intake.prefetch.handled(this.clock.now() - job.startedAt);
    intake.resize(job.messages[0]!.channel.isSpent);
  }

  lingers(job: Job): void {
    this.workload.lingering.add(job);
  }

  release(job: Job): void {
    this.workload.release(job);
  }

  async quiet({ source }: Intake, then: () => void): Promise<void> {
    const isQuiet = (): boolean => this.phase === 'drained' || !this.workload.isBusy(source);
    // After the release that follows a job's end, which may start a batch that shutdown has flushed.
    await Promise.resolve();
    while (!isQuiet()) await this.workload.progress.until(isQuiet);
    then();
    await this.services.republisher.finish(CONSUMING.moveWait, source);
  }

  room(): Promise<void> {
    const { workload } = this;
    return this.watchdog.inTurn(() => workload.progress.until(() => workload.hasRoom));
  }

  lost(intake: Intake, cause: Error): void {
    this.watchdog.lost(intake, cause);
    this.workload.takeWaiting(intake.source);
    const error = new ConnectionError(`The message goes back to ${quote(this.queue)}: ${printable(cause.message)}.`, {
      cause,
    });
    for (const job of this.workload.runningOf(intake.source)) job.abort(error);
  }

  private get isEnding(): boolean {
    return this.phase === 'draining' || this.phase === 'drained';
  }

  /**
   * No priority on a queue with a single active consumer. If one that a higher priority has outranked ends with a message
   * unacked, RabbitMQ 4.3 keeps it in line, and later gives it the queue, which then stalls.
   */
  private consumeOptions(): ConsumeOptions {
    const { tag, priority } = this.settings;
    return { consumerTag: tag, arguments: { 'x-priority': this.isSingleActive ? undefined : priority } };
  }

  /** Where order matters, a message that has been returned before gets a moment to run instead of going back again. */
  private outlastsDrain(job: Job): boolean {
    if (job.outlastsDrain) return true;
    return (
      this.isOrdered && job.messages[0]!.delivery.redelivered && realNow() - this.drainingSince < DEFAULTS.closeGrace
    );
  }

  private eachIntake(step: (intake: Intake) => Promise<void> | undefined): Promise<unknown> {
    return Promise.all(Array.from(this.intakes.values(), async (intake) => step(intake)));
  }
}
