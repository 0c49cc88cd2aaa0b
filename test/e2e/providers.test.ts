import { expect, test } from '@jest/globals';
import { Inject, Injectable, Module, Scope, UseGuards } from '@nestjs/common';
import { APP_GUARD, LazyModuleLoader, NestFactory } from '@nestjs/core';
import { CONTEXT } from '@nestjs/microservices';
import {
  DeadLetterConsumer,
  DelayedPublish,
  getRabbitServerToken,
  QueueConsumer,
  RabbitClient,
  RabbitModule,
  rabbitTransport,
  RpcHandler,
} from 'nestjs-warren';
import { controllerWith, fail, recorder } from '../support/handlers.js';
import { failureOf } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers(
  'handlers on providers',
  (world) => {
    test('a value consumes events and dead letters, and publishes its result', async () => {
      class Billing {
        @QueueConsumer('q')
        charge() {
          fail();
        }

        @DeadLetterConsumer('q')
        @DelayedPublish({ routingKey: 'out', delay: 10 })
        mend(order) {
          return order + 1;
        }
      }
      const providers = [{ provide: Billing, useValue: new Billing() }];
      const { client } = await world.start({ providers, options: { queues: ['out'] } });

      await client.publish('q', 1);
      await world.pass(20);

      expect((await world.take('out'))[0]!.json).toBe(2);
    });

    test('request scope gives each message its own instance', async () => {
      @Injectable()
      class Counter {
        calls = 0;
        constructor(@Inject(CONTEXT) readonly request) {}

        @RpcHandler('r')
        count() {
          return [this.request.getData(), ++this.calls];
        }
      }
      const { client } = await world.start({ providers: [Counter] });

      expect(await client.request('r', 'a')).toEqual(['a', 1]);
      expect(await client.request('r', 'b')).toEqual(['b', 1]);
    });

    test('a singleton stays one behind a request-scoped guard, and handles once though two modules list it', async () => {
      class Guard {
        canActivate = () => true;
      }
      @Injectable()
      class Counter {
        calls = 0;

        @RpcHandler('r')
        count() {
          return ++this.calls;
        }
      }
      const { client } = await world.start({
        imports: [{ module: class Other {}, providers: [Counter] }],
        providers: [Counter, { provide: APP_GUARD, useClass: Guard, scope: Scope.REQUEST }],
      });

      expect([await client.request('r'), await client.request('r')]).toEqual([1, 2]);
    });

    test('a tool that wraps instances and their methods sees each call, and guards still run', async () => {
      const calls: unknown[] = [];
      @Injectable()
      class Orders {
        @RpcHandler('r')
        @UseGuards({ canActivate: (context) => context.switchToRpc().getData() > 0 })
        double(number) {
          return number * 2;
        }
      }
      const get = (target, key) =>
        typeof target[key] === 'function' ? (...args) => (calls.push(key), target[key](...args)) : target[key];
      const instanceDecorator = (instance) => (instance instanceof Orders ? new Proxy(instance, { get }) : instance);
      @Module({ imports: [RabbitModule.forRoot(world.connection)], providers: [Orders] })
      class Root {}
      const options = { instrument: { instanceDecorator }, logger: world.logger, abortOnError: false };
      const app = await NestFactory.createMicroservice(Root, Object.assign(options, rabbitTransport() as object));
      world.onClose(() => app.close());
      await app.listen();

      expect(await app.get(RabbitClient).request('r', 2)).toBe(4);
      expect((await failureOf(app.get(RabbitClient).request('r', -1))).details).toBe('Forbidden resource');
      expect(calls.filter((key) => key === 'double')).toHaveLength(1);
    });

    test('a transport that is attached after the application has started runs the handlers', async () => {
      const moduleRef = await world.compile({ providers: [controllerWith(RpcHandler('r'), () => 'answer')] });
      const app = moduleRef.createNestApplication({ logger: world.logger });
      world.onClose(() => app.close());
      await app.listen(0, '127.0.0.1');
      app.connectMicroservice(rabbitTransport());
      await app.startAllMicroservices();

      expect(await app.get(RabbitClient).request('r')).toBe('answer');
      expect(world.logger.text).toMatch(
        /attached so far. These handlers run only once one is[^]*Mapped Handlers.handle/,
      );
    });

    test.each(['after start-up', 'during start-up'])(
      'a connection that a lazy module adds %s consumes what it subscribes to, and closes with the application',
      async (when) => {
        const handle = recorder();
        @Module({ imports: [RabbitModule.forRoot({ name: 'late', ...world.connection })] })
        class Late {}
        @Injectable()
        class Loader {
          constructor(readonly loader: LazyModuleLoader) {}
          server;
          async load() {
            this.server = (await this.loader.load(() => Late)).get(getRabbitServerToken('late'), { strict: false });
            await this.server.subscribe('q', handle);
          }
          onModuleInit = () => when === 'during start-up' && this.load();
        }
        const { app, client, close } = await world.start({ providers: [Loader] });
        const loader = app.get(Loader);
        if (when === 'after start-up') await loader.load();
        const statuses: string[] = [];
        loader.server.status.subscribe((status) => statuses.push(status));

        await client.publish('q', 1);
        await world.until(() => expect(handle.payloads()).toEqual([1]));
        await close();

        expect([statuses[0], statuses.at(-1)]).toEqual(['connected', 'closed']);
      },
    );
  },
  { only: (world) => !world.node },
);
