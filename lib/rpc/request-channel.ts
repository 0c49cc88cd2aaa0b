import { DIRECT_REPLY_TO, type BrokerChannel, type Delivery } from '../broker/port.js';
import type { Connector } from '../connection/connector.js';
import { EMPTY_BODY } from '../message/codecs.js';
import { destinationOf, notSent } from '../message/compose.js';
import { ConnectionError, messageOf, printable, quote, RpcRemoteError, returnedError } from '../util/errors.js';
import type { WireMessage } from '../message/message.js';
import { Header } from '../message/stored-format.js';
import type { Preflight } from '../publishing/preflight.js';
import { SendChannel, type Sendable, type Sender, type SendResult } from '../publishing/send-channel.js';
import { causedChannelError, refusalOf } from '../publishing/refusals.js';
import { ignore } from '../util/waiting.js';
import { callIdOf, CANCELLED } from './protocol.js';
import { isBundle, unbundle } from './reply-bundle.js';

export interface PendingCall extends Sendable {
  readonly id: string;
  /** On the broker's clock. */
  readonly deadline: number;
  wasSent: boolean;
  receive(reply: Delivery): void;
}

/**
 * Sends requests and receives their replies. With direct reply-to, a reply arrives only on the channel that sent the
 * request.
 */
export class RequestChannel implements Sender<PendingCall | Sendable> {
  readonly calls = new Map<string, PendingCall>();
  /** The named exchange that it was last given to. */
  exchange?: string;
  /** The calls whose correlation id the user chose, by that id. */
  private readonly byChosenId = new Map<string, Set<PendingCall>>();
  private readonly sendChannel: SendChannel<PendingCall | Sendable>;

  constructor(
    private readonly connector: Connector,
    preflight: Preflight,
  ) {
    this.sendChannel = new SendChannel(connector, preflight, this);
  }

  get isIdle(): boolean {
    return this.calls.size === 0;
  }

  add(call: PendingCall): void {
    const chosen = call.message.properties.correlationId!;
    if (chosen !== call.id)
      this.byChosenId.set(chosen, (this.byChosenId.get(chosen) ?? new Set<PendingCall>()).add(call));
    this.sendChannel.add(call);
  }

  remove(call: PendingCall): void {
    this.calls.delete(call.id);
    const chosen = call.message.properties.correlationId!;
    const sharing = chosen === call.id ? undefined : this.byChosenId.get(chosen);
    if (sharing?.delete(call) && sharing.size === 0) this.byChosenId.delete(chosen);
    if (!call.wasSent) this.sendChannel.remove(call);
  }

  /** Tells a stream's server how many items its caller has taken. */
  report(server: string, correlationId: string, taken: number): void {
    if (!this.connector.pair) return;
    const properties = { correlationId, headers: { [Header.rpcTaken]: taken } };
    const message = { exchange: '', routingKey: server, content: EMPTY_BODY, properties };
    this.sendChannel.add({ message, line: '', fail: ignore });
  }

  close(): Promise<void> {
    return this.sendChannel.close();
  }

  setUp(channel: BrokerChannel): Promise<unknown> {
    return channel.consume(DIRECT_REPLY_TO, { noAck: true }, (reply) =>
      isBundle(reply) ? unbundle(reply, this.receive) : this.receive(reply),
    );
  }

  send(item: PendingCall | Sendable): SendResult {
    const notReady = this.sendChannel.check(item);
    if (notReady) return notReady;
    const { message } = item;
    const call = 'deadline' in item ? item : undefined;
    try {
      if (call)
        message.properties.expiration = String(Math.max(1, Math.ceil(call.deadline - this.connector.clock.now())));
      this.sendChannel.publish(message, call !== undefined);
      if (call) call.wasSent = true;
    } catch (error) {
      item.fail(notSent(message.routingKey, error));
    }
    return 'done';
  }

  returned({ exchange, routingKey, properties }: WireMessage): void {
    this.calls
      .get(callIdOf(properties))
      ?.fail(returnedError({ exchange, routingKey }, this.connector.broker.unroutableAdvice?.request));
  }

  /** A request is never sent twice: the handler may have run. */
  closed(cause?: Error): void {
    const reason = cause ? `its reply channel was closed (${printable(messageOf(cause))})` : 'the connection was lost';
    for (const call of [...this.calls.values()].filter(({ wasSent }) => wasSent)) {
      const request = call.message;
      if (cause && causedChannelError(request, cause)) call.fail(refusalOf(request, cause));
      else
        call.fail(
          new ConnectionError(`The call to ${destinationOf(request)} failed: ${reason}. The handler may have run.`, {
            cause,
          }),
        );
    }
  }

  private readonly receive = (reply: Delivery): void => {
    const id = callIdOf(reply.properties);
    const call = this.calls.get(id) ?? this.onlyCallWith(id);
    if (call) return call.receive(reply);
    // A late or unknown reply is dropped. A stream that starts after its caller gave up is told so.
    const server = reply.properties.headers?.[Header.rpcItem] === 0 && serverOf(reply);
    if (server) this.report(server, id, CANCELLED);
  };

  /** For a server that echoes no header. Among several calls, a guess could give one of them another's reply. */
  private onlyCallWith(correlationId: string): PendingCall | undefined {
    const calls = [...(this.byChosenId.get(correlationId) ?? [])].filter(({ wasSent }) => wasSent);
    if (calls.length < 2) return calls[0];
    const problem = `Its replies do not say which of ${calls.length} calls with the id ${quote(correlationId)} they answer. Give each call its own correlationId.`;
    for (const call of calls)
      call.fail(new RpcRemoteError(`The call to ${destinationOf(call.message)} failed. ${problem}`));
    return undefined;
  }
}

/** Only a direct reply address is trusted, so that a forged reply cannot make this process publish to a queue. */
export function serverOf({ properties: { replyTo } }: Delivery): string | undefined {
  return replyTo?.startsWith(`${DIRECT_REPLY_TO}.`) ? replyTo : undefined;
}
