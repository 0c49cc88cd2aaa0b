import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { BrokerChannel } from '../broker/port.js';
import type { ConnectionPair } from '../connection/connection-pair.js';
import { ConsumerChannel } from '../receiving/consumer-channel.js';
import { ReceivedMessage } from '../receiving/received-message.js';
import type { SubscriptionServices } from '../receiving/subscription.js';
import { DELAYS } from '../util/defaults.js';
import { Mutex } from '../util/mutex.js';
import { ignore } from '../util/waiting.js';

/**
 * Format v1 has a due queue for each exchange. This consumes, on one channel, those that exist for the exchanges that
 * the application names or delays to. It makes none. From any other, the broker delivers by itself after a second.
 */
export class V1Intake {
  private channel?: ConsumerChannel;
  private pair?: ConnectionPair;
  /** Whether the broker has any of format v1, as of this connection. */
  private hasV1?: boolean;
  /** The exchanges that have been seen to on this connection, with their consumers' tags. */
  private readonly seen = new Map<string, string | undefined>();
  private readonly delayedTo = new Set(['']);
  private readonly mutex = new Mutex();
  private isStopped = false;

  constructor(
    private readonly services: SubscriptionServices,
    private readonly receive: (message: ReceivedMessage, exchange: string) => void,
  ) {}

  /** True for an exchange that is new to it, which the next `start` sees to. */
  add(exchange: string): boolean {
    return this.delayedTo.size < this.delayedTo.add(exchange).size;
  }

  start(): void {
    const { connector } = this.services;
    void this.mutex.run(async () => {
      if (connector.pair)
        await connector.withConnection('relay older delays', (pair) => this.consume(pair)).catch(ignore);
    });
  }

  stop(): void {
    this.isStopped = true;
    for (const tag of this.seen.values()) if (tag !== undefined) this.channel?.port.cancel(tag).catch(ignore);
  }

  /** Gives back what it has, until the next `start`. */
  leave(): Promise<void> {
    return this.mutex.run(() => {
      this.pair = undefined;
      return this.channel?.close();
    });
  }

  async close(): Promise<void> {
    this.isStopped = true;
    await this.channel?.close();
  }

  private async consume(pair: ConnectionPair): Promise<void> {
    const { topology } = this.services;
    const { names } = topology;
    if (pair !== this.pair) {
      this.pair = pair;
      this.channel = this.hasV1 = undefined;
      this.seen.clear();
    }
    if (!(this.hasV1 ??= await this.mayExist((probe) => probe.checkExchange(names.v1DueQueue(''))))) return;
    for (const exchange of [...this.delayedTo, ...topology.plan.exchanges.map(({ name }) => name)]) {
      if (this.isStopped || this.seen.has(exchange)) continue;
      this.seen.set(exchange, undefined);
      const queue = names.v1DueQueue(exchange);
      if (!(await this.mayExist((probe) => probe.checkQueue(queue)))) continue;
      const channel = (this.channel ??= await this.open(pair));
      if (this.isStopped) return channel.close();
      const tag = await channel.port.consume(queue, {}, (delivery) => {
        channel.received(delivery);
        this.receive(new ReceivedMessage(queue, delivery, channel), exchange);
      });
      this.seen.set(exchange, tag);
    }
  }

  /** Some versions refuse the question to a user who may not configure. */
  private mayExist(check: (probe: BrokerChannel) => Promise<unknown>): Promise<boolean> {
    return this.services.connector.withChannel('look for older delays', (probe) =>
      check(probe).then(
        () => true,
        (error: unknown) => hasReplyCode(error, ReplyCode.accessRefused),
      ),
    );
  }

  private async open(pair: ConnectionPair): Promise<ConsumerChannel> {
    // One queue that this user may not read ends every consumer, so the others start again without it.
    const closed = (error?: Error): void => {
      if (!error) return;
      this.channel = undefined;
      for (const [exchange, tag] of this.seen) if (tag !== undefined) this.seen.delete(exchange);
      this.start();
    };
    const channel = new ConsumerChannel(await pair.consuming.openChannel({ closed }), 1, this.services.connector.clock);
    await channel.setPrefetch(DELAYS.v1Prefetch);
    return channel;
  }
}
