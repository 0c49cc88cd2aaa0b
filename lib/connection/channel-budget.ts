import { BrokerError, NO_CHANNELS_LEFT } from '../broker/broker-error.js';
import type { BrokerChannel, BrokerConnection, ChannelEvents } from '../broker/port.js';
import { systemClock, type Timer } from '../util/clock.js';
import { ConnectionError, messageOf } from '../util/errors.js';
import { realNow } from '../util/real-time.js';
import { CONNECTING } from '../util/tuning/connection.js';
import { Condition } from '../util/waiting.js';

/** The limit of a user or of a node. RabbitMQ closes the connection that goes past it. */
const SHARED_LIMIT = /number of channels opened .* has reached the maximum allowed[a-z ]* limit of \(?(\d+)/;

export const isChannelLimit = (error: unknown): error is BrokerError =>
  error instanceof BrokerError && SHARED_LIMIT.test(error.message);

interface Usage {
  channels: number;
  /** Its `channel_max`, once that has been reached. */
  limit: number;
  waiting: Set<(error?: Error) => void>;
}

/**
 * Keeps an application within the channels that it may have. No broker announces a user's limit, so it is learned from
 * the first refusal. From then on, whoever needs a channel waits for one to close.
 */
export class ChannelBudget {
  private readonly connections = new Set<Usage>();
  private readonly listeners = new Set<() => void>();
  /**
   * `stated` is the limit that the broker reported. `limit` is what was really available, since other processes may
   * share the user.
   */
  private stated = Infinity;
  private limit = Infinity;
  private refusals = 0;
  private mayRaiseAt = 0;
  private lastGrant = 0;
  private lastFailure = -Infinity;
  private timer?: Timer;
  /** The most channels that have been open at once. Opening one more than that may cost the connection. */
  private peak = 0;
  private riskyOpens = 0;
  private shielded = 0;
  private readonly risk = new Condition();

  /** Set while callers cannot get a channel. */
  get problem(): string | undefined {
    const now = realNow();
    const isStarving = this.timer !== undefined && now - this.lastGrant > CONNECTING.channelCheckInterval;
    return isStarving || now - this.lastFailure < CONNECTING.channelWait ? this.explanation : undefined;
  }

  /** Whether a limit has been met. */
  get isScarce(): boolean {
    if (this.stated < Infinity) return true;
    for (const { limit } of this.connections) if (limit < Infinity) return true;
    return false;
  }

  /** The listener closes a channel that it can do without. */
  onShortage(listener: () => void): void {
    this.listeners.add(listener);
  }

  /**
   * Runs work whose outcome a lost connection would leave unknown. Meanwhile, no channel is opened that might exceed
   * the limit, which would close the connection.
   */
  async shield<T>(work: () => Promise<T>): Promise<T> {
    await this.risk.until(() => this.riskyOpens === 0, CONNECTING.channelRiskWait);
    this.shielded++;
    try {
      return await work();
    } finally {
      this.shielded--;
      this.risk.changed();
    }
  }

  /** Opens the connection's channels within the budget, until `leave`. */
  join(connection: BrokerConnection): { open(events?: ChannelEvents): Promise<BrokerChannel>; leave(): void } {
    const usage: Usage = { channels: 0, limit: Infinity, waiting: new Set() };
    this.connections.add(usage);
    return {
      open: (events = {}) => this.open(connection, usage, events),
      leave: () => {
        this.connections.delete(usage);
        this.reject(usage, new Error('The connection closed'));
        if (this.connections.size > 0) return;
        this.timer?.cancel();
        this.timer = undefined;
      },
    };
  }

  /** Call it with the reason for which a connection ended, before it leaves. */
  learnFrom(error: unknown): void {
    const match = error instanceof BrokerError && SHARED_LIMIT.exec(error.message);
    if (!match) return;
    this.stated = Number(match[1]);
    this.limit = Math.max(1, Math.min(this.stated, this.channels - 1));
    this.peak = 0;
    this.mayRaiseAt = realNow() + Math.min(CONNECTING.channelLimitTtl, 1000 * 2 ** this.refusals++);
  }

  private get channels(): number {
    let channels = 0;
    for (const usage of this.connections) channels += usage.channels;
    return channels;
  }

  private get explanation(): string {
    const full = [...this.connections].find(({ channels, limit }) => channels >= limit);
    const limit = full
      ? `channel_max allows a connection ${full.limit} channels`
      : `max-channels allows this user, or the node, ${this.stated} channels`;
    return `No channel is free: ${limit}. Each consumed queue takes one; raise the limit.`;
  }

  private hasRoom(usage: Usage): boolean {
    return usage.channels < usage.limit && this.channels < this.limit;
  }

  private async open(connection: BrokerConnection, usage: Usage, events: ChannelEvents): Promise<BrokerChannel> {
    if (!this.connections.has(usage)) throw new Error('The connection closed');
    if (usage.waiting.size === 0 && this.hasRoom(usage)) usage.channels++;
    else await this.wait(usage);
    let isTaken = true;
    const free = (): void => {
      if (isTaken) usage.channels--;
      isTaken = false;
      this.grant();
    };
    const closed = (error?: Error): void => {
      // Never at once: `learnFrom` needs the count, and the broker's own count of a user's channels lags.
      if (this.stated === Infinity || !this.connections.has(usage)) void Promise.resolve().then(free);
      else systemClock.setTimer(CONNECTING.channelReleaseDelay, free);
      events.closed?.(error);
    };
    try {
      const open = (): Promise<BrokerChannel> => connection.openChannel({ ...events, closed });
      return await (this.channels > this.peak ? this.raisePeak(open) : open());
    } catch (error) {
      const isFull = messageOf(error) === NO_CHANNELS_LEFT;
      if (isFull) usage.limit = Math.max(1, Math.min(usage.limit, usage.channels - 1));
      free();
      if (isFull) return this.open(connection, usage, events);
      throw error;
    }
  }

  private async raisePeak(open: () => Promise<BrokerChannel>): Promise<BrokerChannel> {
    const { channels } = this;
    this.riskyOpens++;
    try {
      if (this.shielded > 0) await this.risk.until(() => this.shielded === 0, CONNECTING.channelRiskWait);
      const channel = await open();
      this.peak = Math.max(this.peak, channels);
      return channel;
    } finally {
      this.riskyOpens--;
      this.risk.changed();
    }
  }

  private wait(usage: Usage): Promise<void> {
    if (!this.timer) {
      this.lastGrant = realNow();
      this.timer = systemClock.setTimer(CONNECTING.channelCheckInterval, () => this.check());
    }
    return new Promise((resolve, reject) => usage.waiting.add((error) => (error ? reject(error) : resolve())));
  }

  private grant(): void {
    // One each in turn, so that neither connection starves the other.
    for (const usage of [...this.connections]) {
      const [next] = usage.waiting;
      if (!next || !this.hasRoom(usage)) continue;
      usage.waiting.delete(next);
      usage.channels++;
      this.lastGrant = realNow();
      this.connections.delete(usage);
      this.connections.add(usage);
      next();
      return this.grant();
    }
  }

  /** Runs for as long as anyone waits. */
  private check(): void {
    this.timer = undefined;
    if ([...this.connections].every(({ waiting }) => waiting.size === 0)) return;
    this.timer = systemClock.setTimer(CONNECTING.channelCheckInterval, () => this.check());
    const now = realNow();
    const starved = now - this.lastGrant;
    if (starved < CONNECTING.channelCheckInterval) return;
    for (const listener of this.listeners) listener();
    // Others may have closed theirs, or an operator raised the limit. A wrong guess costs the connection.
    const isWorthTrying = now >= this.mayRaiseAt + (this.limit < this.stated ? 0 : CONNECTING.channelLimitTtl);
    if (isWorthTrying && starved >= 2 * CONNECTING.channelCheckInterval) this.limit++;
    this.grant();
    if (now - this.lastGrant < CONNECTING.channelWait) return;
    this.lastFailure = now;
    for (const usage of this.connections) this.reject(usage, new ConnectionError(this.explanation));
  }

  private reject({ waiting }: Usage, error: Error): void {
    for (const waiter of waiting) waiter(error);
    waiting.clear();
  }
}
