import type { Clock, Timer } from '../core/clock.js';
import type { Duration } from '../core/duration.js';
import type { Operation, Telemetry } from '../telemetry/telemetry.js';
import { RabbitContext } from './context.js';
import type { ReceivedMessage } from './received-message.js';

/** Calls user code, and reports to the job how that went. */
export type Invoke = (payload: unknown, context: RabbitContext, job: Job) => void;

export interface Callable {
  /** `Class.method`, for logs and errors. */
  name: string;
  invoke: Invoke;
}

export interface JobHost {
  readonly clock: Clock;
  readonly telemetry: Telemetry;
  finished(job: Job): void;
}

/** One run of a handler, for one message or one batch. It ends once, however many ways it is told to. */
export abstract class Job {
  /** Jobs with the same key run one after another. */
  key?: string;
  isDone = false;
  /** What the handler threw, before exception filters replaced or swallowed it. */
  caught?: { error: unknown };
  /** Lets go of the handler's Observable or iterator. */
  unsubscribe?: () => void;
  onEnd?: () => void;
  readonly context: RabbitContext;

  private timer?: Timer;
  private controller?: AbortController;
  private abortReason?: Error;
  private operations?: (Operation | undefined)[];

  constructor(
    protected readonly host: JobHost,
    readonly handler: Callable,
    readonly messages: readonly ReceivedMessage[],
    private readonly payload: unknown,
  ) {
    this.context = new RabbitContext(this, messages);
  }

  /** Made on first use: most handlers never ask. */
  get signal(): AbortSignal {
    this.controller ??= new AbortController();
    if (this.abortReason) this.controller.abort(this.abortReason);
    return this.controller.signal;
  }

  get hasDeadline(): boolean {
    return this.timer !== undefined;
  }

  /** Whether it runs even though the application is closing. */
  get outlastsDrain(): boolean {
    return false;
  }

  abstract start(): void;
  /** The handler returned this one value. */
  abstract result(value: unknown): void;
  /** The handler emitted a value. A promise asks the source to wait. */
  abstract next(value: unknown): Promise<unknown> | undefined;
  abstract complete(): void;
  abstract error(error: unknown): void;
  abstract retry(message: ReceivedMessage, delay?: Duration): void;
  abstract reject(message: ReceivedMessage, reason?: unknown): void;

  abort(reason: Error): void {
    this.abortReason ??= reason;
    this.controller?.abort(this.abortReason);
  }

  protected call(): void {
    const { telemetry } = this.host;
    const first = this.messages[0]!;
    const operation = telemetry.process(first.queue, first.delivery, first.attempt);
    if (!operation) return this.invoke();
    this.operations = this.messages.map((each) =>
      each === first ? operation : telemetry.process(each.queue, each.delivery, each.attempt),
    );
    operation.run(() => this.invoke());
  }

  /** Replaces any earlier deadline. */
  protected setDeadline(delay: number, expire: () => void): void {
    this.timer?.cancel();
    this.timer = this.host.clock.setTimer(delay, expire);
  }

  protected clearDeadline(): void {
    this.timer?.cancel();
    this.timer = undefined;
  }

  protected finish(outcome?: string, error?: unknown): void {
    if (this.isDone) return;
    this.isDone = true;
    this.timer?.cancel();
    this.operations?.forEach((operation, index) =>
      operation?.end(outcome ?? this.messages[index]!.outcome ?? 'unsettled', error),
    );
    try {
      this.unsubscribe?.();
      this.onEnd?.();
    } catch {
      // Users' teardown code must not keep the slot.
    }
    this.host.finished(this);
  }

  private invoke(): void {
    try {
      this.handler.invoke(this.payload, this.context, this);
    } catch (error) {
      this.error(error);
    }
  }
}
