import { DIRECT_REPLY_TO, type Activity } from '../broker/port.js';
import type { Settlement } from '../consuming/context.js';
import { isAbort, Job, type Callable, type JobHost } from '../consuming/pipeline/job.js';
import type { Ending, Failure } from '../consuming/pipeline/middleware-run.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { Contract } from '../contracts/contract.js';
import { systemClock, type Timer } from '../util/clock.js';
import { DEFAULTS } from '../util/defaults.js';
import { ConfigurationError, RpcTimeoutError } from '../util/errors.js';
import { asCount } from '../message/headers.js';
import { framesOf } from '../util/logger.js';
import { listOf } from '../util/non-empty.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import { Header } from '../message/stored-format.js';
import { describeError, describeMessage } from '../message/describe.js';
import { callIdOf, CANCELLED, deadlineIn, type Reply, type ReplyBody, type RpcProtocol } from './protocol.js';
import { sendReply, type RequestServices } from './send-reply.js';
import { StreamWriter } from './stream-writer.js';

export interface RequestHandler extends Callable {
  protocol: RpcProtocol;
  contract?: Contract;
  /** What the caller may know of a failure, given what was thrown and what the exception filters made of it. */
  disclose(original: unknown, filtered: unknown): unknown;
}

/** The broker drops a request that is past its deadline, so one that looks so on arrival shows two clocks that disagree. */
export function timeLeft({ delivery }: ReceivedMessage, now: number): number | undefined {
  const { expiration } = delivery.properties;
  if (expiration === undefined || expiration === '0') return undefined;
  const left = deadlineIn(callIdOf(delivery.properties)) - now;
  return left > 0 && left < Number(expiration) ? Math.ceil(left) : Number(expiration);
}

/** Serves one request. Whatever happens, it answers at most once, and a request that fails is not requeued. */
export class RequestJob extends Job {
  declare readonly handler: RequestHandler;
  private readonly deadline?: number;
  private writer?: StreamWriter;
  private last?: unknown;
  /** A first item waits one turn: behind an interceptor every result is a stream of one, and one reply is enough for it. */
  private firstItem?: ReplyBody;
  /** Ends a stream whose caller is silent. In real time, like the caller's reports. */
  private silence?: Timer;
  private isOverdue = false;
  private isRequeued = false;

  constructor(
    host: JobHost,
    protected readonly services: RequestServices,
    handler: RequestHandler,
    request: ReceivedMessage,
    payload: unknown,
  ) {
    super(host, handler, listOf(request), payload);
    const left = timeLeft(request, request.receivedAt);
    if (left !== undefined) this.deadline = request.receivedAt + left;
  }

  /** Whether the caller asked for a stream. If not, it gets one reply with the stream's last value. */
  private get isStreamWanted(): boolean {
    return !this.handler.protocol.isPaced || this.first.wireHeaders[Header.rpcStream] !== undefined;
  }

  override get activityKind(): Activity['kind'] {
    return this.writer?.isHolding ? 'waiting' : super.activityKind;
  }

  override get isRequest(): boolean {
    return true;
  }

  protected begin(): void {
    if (this.deadline !== undefined) {
      const left = Math.ceil(this.deadline - this.startedAt);
      if (left <= 0) return this.abandon();
      this.setDeadline(left, () => this.expire());
    }
    this.call();
  }

  override next(value: unknown): void {
    // An exception filter that only logs emits `undefined`, which is not a reply.
    if (this.isDone || this.isRequeued || (this.caught && value === undefined)) return;
    this.last = value;
    this.caught = undefined;
    if (!this.isStreamWanted) return;
    try {
      const { protocol } = this.handler;
      this.streamFirst();
      const item = this.write({ kind: 'item', value, index: this.writer?.count ?? 0 });
      if (this.writer || !protocol.asResult || value === undefined) return this.stream(item);
      this.firstItem = item;
      this.host.clock.defer(() => this.streamFirst());
    } catch (error) {
      this.error(error);
    }
  }

  override backlog(): Promise<unknown> | undefined {
    return this.writer?.flushed();
  }

  settle(request: ReceivedMessage, settlement: Settlement): void {
    if (settlement.kind === 'ack') return request.ack();
    if (settlement.kind !== 'reject') {
      throw new ConfigurationError(
        `${this.handler.name} serves requests, which are never retried. Throw, and let the caller try again.`,
      );
    }
    const { reason = 'Rejected' } = settlement;
    this.streamFirst();
    this.fail(reason, typeof reason === 'string' ? reason : this.handler.disclose(reason, reason));
  }

  /** A request that is not yet acked goes to another instance. A stream that has begun cannot. */
  override abort(reason: Error): void {
    // What a handler gives after its signal has aborted may be cut short, so it is no answer.
    this.isRequeued = !this.writer;
    this.abortSignal(reason);
    if (this.writer) this.fail(reason, 'The stream broke off: its server closed or lost the connection.');
    else if (this.subscriptions) this.finish('handed-back');
  }

  protected override acceptsFromFilter(value: unknown): boolean {
    return value !== undefined;
  }

  end(ending: Ending): void {
    if (ending.kind === 'returned') return this.answer({ kind: 'result', value: ending.value });
    if (ending.kind === 'skipped')
      return this.fail(new Error('A middleware returned without calling next.'), undefined);
    if (ending.kind === 'failed') {
      this.streamFirst();
      if (!this.writer && this.isStoppedBy(ending.thrown)) {
        this.source.requeue(this.messages);
        return this.finish('handed-back');
      }
      return this.afterItems(() => this.fail(ending.thrown, this.detailsOf(ending)));
    }
    if (this.firstItem)
      this.answer({ kind: 'result', value: this.last }, undefined, this.handler.protocol.asResult!(this.firstItem));
    else if (this.writer) this.afterItems(() => this.answer({ kind: 'end', count: this.writer!.count }));
    else this.answer(this.isStreamWanted ? { kind: 'end', count: 0 } : { kind: 'result', value: this.last });
  }

  protected write(reply: Reply): ReplyBody {
    return this.handler.protocol.write(reply, this.services.codecs);
  }

  protected detailsOf({ thrown, filtered }: Failure): unknown {
    return this.handler.disclose(thrown, filtered);
  }

  protected override finish(outcome?: string, error?: unknown): void {
    if (this.writer) this.services.replier.streams.delete(callIdOf(this.first.delivery.properties));
    this.silence?.cancel();
    super.finish(outcome, error);
    this.writer?.discard();
  }

  private stream(item: ReplyBody): void {
    (this.writer ??= this.openStream()).write(item);
  }

  private streamFirst(): void {
    const { firstItem: first } = this;
    if (!first || this.isDone || this.isRequeued) return;
    this.firstItem = undefined;
    try {
      this.stream(first);
    } catch (error) {
      this.error(error);
    }
  }

  private afterItems(step: () => void): void {
    const flushed = this.writer?.flushed();
    if (flushed) void flushed.then(step);
    else step();
  }

  private answer(reply: Reply, error?: unknown, body?: ReplyBody): void {
    if (this.isDone || this.isRequeued) return this.finish('handed-back');
    try {
      body ??= this.write(reply);
    } catch (problem) {
      return this.fail(problem, undefined);
    }
    sendReply(this.services, this.first, body, () => this.first.ack());
    this.finish(reply.kind === 'error' ? 'failed' : 'replied', error);
  }

  private fail(error: unknown, details: unknown): void {
    const hasNoCaller = this.isOverdue || this.isRequeued;
    if (details === undefined && (hasNoCaller ? !isAbort(error, this.signal) : !this.isDone)) {
      const next = hasNoCaller ? 'no caller waits for this run' : 'the caller gets an error with no detail';
      this.services.logger.error(
        `${this.handler.name} failed on ${describeMessage(this.first)}: ${describeError(error)} — ${next}.`,
        framesOf(error),
      );
    }
    this.answer({ kind: 'error', details }, error);
  }

  private timedOut(reason: string): RpcTimeoutError {
    const { exchange, routingKey, delivery } = this.first;
    return new RpcTimeoutError(reason, { exchange, routingKey, timeout: Number(delivery.properties.expiration ?? 0) });
  }

  private expire(): void {
    this.isOverdue = true;
    this.first.ack();
    this.overrun('abandoned', this.timedOut("The request's deadline has passed."), CONSUMING.requestOvertime);
  }

  private abandon(reason = "The request's deadline has passed, or its caller has gone."): void {
    const error = this.timedOut(reason);
    this.abortSignal(error);
    this.first.ack();
    this.finish('abandoned', error);
  }

  private openStream(): StreamWriter {
    const { services, first: request } = this;
    // Ack now. A redelivery would restart the stream from its first item, and an endless stream would exceed the ack
    // timeout.
    request.ack();
    this.clearDeadline();
    if (!this.handler.protocol.isPaced) {
      let sent = 0;
      const unpaced: StreamWriter = new StreamWriter(
        (body) => sendReply(services, request, body, () => unpaced.acknowledge(++sent)),
        services.limits,
      );
      // Nest's callers never say that they have left, so their endless streams would take every slot.
      this.release();
      return unpaced;
    }

    const writer = new StreamWriter((body) => {
      body.properties.replyTo = DIRECT_REPLY_TO;
      sendReply(services, request, body);
    }, services.limits);
    const idleTimeout = asCount(request.wireHeaders[Header.rpcStream]) || DEFAULTS.requestTimeout;
    const hear = (taken: number): void => {
      if (taken === CANCELLED) return this.abandon('The caller has cancelled the stream.');
      this.silence?.cancel();
      this.silence = systemClock.setTimer(idleTimeout, () => this.abandon());
      writer.acknowledge(taken);
    };
    services.replier.streams.set(callIdOf(request.delivery.properties), hear);
    hear(0);
    return writer;
  }
}
