import { isDeepStrictEqual } from 'node:util';
import { omitHeaders } from '../message/headers.js';
import { refuse } from '../util/checks.js';
import type { Duration } from '../util/duration.js';
import type { FieldTable, MessageProperties } from '../message/message.js';
import type { DeadLetterInfo } from './death-record.js';
import type { ReceivedMessage } from './received-message.js';
import type { StoredMessage } from './stored-message.js';

/** What a handler asks for one of its messages. */
export type Settlement =
  | { kind: 'ack' }
  | { kind: 'retry'; delay?: Duration }
  | { kind: 'defer'; delay: Duration }
  | { kind: 'reject'; reason?: unknown };

/** A database transaction around the handler, whose end the handler's settlements wait for. */
export interface TransactionScope {
  transaction: unknown;
  hold(kind: Settlement['kind'], settle: () => void): void;
  ended(): void;
  interrupt?(reason: Error): void;
}

/** The part of a `Job` that can be reached through its context. */
export interface ContextJob {
  readonly signal: AbortSignal;
  readonly scope?: TransactionScope;
  caught?: { error: unknown };
  settle(message: ReceivedMessage, settlement: Settlement): void;
}

/** A message as its publisher sent it, whatever retries, delays and dead-letter queues it has been through. */
export class MessageView {
  readonly #message: StoredMessage;
  #properties?: MessageProperties & { headers: FieldTable };

  /** @internal */
  constructor(message: StoredMessage) {
    this.#message = message;
  }

  /** The queue that it came from. */
  get queue(): string {
    return this.#message.queue;
  }

  /** The exchange that it was published to; empty for the default exchange. */
  get exchange(): string {
    return (this.#message.death ?? this.#message).exchange;
  }

  /** The key that it was published with. */
  get routingKey(): string {
    return (this.#message.death ?? this.#message).routingKey;
  }

  /** Its headers, without the library's own. */
  get headers(): FieldTable {
    return this.properties.headers;
  }

  /** Its AMQP properties. */
  get properties(): MessageProperties & { headers: FieldTable } {
    return (this.#properties ??= this.#message.originalProperties());
  }

  /** The `partitionKey` that it was published with. */
  get partitionKey(): string | undefined {
    return this.#message.partitionKey;
  }

  /** The body's bytes. */
  get content(): Buffer {
    return this.#message.delivery.content;
  }

  /** 1 at first, and one more with each retry. */
  get attempt(): number {
    return this.#message.attempt;
  }

  /** The broker delivered it before and got no answer, so it may have been handled already. */
  get redelivered(): boolean {
    return this.#message.delivery.redelivered;
  }

  /** Why it is a dead letter, if it is one. */
  get deadLetter(): DeadLetterInfo | undefined {
    return this.#message.death;
  }
}

/** @internal */
export let jobOf: (context: unknown) => ContextJob | undefined;

/** What `@Ctx()` gives a handler. The first settlement of a message wins; later ones do nothing. */
export class RabbitContext<Transaction = unknown> extends MessageView {
  static {
    jobOf = (context) =>
      typeof context === 'object' && context !== null && #job in context ? context.#job : undefined;
  }

  readonly #job: ContextJob;
  readonly #messages: readonly ReceivedMessage[];
  #contexts?: RabbitContext[];
  #shared?: MessageProperties & { headers: FieldTable };

  /** @internal */
  constructor(job: ContextJob, messages: readonly ReceivedMessage[]) {
    super(messages[0]!);
    this.#job = job;
    this.#messages = messages;
  }

  /** Its AMQP properties. Those of a batch are its first message's, with only the headers that all its messages share. */
  override get properties(): MessageProperties & { headers: FieldTable } {
    const first = super.properties;
    if (this.#messages.length === 1) return first;
    const differs = (name: string): boolean =>
      this.messages.some(({ headers }) => !isDeepStrictEqual(headers[name], first.headers[name]));
    return (this.#shared ??= { ...first, headers: omitHeaders(first.headers, differs) });
  }

  /** Aborts at the `timeout` or the request's deadline, when the channel is lost, and when shutdown stops waiting. */
  get signal(): AbortSignal {
    return this.#job.signal;
  }

  /** The database transaction of an `@Inbox` handler, as its library gives it. Throws anywhere else. */
  get transaction(): Transaction {
    const { scope } = this.#job;
    return (scope ?? refuse('context.transaction is there only while an @Inbox handler runs.'))
      .transaction as Transaction;
  }

  /** In a batch, one context per payload, to settle it alone. The batch's own context describes the first and settles all. */
  get messages(): readonly RabbitContext[] {
    return (this.#contexts ??= this.#messages.map((message) => new RabbitContext(this.#job, [message])));
  }

  /** The message is handled. */
  ack(): void {
    this.#settle({ kind: 'ack' });
  }

  /** Tries again after `delay`, or after the next delay of `@DeadLetter`. With no attempt left, it is dead-lettered. */
  retry(delay?: Duration): void {
    this.#settle({ kind: 'retry', delay });
  }

  /** Comes back after `delay`, and uses up no attempt. */
  defer(delay: Duration): void {
    this.#settle({ kind: 'defer', delay });
  }

  /** Dead-letters the message at once, recording the reason. */
  reject(reason?: unknown): void {
    this.#settle({ kind: 'reject', reason });
  }

  #settle(settlement: Settlement): void {
    const job = this.#job;
    const settle = (): void => this.#messages.forEach((message) => job.settle(message, settlement));
    if (job.scope) job.scope.hold(settlement.kind, settle);
    else settle();
  }
}
