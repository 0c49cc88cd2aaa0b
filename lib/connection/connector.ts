import { BrokerError } from '../broker/broker-error.js';
import type { Activity, Broker, BrokerChannel, ChannelEvents } from '../broker/port.js';
import { detached } from '../util/async-context.js';
import type { Clock } from '../util/clock.js';
import { DEFAULTS } from '../util/defaults.js';
import { formatDuration } from '../util/duration.js';
import {
  ConfigurationError,
  ConnectionError,
  messageOf,
  printable,
  RabbitError,
  TopologyError,
} from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
import { realNow } from '../util/real-time.js';
import { CONNECTING } from '../util/tuning/connection.js';
import { backoff, Condition } from '../util/waiting.js';
import { ChannelBudget } from './channel-budget.js';
import { diagnose } from './diagnose.js';
import { Events, type RabbitStatus } from './events.js';
import { ConnectionPair, type PairSettings } from './connection-pair.js';
import { StallWatch } from './stall-watch.js';

export interface ConnectorSettings extends PairSettings {
  /** Runs on each new pair, before anything else may use it. */
  prepare(pair: ConnectionPair, isStartup: boolean): Promise<void>;
}

interface ChannelTerms {
  side?: 'consuming' | 'publishing';
  events?: ChannelEvents;
  /** How long to wait for a connection. */
  wait?: number;
}

/** Keeps one pair of connections open, through any number of failures. */
export class Connector {
  readonly clock: Clock;
  readonly events: Events;
  readonly channels = new ChannelBudget();
  status: RabbitStatus = 'connecting';
  /** Present while connected, once the topology is declared. */
  pair?: ConnectionPair;
  /** Why there is no pair. */
  problem?: RabbitError;

  private readonly state = new Condition();
  private readonly warnings: ThrottledLog;
  private readonly probes = new Set<() => Activity[]>();
  private attempt?: ConnectionPair;
  private stalls?: StallWatch;
  private stopWatching?: () => void;
  private hasConnected = false;
  /** Set when trying again cannot help. */
  private refusal?: RabbitError;

  constructor(
    readonly broker: Broker,
    private readonly settings: ConnectorSettings,
  ) {
    this.clock = broker.clock;
    this.events = new Events(settings.logger);
    this.warnings = new ThrottledLog(settings.logger);
  }

  get isClosed(): boolean {
    return this.status === 'closed';
  }

  /** For work that needs the broker to take publishes. */
  get activityKind(): Activity['kind'] {
    return this.status === 'connected' ? 'running-to-deadline' : 'waiting';
  }

  /** Why publishes are not getting through, as a sentence that starts with a space; empty if nothing is known. */
  get blockedReason(): string {
    if (this.status === 'blocked') return ' RabbitMQ is blocking publishes.';
    const problem = this.problem?.message ?? this.channels.problem;
    return problem ? ` ${problem}` : '';
  }

  /** Starts connecting, once. */
  open(): void {
    if (this.stopWatching || this.isClosed || this.broker.addresses.length === 0) return;
    this.stopWatching = this.broker.watch(() => this.activities());
    void detached(() => this.keepConnected());
  }

  /** Waits for the first pair. Rejects at once when the broker refuses, and otherwise after `wait`. */
  async start(wait: number | false): Promise<void> {
    if (this.broker.addresses.length === 0) {
      throw new ConfigurationError(
        "RabbitModule has no broker. Set url to 'amqp://user:password@host', or to 'memory://' to run without RabbitMQ. " +
          'The memory broker is chosen by itself only when NODE_ENV is "test".',
      );
    }
    this.open();
    if (wait === false) return;
    await this.state.until(() => this.hasConnected || this.refusal !== undefined || this.isClosed, wait);
    if (!this.hasConnected) throw this.refusal ?? this.unavailable(`Start-up gave up after ${formatDuration(wait)}`);
  }

  /** Runs `work` on a channel of its own, waiting for a connection first. `action` completes "Cannot …". */
  async withChannel<T>(
    action: string,
    work: (channel: BrokerChannel, pair: ConnectionPair) => Promise<T>,
    { side = 'consuming', events, wait }: ChannelTerms = {},
  ): Promise<T> {
    const onChannel = async (pair: ConnectionPair): Promise<T> => {
      const channel = await pair[side].openChannel(events).catch((cause: unknown) => {
        throw new ConnectionError(
          `Cannot ${action}: ${printable(messageOf(pair.failure ?? cause)).replace(/\.$/, '')}.`,
          { cause },
        );
      });
      try {
        return await work(channel, pair);
      } finally {
        await channel.close();
      }
    };
    return this.withConnection(action, onChannel, wait);
  }

  async withConnection<T>(
    action: string,
    work: (pair: ConnectionPair) => Promise<T>,
    wait: number = DEFAULTS.publishTimeout,
  ): Promise<T> {
    this.open();
    const stopTracking = this.track(() => [
      { description: `a call to ${action}`, kind: this.pair ? 'running-to-deadline' : 'waiting' },
    ]);
    try {
      await this.state.until(() => this.pair !== undefined || this.isClosed, wait, this.clock);
      const { pair } = this;
      if (!pair) throw this.unavailable(`Cannot ${action}`);
      return await work(pair).catch((error: unknown) => {
        if (error instanceof RabbitError) throw error;
        const reason = printable(messageOf(pair.failure ?? error));
        if (!pair.isOpen)
          throw new ConnectionError(`Cannot ${action}: the connection was lost (${reason}).`, { cause: error });
        throw error instanceof BrokerError
          ? new TopologyError(`Cannot ${action}: ${reason}.`, { cause: error })
          : error;
      });
    } finally {
      stopTracking();
    }
  }

  /** Waits up to `timeout` for work that needs the broker, but only briefly for a broker that is blocked or gone. */
  async flush(progress: Condition, isDone: () => boolean, timeout: number): Promise<void> {
    const deadline = realNow() + timeout;
    while (!(await progress.until(isDone, DEFAULTS.closeGrace))) {
      if (this.status !== 'connected' || realNow() >= deadline) return;
    }
  }

  /** Tells a test broker about work under way, until the returned function is called. */
  track(probe: () => Activity[]): () => void {
    this.probes.add(probe);
    return () => this.probes.delete(probe);
  }

  /** Why a call cannot go on, after `lead`. */
  unavailable(lead: string): ConnectionError {
    const reason = this.isClosed
      ? 'The application has closed.'
      : (this.problem?.message ?? `${this.broker.addresses.join(', ')} has not answered yet.`);
    return new ConnectionError(`${lead}. ${reason}`, { cause: this.problem?.cause });
  }

  async close(): Promise<void> {
    this.pair = undefined;
    this.stalls?.stop();
    this.setStatus('closed');
    await this.attempt?.close();
    this.stopWatching?.();
  }

  private activities(): Activity[] {
    const activities = [...this.probes].flatMap((probe) => probe());
    if (this.pair || this.isClosed) return activities;
    return [
      ...activities,
      { description: `connecting (${this.problem?.message ?? 'first attempt'})`, kind: 'recovering' },
    ];
  }

  private async keepConnected(): Promise<void> {
    const { addresses } = this.broker;
    let failures = 0;
    for (let address = 0; !this.isClosed; address = (address + 1) % addresses.length) {
      const lasted = await this.runPair(address);
      failures = lasted >= CONNECTING.stableAfter ? 0 : failures + 1;
      // Every address gets a try before any wait, and the first loss none.
      const rounds = Math.floor(Math.max(0, failures - 1) / addresses.length);
      const { afterRefusal, afterLoss, unreachable } = CONNECTING.maxBackoff;
      const longest = this.refusal ? afterRefusal : lasted > 0 ? afterLoss : unreachable;
      if (rounds > 0) await this.state.until(() => this.isClosed, backoff(rounds, longest));
    }
  }

  /** Resolves, when the pair is over, to how long it was in use. */
  private async runPair(index: number): Promise<number> {
    const address = this.broker.addresses[index]!;
    const pair = new ConnectionPair(this.channels, {
      closed: (error) => this.lost(pair, address, error),
      blocked: (reason) => this.setBlocked(pair, reason),
      unblocked: () => this.setBlocked(pair),
    });
    this.attempt = pair;
    try {
      await pair.open(this.broker, index, this.settings);
      await this.settings.prepare(pair, !this.hasConnected);
      if (!pair.isOpen) throw new Error('the connection closed');
    } catch (error) {
      this.failed(address, pair.failure ?? error);
      if (!this.isClosed) pair.end();
      return 0;
    }

    const since = realNow();
    this.pair = pair;
    this.stalls = new StallWatch();
    this.problem = this.refusal = undefined;
    this.hasConnected = true;
    this.warnings.reset();
    this.settings.logger.log(`Connected to ${address} (RabbitMQ ${pair.consuming.version})`);
    this.setStatus('connected');
    this.events.emit('connect', address);
    await this.state.until(() => this.pair !== pair);
    return realNow() - since;
  }

  private failed(address: string, cause: unknown): void {
    if (this.isClosed) return;
    const { problem, isFinal } = diagnose(cause, address, this.broker.addresses.length > 1);
    this.problem = problem;
    this.refusal = isFinal ? this.problem : undefined;
    this.warnings.report(this.problem.message);
    this.state.changed();
  }

  private lost(pair: ConnectionPair, address: string, cause?: Error): void {
    if (this.pair !== pair) return;
    const reason = printable(messageOf(cause ?? 'closed'));
    const held = this.stalls?.stop();
    const hint = held
      ? ` The event loop was held for ${(held / 1000).toFixed(1)}s, which may have cost heartbeats.`
      : '';
    this.pair = undefined;
    this.problem = new ConnectionError(`The connection to ${address} was lost: ${reason}.${hint}`, { cause });
    this.settings.logger.warn(`${this.problem.message} Reconnecting.`);
    this.setStatus('disconnected');
    this.events.emit('disconnect', this.problem);
  }

  private setBlocked(pair: ConnectionPair, reason?: string): void {
    if (this.pair !== pair || (this.status === 'blocked') === (reason !== undefined)) return;
    if (reason === undefined) {
      this.settings.logger.log('RabbitMQ accepts publishes again');
      this.setStatus('connected');
      this.events.emit('unblocked');
    } else {
      this.settings.logger.warn(`RabbitMQ blocks publishes (${printable(reason)}). They wait; consumers carry on.`);
      this.setStatus('blocked');
      this.events.emit('blocked', reason);
    }
  }

  private setStatus(status: RabbitStatus): void {
    if (this.isClosed) return;
    this.status = status;
    this.state.changed();
    this.events.emit('status', status);
  }
}
