import { isDeepStrictEqual } from 'node:util';
import type { Contract, EventContract, InputOf } from '../contracts/contract.js';
import type { PublishOptions } from '../message/compose.js';
import { copyTable, omitHeaders } from '../message/headers.js';
import { refuse } from '../util/checks.js';
import type { Duration } from '../util/duration.js';
import type { FieldTable, MessageProperties } from '../message/message.js';
import type { DeadLetterInfo } from '../receiving/death-record.js';
import type { Messages, ReceivedMessage } from '../receiving/received-message.js';
import type { StoredMessage } from '../receiving/stored-message.js';

/** How a handler asks to settle one of its messages. */
export type Settlement =
  | { kind: 'ack' }
  | { kind: 'retry'; delay?: Duration }
  | { kind: 'defer'; delay: Duration }
  | { kind: 'reject'; reason?: unknown };

/** A database transaction around the handler, whose end the handler's settlements wait for. */
export interface TransactionScope {
  transaction: object;
  /** Takes each settlement that is asked for through the context, and calls `settle` once the transaction has ended. */
  hold(kind: Settlement['kind'], settle: () => void): void;
  /** The job calls it when the handler has really ended, which may be long after its `timeout`. */
  ended(): void;
  /** The job calls it when its signal aborts. */
  interrupt?(reason: Error): void;
}

/** Sends what a handler gives to `context.publish`. */
export interface ContextPublisher {
  publishFor(job: ContextJob, to: string | Contract, payload: unknown, options?: PublishOptions): Promise<void>;
}

/** The part of a `Job` that can be reached through its context. */
export interface ContextJob {
  readonly signal: AbortSignal;
  readonly stopping: AbortSignal;
  readonly outbound: ContextPublisher;
  /** Whether the job's outcome has been decided. */
  readonly isDone: boolean;
  /** Its handler has `@Inbox`, whether or not the transaction is open at the moment. */
  readonly isTransactional: boolean;
  readonly scope?: TransactionScope;
  /** What the handler threw. It is set before exception filters run. */
  caught?: { error: unknown };
  settle(message: ReceivedMessage, settlement: Settlement): void;
}

/** All that `@Inbox` needs of a job. */
export interface TransactionalJob {
  readonly payload: unknown;
  readonly context: RabbitContext;
  /** Why its signal has aborted, if it has. */
  readonly abortReason?: Error;
  readonly caught?: { error: unknown };
  scope?: TransactionScope;
  /** Stops the handler's `timeout`. */
  clearDeadline(): void;
  /** Gives the handler its whole `timeout`, from now. */
  startTimeout(): void;
}

/** Runs `next`, which calls the handler, inside a database transaction. */
export type AroundHandler = (context: RabbitContext, next: () => Promise<void>, job: TransactionalJob) => Promise<void>;

// A context is made for every message, and `hideFields` is too slow for that. A function under a symbol hides its state
// from logs and JSON just as well.
const STATE = Symbol('state');

// These are classes because V8 may allocate an object literal in the old generation, where it keeps its whole job alive
// until a full collection.
class ViewState {
  properties?: MessageProperties & { headers: FieldTable };
  content?: Buffer;

  constructor(readonly message: StoredMessage) {}
}

class RunState extends ViewState {
  contexts?: RabbitContext[];
  shared?: MessageProperties & { headers: FieldTable };

  constructor(
    readonly job: ContextJob,
    readonly messages: Messages,
  ) {
    super(messages[0]);
  }
}

/** A message as its publisher sent it, whatever retries, delays and dead-letter queues it has been through. */
export class MessageView {
  protected readonly [STATE]: () => ViewState;

  /** @internal */
  constructor(message: StoredMessage, state = new ViewState(message)) {
    this[STATE] = () => state;
  }

  /** The queue that it came from. */
  get queue(): string {
    return this[STATE]().message.queue;
  }

  /** The exchange that it was published to; empty for the default exchange. */
  get exchange(): string {
    return (this[STATE]().message.death ?? this[STATE]().message).exchange;
  }

  /** The key that it was published with. */
  get routingKey(): string {
    return (this[STATE]().message.death ?? this[STATE]().message).routingKey;
  }

  /** Its headers, without the library's own. */
  get headers(): FieldTable {
    return this.properties.headers;
  }

  /** Its AMQP properties. */
  get properties(): MessageProperties & { headers: FieldTable } {
    const view = this[STATE]();
    if (view.properties) return view.properties;
    // Like the bytes, they are copied: what a handler writes into them must not change the message that is held.
    const properties = view.message.originalProperties();
    return (view.properties = { ...properties, headers: copyTable(properties.headers) });
  }

  /** The `partitionKey` that it was published with. */
  get partitionKey(): string | undefined {
    return this[STATE]().message.partitionKey;
  }

  /** Its offset in the stream, if it came from one. A dead letter and its replay keep it. */
  get offset(): number | undefined {
    return this[STATE]().message.offset;
  }

  /** The body's bytes. */
  get content(): Buffer {
    return (this[STATE]().content ??= Buffer.from(this[STATE]().message.delivery.content));
  }

  /** 1 at first, and one more with each retry. */
  get attempt(): number {
    return this[STATE]().message.attempt;
  }

  /** The broker delivered it before and got no ack, so it may have been handled already. */
  get redelivered(): boolean {
    return this[STATE]().message.delivery.redelivered;
  }

  /** Why it is a dead letter, if it is one. */
  get deadLetter(): DeadLetterInfo | undefined {
    return this[STATE]().message.death;
  }
}

/** @internal */
export const jobOf = (context: unknown): ContextJob | undefined =>
  context instanceof RabbitContext ? context[STATE]().job : undefined;

/** What `@Ctx()` gives a handler. The first settlement of a message wins; later ones do nothing. */
export class RabbitContext<Transaction = unknown> extends MessageView {
  declare protected readonly [STATE]: () => RunState;

  /** @internal */
  constructor(job: ContextJob, messages: Messages) {
    super(messages[0], new RunState(job, messages));
  }

  /** Its AMQP properties. Those of a batch are its first message's, with only the headers that all its messages share. */
  override get properties(): MessageProperties & { headers: FieldTable } {
    const first = super.properties;
    if (this[STATE]().messages.length === 1) return first;
    const differs = (name: string): boolean =>
      this.messages.some(({ headers }) => !isDeepStrictEqual(headers[name], first.headers[name]));
    return (this[STATE]().shared ??= { ...first, headers: omitHeaders(first.headers, differs) });
  }

  /** The tag of the AMQP consumer that received the message: the `consumerTag` option, or one that the broker chose. */
  get consumerTag(): string {
    return this[STATE]().messages[0].consumerTag;
  }

  /** Aborts at the `timeout` or the request's deadline, when the channel is lost, and when shutdown stops waiting. */
  get signal(): AbortSignal {
    return this[STATE]().job.signal;
  }

  /**
   * Aborts when shutdown or the handover of a partition begins, so that a long job can save its place. A handler that
   * then calls `throwIfAborted()` has its message requeued, with no attempt used. One that returns has it acked.
   */
  get stopping(): AbortSignal {
    return this[STATE]().job.stopping;
  }

  /** The database transaction of an `@Inbox` handler, as its library gives it. Throws anywhere else. */
  get transaction(): Transaction {
    const { scope } = this[STATE]().job;
    return (scope ?? refuse('context.transaction is there only while an @Inbox handler runs.'))
      .transaction as Transaction;
  }

  /** In a batch, one context per payload, to settle it alone. The batch's own context describes the first and settles all. */
  get messages(): readonly RabbitContext[] {
    return (this[STATE]().contexts ??= this[STATE]().messages.map(
      (message) => new RabbitContext(this[STATE]().job, [message]),
    ));
  }

  /** Publishes an event by its contract. In an `@Inbox` handler, it commits or rolls back with that handler. */
  publish<C extends EventContract>(
    contract: C,
    payload: InputOf<C>,
    options?: Omit<PublishOptions, 'exchange'>,
  ): Promise<void>;
  /**
   * Like `client.publish`, on the handler's connection. In an `@Inbox` handler, the message commits or rolls back with
   * that handler, whatever async context makes the call. After the handler has ended, the call is refused.
   */
  publish(routingKey: string, payload: unknown, options?: PublishOptions): Promise<void>;
  publish(to: string | EventContract, payload: unknown, options?: PublishOptions): Promise<void> {
    return this[STATE]().job.outbound.publishFor(this[STATE]().job, to, payload, options);
  }

  /** The message is handled. */
  ack(): void {
    this.settle({ kind: 'ack' });
  }

  /** Tries again after `delay`, or after the next delay of `@DeadLetter`. With no attempt left, it is dead-lettered. */
  retry(delay?: Duration): void {
    this.settle({ kind: 'retry', delay });
  }

  /** Runs the handler again after `delay`, without using up an attempt. */
  defer(delay: Duration): void {
    this.settle({ kind: 'defer', delay });
  }

  /** Dead-letters the message at once, recording the reason. */
  reject(reason?: unknown): void {
    this.settle({ kind: 'reject', reason });
  }

  private settle(settlement: Settlement): void {
    const job = this[STATE]().job;
    const settle = (): void => this[STATE]().messages.forEach((message) => job.settle(message, settlement));
    if (job.scope) job.scope.hold(settlement.kind, settle);
    else settle();
  }
}
