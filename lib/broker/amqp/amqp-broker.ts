import type { ConnectionOptions as TlsOptions } from 'node:tls';
import { connect, credentials, type ChannelModel } from 'amqplib';
import type {
  Broker,
  BrokerChannel,
  BrokerConnection,
  ChannelEvents,
  ConnectionEvents,
  ConnectRequest,
} from '../port.js';
import { systemClock } from '../../util/clock.js';
import { deadlineClock } from '../../util/deadline-clock.js';
import { ignore } from '../../util/waiting.js';
import { hideFields } from '../../util/hidden-fields.js';
import { CONNECTING } from '../../util/tuning/connection.js';
import { AmqpChannel } from './amqp-channel.js';
import { parseAmqpUrl, type AmqpEndpoint } from './amqp-url.js';
import { innerConnection, translateError, wasRefusedAtOpen } from './internals.js';
import { askWhyRefused } from './open-refusal.js';
import { WriteBatcher } from './write-batcher.js';

export interface AmqpSettings {
  tls?: TlsOptions;
  /** In seconds. A `heartbeat` in the URL wins. */
  heartbeat?: number;
  /** Each connect brings its own login, so the URL does not say who the user is. */
  hasOwnLogins?: boolean;
}

class AmqpConnection implements BrokerConnection {
  readonly version: string;
  readonly frameSize: number;
  readonly repairPause?: number;
  readonly queueSaveTime = CONNECTING.queueSaveTime;
  private readonly ended: Promise<void>;
  private leaving = false;
  private hasEnded = false;

  constructor(
    private readonly model: ChannelModel,
    private readonly socket: AbortController,
    events: ConnectionEvents,
  ) {
    this.version = model.connection.serverProperties.version;
    this.frameSize = innerConnection(model).frameMax;
    // For 30 ms, RabbitMQ 3 tries to put a deleted queue's consumers on a new queue of that name. One that it puts on a
    // quorum queue takes messages and delivers none, and its client is told nothing.
    if (this.version.startsWith('3.')) this.repairPause = CONNECTING.repairPause;
    let failure: Error | undefined;
    model.on('error', (error: Error) => (failure ??= error));
    model.on('blocked', (reason: string) => events.blocked(reason));
    model.on('unblocked', () => events.unblocked());
    this.ended = new Promise((resolve) => {
      model.once('close', (error?: Error) => {
        this.hasEnded = true;
        // amqplib only half-closes the socket, which a silent peer would keep open for ever.
        systemClock.defer(() => socket.abort());
        events.closed(this.leaving ? undefined : translateError(error ?? failure ?? new Error('Connection closed')));
        resolve();
      });
    });
  }

  async openChannel(events: ChannelEvents = {}): Promise<BrokerChannel> {
    const channel = await this.model.createChannel();
    // A close in the same read as the open-ok has passed before anyone could listen on the channel.
    if (this.hasEnded) throw new Error('The connection closed');
    return new AmqpChannel(channel, events, new WriteBatcher(this.model, channel));
  }

  async updateSecret(password: string): Promise<void> {
    // amqplib never answers if the connection ends first, as it does when the broker refuses the secret.
    await new Promise((resolve, reject) => {
      const closed = (): void => reject(new Error('The connection closed'));
      this.model.once('close', closed);
      this.model
        .updateSecret(Buffer.from(password), 'renewal')
        .then(resolve, reject)
        .finally(() => this.model.off('close', closed));
    });
  }

  close(): Promise<void> {
    this.leaving = true;
    this.model.close().catch(() => undefined);
    return this.ended;
  }

  destroy(): void {
    this.leaving = true;
    this.socket.abort();
  }
}

/** The port on a real RabbitMQ. */
export class AmqpBroker implements Broker {
  readonly clock = deadlineClock();
  readonly addresses: readonly string[];
  readonly virtualHosts: readonly string[];
  readonly connectTimeouts: readonly (number | undefined)[];
  readonly user?: string;
  private readonly endpoints: AmqpEndpoint[];
  private readonly settings: AmqpSettings;

  constructor(urls: readonly string[], settings: AmqpSettings = {}) {
    this.endpoints = urls.map(parseAmqpUrl);
    this.settings = settings;
    this.addresses = this.endpoints.map(({ address }) => address);
    this.virtualHosts = this.endpoints.map(({ vhost }) => vhost);
    this.connectTimeouts = this.endpoints.map(({ connectTimeout }) => connectTimeout || undefined);
    const users = new Set(
      this.endpoints.map(({ username, mechanism }) => (mechanism === 'external' ? undefined : username)),
    );
    if (users.size === 1 && !settings.hasOwnLogins) [this.user] = users;
    hideFields(this, 'clock', 'addresses', 'virtualHosts', 'connectTimeouts', 'user');
  }

  async connect({ address, name, login, signal }: ConnectRequest, events: ConnectionEvents): Promise<BrokerConnection> {
    signal?.throwIfAborted();
    const socket = new AbortController();
    const giveUp = (): void => socket.abort();
    signal?.addEventListener('abort', giveUp);
    const endpoint = this.endpoints[address]!;
    const { host: hostname, port, frameMax, channelMax, heartbeat = this.settings.heartbeat } = endpoint;
    const sasl = credentials[endpoint.mechanism](
      login?.username ?? endpoint.username,
      login?.password ?? endpoint.password,
    );
    const socketOptions = { ...this.settings.tls, signal: socket.signal };
    try {
      const protocol = endpoint.isSecure ? 'amqps' : 'amqp';
      const options = {
        ...socketOptions,
        noDelay: true,
        highWaterMark: CONNECTING.socketBuffer,
        credentials: sasl,
        clientProperties: { connection_name: name },
      };
      const vhost = encodeURIComponent(endpoint.vhost);
      const model = await connect({ protocol, hostname, port, vhost, frameMax, channelMax, heartbeat }, options).catch(
        async (error: Error) => {
          throw wasRefusedAtOpen(error) ? await askWhyRefused(endpoint, sasl, socketOptions) : error;
        },
      );
      model.on('error', ignore);
      // As with a channel, the close may have come in the same read.
      if (innerConnection(model).expectSocketClose) throw new Error('The broker closed the connection as it opened');
      return new AmqpConnection(model, socket, events);
    } catch (error) {
      socket.abort();
      throw signal?.aborted ? signal.reason : translateError(error as Error);
    } finally {
      signal?.removeEventListener('abort', giveUp);
    }
  }

  watch(): () => void {
    return () => undefined;
  }
}
