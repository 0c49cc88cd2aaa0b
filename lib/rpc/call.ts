import type { Delivery } from '../broker/port.js';
import type { Connector } from '../connection/connector.js';
import { systemClock, type Timer } from '../util/clock.js';
import type { Codecs } from '../message/codecs.js';
import { destinationOf, type Composed } from '../message/compose.js';
import { formatDuration } from '../util/duration.js';
import { RpcRemoteError, RpcTimeoutError } from '../util/errors.js';
import { onAbort } from '../util/waiting.js';
import type { Operation } from '../telemetry/telemetry.js';
import { CANCELLED, remoteError, STREAM_WINDOW, type Reply, type RpcProtocol } from './protocol.js';
import { serverOf, type PendingCall, type RequestChannel } from './request-channel.js';

/** Its methods must not throw. */
export interface CallObserver {
  next(value: unknown): void;
  complete(): void;
  /** The whole answer, in one reply. */
  result(value: unknown): void;
  error(error: unknown): void;
}

export interface CallHost {
  readonly connector: Connector;
  readonly codecs: Codecs;
  ended(call: Call): void;
}

/** One request, from when it is made until its last reply. For a stream, the timeout bounds each wait for an item. */
export class Call implements PendingCall {
  wasSent = false;
  private operation?: Operation;
  private isDone = false;
  private timer?: Timer;
  private stopListening?: () => void;
  private received = 0;
  private taken = 0;
  /** The stream's server, once an item has named it. */
  private server?: string;
  private heartbeat?: Timer;

  constructor(
    private readonly host: CallHost,
    private readonly channel: RequestChannel,
    private readonly protocol: RpcProtocol,
    readonly id: string,
    readonly deadline: number,
    readonly message: Composed,
    private readonly observer: CallObserver,
  ) {}

  get line(): string {
    return this.message.exchange;
  }

  /** The request is sent once `checked` resolves. */
  start(operation?: Operation, checked?: Promise<void>): void {
    const { signal } = this.message;
    this.operation = operation;
    this.armTimer();
    if (signal) this.stopListening = onAbort(signal, () => this.fail(signal.reason));
    this.channel.calls.set(this.id, this);
    if (!checked) return this.channel.add(this);
    checked.then(
      () => this.isDone || this.channel.add(this),
      (error: unknown) => this.fail(error),
    );
  }

  receive(delivery: Delivery): void {
    let reply: Reply;
    try {
      reply = this.protocol.read(delivery, this.host.codecs);
    } catch (error) {
      return this.fail(error);
    }
    if (reply.kind === 'error') {
      this.server = undefined;
      return this.fail(remoteError(this.message, reply));
    }
    const position = reply.kind === 'item' ? reply.index : reply.kind === 'end' ? reply.count : 0;
    if (this.protocol.isPaced && position !== this.received) {
      return this.fail(
        new RpcRemoteError(`The stream from ${destinationOf(this.message)} broke off after ${this.received} items.`),
      );
    }
    if (reply.kind === 'item') return this.receiveItem(delivery, reply.value);
    this.server = undefined;
    this.end('replied');
    if (reply.kind === 'result') this.observer.result(reply.value);
    else this.observer.complete();
  }

  /** The observer has dealt with one more item. */
  take(): void {
    if (this.isDone) return;
    if (++this.taken % (STREAM_WINDOW / 2) === 0) this.report();
    if (this.taken === this.received) this.armTimer();
  }

  fail(error: unknown): void {
    if (this.end('failed', error)) this.observer.error(error);
  }

  cancel(): void {
    this.end('cancelled');
  }

  private receiveItem(delivery: Delivery, value: unknown): void {
    // The timeout does not run while the observer is behind, because the server is then waiting for it.
    this.timer?.cancel();
    if (this.received++ === 0 && this.protocol.isPaced) {
      this.server = serverOf(delivery);
      this.scheduleHeartbeat();
    }
    this.observer.next(value);
  }

  private report(): void {
    if (this.server === undefined) return;
    this.channel.report(this.server, this.id, this.taken);
    this.scheduleHeartbeat();
  }

  /** The server stops a stream whose caller is silent for a whole timeout. */
  private scheduleHeartbeat(): void {
    this.heartbeat?.cancel();
    this.heartbeat = systemClock.setTimer(Math.ceil(this.message.timeout / 3), () => this.report());
  }

  private armTimer(): void {
    this.timer = this.host.connector.clock.setTimer(this.message.timeout, () => this.fail(this.timedOut()));
  }

  private timedOut(): Error {
    const { connector } = this.host;
    const target = destinationOf(this.message);
    const time = formatDuration(this.message.timeout);
    if (!this.wasSent && !connector.pair)
      return connector.unavailable(`The request for ${target} was not sent within ${time}`);
    if (this.received > 0)
      return new RpcTimeoutError(
        `The stream from ${target} sent nothing for ${time}, after ${this.received} items.`,
        this.message,
      );
    return new RpcTimeoutError(
      `No reply from ${target} within ${time}.${connector.blockedReason || ' Check that its service runs, or raise timeout.'}`,
      this.message,
    );
  }

  private end(outcome: string, error?: unknown): boolean {
    if (this.isDone) return false;
    this.isDone = true;
    this.timer?.cancel();
    this.heartbeat?.cancel();
    this.stopListening?.();
    this.channel.remove(this);
    if (this.server !== undefined) this.channel.report(this.server, this.id, CANCELLED);
    this.host.ended(this);
    this.operation?.end(outcome, error);
    return true;
  }
}
