import { DIRECT_REPLY_TO, type BrokerChannel, type Delivery } from '../broker/port.js';
import type { Connector } from '../connection/connector.js';
import { Header } from '../message/stored-format.js';
import { Condition, settlesWithin } from '../util/waiting.js';
import { DEFAULTS } from '../util/defaults.js';
import { SENDING } from '../util/tuning/publishing.js';
import type { Preflight } from '../publishing/preflight.js';
import { SendChannel, type Sendable, type Sender, type SendResult } from '../publishing/send-channel.js';
import { bundle, canBundle } from './reply-bundle.js';

export interface OutgoingReply extends Sendable {
  /** It has been written. */
  sent?(): void;
}

/**
 * Sends replies without confirms, so the caller of a lost reply gets a timeout. It also receives the progress reports
 * of callers that read streams.
 */
export class Replier implements Sender<OutgoingReply> {
  /** By correlation id: gets how many items the caller has taken. */
  readonly streams = new Map<string, (taken: number) => void>();
  private readonly sendChannel: SendChannel<OutgoingReply>;
  /** The replies that are waiting to be bundled, by reply address. */
  private ready?: Map<string, OutgoingReply[]>;
  private readonly progress = new Condition();

  constructor(
    private readonly connector: Connector,
    preflight: Preflight,
  ) {
    this.sendChannel = new SendChannel(connector, preflight, this);
    connector.track(() =>
      this.sendChannel.isEmpty ? [] : [{ description: 'replies that wait to be sent', kind: connector.activityKind }],
    );
  }

  get isIdle(): boolean {
    return this.streams.size === 0;
  }

  add(reply: OutgoingReply): void {
    if (!canBundle(reply.message)) return this.sendChannel.add(reply);
    if (!this.ready) {
      this.ready = new Map();
      // Handlers that started together end together, within one round of promise callbacks.
      void Promise.resolve().then(this.sendReady);
    }
    const { routingKey } = reply.message;
    const replies = this.ready.get(routingKey);
    if (!replies) this.ready.set(routingKey, [reply]);
    else if (replies.push(reply) === SENDING.repliesPerBundle) this.sendTogether(replies.splice(0));
  }

  async close(): Promise<void> {
    if (this.connector.status !== 'connected') return;
    await this.progress.until(() => !this.ready && this.sendChannel.isEmpty, DEFAULTS.closeGrace);
    await settlesWithin(DEFAULTS.closeGrace, this.sendChannel.close());
  }

  setUp(channel: BrokerChannel): Promise<unknown> {
    return channel.consume(DIRECT_REPLY_TO, { noAck: true }, ({ properties }: Delivery) => {
      const taken = properties.headers?.[Header.rpcTaken];
      if (typeof taken === 'number') this.streams.get(properties.correlationId ?? '')?.(taken);
    });
  }

  send(reply: OutgoingReply): SendResult {
    const notReady = this.sendChannel.check(reply);
    if (notReady) return notReady;
    try {
      // Never mandatory: before 4.2, RabbitMQ returns a direct reply even when it was delivered.
      this.sendChannel.publish(reply.message, false);
    } catch {
      // The caller gave a reply address or correlation id that cannot be written back.
    }
    this.sendChannel.remove(reply);
    reply.sent?.();
    this.progress.changed();
    return 'done';
  }

  private readonly sendReady = (): void => {
    const ready = this.ready!;
    this.ready = undefined;
    for (const replies of ready.values()) this.sendTogether(replies);
    this.progress.changed();
  };

  private sendTogether(replies: OutgoingReply[]): void {
    const sendApart = (): void => replies.forEach((reply) => this.sendChannel.add(reply));
    if (replies.length < 2) return sendApart();
    this.sendChannel.add({
      message: bundle(replies.map(({ message }) => message)),
      line: '',
      sent: () => replies.forEach((reply) => reply.sent?.()),
      fail: sendApart,
    });
  }
}
