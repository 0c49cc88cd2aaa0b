import type { Unsubscribable } from 'rxjs';
import type { Activity } from '../../broker/port.js';
import type { Operation, Telemetry } from '../../telemetry/telemetry.js';
import type { Clock, Timer } from '../../util/clock.js';
import {
  RabbitContext,
  type AroundHandler,
  type ContextJob,
  type ContextPublisher,
  type Settlement,
  type TransactionalJob,
  type TransactionScope,
} from '../context.js';
import { failure, MiddlewareRun, type Ending, type Layered, type Next } from './middleware-run.js';
import type { Messages, ReceivedMessage } from '../../receiving/received-message.js';
import type { Log } from '../../util/logger.js';
import { ignore } from '../../util/waiting.js';
import type { CrashGuard } from '../crashes/crash-guard.js';
import type { Breaker } from '../dispatch/breaker.js';
import type { Dispatchable } from '../dispatch/dispatcher.js';
import type { KeyedJob, KeyLimits, KeyPermit } from '../dispatch/key-limits.js';
import type { SavedWaits } from '../saved-waits.js';
import type { Permit, RateLimit } from '../dispatch/rate-limit.js';
import type { Mover } from '../outcome/mover.js';
import type { Source } from '../source/source.js';
import type { Reader } from './reader.js';
import { fieldsOf } from '../../util/errors.js';

/** Calls user code, and reports to the job how that went. */
export type Invoke = (payload: unknown, context: RabbitContext, job: Job) => void;

export interface Callable {
  /** `Class.method`, for logs and errors. */
  name: string;
  invoke: Invoke;
  /** The transaction of `@Inbox`, inside the application's middleware. */
  around?: AroundHandler;
}

export interface JobHost {
  readonly clock: Clock;
  readonly telemetry: Telemetry;
  readonly outbound: ContextPublisher;
  /** Outermost first. */
  readonly middleware: readonly { receive?(context: RabbitContext, next: Next): Promise<void> }[];
  readonly logger: Log;
  readonly workload: { readonly reader: Pick<Reader, 'charge'> };
  readonly keyLimits?: Pick<KeyLimits, 'enter' | 'ended' | 'hold' | 'saveAgainIfLate' | 'isUnsaved'>;
  readonly savedWaits?: Pick<SavedWaits, 'saveRetry' | 'clearRetry'>;
  readonly mover: Pick<Mover, 'describe'>;
  readonly crashGuard: Pick<CrashGuard, 'watch'>;
  readonly breaker?: Pick<Breaker, 'isOpen' | 'ended' | 'stillAdmits'>;
  readonly rateLimit?: Pick<RateLimit, 'isValid' | 'renew'>;
  sourceOf(message: ReceivedMessage): Source;
  schedule(job: Job): void;
  /** For a job that had to wait after it got its slot. */
  mayStart(job: Job): boolean;
  move: Mover['move'];
  /** Frees the job's slot for another job. */
  release(job: Job): void;
}

/** Whether an error is the signal's reason, or what Node's own functions throw for it. */
export const isAbort = (error: unknown, signal: AbortSignal): boolean =>
  error === signal.reason || fieldsOf(error).name === 'AbortError';

const hasCrashScore = ({ crashScore }: ReceivedMessage): boolean => crashScore !== undefined;

function ignoringErrors(teardown: () => void): void {
  try {
    teardown();
  } catch {
    // The outcome is decided, and users' teardown code must not undo that.
  }
}

/**
 * One run of a handler, for one message or one batch. Several things can end a job, such as its result or a timeout,
 * and only the first counts.
 */
export abstract class Job implements Dispatchable<Job>, KeyedJob, Layered, ContextJob, TransactionalJob {
  key?: string;
  notBefore = 0;
  before?: Job;
  behind?: Job;
  turn = 0;
  permit?: Permit;
  keyPermit?: KeyPermit;
  keyConcurrency = 1;
  /** No other job of its key starts before `notBefore`. */
  holdsKey = false;
  readonly first: ReceivedMessage;
  readonly source: Source;
  /** On the broker's clock. */
  startedAt = 0;
  isDone = false;
  hasSucceeded = false;
  holdsSlot = true;
  /** What the handler threw, before exception filters replaced or swallowed it. */
  caught?: { error: unknown };
  /** A guard or pipe rejected the message, so a retry would change nothing. */
  isRefused = false;
  /** The method's own promise, where an interceptor hides it behind an Observable. */
  pending?: Promise<unknown>;
  scope?: TransactionScope;
  /** Why its signal has aborted. Reading this avoids the cost of creating the signal. */
  abortReason?: Error;
  onEnd?: () => void;
  readonly context: RabbitContext;

  protected subscriptions?: Unsubscribable[];
  private timer?: Timer;
  /** Frees the slot of a handler that ignores its signal. */
  private overtime?: Timer;
  private controller?: AbortController;
  private stopReason?: Error;
  private stopController?: AbortController;
  /** Set while it waits for the crash guard or the rate limit. */
  private waitKind?: Activity['kind'];
  private cancelWait?: (reason: Error) => void;
  private endWatch?: (hasRun: boolean) => void;
  private operation?: Operation;
  private middleware?: MiddlewareRun;

  constructor(
    protected readonly host: JobHost,
    readonly handler: Callable,
    readonly messages: Messages,
    public payload: unknown,
  ) {
    this.first = messages[0];
    this.source = host.sourceOf(this.first);
    this.context = new RabbitContext(this, messages);
  }

  get sequence(): number {
    return this.first.sequence;
  }

  get isRequest(): boolean {
    return false;
  }

  /** Whether it is a retry or deferral in place, whose attempt number and due time only this consumer knows. */
  get isRepeat(): boolean {
    return false;
  }

  get stopping(): AbortSignal {
    this.stopController ??= new AbortController();
    if (this.stopReason) this.stopController.abort(this.stopReason);
    return this.stopController.signal;
  }

  /** Made on first use: most handlers never ask. */
  get signal(): AbortSignal {
    this.controller ??= new AbortController();
    if (this.abortReason) this.controller.abort(this.abortReason);
    return this.controller.signal;
  }

  get outbound(): ContextPublisher {
    return this.host.outbound;
  }

  get isTransactional(): boolean {
    return this.handler.around !== undefined;
  }

  get activityKind(): Activity['kind'] {
    return this.waitKind ?? (this.timer ? 'running-to-deadline' : 'running');
  }

  /** How long its handler has been running. A wait for the crash guard or the rate limit is not the handler's time. */
  get runningFor(): number {
    return this.waitKind ? 0 : this.host.clock.now() - this.startedAt;
  }

  /** Whether it runs even though the application is closing. */
  get outlastsDrain(): boolean {
    return false;
  }

  start(): void {
    if (this.keyPermit?.saved || this.messages.some(hasCrashScore)) void this.prepareAndBegin();
    else this.begin();
  }

  /** Whether a rate limit applies, so that the method must be called through `enterMethod`. */
  get isRateLimited(): boolean {
    return this.permit !== undefined || this.keyPermit?.log !== undefined;
  }

  /** Makes the job fail with this error when it starts. Only `EventJob` needs it, for `perKey`. */
  failWith(_error: unknown): void {}

  /** Calls the user's method, after waiting for a new permit if that of the rate limit has lapsed. */
  enterMethod(method: () => unknown): unknown {
    const { rateLimit, keyLimits } = this.host;
    if (!rateLimit || !this.permit || rateLimit.isValid(this.permit))
      return keyLimits ? keyLimits.enter(this, method) : method();
    this.pauseTimeout();
    return this.renewPermit(rateLimit).then(() => {
      this.startedAt = this.host.clock.now();
      this.startTimeout();
      return this.enterMethod(method);
    });
  }

  /** Aborts `context.stopping`, which asks a long handler to end soon. The job itself goes on. */
  stop(reason: string): void {
    this.stopReason ??= new DOMException(reason, 'AbortError');
    this.stopController?.abort(this.stopReason);
  }

  protected abstract begin(): void;
  abstract settle(message: ReceivedMessage, settlement: Settlement): void;
  /** Called when the handler and its middleware have ended, even if a timeout has already ended the job. */
  abstract end(ending: Ending): void;

  get depth(): number {
    return this.host.middleware.length + (this.handler.around ? 1 : 0);
  }

  callLayer(index: number, next: Next): Promise<void> {
    const layer = this.host.middleware[index];
    if (!layer) return this.handler.around!(this.context, next, this);
    return layer.receive ? layer.receive(this.context, next) : next();
  }

  callHandler(): void {
    this.caught = undefined;
    if (this.isDone) this.error(this.abortReason);
    else this.invoke();
  }

  /** The handler emitted a value. */
  next(_value: unknown): void {}

  /** The handler returned this one value. */
  result(value: unknown): void {
    // A filter that only logs must not turn a failure into a success.
    if (this.caught && !this.acceptsFromFilter(value)) this.error(this.caught.error);
    else this.handlerEnded({ kind: 'returned', value });
  }

  complete(): void {
    if (this.caught) this.error(this.caught.error);
    else this.handlerEnded({ kind: 'completed' });
  }

  error(filtered: unknown): void {
    const { caught, isRefused } = this;
    this.unfollow();
    this.handlerEnded({ kind: 'failed', thrown: caught ? caught.error : filtered, filtered, isRefused });
  }

  /** Backpressure for streamed replies. If it returns a promise, the handler's iterator waits for it. */
  backlog(): Promise<unknown> | undefined {
    return undefined;
  }

  /** Keeps the subscription to the handler's Observable or iterator until the job ends. */
  follow(source: Unsubscribable): void {
    (this.subscriptions ??= []).push(source);
    if (this.isDone) this.stopFollowing();
  }

  /** Gives the handler its whole `timeout`, from now. */
  startTimeout(): void {}

  clearDeadline(): void {
    this.timer?.cancel();
    this.timer = undefined;
  }

  /** Aborts `context.signal`, because its messages have been requeued. */
  abort(reason: Error): void {
    this.abortSignal(reason);
  }

  /** Frees its slot and key, and waits no longer for a handler that runs on past its end. */
  release(): void {
    if (this.isDone) this.stopWaitingForHandler();
    if (!this.holdsSlot) return;
    this.holdsSlot = false;
    this.overtime?.cancel();
    this.endWatch?.(true);
    this.host.keyLimits?.ended(this);
    this.host.release(this);
  }

  /** Like `release`, but the job may first wait for what it has sent to the broker. */
  protected releaseWhenSafe(): void {
    this.release();
  }

  /** Whether an exception filter's value stands in for the failure. */
  protected acceptsFromFilter(_value: unknown): boolean {
    return false;
  }

  /** Ends the job without running it, and schedules its messages again. Only events are postponed. */
  protected postpone(): void {}

  /** Whether its messages are acked before the handler runs. */
  protected get acksEarly(): boolean {
    return false;
  }

  /** Stops the `timeout` during a wait that is not the handler's own, such as for a rate limit. */
  protected pauseTimeout(): void {}

  /** Whether the handler gave up because `context.stopping` had aborted. */
  protected isStoppedBy(error: unknown): boolean {
    const signal = this.stopController?.signal;
    return signal?.aborted === true && isAbort(error, signal);
  }

  protected inHandlerContext(task: () => void): void {
    if (this.middleware?.inContext) this.middleware.inContext(task);
    else task();
  }

  protected abortSignal(reason: Error): void {
    this.abortReason ??= reason;
    this.cancelWait?.(this.abortReason);
    this.scope?.interrupt?.(this.abortReason);
    this.controller?.abort(this.abortReason);
  }

  protected call(): void {
    this.operation = this.host.telemetry.processAll(this.messages);
    if (this.operation) this.operation.run(() => this.runMiddlewareAndHandler());
    else this.runMiddlewareAndHandler();
  }

  /** Replaces any earlier deadline. */
  protected setDeadline(delay: number, expire: () => void): void {
    this.timer?.cancel();
    this.timer = this.host.clock.setTimer(delay, expire);
  }

  private unfollow(): void {
    if (this.subscriptions)
      for (const source of this.subscriptions.splice(0)) ignoringErrors(() => source.unsubscribe());
  }

  protected finish(outcome?: string, error?: unknown): void {
    this.conclude(outcome, error);
    this.releaseWhenSafe();
  }

  /** Ends it at a deadline. A promise cannot be stopped, so the handler keeps its slot until it ends, or for `overtime`. */
  protected overrun(outcome: string | undefined, error: Error, overtime: number): void {
    this.overtime = this.host.clock.setTimer(overtime, () => {
      this.stopWaitingForHandler();
      this.releaseWhenSafe();
    });
    this.conclude(outcome, error);
    this.abortSignal(error);
    if (this.subscriptions) this.stopFollowing();
  }

  /**
   * Marks the job as done, and reports that to telemetry and the breaker. Unlike `finish`, it does not free the job's
   * slot.
   */
  private conclude(outcome?: string, error?: unknown): void {
    if (this.isDone) return;
    this.isDone = true;
    this.timer?.cancel();
    if (this.operation)
      for (const message of this.messages) this.operation.end(outcome ?? message.outcome ?? 'unsettled', error);
    this.unfollow();
    if (this.onEnd) ignoringErrors(this.onEnd);
    this.host.breaker?.ended(this, this.hasSucceeded);
  }

  /** Lets the middleware unwind, so that an `@Inbox` transaction does not stay open under a handler that hangs. */
  private stopWaitingForHandler(): void {
    this.middleware?.handlerEnded(failure(this.abortReason));
  }

  private async renewPermit(rateLimit: Pick<RateLimit, 'renew'>): Promise<void> {
    this.waitKind = 'waiting';
    this.permit = await new Promise<Permit>((resolve, reject) => {
      if (this.abortReason) return reject(this.abortReason);
      const cancel = rateLimit.renew(resolve);
      this.cancelWait = (reason) => (cancel(), reject(reason));
    }).finally(() => (this.waitKind = this.cancelWait = undefined));
  }

  /** Waits until the crash guard and the key's rate limit have recorded the start in the broker, and then begins. */
  private async prepareAndBegin(): Promise<void> {
    const { breaker, clock, keyLimits, rateLimit } = this.host;
    const watched = this.messages.filter(hasCrashScore);
    this.waitKind = 'running-to-deadline';
    await this.keyPermit?.saved;
    if (watched.length > 0) this.endWatch = await this.host.crashGuard.watch(watched, !this.isRequest);
    // The waits above may have made the saved start time too early. Correct it now, because the process could die once
    // the handler runs.
    await keyLimits?.saveAgainIfLate(this);
    // The wait for a new permit must come before an early ack, while the messages can still go back.
    if (this.acksEarly && rateLimit && this.permit && clock.now() > this.permit.validUntil)
      await this.renewPermit(rateLimit).catch(ignore);
    this.waitKind = undefined;
    this.startedAt = clock.now();
    const mayStart = !this.isDone && this.host.mayStart(this);
    const mustWait = !this.isRequest && (keyLimits?.isUnsaved(this) || breaker?.stillAdmits(this) === false);
    if (mayStart && !mustWait) return this.begin();
    this.endWatch?.(false);
    this.endWatch = undefined;
    if (mayStart) return this.postpone();
    this.source.requeue(this.messages);
    this.finish('handed-back');
  }

  /** An Observable emits nothing after an unsubscribe, so the job has to report the handler's end itself. */
  private stopFollowing(): void {
    this.unfollow();
    const stopped = (): void => this.error(this.abortReason);
    if (this.pending) this.pending.then(stopped, stopped);
    else stopped();
  }

  private runMiddlewareAndHandler(): void {
    if (this.depth === 0) this.invoke();
    else (this.middleware = new MiddlewareRun(this)).run();
  }

  private invoke(): void {
    try {
      this.handler.invoke(this.payload, this.context, this);
    } catch (error) {
      this.error(error);
    }
  }

  private handlerEnded(ending: Ending): void {
    this.scope?.ended();
    // Work that outlasted its deadline has failed, and middleware must not commit it.
    const told = this.middleware && this.isDone && ending.kind !== 'failed' ? failure(this.abortReason) : ending;
    if (!this.middleware?.handlerEnded(told)) this.end(ending);
  }
}
