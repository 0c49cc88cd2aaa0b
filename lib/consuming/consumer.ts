import type { Activity } from '../broker/port.js';
import type { Clock, Timer } from '../core/clock.js';
import { ConnectionError, printable, quote } from '../core/errors.js';
import { Condition } from '../core/waiting.js';
import type { Telemetry } from '../telemetry/telemetry.js';
import { Batches } from './batches.js';
import type { Job, JobHost } from './job.js';
import type { ReceivedMessage } from './received-message.js';
import { admitAll, Scheduler } from './scheduler.js';
import { Subscription, type SubscriptionServices } from './subscription.js';

export interface ConsumerSettings {
  queue: string;
  prefetch: number;
  concurrency: number;
  /** Whether messages that keep coming back may run out of order. */
  spreadsSuspects: boolean;
  /** Settles the message, or schedules a job that will. Must not throw. */
  dispatch(message: ReceivedMessage, consumer: Consumer): void;
}

/** `recovering` covers every time that it should be consuming and is not. */
export type ConsumerState = 'consuming' | 'paused' | 'recovering' | 'stopped';

const SUSPECT_AFTER = 3;
const SUSPECT_SPREAD = 1000;

/** Runs the handlers of one queue: starts, pauses and drains them. */
export class Consumer implements JobHost {
  readonly clock: Clock;
  readonly telemetry: Telemetry;
  readonly subscription: Subscription;
  readonly batches: Batches;
  private readonly scheduler: Scheduler;
  private readonly suspects = new Map<ReceivedMessage, Timer>();
  private readonly progress = new Condition();
  private readonly stopTracking: () => void;
  private phase: 'new' | 'started' | 'draining' = 'new';
  private isPaused = false;

  constructor(
    services: SubscriptionServices & { telemetry: Telemetry },
    private readonly settings: ConsumerSettings,
  ) {
    this.clock = services.link.clock;
    this.telemetry = services.telemetry;
    this.scheduler = new Scheduler(settings.concurrency);
    this.batches = new Batches(this.clock);
    this.stopTracking = services.link.track(() => this.activities());
    this.subscription = new Subscription(services, {
      queue: settings.queue,
      prefetch: settings.prefetch,
      receive: (message) => this.receive(message),
      lost: (cause) => {
        this.takeWaiting();
        this.abortRunning(`The message goes back to ${quote(settings.queue)}: ${printable(cause.message)}.`, cause);
      },
    });
  }

  get state(): ConsumerState {
    if (this.isPaused && this.phase !== 'draining') return 'paused';
    if (this.phase !== 'started') return 'stopped';
    return this.subscription.isConsuming ? 'consuming' : 'recovering';
  }

  start(): Promise<void> {
    if (this.phase === 'new') this.phase = 'started';
    return this.isPaused ? Promise.resolve() : this.resume();
  }

  /** No handler starts after the call. It does not wait for those that run, so a handler may await it. */
  async pause(): Promise<void> {
    if (this.phase === 'draining') return;
    this.isPaused = true;
    this.scheduler.admit(() => false);
    await this.subscription.stop();
    this.handBackIfStopped();
  }

  async resume(): Promise<void> {
    this.isPaused = false;
    if (this.phase !== 'started') return;
    this.scheduler.admit(admitAll);
    await this.subscription.start();
  }

  /** Resolves to the names of the handlers that were still running after `timeout`. */
  async drain(timeout: number): Promise<string[]> {
    this.phase = 'draining';
    this.scheduler.admit((job) => job.outlastsDrain && !this.isPaused);
    this.batches.flush();
    void this.subscription.stop().then(() => this.handBackIfStopped());
    await this.progress.until(() => this.scheduler.running.size === 0, timeout);
    this.scheduler.admit(() => false);
    const late = Array.from(this.scheduler.running, (job) => job.handler.name);
    // First, or a handler that returns early at the abort would have its unfinished message acked.
    for (const { messages } of this.scheduler.running) for (const message of messages) message.handBack();
    this.abortRunning('The application is closing, and drainTimeout has passed.');
    return late;
  }

  async close(): Promise<void> {
    this.stopTracking();
    this.handBack();
    await this.subscription.close();
  }

  schedule(job: Job): void {
    this.scheduler.add(job);
  }

  finished(job: Job): void {
    this.scheduler.finished(job);
    if (this.scheduler.running.size > 0) return;
    this.handBackIfStopped();
    this.progress.changed();
  }

  private receive(message: ReceivedMessage): void {
    if (this.phase === 'draining') return message.handBack();
    if (!this.settings.spreadsSuspects || message.deliveryCount < SUSPECT_AFTER)
      return this.settings.dispatch(message, this);
    // A message that kills the process uses up its neighbours' deliveries too. Spread out, they finish before it.
    const timer = this.clock.setTimer(Math.random() * SUSPECT_SPREAD, () => {
      this.suspects.delete(message);
      this.settings.dispatch(message, this);
    });
    this.suspects.set(message, timer);
  }

  /** Not before the running ones end: another instance would overtake them. */
  private handBackIfStopped(): void {
    const { isWanted, isConsuming } = this.subscription;
    if (!isWanted && !isConsuming && this.scheduler.running.size === 0) this.handBack();
  }

  private handBack(): void {
    for (const message of this.takeWaiting().sort((a, b) => a.delivery.tag - b.delivery.tag)) message.handBack();
  }

  private takeWaiting(): ReceivedMessage[] {
    const waiting = [
      ...this.scheduler.takeWaiting().flatMap((job) => job.messages),
      ...this.batches.take(),
      ...this.suspects.keys(),
    ];
    for (const timer of this.suspects.values()) timer.cancel();
    this.suspects.clear();
    return waiting;
  }

  private abortRunning(reason: string, cause?: Error): void {
    if (this.scheduler.running.size === 0) return;
    const error = new ConnectionError(reason, { cause });
    for (const job of [...this.scheduler.running]) job.abort(error);
  }

  private activities(): Activity[] {
    const queue = quote(this.settings.queue);
    const activities = Array.from(this.scheduler.running, (job): Activity => ({
      description: `${job.handler.name} on ${queue}`,
      kind: job.hasDeadline ? 'running-to-deadline' : 'running',
    }));
    if (this.batches.isAboutToFlush) activities.push({ description: `a part batch on ${queue}`, kind: 'waiting' });
    if (this.suspects.size > 0) activities.push({ description: `redelivered messages on ${queue}`, kind: 'waiting' });
    return activities;
  }
}
