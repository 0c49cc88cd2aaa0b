import { CONSUMING } from '../../util/defaults.js';
import { formatDuration, type Duration } from '../../util/duration.js';
import { HandlerTimeoutError } from '../../util/errors.js';
import type { BatchRule } from '../dispatch/batches.js';
import type { RabbitContext } from '../context.js';
import type { Settlement } from '../context.js';
import { Job, type Callable, type JobHost } from './job.js';
import { failure, type Ending, type Failure } from './middleware-run.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';

/** When a message is acked: after its handler, when the handler says so, or before it. */
export type AckMode = 'on-success' | 'manual' | 'on-delivery';

export type KeyOf = (payload: never, context: RabbitContext) => unknown;

/** Where a message goes when its handler does not ack it. */
export interface FailurePath {
  /** The handler failed. A retry is held back until `after` ends. */
  failed(job: Job, failure: Failure, after?: Promise<void>): void;
  retry(job: Job, message: ReceivedMessage, delay?: Duration): void;
  defer(message: ReceivedMessage, delay: Duration): void;
  reject(message: ReceivedMessage, reason?: unknown): void;
  /** No handler could be run for it. */
  turnAway(message: ReceivedMessage, error: unknown): void;
}

export interface EventHandler extends Callable {
  ack: AckMode;
  timeout?: number;
  batch?: BatchRule & { by?: KeyOf };
  orderBy?: KeyOf;
  /** A failed message is retried in its place. */
  keepsOrder: boolean;
  failures: FailurePath;
}

/** Runs a handler for an event or a batch of them, and is the one place that settles them. */
export class EventJob extends Job {
  declare readonly handler: EventHandler;
  /** Gives the payload at the start. If it rejects, that is the handler's failure. */
  load?: () => Promise<unknown>;
  private released?: Promise<void>;
  private onRelease?: () => void;

  constructor(host: JobHost, handler: EventHandler, messages: readonly ReceivedMessage[], payload: unknown) {
    super(host, handler, messages, payload);
  }

  override get outlastsDrain(): boolean {
    return this.handler.batch !== undefined && !this.isRepeat;
  }

  start(): void {
    if (!this.load) return this.handler.ack === 'on-delivery' ? this.ackAndRun() : this.run();
    this.load().then(
      (payload) => {
        this.payload = payload;
        this.run();
      },
      (error: unknown) => this.end(failure(error)),
    );
  }

  settle(message: ReceivedMessage, settlement: Settlement): void {
    const { failures } = this.handler;
    if (settlement.kind === 'ack') message.ack();
    else if (settlement.kind === 'retry') failures.retry(this, message, settlement.delay);
    else if (settlement.kind === 'defer') failures.defer(message, settlement.delay);
    else failures.reject(message, settlement.reason);
  }

  override startTimeout(): void {
    const { timeout, name } = this.handler;
    if (timeout === undefined || this.isDone) return;
    const reason = `${name} did not finish within its timeout of ${formatDuration(timeout)}.`;
    this.setDeadline(timeout, () => void this.timeOut(new HandlerTimeoutError(reason)));
  }

  /** Fails it now. Resolves when its handler has ended, or has had its overtime. */
  timeOut(error: HandlerTimeoutError): Promise<void> {
    this.released = new Promise((resolve) => (this.onRelease = resolve));
    this.handler.failures.failed(this, failure(error), this.released);
    this.overrun(undefined, error, CONSUMING.eventOvertime);
    return this.released;
  }

  override release(): void {
    this.onRelease?.();
    super.release();
  }

  end(ending: Ending): void {
    const { messages, handler } = this;
    const error = ending.kind === 'failed' ? ending.thrown : undefined;
    if (!this.isDone && ending.kind === 'failed') handler.failures.failed(this, ending);
    else if (!this.isDone) {
      if (handler.ack !== 'manual' || ending.kind === 'skipped') for (const message of messages) message.ack();
      this.hasSucceeded = ending.kind !== 'skipped' && (messages[0]!.outcome ?? 'acked') === 'acked';
    }
    if (!handler.keepsOrder || !messages.some(({ moved }) => moved !== undefined)) return this.finish(undefined, error);
    // Its key moves on only when it is parked: after a crash before that, it would run behind later ones.
    this.host.lingers(this);
    this.conclude(undefined, error);
    void Promise.all(messages.flatMap(({ moved }) => moved ?? [])).then(() => this.release());
  }

  /** At most once: the broker must have the ack before the handler can bring the process down. */
  private ackAndRun(): void {
    const { channel } = this.messages[0]!;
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
