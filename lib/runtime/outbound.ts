import { types } from 'node:util';
import type { Connector } from '../connection/connector.js';
import type { ContextJob, ContextPublisher } from '../consuming/context.js';
import type { Contract } from '../contracts/contract.js';
import { draftOf, type ContractDraft } from '../contracts/draft.js';
import type { Delayer } from '../delay/delayer.js';
import type { Codecs } from '../message/codecs.js';
import { notSent, type Composed, type Composer, type MessageKind, type PublishOptions } from '../message/compose.js';
import type { Committer, Staged } from '../publishing/commit.js';
import type { Publisher } from '../publishing/publisher.js';
import { gaveUp } from '../publishing/refusals.js';
import type { Call, CallObserver } from '../rpc/call.js';
import type { Caller, CallStyle } from '../rpc/caller.js';
import type { Operation, Telemetry } from '../telemetry/telemetry.js';
import { refuse } from '../util/checks.js';
import { formatDuration } from '../util/duration.js';
import { PublishError, quote } from '../util/errors.js';
import { inTime } from '../util/in-time.js';
import { Condition, ignore } from '../util/waiting.js';
import { noDatabase, type AttachedDatabase } from './database.js';
import type { OutgoingMessage, RabbitMiddleware } from './middleware.js';

/** What a user asks to send. */
export interface Draft extends ContractDraft {
  /** Gives the body to encode in place of the payload. */
  envelope?(payload: unknown): unknown;
  /** It came through a handler's own context, so the async context does not matter. */
  isOfHandler?: boolean;
}

export interface OutboundServices {
  connector: Connector;
  codecs: Codecs;
  composer: Composer;
  telemetry: Telemetry;
  middleware: readonly RabbitMiddleware[];
  publisher: Publisher;
  delayer: Delayer;
  committer: Committer;
  caller: Caller;
}

interface Outbox {
  database: AttachedDatabase;
  /** `true` asks for a transaction of the message's own. */
  transaction: object | true;
}

interface Prepared {
  message: Composed;
  /** Present when the check is asynchronous. The message is encoded already, so its sender may reuse the payload. */
  checked?: Promise<void>;
  operation?: Operation;
  /** Present when the message goes through the outbox. */
  outbox?: Outbox;
}

const AMBIGUOUS_IN_INBOX =
  'Inside an @Inbox handler, say whether it belongs to the transaction. Use context.publish to commit it with the handler, or client.publish with outbox: false to send it at once.';
const NOT_RUNNING = 'context.publish works only while its handler runs. Use client.publish with outbox: false or true.';

/**
 * The entry point for everything that users send. It runs middleware, encodes, checks the contract and traces. Then it
 * passes the message to the publisher, delayer, committer, caller or outbox.
 */
export class Outbound implements ContextPublisher {
  /** By exchange: the last publish that waits for a check. Later ones line up behind it, to keep their order. */
  private readonly lastInLine = new Map<string, Promise<unknown>>();
  private readonly progress = new Condition();
  private transactions = 0;
  /** Set when the module has a `database`. */
  database?: AttachedDatabase;
  /** Those of all the application's connections. */
  databases: readonly AttachedDatabase[] = [];

  constructor(private readonly services: OutboundServices) {
    services.connector.track(() =>
      this.lastInLine.size > 0 ? [{ description: 'the check of a payload', kind: 'running-to-deadline' }] : [],
    );
  }

  /** Whether the caller's async context is that of a running `@Inbox` handler, of any connection. */
  get isInInbox(): boolean {
    for (const database of this.databases) if (database.isInHandler) return true;
    return false;
  }

  publish(draft: Draft): Promise<void> {
    try {
      const { message, checked, operation, outbox } = this.prepare('event', draft);
      if (outbox) {
        const stored = this.store(outbox, message, checked);
        return operation ? endWith([operation], stored, 'stored') : stored;
      }
      const mustWait = checked || (this.lastInLine.size > 0 && this.lastInLine.has(message.exchange));
      const sent = mustWait ? this.sendInTurn(message, checked) : this.send(message);
      return operation ? endWith([operation], sent) : sent;
    } catch (error) {
      return Promise.reject(error as Error);
    }
  }

  publishFor(job: ContextJob, to: string | Contract, payload: unknown, options?: PublishOptions): Promise<void> {
    const draft: Draft = draftOf('event', to, payload, options, this.services.codecs);
    const stated = options?.outbox;
    if (job.isDone || (job.isTransactional && !job.scope && stated === undefined))
      return Promise.reject(notSent(draft.routingKey, new Error(NOT_RUNNING)));
    if (job.scope && stated === undefined) draft.options = { ...draft.options, outbox: job.scope.transaction };
    draft.isOfHandler = true;
    return this.publish(draft);
  }

  /** Throws if the call cannot begin. */
  call(draft: Draft, style: CallStyle, observer: CallObserver): Call {
    const { message, checked, operation } = this.prepare('request', draft);
    try {
      const call = this.services.caller.create(message, style, observer);
      call.start(operation, checked);
      return call;
    } catch (error) {
      operation?.end('failed', error);
      throw error;
    }
  }

  /** Commits what `work` adds, once it has returned. */
  transaction<T>(work: (add: (draft: Draft) => void) => T | Promise<T>, timeout: number): Promise<T> {
    const staged: Staged[] = [];
    const writes: (() => Promise<void>)[] = [];
    const alone: Composed[] = [];
    const checks: Promise<unknown>[] = [];
    const operations: Operation[] = [];
    let isOver = false;
    const add = (draft: Draft): void => {
      if (isOver)
        throw new PublishError(
          `The message for ${quote(draft.routingKey)} was not sent: its transaction is over. Await what publishes in it.`,
          'not-sent',
        );
      const { message, checked, operation, outbox } = this.prepare('event', draft);
      if (checked) checks.push(this.inTime(message, checked, timeout));
      if (operation) operations.push(operation);
      if (outbox?.transaction === true) alone.push({ ...message, timeout });
      else if (outbox) writes.push(() => this.store(outbox, message));
      else staged.push(this.services.delayer.stage(message, message.delay, message));
    };
    const commit = async (): Promise<T> => {
      this.transactions++;
      try {
        const result = await new Promise<T>((resolve) => resolve(work(add))).finally(() => (isOver = true));
        await Promise.all(checks);
        for (const write of writes) await write();
        const [first, ...others] = alone;
        if (first) await this.database?.publishAlone([first, ...others]);
        if (staged.length > 0) await this.services.committer.commit(staged, timeout);
        return result;
      } finally {
        this.transactions--;
        this.progress.changed();
      }
    };
    return endWith(operations, commit());
  }

  /** Gives open transactions and unconfirmed publishes until `timeLeft`, and fails what remains. */
  async close(timeLeft: () => number): Promise<void> {
    const { connector, publisher, caller } = this.services;
    await connector.flush(this.progress, () => this.transactions + this.lastInLine.size === 0, timeLeft());
    await Promise.all([publisher.close(timeLeft()), caller.close()]);
  }

  private prepare(kind: MessageKind, draft: Draft): Prepared {
    const { composer, telemetry, middleware } = this.services;
    const { routingKey, payload } = draft;
    let options = composer.options(kind, routingKey, draft.options);
    const outbox = kind === 'event' ? this.outboxFor(draft, options) : undefined;
    if (options.delayKey !== undefined && !outbox)
      throw notSent(
        routingKey,
        new Error('delayKey needs the outbox option: a delay in the broker cannot be replaced.'),
      );
    if (middleware.length > 0) options = this.applyMiddleware(kind, draft, options);
    const message = composer.encode(kind, routingKey, draft.envelope ? draft.envelope(payload) : payload, options);
    const verdict = draft.check?.(message);
    const checked = verdict !== undefined && types.isPromise(verdict) ? verdict.then(ignore) : undefined;
    checked?.catch(ignore);
    return { message, checked, operation: telemetry.send(kind, message), outbox };
  }

  /**
   * `outbox` is the call's own option or the module's default. Inside an `@Inbox` handler, a default of `true` is not
   * enough: the call must choose.
   */
  private outboxFor({ routingKey, options, isOfHandler }: Draft, { outbox }: PublishOptions): Outbox | undefined {
    if (outbox === false) return undefined;
    if (options?.outbox === undefined && !isOfHandler && this.isInInbox)
      throw notSent(routingKey, new Error(AMBIGUOUS_IN_INBOX));
    if (outbox === undefined) return undefined;
    if (!this.database) throw notSent(routingKey, noDatabase('The outbox'));
    return { database: this.database, transaction: outbox };
  }

  private async store({ database, transaction }: Outbox, message: Composed, checked?: Promise<void>): Promise<void> {
    if (transaction !== true) return database.publishIn(transaction, message, checked);
    if (checked) await this.inTime(message, checked, message.timeout);
    return database.publishAlone([message]);
  }

  private applyMiddleware(kind: MessageKind, { routingKey, payload }: Draft, options: PublishOptions): PublishOptions {
    const headers = this.services.composer.copyHeaders(routingKey, options.headers);
    const message: OutgoingMessage = { kind, exchange: options.exchange ?? '', routingKey, payload, headers };
    for (const each of this.services.middleware) {
      const returned: unknown = each.send?.(message);
      if (returned === undefined || !types.isPromise(returned)) continue;
      returned.catch(ignore);
      refuse("A middleware's send must not be async: the message would leave before it has finished.");
    }
    const isUntouched = !options.headers && message.headers === headers && Object.keys(headers).length === 0;
    return isUntouched ? options : { ...options, headers: message.headers };
  }

  private send(message: Composed): Promise<void> {
    return this.services.delayer.send(message, message.delay, message);
  }

  private async sendInTurn(message: Composed, checked?: Promise<void>): Promise<void> {
    const { clock } = this.services.connector;
    const deadline = clock.now() + message.timeout;
    const before = this.lastInLine.get(message.exchange);
    const turn = this.inTime(message, Promise.all([before, checked]), message.timeout);
    const passed = Promise.allSettled([before, turn]).then(() => {
      if (this.lastInLine.get(message.exchange) === passed) this.lastInLine.delete(message.exchange);
      this.progress.changed();
    });
    this.lastInLine.set(message.exchange, passed);
    await turn;
    message.timeout = Math.max(1, Math.round(deadline - clock.now()));
    return this.send(message);
  }

  private inTime(message: Composed, checked: Promise<unknown>, timeout: number): Promise<unknown> {
    const outcome = inTime(checked, {
      clock: this.services.connector.clock,
      timeout,
      signal: message.signal,
      timedOut: () => gaveUp(message, false, `a payload was not checked within ${formatDuration(timeout)}.`),
      aborted: (reason) => gaveUp(message, false, 'the call was aborted.', reason),
    });
    outcome.catch(ignore);
    return outcome;
  }
}

async function endWith<T>(operations: readonly Operation[], sent: Promise<T>, outcome = 'confirmed'): Promise<T> {
  try {
    const result = await sent;
    for (const operation of operations) operation.end(outcome);
    return result;
  } catch (error) {
    for (const operation of operations) operation.end('failed', error);
    throw error;
  }
}
