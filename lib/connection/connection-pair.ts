import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { Broker, BrokerConnection, ChannelEvents, ConnectionEvents } from '../broker/port.js';
import { systemClock } from '../util/clock.js';
import { DEFAULTS } from '../util/defaults.js';
import { formatDuration } from '../util/duration.js';
import type { Log } from '../util/logger.js';
import { onAbort, settlesWithin } from '../util/waiting.js';
import type { ChannelBudget } from './channel-budget.js';
import { fetchLease, keepRenewed, type CredentialsProvider } from './credentials.js';

export interface PairSettings {
  connectionName: string;
  logger: Log;
  credentials?: CredentialsProvider;
}

const hasTokenExpired = (error?: Error): boolean =>
  hasReplyCode(error, ReplyCode.accessRefused) && error.message.includes('token has expired');

/**
 * Two connections to one node, which live and die together. A broker short of memory stops reading from
 * a connection that publishes, and acks must still get through.
 */
export class ConnectionPair {
  publishing!: BrokerConnection;
  consuming!: BrokerConnection;
  isOpen = true;
  /** Why the pair was lost. */
  failure?: Error;
  private readonly connections: BrokerConnection[] = [];
  private readonly lifetime = new AbortController();

  constructor(
    private readonly channels: ChannelBudget,
    private readonly events: ConnectionEvents,
  ) {}

  async open(broker: Broker, address: number, { connectionName, credentials, logger }: PairSettings): Promise<void> {
    const { signal } = this.lifetime;
    const login = credentials && (await fetchLease(credentials, signal));
    const timeout = broker.connectTimeouts?.[address] ?? DEFAULTS.connectTimeout;
    const timer = systemClock.setTimer(timeout, () =>
      this.end(new Error(`no answer within ${formatDuration(timeout)}`)),
    );
    const connect = async (purpose: string): Promise<BrokerConnection> => {
      const connection = await broker.connect(
        { address, name: `${connectionName} (${purpose})`, login, signal },
        { ...this.events, closed: (error) => this.end(error) },
      );
      this.connections.push(connection);
      if (this.isOpen) return this.withinBudget(connection);
      connection.destroy();
      throw this.failure ?? new Error('closed while connecting');
    };
    try {
      this.consuming = await connect('consuming');
      this.publishing = await connect('publishing');
    } finally {
      timer.cancel();
    }
    if (!login) return;
    keepRenewed(login.expiresAt, {
      provider: credentials,
      logger,
      signal,
      apply: (password) => Promise.all(this.connections.map(async (connection) => connection.updateSecret?.(password))),
      expired: () => this.end(new Error('its credentials expired before they could be renewed')),
    });
  }

  /** Drops both connections at once. */
  end(failure?: Error): void {
    if (!this.isOpen) return;
    this.isOpen = false;
    this.failure = failure;
    this.channels.learnFrom(failure);
    this.lifetime.abort(failure);
    for (const connection of this.connections) connection.destroy();
    this.events.closed(failure);
  }

  /** Closes both connections gracefully, and destroys them if the broker does not answer. */
  async close(): Promise<void> {
    if (!this.isOpen) return;
    this.isOpen = false;
    this.lifetime.abort();
    await settlesWithin(DEFAULTS.closeGrace, Promise.all(this.connections.map((connection) => connection.close())));
    for (const connection of this.connections) connection.destroy();
  }

  private withinBudget(connection: BrokerConnection): BrokerConnection {
    const { open, leave } = this.channels.join(connection);
    onAbort(this.lifetime.signal, leave);
    const openChannel = (events: ChannelEvents = {}): ReturnType<typeof open> =>
      open({
        ...events,
        closed: (error) => {
          // The fault is the connection's, not that of what was asked on this channel.
          const isExpiry = hasTokenExpired(error);
          if (isExpiry) this.end(error);
          events.closed?.(isExpiry ? undefined : error);
        },
      });
    const { version, frameSize, repairPause, queueSaveTime } = connection;
    return {
      version,
      frameSize,
      repairPause,
      queueSaveTime,
      openChannel,
      close: () => connection.close(),
      destroy: () => connection.destroy(),
    };
  }
}
