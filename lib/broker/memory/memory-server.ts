import type { BrokerConnection, ConnectionEvents, ConnectRequest } from '../port.js';
import { ConfigurationError } from '../../util/errors.js';
import type { WireMessage } from '../../message/message.js';
import { MemoryClock } from './memory-clock.js';
import { MemoryConnection, type BrokerState } from './memory-connection.js';
import { refusal } from './refusals.js';
import { TRAITS, type MemoryVersion } from './versions.js';
import { VirtualHost } from './virtual-host.js';
import { Wire } from './wire.js';

export type { MemoryVersion };

export interface MemoryServerOptions {
  version?: MemoryVersion;
  ackTimeout?: number;
  /** Gets each publish that is neither returned nor refused; in a transaction, at its commit. Queues share it: do not change it. */
  onPublish?: (message: WireMessage) => void;
}

const RABBITMQ_ACK_TIMEOUT = 30 * 60_000;

const socketError = (call: string, code: string): Error =>
  Object.assign(new Error(`${call} ${code} memory://`), { code });

/** One RabbitMQ node with one virtual host, inside this process. */
export class MemoryServer {
  readonly clock = new MemoryClock();
  private readonly connections = new Set<MemoryConnection>();
  private readonly host: VirtualHost;
  private readonly state: BrokerState;

  constructor({ version = '4.3', ackTimeout = RABBITMQ_ACK_TIMEOUT, onPublish }: MemoryServerOptions = {}) {
    if (!Object.hasOwn(TRAITS, version)) {
      throw new ConfigurationError(
        `The memory broker's version must be '3.10', '4.0' or '4.3', not ${JSON.stringify(version)}.`,
      );
    }
    const wire = new Wire();
    this.host = new VirtualHost(this.clock, TRAITS[version], wire, ackTimeout);
    this.state = {
      host: this.host,
      wire,
      published: onPublish,
      hasAlarm: false,
      disconnected: (connection) => {
        this.connections.delete(connection);
        this.clock.keepAlive(this.connections.size > 0);
      },
    };
  }

  get isRunning(): boolean {
    return this.host.isRunning;
  }

  /** True while anything is on its way between client and broker. Frames held by `block` do not count. */
  get hasTraffic(): boolean {
    return this.state.wire.hasTraffic;
  }

  /**
   * Rejects like a refused socket while the broker is stopped. If the connection only guesses its exchanges, a later
   * declaration replaces them.
   */
  connect({ signal }: ConnectRequest, events: ConnectionEvents, isGuesser = false): Promise<BrokerConnection> {
    return new Promise((resolve, reject) => {
      this.state.wire.toClient(() => {
        if (signal?.aborted) return reject(signal.reason as Error);
        if (!this.isRunning) return reject(socketError('connect', 'ECONNREFUSED'));
        const connection = new MemoryConnection(this.state, events);
        this.connections.add(connection);
        if (isGuesser) this.host.guessers.add(connection);
        this.clock.keepAlive(true);
        resolve(connection);
      });
    });
  }

  /** Copies of the ready messages in delivery order; undefined when there is no such queue. */
  peek(queue: string): WireMessage[] | undefined {
    return this.host.queues
      .get(queue)
      ?.peek()
      .map(({ exchange, routingKey, content, properties }) => ({ exchange, routingKey, content, properties }));
  }

  queueNames(): string[] {
    return [...this.host.queues.keys()];
  }

  /** Closes every connection with 320, and keeps what RabbitMQ keeps. TTLs go on counting. */
  stop(): void {
    if (!this.isRunning) return;
    this.disconnectAll(refusal('connectionForced', "broker forced connection closure with reason 'shutdown'"));
    this.host.isRunning = false;
    this.host.forgetTransient();
  }

  start(): void {
    if (this.isRunning) return;
    this.host.isRunning = true;
    for (const queue of this.host.queues.values()) queue.resume();
    this.host.runFollowUps();
  }

  /** Cuts every connection as a network failure would. */
  dropConnections(): void {
    this.disconnectAll(socketError('read', 'ECONNRESET'));
  }

  /** Raises a memory alarm: a connection that publishes is told so, and is not read until `unblock`. */
  block(): void {
    this.state.hasAlarm = true;
  }

  unblock(): void {
    this.state.hasAlarm = false;
    for (const connection of this.connections) connection.unblock();
  }

  /** Deletes a queue as an operator would, cancelling its consumers. */
  deleteQueue(name: string): void {
    const queue = this.host.queues.get(name);
    if (queue) this.host.deleteQueue(queue);
  }

  private disconnectAll(error: Error): void {
    // Close all connections together. Otherwise a message requeued from one would be delivered to the next, and
    // requeued a second time.
    for (const connection of this.connections) connection.silence();
    for (const connection of this.connections) connection.closeAtBroker(error);
  }
}
