import { expect, test } from '@jest/globals';
import { Controller, Global, Injectable, Module } from '@nestjs/common';
import { Payload } from '@nestjs/microservices';
import {
  ConnectionError,
  DeadLetter,
  QueueConsumer,
  RabbitClient,
  RabbitHealthIndicator,
  rabbitTransport,
  RpcHandler,
} from 'nestjs-warren';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('starting and stopping', (world) => {
  test.each(['standalone', 'hybrid'])(
    'in a %s application, handlers run after every module has booted and before any is destroyed',
    async (kind) => {
      const steps: string[] = [];
      const running = deferred();
      const step = async (name: string) => void (await sleep(20), steps.includes(name) || steps.push(name));

      @Injectable()
      class Database {
        constructor(private readonly client: RabbitClient) {}
        onModuleInit = () => this.client.publish('q', 'from init');
        onApplicationBootstrap = () => step('booted');
        onModuleDestroy = () => (steps.push('destroyed'), this.client.publish('farewells', 1));
      }
      @Global()
      @Module({ providers: [Database] })
      class DatabaseModule {}

      @Controller()
      class Worker {
        onApplicationBootstrap = () => step('root booted');
        onModuleDestroy = () => steps.push('root destroyed');

        @QueueConsumer({ queue: 'q', concurrency: 1 })
        async handle(@Payload() name) {
          steps.push(`started ${name}`);
          running.resolve();
          await sleep(200);
          steps.push('finished');
        }
      }

      const moduleRef = await world.compile({
        imports: [DatabaseModule],
        controllers: [Worker],
        options: { queues: ['farewells'] },
      });
      const options = { ...rabbitTransport(), logger: world.logger };
      const app: any =
        kind === 'hybrid'
          ? moduleRef.createNestApplication({ logger: world.logger })
          : moduleRef.createNestMicroservice(options);
      if (kind === 'hybrid') {
        app.connectMicroservice(options, { inheritAppConfig: true });
        await app.startAllMicroservices();
      }
      await (kind === 'hybrid' ? app.init() : app.listen());
      await running.promise;
      await app.close();

      expect(steps).toEqual(['booted', 'root booted', 'started from init', 'finished', 'root destroyed', 'destroyed']);
      expect([await world.depth('q'), await world.depth('farewells')]).toEqual([0, 1]);
    },
  );

  test('closing requeues what was prefetched, in order, and flushes acks, retries and publishes that nobody awaited', async () => {
    const gate = deferred();
    const handle = recorder((number) => number === 1 && gate.promise.then(() => fail()));
    const controllers = [
      controllerWith(
        [QueueConsumer({ queue: 'q', concurrency: 1, prefetch: 100 }), DeadLetter({ retry: ['1m'] })],
        handle,
      ),
    ];
    const { client, close } = await world.start({ controllers, options: { queues: ['out'] } });
    await Promise.all(range(300).map((number) => client.publish('q', number)));
    await world.until(() => handle.calls.length === 2);
    // The first ack lets one more through.
    await world.expectDepth('q', 199);

    const unawaited = range(500).map((number) => client.publish('out', number));
    const closing = close();
    gate.resolve();
    await Promise.all([closing, ...unawaited]);

    expect(handle.calls).toHaveLength(2);
    await world.expectDepth('q', 298);
    expect((await world.take('q', 3)).map(({ json }) => json)).toEqual([2, 3, 4]);
    expect([await world.depth('out'), await world.depth('warren.v2.delay.60000ms')]).toEqual([500, 1]);
    expect(await failureOf(client.publish('out', 1))).toMatchObject({ outcome: 'not-sent' });
    await expect(client.request('out')).rejects.toThrow(ConnectionError);
    await expect(client.stats('out')).rejects.toThrow(ConnectionError);
  });

  test('a handler that is running at the close can still call its own application', async () => {
    const closing = deferred();
    const answers = [];
    const job = recorder(async () => {
      await closing.promise;
      answers.push(await client.request('ask', 1, { timeout: 2000 }));
    });
    const controllers = [controllerWith(RpcHandler('ask'), () => 'answer'), controllerWith(QueueConsumer('q'), job)];
    const { client, close } = await world.start({ controllers });
    await client.publish('q', 1);
    await world.until(() => job.calls.length === 1);

    const closed = close();
    await sleep(100);
    closing.resolve();
    await closed;

    expect(answers).toEqual(['answer']);
    expect([await world.depth('q'), await world.depth('q.dlq')]).toEqual([0, 0]);
  });

  test('a handler that outlasts drainTimeout is aborted, and its message goes back and is not parked', async () => {
    const handle = recorder(
      (_payload, { signal }) =>
        new Promise((_, reject) => signal.addEventListener('abort', () => reject(signal.reason))),
    );
    const { client, close } = await world.start({
      controllers: [controllerWith(QueueConsumer('q'), handle)],
      options: { drainTimeout: 50 },
    });
    await client.publish('q', 1);
    await world.until(() => handle.calls.length === 1);

    await close();

    await world.expectDepth('q', 1);
    expect(await world.depth('q.dlq')).toBe(0);
    expect(world.logger.text).toContain('Handlers.handle outlasted drainTimeout');
  });

  test('closing while the broker is gone ends every pending call', async () => {
    const { client, close } = await world.start({
      controllers: [controllerWith(RpcHandler('r'))],
      options: { drainTimeout: '1h' },
    });
    const lost = new Promise((resolve) => client.on('disconnect', resolve));
    world.goAway();
    await lost;
    const pending = [
      client.publish('r', 1, { timeout: '1h' }),
      client.request('r', 1, { timeout: '1h' }),
      client.stats('r'),
    ].map(failureOf);

    await close();

    expect((await Promise.all(pending)).map(({ name }) => name)).toEqual([
      'PublishError',
      'ConnectionError',
      'ConnectionError',
    ]);
  });

  test('an unreachable broker fails start-up at the deadline, saying why', async () => {
    world.goAway();
    const error = await failureOf(world.start({ options: { startup: { wait: 300 } } }));
    expect(error).toBeInstanceOf(ConnectionError);
    expect(error.message).toMatch(
      /gave up after 300ms. Cannot connect to .*(ECONNREFUSED|ECONNRESET|closed abruptly|EPIPE)/,
    );
  });

  test('with wait: false it boots without the broker, is unhealthy, and attaches later', async () => {
    world.goAway();
    const handle = recorder();
    const { app, client } = await world.start({
      controllers: [controllerWith(QueueConsumer({ queue: 'q', exchange: 'e' }), handle)],
      options: { startup: { wait: false } },
    });
    const health = () => app.get(RabbitHealthIndicator).check('rabbit').rabbit;
    const published = client.publish('k', 1, { exchange: 'e' });
    expect(health()).toMatchObject({ status: 'down', connection: 'connecting', consumers: { q: 'recovering' } });

    world.comeBack();
    await published;

    await world.until(() => expect([handle.payloads(), health().status]).toEqual([[1], 'up']));
  });

  test.each([
    ['startAllMicroservices', 'init', 'after app.init() or app.listen()'],
    ['init', 'startAllMicroservices', 'after app.startAllMicroservices()'],
  ])('a hybrid application that has called only %s says what its consumers wait for', async (first, second, cure) => {
    const handle = recorder();
    const moduleRef = await world.compile({ controllers: [controllerWith(QueueConsumer('q'), handle)] });
    const app = moduleRef.createNestApplication({ logger: world.logger });
    world.onClose(() => app.close());
    const health = () => app.get(RabbitHealthIndicator).check().rabbitmq;
    app.connectMicroservice(rabbitTransport());

    world.shorten('idleWarning', 20);
    await app[first]();
    await app.get(RabbitClient).publish('q', 1);
    await world.until(() => expect(world.logger.problems).toEqual([expect.stringContaining(cure)]));
    expect(health()).toMatchObject({ status: 'down', message: expect.stringContaining(cure) });

    await app[second]();
    await world.until(() => expect([handle.payloads(), health().status]).toEqual([[1], 'up']));
  });

  test('a standalone microservice is not told to call the listen() that is starting it', async () => {
    const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('q'))] });
    await client.publish('q', 1);

    expect(world.logger.text).toContain('Mapped Handlers.handle to queue "q"');
    expect(world.logger.text).not.toContain('Consumers start');
  });

  test('a hybrid application that makes both calls is not told to make the second', async () => {
    const moduleRef = await world.compile({ controllers: [controllerWith(QueueConsumer('q'))] });
    const app = moduleRef.createNestApplication({ logger: world.logger });
    world.onClose(() => app.close());
    app.connectMicroservice(rabbitTransport());
    await app.startAllMicroservices();
    await app.init();

    expect(world.logger.text).toContain('Mapped Handlers.handle to queue "q"');
    expect(world.logger.text).not.toContain('Consumers start');
  });

  test('the log names the handlers that no transport serves', async () => {
    await world.start({ controllers: [controllerWith(QueueConsumer('q'))], transport: false });

    expect(world.logger.text).toContain(
      'No rabbitTransport() is attached so far. These handlers run only once one is: Handlers.handle',
    );
  });

  test('the log says which method consumes which queue', async () => {
    await world.start({
      controllers: [
        controllerOf({
          charge: [QueueConsumer({ queue: 'q', exchange: 'e', routingKey: 'k' })],
          reserve: [RpcHandler('r')],
        }),
      ],
    });
    expect(world.logger.text).toContain('Mapped Handlers.charge to queue "q" {e k}');
    expect(world.logger.text).toContain('Mapped Handlers.reserve to queue "r"');
    expect(world.logger.problems).toEqual([]);
  });
});
