import { DIRECT_REPLY_TO, type BrokerChannel, type Delivery } from '../broker/port.js';
import type { Link } from '../connection/link.js';
import { EMPTY_BODY } from '../core/codecs.js';
import { destinationOf, notSent } from '../core/compose.js';
import { ConnectionError, messageOf, printable, UnroutableError } from '../core/errors.js';
import type { WireMessage } from '../core/message.js';
import { Header } from '../core/stored-format.js';
import { Outlet, type OutletOwner } from '../publishing/outlet.js';
import { isToBlame, refusalOf } from '../publishing/refusals.js';
import { CANCELLED } from './protocol.js';

export interface PendingCall {
  readonly id: string;
  readonly request: WireMessage;
  /** On the broker's clock. */
  readonly deadline: number;
  wasSent: boolean;
  receive(reply: Delivery): void;
  fail(error: unknown): void;
}

/** The calls to one exchange. Direct reply-to ties their replies to the channel that sent them. */
export class RequestLane implements OutletOwner<PendingCall | WireMessage> {
  readonly calls = new Map<string, PendingCall>();
  private readonly outlet: Outlet<PendingCall | WireMessage>;

  constructor(private readonly link: Link) {
    this.outlet = new Outlet(link, this);
  }

  get isIdle(): boolean {
    return this.calls.size === 0;
  }

  add(call: PendingCall): void {
    this.calls.set(call.id, call);
    this.outlet.add(call);
  }

  remove(call: PendingCall): void {
    this.calls.delete(call.id);
    if (!call.wasSent) this.outlet.waiting.delete(call);
  }

  /** Tells a stream's server how many items its caller has taken. */
  report(server: string, correlationId: string, taken: number): void {
    if (!this.link.session) return;
    const properties = { correlationId, headers: { [Header.rpcTaken]: taken } };
    this.outlet.add({ exchange: '', routingKey: server, content: EMPTY_BODY, properties });
  }

  close(): Promise<void> {
    return this.outlet.close();
  }

  setUp(channel: BrokerChannel): Promise<unknown> {
    return channel.consume(DIRECT_REPLY_TO, { noAck: true }, (reply) => {
      const { correlationId = '', headers } = reply.properties;
      const call = this.calls.get(correlationId);
      if (call) return call.receive(reply);
      // A late or unknown reply is dropped. A stream that starts after its caller gave up is told so.
      const server = headers?.[Header.rpcItem] === 0 && serverOf(reply);
      if (server) this.report(server, correlationId, CANCELLED);
    });
  }

  send(item: PendingCall | WireMessage): boolean {
    if (!('request' in item)) {
      this.outlet.publish(item, false);
      return true;
    }
    try {
      item.request.properties.expiration = String(Math.max(1, Math.ceil(item.deadline - this.link.clock.now())));
      this.outlet.publish(item.request, true);
      item.wasSent = true;
    } catch (error) {
      item.fail(notSent(item.request.routingKey, error));
    }
    return true;
  }

  returned({ exchange, routingKey, properties }: WireMessage): void {
    this.calls.get(properties.correlationId ?? '')?.fail(new UnroutableError(exchange, routingKey));
  }

  /** A request is never sent twice: the handler may have run. */
  closed(cause?: Error): void {
    const reason = cause ? `its reply channel was closed (${printable(messageOf(cause))})` : 'the connection was lost';
    for (const call of [...this.calls.values()].filter(({ wasSent }) => wasSent)) {
      const { request } = call;
      if (cause && isToBlame(request, cause)) call.fail(refusalOf(request, cause));
      else
        call.fail(
          new ConnectionError(`The call to ${destinationOf(request)} failed: ${reason}. The handler may have run.`, {
            cause,
          }),
        );
    }
  }
}

/** Only a direct reply address is believed, so that no reply can make us publish to a queue. */
export function serverOf({ properties: { replyTo } }: Delivery): string | undefined {
  return replyTo?.startsWith(`${DIRECT_REPLY_TO}.`) ? replyTo : undefined;
}
