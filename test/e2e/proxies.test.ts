// Tracing tools replace every provider, through Nest's `instrument` option or by patching it.
import { inspect } from 'node:util';
import { describe, expect, test } from '@jest/globals';
import { Test } from '@nestjs/testing';
import {
  DeadLetter,
  QueueConsumer,
  RabbitClient,
  RabbitHealthIndicator,
  RabbitModule,
  RabbitServer,
  rabbitTransport,
  RpcHandler,
} from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { firstValueFrom } from 'rxjs';
import { controllerOf, fail, recorder } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

const isMethod = (value, name) => typeof value === 'function' && name !== 'constructor';
// Nest's `ModulesContainer` is a Map, and no Map works behind a Proxy, so tools leave those alone.
const forObjects = (wrap) => (value) =>
  typeof value === 'object' && value !== null && !(value instanceof Map) ? wrap(value) : value;

const plainProxy = forObjects((target) => new Proxy(target, {}));

/** Like `@nestjs/observe`, whose methods get the proxy as `this` inside a trace, and the object itself outside one. */
const tracingProxy = forObjects((target) => {
  let calls = 0;
  const proxy = new Proxy(target, {
    get(_target, name) {
      const value = target[name];
      if (!isMethod(value, name)) return value;
      const wrapper = (...args) => value.apply(calls++ % 2 === 0 ? proxy : target, args);
      for (const key of Reflect.getMetadataKeys(value))
        Reflect.defineMetadata(key, Reflect.getMetadata(key, value), wrapper);
      return wrapper;
    },
  });
  return proxy;
});

const wrappedMethods = forObjects((target) => {
  for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(Object.getPrototypeOf(target)))) {
    if (!isMethod(value, name) || name in Object.prototype) continue;
    const wrapper = function (this: unknown, ...args) {
      return value.apply(this, args);
    };
    for (const key of Reflect.getMetadataKeys(value))
      Reflect.defineMetadata(key, Reflect.getMetadata(key, value), wrapper);
    Object.defineProperty(target, name, { value: wrapper, writable: true, configurable: true });
  }
  return target;
});

const tools = [
  ['a plain Proxy', plainProxy],
  ['a Proxy that traces', tracingProxy],
  ['wrapped methods', wrappedMethods],
] as const;

describeOnBrokers('instrumentation', (world) => {
  // Only the broker's own provider differs on RabbitMQ.
  describe.each(world.node ? tools.slice(0, 1) : tools)('with %s', (_name, wrap) => {
    test('every provider works, and so does what they hand out', async () => {
      const seen: unknown[] = [];
      const Handlers = controllerOf({
        event: [
          [QueueConsumer('jobs'), DeadLetter({ retry: [] })],
          async (payload, original) => {
            const context = wrap(original);
            if (payload === 'bad') fail();
            await context.publish('results', payload);
            seen.push([context.queue, context.headers, context.messages.length]);
            context.ack();
          },
        ],
        double: [RpcHandler('double'), (value) => value * 2],
      });
      const imports = [
        RabbitModule.forRoot({ ...world.connection, queues: ['results'] }),
        RabbitModule.registerClient({ name: 'PROXY' }),
      ];
      const moduleRef = await Test.createTestingModule(
        { imports, controllers: [Handlers] },
        { instrument: { instanceDecorator: wrap } },
      )
        .setLogger(world.logger)
        .compile();
      const app = moduleRef.createNestMicroservice({ ...rabbitTransport(), logger: world.logger });
      world.onClose(() => app.close());
      await app.listen();
      // Wrapped again, for the versions of Nest that have no `instrument`.
      const [client, server, health, proxy] = [RabbitClient, RabbitServer, RabbitHealthIndicator, 'PROXY'].map(
        (token) => wrap(app.get(token)),
      );

      await server.pause('jobs');
      await client.transaction((transaction) => transaction.publish('jobs', 'good'));
      await firstValueFrom(proxy.emit('jobs', 'bad'));
      expect(await client.stats('jobs')).toEqual({ messages: 2, consumers: 0 });
      await server.resume('jobs');
      await world.expectDepth('results', 1);
      const pulled = wrap(await client.pull('results'));
      await pulled.ack();
      const deadLetters = wrap(client.deadLetters('jobs'));
      await world.until(async () => expect(await deadLetters.count()).toBe(1));
      const subscriber = recorder();
      await server.subscribe('late', subscriber);
      await client.publish('late', 1);

      await world.until(() => expect([seen, subscriber.payloads()]).toEqual([[['jobs', {}, 1]], [1]]));
      expect([pulled.payload, wrap((await deadLetters.peek())[0]).payload]).toEqual(['good', 'bad']);
      expect([await client.request('double', 1), await firstValueFrom(proxy.send('double', 2))]).toEqual([2, 4]);
      expect(await Promise.all([client, server, proxy].map(({ status }) => firstValueFrom(status)))).toEqual(
        Array(3).fill('connected'),
      );
      expect(health.check().rabbitmq.status).toBe('up');
      expect(world.logger.problems).toEqual([expect.stringMatching(/^Handlers\.event failed.*boom/)]);
    });
  });

  test('logging a provider or a context shows nothing of the connection', async () => {
    const handler = recorder();
    const { app, client } = await world.start({
      options: { connectionName: 'a-secret' },
      imports: [RabbitModule.registerClient({ name: 'PROXY' })],
      controllers: [controllerOf({ handle: [QueueConsumer('jobs'), handler] })],
    });
    await client.publish('jobs', 'a-secret');
    await world.until(() => expect(handler.calls).toHaveLength(1));

    const providers = [RabbitClient, RabbitServer, RabbitHealthIndicator, 'PROXY'].map((token) => app.get(token));
    const logged = [...providers, client.deadLetters('jobs'), handler.calls[0].context];
    expect(inspect(logged, { depth: null })).not.toContain('a-secret');
    expect(inspect(providers, { depth: null, showHidden: true })).not.toContain('a-secret');
    expect(JSON.stringify([client, handler.calls[0].context])).toBe('[{},{}]');
  });
});

test.each(tools)('the memory broker works with %s', async (_name, wrap) => {
  const broker = wrap(new MemoryBroker());
  await broker.reply('echo', (payload) => payload);
  const moduleRef = await Test.createTestingModule({
    imports: [RabbitModule.forRoot({ broker, queues: ['jobs'] })],
  }).compile();
  await moduleRef.init();
  try {
    const client = moduleRef.get(RabbitClient);
    await client.publish('jobs', 'later', { delay: '1h' });
    await broker.publish('jobs', 'now');
    await broker.advance('1h');

    expect(broker.messages('jobs').map(({ payload }) => payload)).toEqual(['now', 'later']);
    expect(broker.published()).toMatchObject([{ payload: 'later' }]);
    expect(await client.request('echo', 1)).toBe(1);
  } finally {
    await moduleRef.close();
  }
});
