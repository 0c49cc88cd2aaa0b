import { DIRECT_REPLY_TO, type BrokerChannel, type Delivery } from '../broker/port.js';
import type { Link } from '../connection/link.js';
import type { WireMessage } from '../core/message.js';
import { Header } from '../core/stored-format.js';
import { Condition, settlesWithin } from '../core/waiting.js';
import { DEFAULTS } from '../core/defaults.js';
import { Outlet, type OutletOwner } from '../publishing/outlet.js';

export interface OutgoingReply {
  message: WireMessage;
  /** It has been written, or never will be. */
  sent?(): void;
}

/** Sends replies, unconfirmed: one that is lost is a timeout to its caller. Hears from the callers of streams. */
export class Replier implements OutletOwner<OutgoingReply> {
  /** By correlation id: gets how many items the caller has taken. */
  readonly streams = new Map<string, (taken: number) => void>();
  private readonly outlet: Outlet<OutgoingReply>;
  private readonly progress = new Condition();

  constructor(private readonly link: Link) {
    this.outlet = new Outlet(link, this);
    link.track(() =>
      this.outlet.waiting.size > 0 ? [{ description: 'replies that wait to be sent', kind: link.activityKind }] : [],
    );
  }

  add(reply: OutgoingReply): void {
    this.outlet.add(reply);
  }

  async close(): Promise<void> {
    if (this.link.status !== 'connected') return;
    await this.progress.until(() => this.outlet.waiting.size === 0, DEFAULTS.closeGrace);
    await settlesWithin(DEFAULTS.closeGrace, this.outlet.close());
  }

  setUp(channel: BrokerChannel): Promise<unknown> {
    return channel.consume(DIRECT_REPLY_TO, { noAck: true }, ({ properties }: Delivery) => {
      const taken = properties.headers?.[Header.rpcTaken];
      if (typeof taken === 'number') this.streams.get(properties.correlationId ?? '')?.(taken);
    });
  }

  send(reply: OutgoingReply): boolean {
    try {
      // Never mandatory: before 4.2, RabbitMQ returns a direct reply even when it was delivered.
      this.outlet.publish(reply.message, false);
    } catch {
      // The caller gave a reply address or correlation id that cannot be written back.
    }
    this.outlet.waiting.delete(reply);
    reply.sent?.();
    this.progress.changed();
    return true;
  }
}
