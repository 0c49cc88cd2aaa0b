// What the tests of fairness, ordered retries and limits for each key have in common.
import { expect } from '@jest/globals';
import { DeadLetter, QueueConsumer, RabbitHealthIndicator, type RabbitContext } from 'nestjs-warren';
import { controllerWith, range } from '../support/handlers.js';
import { sharedNodes } from '../support/rabbit/shared.js';
import { sleep } from '../support/waiting.js';
import { describeOnBrokers, type World } from '../support/world.js';

/** `n` counts the messages of its key, from 0. */
export interface Job {
  key: string;
  n: number;
}

type Handle = (job: Job, context: RabbitContext) => unknown;

/** The two ways to give each key one owner. With one partition, every key shares it with every other. */
const KINDS = {
  partitions: { queue: { name: 'q', partitions: 1 } },
  'a single active consumer': { queue: { name: 'q', singleActiveConsumer: true }, orderBy: ({ key }) => key },
};

/** The queue `q`, its instances, and a record of every entry into their method. */
export class KeyedQueue {
  readonly calls: (Job & { attempt: number; at: number; instance: number })[] = [];
  #instances = 0;
  #published = new Map<string, number>();
  #publisher;

  constructor(
    private readonly world: World,
    private readonly kind: object,
  ) {}

  async start(handle: Handle = () => undefined, { consumer = {}, retry = undefined as any, options = {} } = {}) {
    const instance = ++this.#instances;
    const decorators = [QueueConsumer({ exchange: 'e', ...this.kind, ...consumer } as never), DeadLetter({ retry })];
    const controller = controllerWith(decorators, (job, context) => {
      this.calls.push({ key: job.key, n: job.n, attempt: context.attempt, at: this.world.now(), instance });
      return handle(job, context);
    });
    const started = await this.world.start({ options: { drainTimeout: 200, ...options }, controllers: [controller] });
    return { ...started, health: () => started.app.get(RabbitHealthIndicator).check().rabbitmq as any };
  }

  /** Cuts every instance off, and ends this one before it can say anything more to the broker. */
  async crash({ close }) {
    this.world.goAway();
    await sleep(20);
    await close();
    this.world.comeBack();
    await this.#publisher?.close();
    this.#publisher = undefined;
  }

  async publish(key: string, count = 1, fields = {}) {
    const { client } = (this.#publisher ??= await this.world.start({ transport: false }));
    const first = this.#published.get(key) ?? 0;
    this.#published.set(key, first + count);
    const send = (n: number) => client.publish('job', { key, n, ...fields }, { exchange: 'e', partitionKey: key });
    for (let sent = 0; sent < count; sent += 2000)
      await Promise.all(range(Math.min(2000, count - sent)).map((index) => send(first + sent + index)));
  }

  callsOf(key: string) {
    return this.calls.filter((call) => call.key === key);
  }

  numbersOf(key: string) {
    return this.callsOf(key).map(({ n }) => n);
  }

  /** The time from each of the key's calls to the one `distance` later. */
  gapsOf(key: string, distance = 1) {
    const times = this.callsOf(key).map(({ at }) => at);
    return times.slice(distance).map((at, index) => at - times[index]);
  }

  untilCalled(key: string, count: number, timeout?: number) {
    return this.world.until(() => expect(this.callsOf(key).length).toBeGreaterThanOrEqual(count), timeout);
  }

  /** Publishes a message of a new key and waits for it, which shows that the consumer has passed all earlier ones. */
  async expectOthersToRun(timeout?: number) {
    const key = `other ${this.#published.size}`;
    await this.publish(key);
    await this.untilCalled(key, 1, timeout);
  }
}

/**
 * Defines the suite for each kind of keyed queue. `open` gives a test its queue, with any further options. To a broker
 * both kinds are a quorum queue with a single active consumer, so the RabbitMQ versions take one kind each.
 */
export function describeKeyedQueues(
  title: string,
  define: (world: World, open: (queueOptions?: object) => KeyedQueue) => void,
  { only = (_world: World): unknown => true } = {},
) {
  const nodes = sharedNodes().toReversed();
  Object.entries(KINDS).forEach(([name, kind], index) => {
    const open = (world: World) => (more?: object) =>
      new KeyedQueue(world, { ...kind, queue: { ...kind.queue, ...more } });
    const hasTurn = ({ node }: World) => !node || node.version === nodes[index % nodes.length].version;
    describeOnBrokers(`${title}, with ${name},`, (world) => define(world, open(world)), {
      only: (world) => hasTurn(world) && Boolean(only(world)),
    });
  });
}
