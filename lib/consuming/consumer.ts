import type { Codecs } from '../message/codecs.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { Telemetry } from '../telemetry/telemetry.js';
import type { Clock } from '../util/clock.js';
import { DEFAULTS } from '../util/defaults.js';
import type { Limits } from '../util/limits.js';
import { ConnectionError, printable, quote } from '../util/errors.js';
import type { Log } from '../util/logger.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import { Condition, settlesWithin } from '../util/waiting.js';
import type { CrashGuard } from './crashes/crash-guard.js';
import { Batches } from './dispatch/batches.js';
import type { Breaker, BreakerRule } from './dispatch/breaker.js';
import { createBreaker } from './dispatch/create-breaker.js';
import { Dispatcher, type Gate } from './dispatch/dispatcher.js';
import { KeyLimits, type KeyRules } from './dispatch/key-limits.js';
import { RateLimit } from './dispatch/rate-limit.js';
import { RateQueue, type SharedRateRule } from './dispatch/rate-queue.js';
import type { Mover } from './outcome/mover.js';
import type { Outcome } from './outcome/outcome.js';
import { EventJob } from './pipeline/event-job.js';
import type { Job, JobHost } from './pipeline/job.js';
import { Reader, type Read } from './pipeline/reader.js';
import { SavedWaits } from './saved-waits.js';
import { Balancer, type BalancerHost } from './source/balancer.js';
import { createSource, type Order } from './source/create-source.js';
import type { PrefetchRange } from './source/prefetch.js';
import type { BlockingKey, Source, SourceHost, SourceServices } from './source/source.js';
import type { StreamSettings } from './stream/stream-source.js';
import { Workload } from './workload.js';

export interface ConsumerServices extends SourceServices, Pick<JobHost, 'middleware' | 'outbound'> {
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
  /** Present if the first source reads a stream. */
  stream?: StreamSettings;
  tag?: string;
  priority?: number;
  /** For each source. */
  prefetch: PrefetchRange;
  concurrency: number;
  order: Order;
  /** Whether messages may wait behind others of their key, and others pass them. */
  isKeyed: boolean;
  /** Whether keys take turns, and a source takes more than its prefetch to reach the keys behind those that wait. */
  looksAhead: boolean;
  /** Whether pending retries and rate limit starts are saved in the broker, for the next instance. */
  savesWaits: boolean;
  perKey?: KeyRules;
  /** Whether a handler may end, and leave its message to be settled later. */
  isManual: boolean;
  /** A message's key, where its handler gives none. */
  keyOf?(message: ReceivedMessage): string | undefined;
  breaker?: BreakerRule;
  rateLimit?: SharedRateRule;
}

/**
 * Finds each message's handler, decodes and checks the message, and schedules it. The `Reader` only decides when a
 * message may be decoded, and then calls `read`.
 */
export interface MessageReader {
  read: Read;
  close(): void;
}

/** `recovering` covers every time that it should be consuming and is not. */
export type ConsumerState = 'consuming' | 'paused' | 'recovering' | 'stopped';

const CLOSING = 'The application is closing.';

/** Joins the parts that run one queue's handlers. A message goes from a `Source` through the `Reader` and the `Dispatcher` to a `Job`. */
export class Consumer implements JobHost, SourceHost, BalancerHost {
  readonly queue: string;
  readonly clock: Clock;
  readonly logger: Log;
  readonly telemetry: Telemetry;
  readonly middleware: JobHost['middleware'];
  readonly outbound: JobHost['outbound'];
  readonly crashGuard: CrashGuard;
  readonly sources = new Map<string, Source>();
  readonly workload: Workload;
  readonly savedWaits?: SavedWaits;
  readonly keyLimits?: KeyLimits;
  readonly breaker?: Breaker;
  readonly rateLimit?: RateLimit;
  isPaused = false;
  private readonly dispatcher: Dispatcher<Job>;
  private readonly rateQueue?: RateQueue;
  private readonly balancer?: Balancer;
  private readonly slotFreed = new Condition();
  private readonly cleanUps: (() => unknown)[];
  /** When it was started, if there was no connection then. */
  offlineStartAt?: number;
  private phase: 'new' | 'started' | 'draining' | 'drained' = 'new';
  private sequence = 0;

  constructor(
    private readonly services: ConsumerServices,
    readonly settings: ConsumerSettings,
    readonly mover: Mover,
    readerFor: (consumer: Consumer) => MessageReader,
  ) {
    const { connector, crashGuard } = services;
    const { queue, concurrency, breaker, rateLimit, perKey, instances } = settings;
    this.queue = queue;
    this.clock = connector.clock;
    this.logger = services.logger;
    this.telemetry = services.telemetry;
    this.middleware = services.middleware;
    this.outbound = services.outbound;
    this.crashGuard = crashGuard;

    const wake = (): void => this.wake();
    const promote: Dispatcher<Job>['promote'] = (matches, from) => this.dispatcher.promote(matches, from);
    const hasOtherWork = (): boolean => this.dispatcher.running.size + this.dispatcher.ready.size > 1;
    this.breaker =
      breaker && createBreaker(services, queue, breaker, { sources: this.sources, promote, wake, hasOtherWork });
    this.rateQueue = rateLimit && new RateQueue(services, rateLimit);
    this.rateLimit = rateLimit && this.rateQueue && new RateLimit(rateLimit, this.rateQueue, this.clock, wake);
    const lifeCycle: Gate<Job> = {
      admits: (job) =>
        this.isOpenTo(job) && (job.isRequest || !crashGuard.isolation.isWanted) && job.source.admitsJobs(),
      started: (job) => this.started(job),
    };
    this.savedWaits = settings.savesWaits ? new SavedWaits(services, queue) : undefined;
    const keyLimits = (this.keyLimits = perKey && new KeyLimits(perKey, this.clock, this.savedWaits));
    // The rate limit comes last, so that it asks for no permit that another gate would waste.
    const gates = [lifeCycle, keyLimits ?? [], this.breaker ?? [], this.rateLimit ?? []].flat();
    const followsArrival = concurrency === 1 && !settings.looksAhead;
    const delayOf = keyLimits && ((job: Job): number => keyLimits.delayOf(job));
    this.dispatcher = new Dispatcher<Job>({ concurrency, gates, followsArrival, delayOf }, this.clock);
    const batches = new Batches(this.clock);
    const messageReader = readerFor(this);
    this.workload = new Workload(
      new Reader(services, settings.sources.length, messageReader.read, () => batches.flush()),
      batches,
      this.dispatcher,
      this.savedWaits,
    );
    if (instances) this.balancer = new Balancer(services, this, instances);

    crashGuard.isolation.listeners.add(wake);
    this.cleanUps = [
      () => crashGuard.isolation.listeners.delete(wake),
      () => messageReader.close(),
      connector.track(() => this.workload.activities(queue)),
      connector.events.on('connect', () => void (this.sources.size === 0 && this.startSources())),
    ];
  }

  get state(): ConsumerState {
    if (this.isPaused && !this.isEnding) return 'paused';
    if (this.phase !== 'started') return 'stopped';
    return this.sources.size > 0 && this.allSources.every((source) => source.isConsuming) ? 'consuming' : 'recovering';
  }

  /** The error with which the broker refuses this consumer, if any. */
  get problem(): Error | undefined {
    return this.allSources.find(({ problem }) => problem)?.problem;
  }

  /** Why no handler can run, although it is consuming. */
  get blockedReason(): string | undefined {
    if (this.rateQueue?.problem) return this.rateQueue.problem;
    const stuck = [...this.services.republisher.stuck].find(([{ source }]) => this.sources.has(source));
    if (!stuck || this.isPaused || [...this.dispatcher.running].some((job) => !job.isDone)) return undefined;
    if (!this.workload.hasWaiting && !this.sourceOf(stuck[0]).isPrefetchExhausted) return undefined;
    return `${quote(this.queue)} is blocked by messages that cannot be republished. ${stuck[1]}`;
  }

  /** The keys that fill a look-ahead. */
  get blockingKeys(): BlockingKey[] {
    return this.allSources.flatMap((source) => (source.isLookAheadFull ? this.workload.blockingKeys(source) : []));
  }

  /** The keys of each source that have the most messages waiting. */
  get waitingKeys(): BlockingKey[] {
    return this.allSources.flatMap((source) => this.workload.blockingKeys(source));
  }

  start(): Promise<void> {
    if (this.phase === 'new') this.phase = 'started';
    if (!this.services.connector.pair) this.offlineStartAt ??= this.clock.now();
    return this.startSources();
  }

  /** No handler starts after the call. It does not wait for those that run, so a handler may await it. */
  async pause(): Promise<void> {
    if (this.isEnding) return;
    this.isPaused = true;
    this.balancer?.leave();
    await Promise.all(this.allSources.map((source) => source.stop()));
  }

  resume(): Promise<void> {
    this.isPaused = false;
    this.dispatcher.wake();
    return this.startSources();
  }

  /** Resolves to the names of the handlers that were still running after `timeout`. */
  async drain(timeout: number): Promise<string[]> {
    const { running } = this.dispatcher;
    if (!this.isEnding) this.phase = 'draining';
    this.balancer?.leave();
    this.workload.batches.flush();
    const hasBatches = this.dispatcher.waiting().some((job) => job.outlastsDrain);
    for (const source of this.allSources) void (hasBatches ? source.stopWhenIdle() : source.stop());
    for (const job of running) job.stop(CLOSING);
    // An orchestrator may kill the process before the timeout.
    const sessions = Promise.all(this.allSources.map((source) => source.endSession()));
    await this.slotFreed.until(() => running.size === 0, timeout);
    this.phase = 'drained';
    const late = [...running].filter((job) => !job.isDone);
    // They are requeued before the abort, or a handler that returns early would have its unfinished message acked.
    for (const job of late) job.source.requeue(job.messages);
    const error = new ConnectionError('The application is closing, and drainTimeout has passed.');
    for (const job of late) job.abort(error);
    for (const job of [...running]) if (job.isDone) job.release();
    // A handler that failed just now has its retry on the way to the broker.
    await settlesWithin(DEFAULTS.closeGrace, Promise.all([sessions, this.savedWaits?.flushed()]));
    await Promise.all(this.allSources.map((source) => source.drained()));
    return late.map((job) => job.handler.name);
  }

  async close(): Promise<void> {
    for (const cleanUp of this.cleanUps) cleanUp();
    for (const part of [this.breaker, this.rateLimit, this.rateQueue, this.keyLimits]) part?.close();
    await Promise.all([...this.allSources.map((source) => source.close()), this.balancer?.close()]);
    for (const source of this.allSources) this.workload.withdraw(source);
  }

  wake(): void {
    this.dispatcher.wake();
  }

  sourceOf({ source: name }: ReceivedMessage): Source {
    const source = this.sources.get(name);
    if (!source) throw new Error(`${quote(name)} is not a source of ${quote(this.queue)}.`);
    return source;
  }

  receive(message: ReceivedMessage): void {
    message.sequence = ++this.sequence;
    const crashes = message.isSuspect ? this.crashGuard.inspect(message) : undefined;
    const waits = this.savedWaits?.restore(message, this.keyLimits);
    this.workload.reader.add(message, crashes && waits ? Promise.all([crashes, waits]) : (crashes ?? waits));
    this.balancer?.watch();
  }

  /** Hands the job to the dispatcher. The caller must already have counted its messages with `Reader.charge`. */
  schedule(job: Job): void {
    const { source } = job;
    source.watch(job.first.receivedAt);
    if (job.key !== undefined && !job.isRepeat) source.sawKey(job.key);
    this.keyLimits?.setConcurrency(job);
    if (job.holdsKey && job.key !== undefined) this.keyLimits?.hold(job.key, job.notBefore);
    if (source.holds(job.first)) this.workload.add(job);
    else source.requeue(this.workload.discard(job));
  }

  mayStart(job: Job): boolean {
    return this.isOpenTo(job) && job.source.holds(job.first);
  }

  /**
   * Retries or dead-letters a message whose outcome the caller has set with `claim`. Its bytes count against
   * `limits.consumerBytes` until the broker confirms the copy.
   */
  async move(message: ReceivedMessage, outcome: Outcome, after?: Promise<void>): Promise<boolean> {
    this.workload.reader.charge(message);
    const isMoved = await this.mover.move(message, outcome, after);
    this.workload.reader.release([message]);
    return isMoved;
  }

  release(job: Job): void {
    if (!job.isRequest) this.crashGuard.isolation.ended();
    this.dispatcher.release(job);
    this.workload.reader.release(job.messages);
    job.source.jobEnded(job.startedAt, job.first.channel);
    this.slotFreed.changed();
  }

  lost(source: Source, cause: Error): void {
    const running = this.workload.runningOf(source).filter((job) => !job.isDone);
    const waiting = this.workload.withdraw(source);
    for (const message of waiting) message.claim('handed-back');
    const now = this.clock.now();
    const held = [...waiting, ...running.flatMap((job) => job.messages)];
    const heldFor = now - held.reduce((first, { receivedAt }) => Math.min(first, receivedAt), Infinity);
    const timeout = heldFor > 0 ? source.ackTimeout.suspect(cause, heldFor) : undefined;
    const error = new ConnectionError(`The message goes back to ${quote(this.queue)}: ${printable(cause.message)}.`, {
      cause,
    });
    for (const job of running) {
      const hasCausedIt = timeout !== undefined && job.runningFor >= timeout * CONSUMING.shareOfAckTimeout;
      if (hasCausedIt && job instanceof EventJob && job.awaitsAck) this.failWhenRedelivered(job, timeout);
      else job.abort(error);
    }
  }

  renewed(source: Source, time: number): void {
    const { ackTimeout } = source;
    const running = this.workload.runningOf(source);
    for (const message of [...this.workload.waitingOf(source), ...running.flatMap((job) => job.messages)])
      message.receivedAt = time;
    // The broker can no longer tell that a handler hangs.
    for (const job of running)
      if (job instanceof EventJob && job.awaitsAck && job.runningFor >= ackTimeout.value)
        void job.timeOut(ackTimeout.errorFor(job.handler.name, ackTimeout.value));
  }

  canHandOver(source: Source): boolean {
    const { deliveryLimit } = source;
    if (this.settings.isManual && this.workload.awaitsManualAck(source)) return false;
    if (deliveryLimit.value === Infinity) return true;
    return (
      deliveryLimit.value > 0 && !this.workload.waitingOf(source).some((message) => deliveryLimit.isNearFor(message))
    );
  }

  handOver(source: Source): void {
    source.handOver();
    for (const job of this.workload.runningOf(source)) job.stop('Another instance is taking over its queue.');
  }

  private get allSources(): Source[] {
    return [...this.sources.values()];
  }

  private get isEnding(): boolean {
    return this.phase === 'draining' || this.phase === 'drained';
  }

  private isOpenTo(job: Job): boolean {
    return !this.isPaused && (this.phase === 'started' || (this.phase === 'draining' && job.outlastsDrain));
  }

  private async startSources(): Promise<void> {
    const { services, settings, sources } = this;
    const isWanted = (): boolean => this.phase === 'started' && !this.isPaused;
    if (!isWanted() || (sources.size === 0 && !services.connector.pair)) return;
    const { queue, prefetch, tag, priority, isManual } = settings;
    const options = { consumerTag: tag, arguments: { 'x-priority': priority } };
    for (const name of sources.size === 0 ? settings.sources : [])
      sources.set(name, createSource(services, this, { name, queue, prefetch, options, isManual }, settings));
    await Promise.all(this.allSources.map((source) => source.start()));
    if (isWanted()) await this.balancer?.join();
  }

  private started(job: Job): void {
    job.startedAt = this.clock.now();
    job.source.jobStarted();
    if (!job.isRequest) this.crashGuard.isolation.started();
    if (this.phase === 'draining') job.stop(CLOSING);
  }

  /** A handler that has outlasted the ack timeout has failed, but its message can be settled only when it comes again. */
  private failWhenRedelivered(job: EventJob, timeout: number): void {
    const { ackTimeout } = job.source;
    const { name } = job.handler;
    const ended = job.timeOut(ackTimeout.errorFor(name, timeout));
    // This entry remains if another instance gets the message. So it must not hold the error, whose stack would keep
    // the closed channel in memory.
    this.workload.requeued.remember(job, () => ended.then(() => Promise.reject(ackTimeout.errorFor(name, timeout))));
  }
}
