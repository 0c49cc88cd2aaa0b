import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { MemoryServer } from '../broker/memory/memory-server.js';
import type { BrokerChannel } from '../broker/port.js';
import { refuse } from '../util/checks.js';
import { quote } from '../util/errors.js';
import { connectFromOutside } from './outside-producer.js';

const DURABLE = { durable: true, autoDelete: false, arguments: {} };

/** Queues that stand in for those of other services. They have no consumer, so they keep no connection open. */
export class Listeners {
  /** How many calls of `listen` want each queue that was made here. */
  private readonly users = new Map<string, number>();
  private lastNumber = 0;

  constructor(private readonly server: MemoryServer) {}

  /** Resolves to a function that takes the queue away again. */
  async add(exchange: string, routingKey: string): Promise<() => Promise<void>> {
    const queue = exchange === '' ? routingKey : `listener.${++this.lastNumber}`;
    if (exchange === '' && /(^|\.)[*#](\.|$)/.test(routingKey))
      refuse(`${quote(routingKey)} is a pattern, which needs an exchange. Without one, the key is a queue's name.`);
    // A queue that an application made is not ours to delete.
    if (!this.users.has(queue) && this.server.queueNames().includes(queue)) return () => Promise.resolve();

    await (exchange === '' ? this.declareNamed(queue) : this.declareBound(queue, exchange, routingKey));
    this.users.set(queue, (this.users.get(queue) ?? 0) + 1);
    let stopped: Promise<void> | undefined;
    return () => (stopped ??= Promise.resolve(this.release(queue)));
  }

  private declareNamed(name: string): Promise<unknown> {
    return this.onChannel((channel) => channel.declareQueue({ ...DURABLE, name, exclusive: false }));
  }

  private async declareBound(name: string, source: string, routingKey: string): Promise<void> {
    await this.onChannel((channel) => channel.checkExchange(source)).catch((error: unknown) => {
      if (!hasReplyCode(error, ReplyCode.notFound)) throw error;
      return this.onChannel((channel) =>
        channel.declareExchange({ ...DURABLE, name: source, type: 'topic', internal: false }),
      );
    });
    await this.onChannel(async (channel) => {
      // Nobody reads it, so it drops what it is given.
      await channel.declareQueue({ ...DURABLE, name, exclusive: false, arguments: { 'x-max-length': 0 } });
      await channel.bind({ source, destination: name, destinationType: 'queue', routingKey, arguments: {} });
    });
  }

  private release(queue: string): void {
    const left = (this.users.get(queue) ?? 1) - 1;
    if (left > 0) return void this.users.set(queue, left);
    this.users.delete(queue);
    if (this.server.queueNames().includes(queue)) this.server.deleteQueue(queue);
  }

  private async onChannel<T>(work: (channel: BrokerChannel) => Promise<T>): Promise<T> {
    const connection = await connectFromOutside(this.server);
    try {
      return await work(await connection.openChannel());
    } finally {
      connection.destroy();
    }
  }
}
