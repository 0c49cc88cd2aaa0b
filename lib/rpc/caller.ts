import { randomBytes } from 'node:crypto';
import { DIRECT_REPLY_TO } from '../broker/port.js';
import type { Connector } from '../connection/connector.js';
import type { Codecs } from '../message/codecs.js';
import { destinationOf, type Composed } from '../message/compose.js';
import { DEFAULTS } from '../util/defaults.js';
import type { Limits } from '../util/limits.js';
import { ConnectionError } from '../util/errors.js';
import { SENDING } from '../util/tuning/publishing.js';
import { Header } from '../message/stored-format.js';
import { settlesWithin } from '../util/waiting.js';
import type { Preflight } from '../publishing/preflight.js';
import { gaveUp } from '../publishing/refusals.js';
import { Call, type CallHost, type CallObserver } from './call.js';
import { correlationIdOf, type RpcProtocol } from './protocol.js';
import { READS_BUNDLES } from './reply-bundle.js';
import { RequestChannel } from './request-channel.js';

export interface CallStyle {
  protocol: RpcProtocol;
  /** A server sends one reply unless it is asked for a stream. */
  wantsStream: boolean;
  /** For a protocol whose envelope repeats it. */
  correlationId?: string;
}

/** Keeps the calls that await replies, within the limits. */
export class Caller implements CallHost {
  /** The first is for calls by a queue's name. Each opens on demand. */
  private readonly channels: [RequestChannel, ...RequestChannel[]];
  /** Unique across callers, since a server tells streams apart by this id alone. */
  private readonly idPrefix = randomBytes(9).toString('base64url');
  private nextId = 0;
  private pending = 0;
  private pendingBytes = 0;
  private isClosed = false;

  constructor(
    readonly connector: Connector,
    private readonly preflight: Preflight,
    readonly codecs: Codecs,
    private readonly limits: Limits,
  ) {
    this.channels = [new RequestChannel(connector, preflight), new RequestChannel(connector, preflight)];
    connector.track(() =>
      this.channels.flatMap((channel) =>
        Array.from(channel.calls.values(), (call) => ({
          description: `a call to ${destinationOf(call.message)}`,
          kind: call.wasSent ? 'waiting' : connector.activityKind,
        })),
      ),
    );
  }

  /** The observer calls `take` for each item. Throws if the call cannot begin. */
  create(request: Composed, { protocol, wantsStream, correlationId }: CallStyle, observer: CallObserver): Call {
    request.signal?.throwIfAborted();
    if (this.isClosed) throw new ConnectionError(`Cannot call ${destinationOf(request)}: the application has closed.`);
    if (
      this.pending >= this.limits.bufferedMessages ||
      this.pendingBytes + request.content.length > this.limits.bufferedBytes
    ) {
      throw gaveUp(
        request,
        false,
        `${this.pending} calls with ${this.pendingBytes} bytes await replies, which is the limit.`,
      );
    }
    const { properties } = request;
    const deadline = this.connector.clock.now() + request.timeout;
    // With only one call pending there is nothing to bundle, so the server should reply at once.
    const mark = this.pending > 0 ? READS_BUNDLES : '';
    const id = correlationId ?? correlationIdOf(mark + this.idPrefix + this.nextId++, deadline);
    if (properties.correlationId === undefined || correlationId !== undefined) properties.correlationId = id;
    else (properties.headers ??= {})[Header.rpcCall] = id;
    const channel = request.exchange === '' ? this.channels[0] : this.channelFor(request.exchange);
    const call = new Call(this, channel, protocol, id, deadline, request, observer);
    properties.replyTo = DIRECT_REPLY_TO;
    if (wantsStream && protocol.isPaced) (properties.headers ??= {})[Header.rpcStream] = request.timeout;
    this.pending++;
    this.pendingBytes += request.content.length;
    return call;
  }

  ended(call: Call): void {
    this.pending--;
    this.pendingBytes -= call.message.content.length;
  }

  async close(): Promise<void> {
    this.isClosed = true;
    const { channels } = this;
    for (const call of channels.flatMap((channel) => [...channel.calls.values()])) {
      call.fail(
        new ConnectionError(`The call to ${destinationOf(call.message)} ended because the application closed.`),
      );
    }
    if (this.connector.status === 'connected')
      await settlesWithin(DEFAULTS.closeGrace, Promise.all(channels.map((channel) => channel.close())));
  }

  /** An exchange that is deleted closes its channel, so each has its own while there are channels to spare. */
  private channelFor(exchange: string): RequestChannel {
    const { channels, connector } = this;
    if (connector.channels.isScarce) return channels.at(-1)!;
    let channel =
      channels.find((each) => each.exchange === exchange) ?? channels.find((each, index) => index > 0 && each.isIdle);
    if (!channel && channels.length > SENDING.requestChannels) return channels.at(-1)!;
    if (!channel) channels.push((channel = new RequestChannel(connector, this.preflight)));
    channel.exchange = exchange;
    return channel;
  }
}
