import { isDeepStrictEqual } from 'node:util';
import type { Contract, EventContract, InputOf } from '../contracts/contract.js';
import type { PublishOptions } from '../message/compose.js';
import { copyTable, omitHeaders } from '../message/headers.js';
import { refuse } from '../util/checks.js';
import type { Duration } from '../util/duration.js';
import { addHiddenField } from '../util/hidden-fields.js';
import type { FieldTable, MessageProperties } from '../message/message.js';
import type { DeadLetterInfo } from '../receiving/death-record.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { StoredMessage } from '../receiving/stored-message.js';

/** What a handler asks for one of its messages. */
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
  /** Its outcome is decided. */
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

/** A message as its publisher sent it, whatever retries, delays and dead-letter queues it has been through. */
export class MessageView {
  declare private readonly view: {
    readonly message: StoredMessage;
    properties?: MessageProperties & { headers: FieldTable };
    content?: Buffer;
  };

  /** @internal */
  constructor(message: StoredMessage) {
    addHiddenField(this, 'view', { message, properties: undefined, content: undefined });
  }

  /** The queue that it came from. */
  get queue(): string {
    return this.view.message.queue;
  }

  /** The exchange that it was published to; empty for the default exchange. */
  get exchange(): string {
    return (this.view.message.death ?? this.view.message).exchange;
  }

  /** The key that it was published with. */
  get routingKey(): string {
    return (this.view.message.death ?? this.view.message).routingKey;
  }

  /** Its headers, without the library's own. */
  get headers(): FieldTable {
    return this.properties.headers;
  }

  /** Its AMQP properties. */
  get properties(): MessageProperties & { headers: FieldTable } {
    if (this.view.properties) return this.view.properties;
    // Like the bytes, they are copied: what a handler writes into them must not change the message that is held.
    const properties = this.view.message.originalProperties();
    return (this.view.properties = { ...properties, headers: copyTable(properties.headers) });
  }

  /** The `partitionKey` that it was published with. */
  get partitionKey(): string | undefined {
    return this.view.message.partitionKey;
  }

  /** The body's bytes. */
  get content(): Buffer {
    return (this.view.content ??= Buffer.from(this.view.message.delivery.content));
  }

  /** 1 at first, and one more with each retry. */
  get attempt(): number {
    return this.view.message.attempt;
  }

  /** The broker delivered it before and got no answer, so it may have been handled already. */
  get redelivered(): boolean {
    return this.view.message.delivery.redelivered;
  }

  /** Why it is a dead letter, if it is one. */
  get deadLetter(): DeadLetterInfo | undefined {
    return this.view.message.death;
  }
}

/** @internal */
export const jobOf = (context: unknown): ContextJob | undefined =>
  context instanceof RabbitContext ? context['run'].job : undefined;

/** What `@Ctx()` gives a handler. The first settlement of a message wins; later ones do nothing. */
export class RabbitContext<Transaction = unknown> extends MessageView {
  declare private readonly run: {
    readonly job: ContextJob;
    readonly messages: readonly ReceivedMessage[];
    contexts?: RabbitContext[];
    shared?: MessageProperties & { headers: FieldTable };
  };

  /** @internal */
  constructor(job: ContextJob, messages: readonly ReceivedMessage[]) {
    super(messages[0]!);
    addHiddenField(this, 'run', { job, messages });
  }

  /** Its AMQP properties. Those of a batch are its first message's, with only the headers that all its messages share. */
  override get properties(): MessageProperties & { headers: FieldTable } {
    const first = super.properties;
    if (this.run.messages.length === 1) return first;
    const differs = (name: string): boolean =>
      this.messages.some(({ headers }) => !isDeepStrictEqual(headers[name], first.headers[name]));
    return (this.run.shared ??= { ...first, headers: omitHeaders(first.headers, differs) });
  }

  /** The tag of the AMQP consumer that received the message: the `consumerTag` option, or one that the broker chose. */
  get consumerTag(): string {
    return this.run.messages[0]!.consumerTag;
  }

  /** Aborts at the `timeout` or the request's deadline, when the channel is lost, and when shutdown stops waiting. */
  get signal(): AbortSignal {
    return this.run.job.signal;
  }

  /**
   * Aborts when shutdown or the handover of a partition begins, so that a long job can save its place. A handler that
   * then calls `throwIfAborted()` has its message requeued, with no attempt used. One that returns has it acked.
   */
  get stopping(): AbortSignal {
    return this.run.job.stopping;
  }

  /** The database transaction of an `@Inbox` handler, as its library gives it. Throws anywhere else. */
  get transaction(): Transaction {
    const { scope } = this.run.job;
    return (scope ?? refuse('context.transaction is there only while an @Inbox handler runs.'))
      .transaction as Transaction;
  }

  /** In a batch, one context per payload, to settle it alone. The batch's own context describes the first and settles all. */
  get messages(): readonly RabbitContext[] {
    return (this.run.contexts ??= this.run.messages.map((message) => new RabbitContext(this.run.job, [message])));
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
    return this.run.job.outbound.publishFor(this.run.job, to, payload, options);
  }

  /** The message is handled. */
  ack(): void {
    this.settle({ kind: 'ack' });
  }

  /** Tries again after `delay`, or after the next delay of `@DeadLetter`. With no attempt left, it is dead-lettered. */
  retry(delay?: Duration): void {
    this.settle({ kind: 'retry', delay });
  }

  /** Comes back after `delay`, and uses up no attempt. */
  defer(delay: Duration): void {
    this.settle({ kind: 'defer', delay });
  }

  /** Dead-letters the message at once, recording the reason. */
  reject(reason?: unknown): void {
    this.settle({ kind: 'reject', reason });
  }

  private settle(settlement: Settlement): void {
    const job = this.run.job;
    const settle = (): void => this.run.messages.forEach((message) => job.settle(message, settlement));
    if (job.scope) job.scope.hold(settlement.kind, settle);
    else settle();
  }
}
