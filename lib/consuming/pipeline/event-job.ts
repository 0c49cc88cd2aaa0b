import { describeError, describeMessage } from '../../message/describe.js';
import type { Messages, ReceivedMessage } from '../../receiving/received-message.js';
import { formatDuration } from '../../util/duration.js';
import { HandlerTimeoutError, quote } from '../../util/errors.js';
import { framesOf } from '../../util/logger.js';
import type { NonEmpty } from '../../util/non-empty.js';
import { CONSUMING, JOURNAL } from '../../util/tuning/consuming.js';
import type { RabbitContext, Settlement } from '../context.js';
import type { BatchRule } from '../dispatch/batches.js';
import type { FailurePolicy } from '../outcome/failure-policy.js';
import type { Outcome, RunAgain } from '../outcome/outcome.js';
import { Job, type Callable, type JobHost } from './job.js';
import { failure, type Ending, type Failure } from './middleware-run.js';

/** When a message is acked: after its handler, when the handler says so, or before it. */
export type AckMode = 'on-success' | 'manual' | 'on-delivery';

export type KeyOf = (payload: never, context: RabbitContext) => unknown;

export interface EventHandler extends Callable {
  ack: AckMode;
  timeout?: number;
  batch?: BatchRule & { by?: KeyOf };
  orderBy?: KeyOf;
  /** A failed message is retried in its place. */
  keepsOrder: boolean;
  failures: FailurePolicy;
  /** Decodes a message again for a retry in place, since the handler may have changed its payload. */
  reload(message: ReceivedMessage): Promise<unknown>;
}

/** For a handler that gave up because `context.stopping` had aborted. */
const RUN_LATER: Outcome = { kind: 'deferred', delay: 0, isInPlace: true };

/** For a handler that could not start. It is a separate object, because `repeat` compares it by identity. */
const START_LATER: Outcome = { ...RUN_LATER };

/** Runs a handler for an event or a batch of them, and finds the outcome of each. */
export class EventJob extends Job {
  declare readonly handler: EventHandler;
  /**
   * Set for a retry in place, to decode the payload when the job starts. If it rejects, the job fails with that error.
   */
  load?: () => Promise<unknown>;
  /** The messages that run again in place, once this job has given up its slot. */
  private repeats?: { outcome: RunAgain; notBefore: number; messages: NonEmpty<ReceivedMessage> }[];
  private moves?: Promise<unknown>[];
  private released?: Promise<void>;
  private onRelease?: () => void;

  constructor(host: JobHost, handler: EventHandler, messages: Messages, payload: unknown) {
    super(host, handler, messages, payload);
  }

  override get outlastsDrain(): boolean {
    return this.handler.batch !== undefined && !this.load;
  }

  override get isRepeat(): boolean {
    return this.load !== undefined || this.notBefore > 0;
  }

  /** Whether the broker is still waiting for the ack of one of its messages. */
  get awaitsAck(): boolean {
    return this.messages.some(({ outcome, isAckedEarly }) => outcome === undefined && !isAckedEarly);
  }

  settle(message: ReceivedMessage, settlement: Settlement): void {
    if (settlement.kind === 'ack') return message.ack();
    if (!message.isUnsettled) return;
    const { failures, name } = this.handler;
    const outcome = failures.afterSettlement(this, message, settlement);
    const result = this.applyOutcome(message, outcome);
    if (outcome.kind === 'dead-lettered')
      this.host.logger.warn(
        `${name} rejected ${describeMessage(message)}: ${describeError(outcome.error)} — ${result}.`,
      );
  }

  override failWith(error: unknown): void {
    this.load = () => Promise.reject(error as Error);
  }

  override startTimeout(): void {
    const { timeout, name } = this.handler;
    if (timeout === undefined || this.isDone) return;
    const reason = `${name} did not finish within its timeout of ${formatDuration(timeout)}.`;
    this.setDeadline(timeout, () => void this.timeOut(new HandlerTimeoutError(reason)));
  }

  /** Fails the job now, and resolves when it is released. Its handler gets `CONSUMING.eventOvertime` to end. */
  timeOut(error: HandlerTimeoutError): Promise<void> {
    this.released = new Promise((resolve) => (this.onRelease = resolve));
    this.inHandlerContext(() => this.fail(failure(error)));
    this.overrun(undefined, error, CONSUMING.eventOvertime);
    return this.released;
  }

  override release(): void {
    this.onRelease?.();
    if (this.holdsSlot && this.host.savedWaits) this.clearSavedWaits();
    if (this.repeats) this.scheduleRepeats();
    super.release();
  }

  end(ending: Ending): void {
    const { messages, handler } = this;
    const error = ending.kind === 'failed' ? ending.thrown : undefined;
    if (!this.isDone && ending.kind === 'failed') this.fail(ending);
    else if (!this.isDone) {
      if (handler.ack !== 'manual' || ending.kind === 'skipped') for (const message of messages) message.ack();
      this.hasSucceeded = ending.kind !== 'skipped' && (this.first.outcome ?? 'acked') === 'acked';
    }
    this.finish(undefined, error);
  }

  /**
   * The key stays blocked until the dead letter is confirmed. Otherwise, after a crash, the message would run again
   * behind later ones.
   */
  protected override releaseWhenSafe(): void {
    if (!this.moves || !this.handler.keepsOrder) return this.release();
    void Promise.all(this.moves).then(() => this.release());
  }

  protected begin(): void {
    if (!this.load) return this.acksEarly ? this.ackAndRun() : this.run();
    this.load().then(
      (payload) => {
        this.payload = payload;
        if (this.acksEarly) this.ackAndRun();
        else this.run();
      },
      (error: unknown) => this.end(failure(error)),
    );
  }

  protected override postpone(): void {
    for (const message of this.messages) this.applyOutcome(message, START_LATER);
    this.finish();
  }

  protected override get acksEarly(): boolean {
    return this.handler.ack === 'on-delivery';
  }

  protected override pauseTimeout(): void {
    this.clearDeadline();
  }

  private fail({ thrown, isRefused }: Failure): void {
    const { messages, handler, host } = this;
    const { failures, name } = handler;
    const hasStopped = this.isStoppedBy(thrown);
    const isRetryable = !hasStopped && !isRefused && failures.isRetryable(thrown);
    const outcomeOf = (message: ReceivedMessage): Outcome => {
      if (hasStopped && !message.isAckedEarly) return RUN_LATER;
      return isRetryable ? failures.afterFailure(this, message, thrown) : { kind: 'dead-lettered', error: thrown };
    };
    // The key of a batch is its partition, which is not a key that the user chose.
    const key = this.key && !handler.batch ? `, key ${quote(this.key)}` : '';
    const failedOn = (message: ReceivedMessage): string => `${name} failed on ${describeMessage(message)}${key}`;
    const others = new Map<ReceivedMessage, string>();
    for (const message of messages) {
      const outcome = message.isUnsettled ? outcomeOf(message) : undefined;
      const result = outcome ? this.applyOutcome(message, outcome) : describeSettled(message);
      if (outcome?.kind !== 'dead-lettered') others.set(message, result);
      else host.logger.error(`${failedOn(message)}: ${describeError(thrown)} — ${result}.`, framesOf(thrown));
    }
    const [first] = others.keys();
    // During an outage, the breaker's own line stands for all the failures.
    if (!first || hasStopped || host.breaker?.isOpen) return;
    const more = others.size > 1 ? `, and ${others.size - 1} more in its batch` : '';
    const results = [...new Set(others.values())].slice(0, 3).join('; ');
    host.logger.warn(`${failedOn(first)}${more}: ${describeError(thrown)} — ${results}.`);
  }

  /** Starts the retry, deferral or dead-lettering, and returns a description of it for the log. */
  private applyOutcome(message: ReceivedMessage, outcome: Outcome): string {
    const { host } = this;
    message.claim(outcome.kind);
    if (outcome.kind !== 'dead-lettered' && outcome.isInPlace) this.repeat(message, outcome);
    else (this.moves ??= []).push(host.move(message, outcome, this.released));
    return host.mover.describe(message, 'delay' in outcome ? outcome.delay : 0);
  }

  /** A message that has used up an attempt runs alone, so that it cannot fail the rest of its batch again. */
  private repeat(message: ReceivedMessage, outcome: RunAgain): void {
    const { kind, delay, holdsKey = false } = outcome;
    const again = message.again(kind === 'retried' ? message.attempt + 1 : message.attempt);
    if (outcome === START_LATER) again.crashScore = message.crashScore;
    const { host, key } = this;
    const notBefore = delay && host.clock.now() + delay;
    const last = (this.repeats ??= []).at(-1);
    if (kind === 'deferred' && last?.outcome.kind === kind && last.outcome.delay === delay) last.messages.push(again);
    else this.repeats.push({ outcome, notBefore, messages: [again] });
    message.savedWait = undefined;
    if (holdsKey && key !== undefined) host.keyLimits?.hold(key, notBefore);
    if (this.handler.keepsOrder && (kind === 'retried' || (holdsKey && delay >= JOURNAL.minSavedDefer)))
      host.savedWaits?.saveRetry(again, key, { attempt: again.attempt, dueAt: notBefore, holdsKey });
    if (!this.holdsSlot) this.scheduleRepeats();
  }

  /** Deletes the journal entries of its retries, except for messages that are being requeued. */
  private clearSavedWaits(): void {
    for (const message of this.messages)
      if (message.savedWait && message.outcome !== 'handed-back' && message.channel.isOpen)
        this.host.savedWaits?.clearRetry(message, this.key);
  }

  private scheduleRepeats(): void {
    const { host, handler } = this;
    for (const { messages, notBefore, outcome } of this.repeats?.splice(0) ?? []) {
      const job = new EventJob(host, handler, messages, undefined);
      job.key = this.key;
      job.notBefore = notBefore;
      job.holdsKey = outcome.holdsKey ?? false;
      job.load = () => Promise.all(messages.map(handler.reload)).then((all) => (handler.batch ? all : all[0]));
      for (const message of messages) host.workload.reader.charge(message);
      host.schedule(job);
    }
  }

  /** At most once: the broker must have the ack before the handler can bring the process down. */
  private ackAndRun(): void {
    const { channel } = this.first;
    for (const { delivery } of this.messages) channel.ack(delivery.tag);
    channel.confirmSettlements().then(
      () => {
        for (const message of this.messages) message.isAckedEarly = true;
        this.run();
      },
      () => this.finish(),
    );
  }

  private run(): void {
    this.startTimeout();
    this.call();
  }
}

function describeSettled(message: ReceivedMessage): string {
  message.claim('handed-back');
  const { outcome } = message;
  return outcome === 'handed-back' ? 'the broker has it back and will deliver it again' : `it was already ${outcome}`;
}
