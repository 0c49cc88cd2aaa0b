import type { Activity } from '../broker/port.js';
import type { Codecs } from '../message/codecs.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { Telemetry } from '../telemetry/telemetry.js';
import type { Clock } from '../util/clock.js';
import { CONSUMING, DEFAULTS, type Limits } from '../util/defaults.js';
import { ConnectionError, printable, quote } from '../util/errors.js';
import type { Log } from '../util/logger.js';
import { Condition, settlesWithin } from '../util/waiting.js';
import type { CrashGuard } from './crashes/crash-guard.js';
import { Batches } from './dispatch/batches.js';
import type { Breaker, BreakerRule } from './dispatch/breaker.js';
import { createBreaker } from './dispatch/create-breaker.js';
import { Dispatcher, type Gate } from './dispatch/dispatcher.js';
import { RateLimit } from './dispatch/rate-limit.js';
import { RateQueue, type SharedRateRule } from './dispatch/rate-queue.js';
import type { Mover } from './outcome/mover.js';
import type { DeadLetter, RunAgain } from './outcome/outcome.js';
import { EventJob } from './pipeline/event-job.js';
import type { Job, JobHost } from './pipeline/job.js';
import { Reader, type Read } from './pipeline/reader.js';
import { RequeuedJobs } from './pipeline/requeued-jobs.js';
import { Balancer, type BalancerHost } from './source/balancer.js';
import { createSource, type Order } from './source/create-source.js';
import type { PrefetchRange } from './source/prefetch.js';
import type { Source, SourceHost, SourceServices } from './source/source.js';

export interface ConsumerServices extends SourceServices, Pick<JobHost, 'middleware' | 'outbound' | 'telemetry'> {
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
  order: Order;
  /** Whether messages may wait behind others of their key, and others pass them. */
  isKeyed: boolean;
  /** Whether a handler may end, and leave its message to be settled later. */
  isManual: boolean;
  /** A message's key, where its handler gives none. */
  keyOf?(message: ReceivedMessage): string | undefined;
  breaker?: BreakerRule;
  rateLimit?: SharedRateRule;
}

/** Finds each message's handler, decodes and checks the message, and schedules it. */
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
  readonly reader: Reader;
  readonly batches: Batches;
  readonly requeued = new RequeuedJobs();
  readonly breaker?: Breaker;
  readonly rateLimit?: RateLimit;
  isPaused = false;
  private readonly dispatcher: Dispatcher<Job>;
  private readonly rateQueue?: RateQueue;
  private readonly balancer?: Balancer;
  private readonly slotFreed = new Condition();
  private readonly cleanUps: (() => unknown)[];
  private phase: 'new' | 'started' | 'draining' | 'drained' = 'new';
  private sequence = 0;

  constructor(
    private readonly services: ConsumerServices,
    readonly settings: ConsumerSettings,
    readonly mover: Mover,
    readerFor: (consumer: Consumer) => MessageReader,
  ) {
    const { connector, crashGuard } = services;
    const { queue, concurrency, breaker, rateLimit, instances } = settings;
    this.queue = queue;
    this.clock = connector.clock;
    this.logger = services.logger;
    this.telemetry = services.telemetry;
    this.middleware = services.middleware;
    this.outbound = services.outbound;
    this.crashGuard = crashGuard;

    const wake = (): void => this.dispatcher.wake();
    const promote: Dispatcher<Job>['promote'] = (matches, from) => this.dispatcher.promote(matches, from);
    const hasOtherWork = (): boolean => this.dispatcher.running.size + this.dispatcher.readyCount > 1;
    this.breaker =
      breaker && createBreaker(services, queue, breaker, { sources: this.sources, promote, wake, hasOtherWork });
    this.rateQueue = rateLimit && new RateQueue(services, rateLimit);
    this.rateLimit = rateLimit && this.rateQueue && new RateLimit(rateLimit, this.rateQueue, this.clock, wake);
    const lifeCycle: Gate<Job> = {
      admits: (job) => this.isOpenTo(job) && (job.isRequest || !crashGuard.isolation.isWanted),
      started: (job) => this.started(job),
    };
    // The rate limit comes last, so that it asks for no permit that another gate would waste.
    const gates = [lifeCycle, this.breaker ?? [], this.rateLimit ?? []].flat();
    this.dispatcher = new Dispatcher(
      { concurrency, gates, followsArrival: concurrency === 1 && !instances },
      this.clock,
    );
    this.batches = new Batches(this.clock);
    const messageReader = readerFor(this);
    this.reader = new Reader(services, messageReader.read, () => this.batches.flush());
    if (instances) this.balancer = new Balancer(services, this, instances);

    crashGuard.isolation.listeners.add(wake);
    this.cleanUps = [
      () => crashGuard.isolation.listeners.delete(wake),
      () => messageReader.close(),
      connector.track(() => this.activities()),
      connector.events.on('connect', () => void (this.sources.size === 0 && this.startSources())),
    ];
  }

  get state(): ConsumerState {
    if (this.isPaused && !this.isEnding) return 'paused';
    if (this.phase !== 'started') return 'stopped';
    return this.sources.size > 0 && this.allSources.every((source) => source.isConsuming) ? 'consuming' : 'recovering';
  }

  /** Why the broker turns it down. */
  get problem(): Error | undefined {
    return this.allSources.find(({ problem }) => problem)?.problem;
  }

  /** Why no handler can run, although it is consuming. */
  get blockedReason(): string | undefined {
    if (this.rateQueue?.problem) return this.rateQueue.problem;
    const stuck = [...this.services.republisher.stuck].find(([{ source }]) => this.sources.has(source));
    if (!stuck || this.isPaused || [...this.dispatcher.running].some((job) => !job.isDone)) return undefined;
    if (!this.hasWaiting && !this.sourceOf(stuck[0]).isPrefetchExhausted) return undefined;
    return `${quote(this.queue)} is held up by messages that cannot be moved on. ${stuck[1]}`;
  }

  get hasWork(): boolean {
    return this.dispatcher.running.size > 0 || this.hasWaiting;
  }

  get isBusy(): boolean {
    return !this.dispatcher.hasFreeSlot;
  }

  start(): Promise<void> {
    if (this.phase === 'new') this.phase = 'started';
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
    this.batches.flush();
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
    await settlesWithin(DEFAULTS.closeGrace, sessions);
    return late.map((job) => job.handler.name);
  }

  async close(): Promise<void> {
    for (const cleanUp of this.cleanUps) cleanUp();
    for (const part of [this.breaker, this.rateLimit, this.rateQueue]) part?.close();
    await Promise.all([...this.allSources.map((source) => source.close()), this.balancer?.close()]);
    for (const source of this.allSources) this.withdraw(source);
  }

  sourceOf({ source: name }: ReceivedMessage): Source {
    const source = this.sources.get(name);
    if (!source) throw new Error(`${quote(name)} is no source of ${quote(this.queue)}.`);
    return source;
  }

  receive(message: ReceivedMessage): void {
    message.sequence = ++this.sequence;
    this.reader.add(message);
    this.balancer?.watch();
  }

  /** The `Reader` has been charged for its messages. */
  schedule(job: Job): void {
    const { source } = job;
    source.watch();
    if (source.holds(job.first)) this.dispatcher.add(job);
    else source.requeue(this.discard(job));
  }

  mayStart(job: Job): boolean {
    return this.isOpenTo(job) && job.source.holds(job.first);
  }

  /** The caller has claimed the message. Its bytes count against the budget until its copy is safe. */
  async move(message: ReceivedMessage, outcome: RunAgain | DeadLetter, after?: Promise<void>): Promise<void> {
    this.reader.charge(message);
    await this.mover.move(message, outcome, after);
    this.reader.release([message]);
  }

  release(job: Job): void {
    if (!job.isRequest) this.crashGuard.isolation.ended();
    this.dispatcher.release(job);
    this.reader.release(job.messages);
    job.source.jobEnded(job.startedAt);
    this.slotFreed.changed();
  }

  waitingOf({ name }: Source): ReceivedMessage[] {
    const messages = [...this.dispatcher.waiting().flatMap((job) => job.messages), ...this.reader.waiting];
    return messages.filter(({ source }) => source === name);
  }

  withdraw(source: Source): ReceivedMessage[] {
    const undecoded = this.reader.take(source.name);
    const batched = this.batches.take(source.name);
    const scheduled = this.dispatcher.withdraw((job) => job.source === source).flatMap((job) => this.discard(job));
    this.reader.release(batched);
    return [...scheduled, ...batched, ...undecoded];
  }

  lost(source: Source, cause: Error): void {
    const running = this.runningOf(source).filter((job) => !job.isDone);
    const waiting = this.withdraw(source);
    for (const message of waiting) message.claim('handed-back');
    const now = this.clock.now();
    const held = [...waiting, ...running.flatMap((job) => job.messages)];
    const heldFor = now - held.reduce((first, { receivedAt }) => Math.min(first, receivedAt), Infinity);
    const timeout = heldFor > 0 ? source.ackTimeout.suspect(cause, heldFor) : undefined;
    const error = new ConnectionError(`The message goes back to ${quote(this.queue)}: ${printable(cause.message)}.`, {
      cause,
    });
    for (const job of running) {
      const hasCausedIt = timeout !== undefined && now - job.startedAt >= timeout * CONSUMING.shareOfAckTimeout;
      if (hasCausedIt && job instanceof EventJob && job.awaitsAck) this.failWhenRedelivered(job, timeout);
      else job.abort(error);
    }
  }

  canHandOver(source: Source): boolean {
    const jobs = this.dispatcher.waiting().filter((job) => job.source === source);
    // A retry that keeps its place would lose its time and its count.
    if (jobs.some((job) => job.isRepeat)) return false;
    const waiting = this.waitingOf(source);
    if (waiting.some((message) => source.deliveryLimit.isNearFor(message)) || source.deliveryLimit.value === 0)
      return false;
    const held = [
      ...this.runningOf(source).flatMap((job) => job.messages),
      ...waiting,
      ...this.batches.messagesOf(source.name),
    ];
    // Any further message is one that a handler has yet to ack by hand.
    return (
      !this.settings.isManual || source.unsettledCount <= held.filter(({ outcome }) => outcome === undefined).length
    );
  }

  busySince(source: Source): number {
    return this.runningOf(source).reduce((first, { startedAt }) => Math.min(first, startedAt), Number.MAX_VALUE);
  }

  handOver(source: Source): void {
    void source.restart();
    for (const job of this.runningOf(source)) job.stop('Another instance is taking over its queue.');
  }

  private get allSources(): Source[] {
    return [...this.sources.values()];
  }

  private get isEnding(): boolean {
    return this.phase === 'draining' || this.phase === 'drained';
  }

  private get hasWaiting(): boolean {
    return this.dispatcher.hasWaiting || this.reader.waiting.length > 0;
  }

  private isOpenTo(job: Job): boolean {
    return !this.isPaused && (this.phase === 'started' || (this.phase === 'draining' && job.outlastsDrain));
  }

  private async startSources(): Promise<void> {
    const { services, settings, sources } = this;
    const isWanted = (): boolean => this.phase === 'started' && !this.isPaused;
    if (!isWanted() || (sources.size === 0 && !services.connector.pair)) return;
    const { queue, prefetch, tag, priority, order, isManual } = settings;
    const options = { consumerTag: tag, arguments: { 'x-priority': priority } };
    for (const name of sources.size === 0 ? settings.sources : [])
      sources.set(name, createSource(services, this, { name, queue, prefetch, options, isManual }, order));
    await Promise.all(this.allSources.map((source) => source.start()));
    if (isWanted()) await this.balancer?.join();
  }

  private started(job: Job): void {
    job.startedAt = this.clock.now();
    job.source.jobStarted();
    if (!job.isRequest) this.crashGuard.isolation.started();
    if (this.phase === 'draining') job.stop(CLOSING);
  }

  private runningOf(source: Source): Job[] {
    return [...this.dispatcher.running].filter((job) => job.source === source);
  }

  /** For a job that will not start. Returns its messages. */
  private discard(job: Job): readonly ReceivedMessage[] {
    if (job.isRepeat) this.requeued.remember(job);
    this.reader.release(job.messages);
    return job.messages;
  }

  /** A handler that has outlasted the ack timeout has failed, but its message can be settled only when it comes again. */
  private failWhenRedelivered(job: EventJob, timeout: number): void {
    const error = job.source.ackTimeout.errorFor(job.handler.name, timeout);
    const ended = job.timeOut(error);
    this.requeued.remember(job, () => ended.then(() => Promise.reject(error)));
  }

  private activities(): Activity[] {
    const name = quote(this.queue);
    const activities = [...this.dispatcher.running]
      .filter((job) => !job.isDone)
      .map((job): Activity => ({
        description: `${job.handler.name} on ${name}`,
        kind: job.activityKind,
        subject: job,
      }));
    const { activityKind } = this.reader;
    if (activityKind) activities.push({ description: `decoding a message of ${name}`, kind: activityKind });
    if (this.batches.isAboutToFlush) activities.push({ description: `a part batch on ${name}`, kind: 'waiting' });
    return activities;
  }
}
