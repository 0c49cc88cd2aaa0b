import { types } from 'node:util';
import type { Observable } from 'rxjs';
import type { RabbitEvents, RabbitStatus } from '../connection/events.js';
import { checkReply, reviveContractError } from '../contracts/check.js';
import { isContract, type EventContract, type InputOf, type ReplyOf, type RpcContract } from '../contracts/contract.js';
import { draftOf } from '../contracts/draft.js';
import { aBoolean, aName, aPositiveDuration, aShortString, isRecord, options, refuse } from '../util/checks.js';
import { destinationOf, PUBLISH_CHECKS, type MessageOptions, type PublishOptions } from '../message/compose.js';
import { DEFAULTS } from '../util/defaults.js';
import { formatDuration, toMilliseconds, type Duration } from '../util/duration.js';
import { quote, RpcTimeoutError } from '../util/errors.js';
import type { DeadLetters } from '../admin/dead-letters/dead-letters.js';
import { progressAt, progressOf } from '../admin/queues/groups.js';
import type { Call, CallObserver } from '../rpc/call.js';
import type { CallStyle } from '../rpc/caller.js';
import { NATIVE_PROTOCOL } from '../rpc/protocol.js';
import { readStream } from '../rpc/read-stream.js';
import { partitionsOf } from '../topology/plan/partitions.js';
import { inTime } from '../util/in-time.js';
import { ignore } from '../util/waiting.js';
import { hideFields } from '../util/hidden-fields.js';
import { noDatabase } from './database.js';
import type { PulledMessage } from './puller.js';
import type { Runtime } from './runtime.js';
import { statusOf } from './status.js';
import { streamSourceOf } from './stream-health.js';

/** The options of `RabbitClient.request` and `RabbitClient.stream`. */
export type RequestOptions = MessageOptions;

/** Gathers the messages of a transaction. */
export interface RabbitTransaction {
  /** Adds an event by its contract. If the schema is asynchronous, a breach rejects the transaction. */
  publish<C extends EventContract>(
    contract: C,
    payload: InputOf<C>,
    options?: Omit<PublishOptions, 'exchange' | 'timeout' | 'signal'>,
  ): void;
  /** Adds a message; nothing is sent before the commit. Throws if the message is not valid. */
  publish(routingKey: string, payload: unknown, options?: Omit<PublishOptions, 'timeout' | 'signal'>): void;
}

/** The depth of a queue. */
export interface QueueStats {
  /** Those that wait; the ones that consumers hold are not counted. */
  messages: number;
  /** Those of every application. */
  consumers: number;
  /** For the group of a stream: the messages that it has yet to finish. `messages` includes them. */
  lag?: number;
}

const ONE_REPLY: CallStyle = { protocol: NATIVE_PROTOCOL, wantsStream: false };
const STREAM: CallStyle = { protocol: NATIVE_PROTOCOL, wantsStream: true };

const throwRevived = (error: unknown): never => {
  throw reviveContractError(error);
};

/** Publishes, calls and inspects. Every call takes a contract or the routing key first; with no `exchange`, that is a queue's name. */
export class RabbitClient {
  private readonly runtime: Runtime;

  /** @internal */
  constructor(runtime: Runtime) {
    this.runtime = runtime;
    hideFields(this);
  }

  /** The state of the connection: the current one at once, then each change. */
  get status(): Observable<RabbitStatus> {
    return statusOf(this.runtime.services.connector);
  }

  /** Listens for connection and consumer events. Returns a function that stops listening. */
  on<Name extends keyof RabbitEvents>(event: Name, listener: RabbitEvents[Name]): () => void {
    return this.runtime.services.connector.events.on(event, listener);
  }

  /** Publishes an event by its contract. A payload that breaks it rejects with a `ContractError`, and is not sent. */
  publish<C extends EventContract>(
    contract: C,
    payload: InputOf<C>,
    options?: Omit<PublishOptions, 'exchange'>,
  ): Promise<void>;
  /** Resolves once the broker has confirmed and routed the message. */
  publish(routingKey: string, payload: unknown, options?: PublishOptions): Promise<void>;
  publish(to: string | EventContract, payload: unknown, options?: PublishOptions): Promise<void> {
    const { outbound, codecs } = this.runtime.services;
    return outbound.publish(draftOf('event', to, payload, options, codecs));
  }

  /** Calls by a contract. A request or a reply that breaks it rejects with a `ContractError`. */
  request<C extends RpcContract>(
    contract: C,
    payload: InputOf<C>,
    options?: Omit<RequestOptions, 'exchange'>,
  ): Promise<ReplyOf<C>>;
  /** Resolves to the reply. From a handler that streams, that is its last value. */
  request<T = unknown>(routingKey: string, payload?: unknown, options?: RequestOptions): Promise<T>;
  request(to: string | RpcContract, payload?: unknown, options?: RequestOptions): Promise<unknown> {
    let call: Call;
    const reply = new Promise((resolve, reject) => {
      const observer = { result: resolve, error: reject, next: ignore, complete: resolve as () => void };
      call = this.call(to, payload, options, ONE_REPLY, observer);
    });
    if (!isContract(to)) return reply;
    return reply.then((value) => this.checkReply(to, value, call, call.deadline), throwRevived);
  }

  /** The replies of a streaming handler, each checked against the contract's `response`. */
  stream<C extends RpcContract>(
    contract: C,
    payload: InputOf<C>,
    options?: Omit<RequestOptions, 'exchange'>,
  ): AsyncIterableIterator<ReplyOf<C>>;
  /** The replies of a streaming handler. `timeout` bounds the wait for each; leaving the loop stops the handler. */
  stream<T = unknown>(routingKey: string, payload?: unknown, options?: RequestOptions): AsyncIterableIterator<T>;
  stream(to: string | RpcContract, payload?: unknown, options?: RequestOptions): AsyncIterableIterator<unknown> {
    let call: Call;
    const begin = (observer: CallObserver): Call => (call = this.call(to, payload, options, STREAM, observer));
    if (!isContract(to)) return readStream(begin);
    return readStream(
      (observer) => begin({ ...observer, error: (error) => observer.error(reviveContractError(error)) }),
      (item) => this.checkReply(to, item, call),
    );
  }

  /** Takes one message, which you must settle, or `undefined` from an empty queue. With `raw`, its payload is the `Buffer`. */
  async pull<T = unknown>(queue: string, pullOptions: { raw?: boolean } = {}): Promise<PulledMessage<T> | undefined> {
    aName(queue, 'The queue');
    options({ raw: aBoolean })(pullOptions, '');
    return this.runtime.puller.pull(queue, pullOptions.raw ?? false);
  }

  /** Commits what `work` publishes in one AMQP transaction when it returns; if it throws, nothing is delivered. */
  async transaction<T>(
    work: (transaction: RabbitTransaction) => T | Promise<T>,
    commit: { timeout?: Duration } = {},
  ): Promise<T> {
    options({ timeout: aPositiveDuration })(commit, '');
    const { outbound, codecs } = this.runtime.services;
    return outbound.transaction(
      (add) =>
        work({
          publish: (to: string | EventContract, payload: unknown, options?: PublishOptions) =>
            add(draftOf('event', to, payload, options, codecs)),
        }),
      toMilliseconds(commit.timeout ?? DEFAULTS.publishTimeout, 'timeout'),
    );
  }

  /**
   * Withdraws a delayed message that waits in the outbox, by its id or its `delayKey`, and resolves to whether it did.
   * After `true` the message is never sent, unless `outbox`, the transaction that the call joins, rolls back.
   */
  async cancel(target: string | { delayKey: string }, where: Pick<PublishOptions, 'outbox'> = {}): Promise<boolean> {
    if (isRecord(target)) options({ delayKey: PUBLISH_CHECKS.delayKey }, 'delayKey')(target, '');
    else aShortString(target, 'The message id');
    options({ outbox: PUBLISH_CHECKS.outbox })(where, '');
    const { outbox } = where;
    const { database, services } = this.runtime;
    if (!database) throw noDatabase('cancel');
    if (outbox === undefined && services.outbound.isInInbox)
      refuse(
        'Nothing was cancelled. Inside an @Inbox handler, pass outbox: context.transaction to commit the cancel with the handler, as context.publish does, or outbox: false to cancel at once.',
      );
    return database.cancel(target, typeof outbox === 'boolean' ? undefined : outbox);
  }

  /** The dead letters of a source queue. Give `queue` if they go to one that this application does not know of. */
  deadLetters<T = unknown>(source: string, where: { queue?: string } = {}): DeadLetters<T> {
    aName(source, 'The queue');
    options({ queue: aName })(where, '');
    return this.runtime.deadLetters(source, where.queue);
  }

  /** How many messages wait in a queue, and how many consumers it has. The name of a stream's group works too. */
  async stats(queue: string): Promise<QueueStats> {
    aName(queue, 'The queue');
    const { connector, topology } = this.runtime.services;
    const action = `read the stats of ${quote(queue)}`;
    const count = await connector.withConnection(action, () => topology.findPartitions(queue));
    const stats = await connector.withChannel(action, async (channel) => {
      let { messages, consumers } = await channel.checkQueue(queue);
      for (const partition of partitionsOf(queue, count ?? 0)) {
        const status = await channel.checkQueue(partition);
        messages += status.messages;
        consumers = Math.max(consumers, status.consumers);
      }
      return { messages, consumers };
    });
    const isGroup = await connector.withConnection(action, () => topology.isGroup(queue));
    const lag = isGroup ? await this.lagOf(queue) : undefined;
    return lag === undefined ? stats : { ...stats, messages: stats.messages + lag, lag };
  }

  /** The instance that reads for the group knows more than it has stored. */
  private async lagOf(group: string): Promise<number | undefined> {
    const { consumers, services } = this.runtime;
    const { connector, topology } = services;
    const position = consumers.queues.includes(group) && streamSourceOf(consumers.get(group).consumer)?.position;
    return (await (position ? progressAt(connector, position) : progressOf(connector, topology.names, group)))?.lag;
  }

  /** An asynchronous schema has until `deadline`. For an item of a stream there is none, and it has the whole timeout. */
  private checkReply(contract: RpcContract, reply: unknown, { message }: Call, deadline?: number): unknown {
    const output = checkReply(contract, reply);
    if (!types.isPromise(output)) return output;
    const { clock } = this.runtime.services.connector;
    return inTime(output, {
      clock,
      timeout: deadline === undefined ? message.timeout : Math.max(0, deadline - clock.now()),
      signal: message.signal,
      timedOut: () =>
        new RpcTimeoutError(
          `The reply from ${destinationOf(message)} was not checked within ${formatDuration(message.timeout)}. Its schema has not settled.`,
          message,
        ),
      aborted: (reason) => reason as Error,
    });
  }

  private call(
    to: string | RpcContract,
    payload: unknown,
    options: RequestOptions | undefined,
    style: CallStyle,
    observer: CallObserver,
  ): Call {
    const { outbound, codecs } = this.runtime.services;
    return outbound.call(draftOf('rpc', to, payload, options, codecs), style, observer);
  }
}
