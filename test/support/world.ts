// One broker, the applications on it, and a clock: a test that is written against this runs on every broker.
import 'reflect-metadata';
import { afterEach, beforeEach, describe, expect, jest } from '@jest/globals';
import type { ModuleMetadata } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { RabbitClient, RabbitModule, RabbitServer, rabbitTransport, type RabbitModuleOptions } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { AmqpBroker } from '../../lib/broker/amqp/amqp-broker.js';
import { AmqpChannel } from '../../lib/broker/amqp/amqp-channel.js';
import type { Broker, BrokerChannel, Delivery } from '../../lib/broker/port.js';
import type { MessageProperties } from '../../lib/message/message.js';
import { MemoryChannel } from '../../lib/broker/memory/memory-channel.js';
import { DEFAULTS } from '../../lib/util/defaults.js';
import { CONNECTING } from '../../lib/util/tuning/connection.js';
import { createVhost } from './rabbit/node.js';
import { startProxy } from './rabbit/proxy.js';
import { sharedNodes, usesMemory } from './rabbit/shared.js';
import { leftOut } from './rabbit/suites.js';
import { RecordingLogger } from './recording-logger.js';
import { deferred, sleep, until } from './waiting.js';

export interface AppDefinition extends ModuleMetadata {
  options?: RabbitModuleOptions;
  /** False makes a process that only publishes. */
  transport?: boolean;
  /** Runs before the application starts. */
  configure?(app): void;
}

/** On a busy machine, the work between two timers can take longer than the default allows. */
const IDLE_TIMEOUT = '20s';

const quietly = { closed() {}, blocked() {}, unblocked() {} };

export class World {
  /** Set on the memory broker only. */
  memory?: MemoryBroker;
  /** Set on RabbitMQ only. Applications connect through `proxy`; `vhost.url` goes straight to the node. */
  vhost;
  proxy;
  /** What `RabbitModule` needs to reach this broker. */
  connection: RabbitModuleOptions = {};
  logger = new RecordingLogger();
  #port!: Broker;
  #cleanUps: (() => unknown)[] = [];

  /** `node` is absent for the memory broker. */
  constructor(readonly node?) {}

  get version(): string {
    return this.node?.version ?? '4.3';
  }

  async open() {
    this.logger = new RecordingLogger();
    if (!this.node) {
      this.#port = this.memory = new MemoryBroker({ idleTimeout: IDLE_TIMEOUT });
      this.connection = { broker: this.memory };
      return;
    }
    this.vhost = await createVhost(this.node);
    this.proxy = await startProxy(this.node.port);
    this.#port = new AmqpBroker([this.vhost.url]);
    this.connection = { url: this.vhost.url.replace(`:${this.node.port}`, `:${this.proxy.port}`) };
    this.onClose(() => this.vhost.delete());
    this.onClose(() => this.proxy.close());
  }

  async close() {
    for (const cleanUp of this.#cleanUps.splice(0).reverse()) await cleanUp();
  }

  onClose(cleanUp: () => unknown) {
    this.#cleanUps.push(cleanUp);
  }

  /** Passes every channel's calls of `method` through `replacement`, until the result is called or the test ends. */
  intercept(method: 'declareQueue' | 'bind', replacement: (argument, proceed, channel) => Promise<unknown>) {
    const { prototype } = this.memory ? MemoryChannel : AmqpChannel;
    const original = prototype[method];
    const spy = jest.spyOn(prototype, method).mockImplementation(function (this: never, argument) {
      return replacement(argument, (passed) => original.call(this, passed), this);
    });
    const restore = () => spy.mockRestore();
    this.onClose(restore);
    return restore;
  }

  /** Until the test ends, replaces one of the library's real-time waits, so that the test need not sit through it. */
  shorten(wait: keyof typeof DEFAULTS, milliseconds: number) {
    const replaced = jest.replaceProperty(DEFAULTS, wait, milliseconds as never);
    this.onClose(() => replaced.restore());
  }

  /** For a test that drops the connection again and again. */
  reconnectAtOnce() {
    const replaced = jest.replaceProperty(CONNECTING.maxBackoff, 'afterLoss', 10 as never);
    this.onClose(() => replaced.restore());
  }

  async compile({ options, imports = [], controllers, providers }: AppDefinition = {}) {
    const rabbit = RabbitModule.forRoot({ drainTimeout: '2s', ...this.connection, ...options });
    return Test.createTestingModule({ imports: [rabbit, ...imports], controllers, providers })
      .setLogger(this.logger)
      .compile();
  }

  /** Boots an application, which is closed after the test. */
  async start(definition: AppDefinition = {}) {
    const moduleRef = await this.compile(definition);
    const app =
      definition.transport === false
        ? moduleRef
        : moduleRef.createNestMicroservice({ ...rabbitTransport(), logger: this.logger });
    let closing: Promise<void> | undefined;
    const close = () => (closing ??= app.close());
    this.onClose(close);
    definition.configure?.(app);
    await ('listen' in app ? app.listen() : app.init());
    return { app, close, client: app.get(RabbitClient), server: app.get(RabbitServer) };
  }

  /** Runs `work` on a channel that belongs to no application. */
  async raw<T>(work: (channel: BrokerChannel) => Promise<T>, events = {}): Promise<T> {
    const connection = await this.#port.connect({ address: 0, name: 'test' }, quietly);
    try {
      const channel = await connection.openChannel(events);
      const result = await work(channel);
      await channel.close();
      return result;
    } finally {
      await connection.close();
    }
  }

  /** A durable classic queue that no application made, unless `args` say otherwise. */
  declareQueue(name: string, args = {}, binding?: { exchange: string; routingKey?: string; arguments? }) {
    return this.raw(async (channel) => {
      await channel.declareQueue({ name, durable: true, exclusive: false, autoDelete: false, arguments: args });
      if (!binding) return;
      const { exchange: source, routingKey = '#' } = binding;
      await channel.bind({
        source,
        destination: name,
        destinationType: 'queue',
        routingKey,
        arguments: binding.arguments ?? {},
      });
    });
  }

  declareExchange(name: string, type: string) {
    return this.raw((channel) =>
      channel.declareExchange({ name, type, durable: true, autoDelete: false, internal: false, arguments: {} }),
    );
  }

  /** Publishes exactly these bytes and properties, and waits for the confirm. */
  async send(routingKey: string, body: string | Buffer, properties: MessageProperties = {}, exchange = '') {
    const confirm = deferred();
    const publish = async (channel) => {
      await channel.enableConfirms();
      channel.publish({ exchange, routingKey, content: Buffer.from(body), properties }, false);
      await confirm.promise;
    };
    await this.raw(publish, { confirmed: () => confirm.resolve(), closed: (error) => error && confirm.reject(error) });
  }

  async depth(queue: string) {
    return (await this.raw((channel) => channel.checkQueue(queue))).messages;
  }

  exists(queue: string) {
    return this.depth(queue).then(
      () => true,
      (error) => (error.replyCode === 404 ? false : Promise.reject(error)),
    );
  }

  /** Waits until the queue holds exactly this many ready messages. */
  async expectDepth(queue: string, count: number) {
    await this.until(async () =>
      expect({ queue, messages: await this.depth(queue) }).toEqual({ queue, messages: count }),
    );
  }

  /** Waits for `count` messages and removes them, as they are on the wire. */
  async take(queue: string, count = 1): Promise<(Delivery & { json })[]> {
    await this.until(async () => expect(await this.depth(queue)).toBeGreaterThanOrEqual(count));
    return this.raw(async (channel) => {
      const taken: (Delivery & { json })[] = [];
      while (taken.length < count) {
        const delivery = (await channel.get(queue, { noAck: true }))!;
        taken.push(
          Object.defineProperty(delivery, 'json', { get: () => JSON.parse(delivery.content.toString()) }) as never,
        );
      }
      return taken;
    });
  }

  /** Lets time pass: at once in memory, and for real on RabbitMQ. */
  async pass(milliseconds: number) {
    await (this.memory ? this.memory.advance(milliseconds) : sleep(milliseconds));
  }

  /** Milliseconds on the broker's clock. */
  now() {
    return this.#port.clock.now();
  }

  until = until;

  dropConnections() {
    if (this.memory) this.memory.dropConnections();
    else this.proxy.cut();
  }

  /** The broker is out of the applications' reach until `comeBack`. */
  goAway() {
    if (this.memory) return this.memory.stop();
    this.proxy.refuse();
    this.proxy.cut();
  }

  comeBack() {
    if (this.memory) this.memory.start();
    else this.proxy.accept();
  }
}

/** Defines the suite once for each broker. Every test gets an empty broker or virtual host. */
export function describeOnBrokers(
  title: string,
  define: (world: World) => void,
  { only = (_world: World) => true } = {},
) {
  const worlds = [...(usesMemory() ? [new World()] : []), ...sharedNodes().map((node) => new World(node))].filter(only);
  if (worlds.length === 0) leftOut(title);
  for (const world of worlds) {
    describe(`${title} on ${world.node ? `RabbitMQ ${world.node.version}` : 'the memory broker'}`, () => {
      beforeEach(() => world.open());
      afterEach(() => world.close());
      define(world);
    });
  }
}
