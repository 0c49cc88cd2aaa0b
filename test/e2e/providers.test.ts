import { expect, test } from '@jest/globals';
import { Inject, Injectable, Module, Scope, UseGuards } from '@nestjs/common';
import { APP_GUARD, ContextIdFactory, LazyModuleLoader, NestFactory } from '@nestjs/core';
import { CONTEXT, Payload } from '@nestjs/microservices';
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

    test('classes that share a name each get their own parameters', async () => {
      const picking = (field) => {
        @Injectable()
        class Handlers {
          @RpcHandler(field)
          handle(@Payload(field) value) {
            return value;
          }
        }
        return Handlers;
      };
      const { client } = await world.start({ providers: [picking('a'), picking('b')] });

      expect([await client.request('a', { a: 1, b: 2 }), await client.request('b', { a: 1, b: 2 })]).toEqual([1, 2]);
    });

    test.each([null, undefined])('a factory that gives %s leaves its queue to other instances', async (nothing) => {
      const provide = controllerWith(QueueConsumer('q'));
      const { app } = await world.start({ providers: [{ provide, useFactory: () => nothing }] });

      expect(app.get(getRabbitServerToken()).topology().queues).not.toContainEqual(
        expect.objectContaining({ name: 'q' }),
      );
    });

    test('the handlers of a transient provider, inherited ones too, share one instance', async () => {
      class Base {
        calls = 0;

        @RpcHandler('a')
        first() {
          return ++this.calls;
        }
      }
      @Injectable({ scope: Scope.TRANSIENT })
      class Counter extends Base {
        @RpcHandler('b')
        second() {
          return ++this.calls;
        }
      }
      const { client } = await world.start({ providers: [Counter] });

      expect([await client.request('a'), await client.request('b'), await client.request('a')]).toEqual([1, 2, 3]);
    });

    test.each([Scope.DEFAULT, Scope.TRANSIENT])(
      'a durable provider has an instance for each tenant, behind a guard of scope %i',
      async (scope) => {
        const ids = { a: ContextIdFactory.create(), b: ContextIdFactory.create() };
        ContextIdFactory.apply({
          attach: (id, request: any) => ({
            resolve: ({ isTreeDurable }) => (isTreeDurable ? ids[request.data] : id),
            payload: { tenant: request.data },
          }),
        });
        world.onClose(() => ContextIdFactory.apply(undefined!));
        @Injectable({ scope })
        class Guard {
          canActivate = () => true;
        }
        @Injectable({ scope: Scope.REQUEST, durable: true })
        class Counter {
          calls = 0;
          constructor(@Inject(CONTEXT) readonly request) {}

          @RpcHandler('r')
          @UseGuards(Guard)
          count() {
            return [Object.keys(this.request), this.request.tenant, ++this.calls].join();
          }
        }
        const { client } = await world.start({ providers: [Counter] });

        for (const expected of ['tenant,a,1', 'tenant,b,1', 'tenant,a,2'])
          expect(await client.request('r', expected.split(',')[1])).toBe(expected);
      },
    );

    test('a request-scoped guard in a decorator gives its class request scope, as on a controller', async () => {
      @Injectable({ scope: Scope.REQUEST })
      class Guard {
        canActivate = () => true;
      }
      @Injectable()
      class Counter {
        calls = 0;

        @RpcHandler('r')
        @UseGuards(Guard)
        count() {
          return ++this.calls;
        }
      }
      const { client } = await world.start({ providers: [Counter] });

      expect([await client.request('r'), await client.request('r')]).toEqual([1, 1]);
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
