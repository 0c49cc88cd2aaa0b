import { expect, test } from '@jest/globals';
import { Controller, Global, Inject, Injectable, Module, Scope, SetMetadata } from '@nestjs/common';
import { LazyModuleLoader } from '@nestjs/core';
import { Test } from '@nestjs/testing';
import { DeadLetter, DelayedPublish, QueueConsumer, RabbitClient, RabbitModule } from 'nestjs-warren';
import { controllerWith, recorder } from '../support/handlers.js';
import { failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('the module', (world) => {
  async function boot(metadata) {
    const app = await Test.createTestingModule(metadata).setLogger(world.logger).compile();
    world.onClose(() => app.close());
    return app.init();
  }

  test.each(['useClass', 'useExisting'])('forRootAsync takes its options from %s', async (way) => {
    @Injectable()
    class Settings {
      constructor(@Inject('QUEUE') private readonly queue: string) {}
      async createRabbitOptions() {
        return { ...world.connection, queues: [this.queue] };
      }
    }
    const providers = [{ provide: 'QUEUE', useValue: 'q' }, ...(way === 'useExisting' ? [Settings] : [])];
    const settings = { module: class SettingsModule {}, providers, exports: providers };

    await boot({ imports: [RabbitModule.forRootAsync({ imports: [settings], [way]: Settings })] });

    expect(await world.exists('q')).toBe(true);
  });

  test('forRootAsync needs exactly one source of options', async () => {
    expect(() => RabbitModule.forRootAsync({})).toThrow('give one of useFactory, useClass and useExisting');
    const imports = [RabbitModule.forRootAsync({ useClass: class Empty {} as never })];
    await expect(boot({ imports })).rejects.toThrow('createRabbitOptions must be a function');
  });

  test('forFeature declares its topology on its connection, also in a module that is loaded late', async () => {
    const queue = (name: string) => ({ queues: [{ name, bindings: [{ exchange: 'e', routingKey: 'k' }] }] });
    const { app, client } = await world.start({
      imports: [
        RabbitModule.forFeature({ exchanges: ['e'], ...queue('a') }),
        RabbitModule.forFeature({ connection: 'other', ...queue('b') }),
        RabbitModule.forRoot({ name: 'other', ...world.connection }),
      ],
    });
    @Module({ imports: [RabbitModule.forFeature(queue('late'))] })
    class LateModule {}
    await app.get(LazyModuleLoader).load(() => LateModule);

    await client.publish('k', 1, { exchange: 'e' });

    for (const name of ['a', 'b', 'late']) await world.expectDepth(name, 1);
  });

  test('forFeature names what is wrong', async () => {
    expect(() => RabbitModule.forFeature({ queue: 'q' } as never)).toThrow('forFeature: queue is not an option');
    await expect(world.start({ imports: [RabbitModule.forFeature({ connection: 'other' })] })).rejects.toThrow(
      'forFeature needs RabbitModule.forRoot({ name: "other" })',
    );
  });

  const stamp = (message, name) => (message.headers.seen = `${message.headers.seen ?? ''}${name};`);

  test('middleware classes get their dependencies from any module, and are there for the first hook', async () => {
    @Injectable()
    class Tenants {
      constructor(
        @Inject('NAME') readonly name: string,
        readonly client: RabbitClient,
      ) {}
    }
    @Injectable()
    class Built {
      constructor(private readonly tenants: Tenants) {}
      send(message) {
        stamp(message, this.tenants.name);
      }
    }
    @Injectable()
    class Provided {
      sent = 0;
      constructor(private readonly tenants: Tenants) {}
      send(message) {
        stamp(message, `${this.tenants.name} ${++this.sent}`);
      }
    }
    @Module({ providers: [Tenants, Provided, { provide: 'NAME', useFactory: () => sleep(5).then(() => 'acme') }] })
    class TenantModule {}
    @Global()
    @Module({})
    class EarlyModule {
      constructor(private readonly client: RabbitClient) {}
      onModuleInit = () => this.client.publish('q', 1);
    }
    const middleware = [Built, { send: (message) => stamp(message, 'object') }, Provided];

    const app = await boot({
      imports: [TenantModule, RabbitModule.forRoot({ ...world.connection, queues: ['q'], middleware }), EarlyModule],
    });

    expect((await world.take('q'))[0]!.properties.headers).toMatchObject({ seen: 'acme;object;acme 1;' });
    expect(app.get(Provided).sent).toBe(1);
  });

  test('a send from before a middleware class is built is refused, and does not slip past it', async () => {
    const early = {
      provide: 'EARLY',
      inject: [RabbitClient],
      useFactory: (client) => failureOf(client.publish('q', 1)),
    };
    @Injectable()
    class Late {
      constructor(@Inject('EARLY') readonly failure) {}
      send() {}
    }
    const { app } = await world.start({ providers: [early], options: { queues: ['q'], middleware: [Late] } });

    expect(app.get('EARLY').message).toContain('Nest has not built the middleware Late yet');
    expect(await world.depth('q')).toBe(0);
  });

  test('a middleware class whose constructor throws is built once, and start-up gives its error', async () => {
    let built = 0;
    @Injectable()
    class Broken {
      constructor(@Inject('NAME') name: string) {
        built++;
        throw new Error(`No key for ${name}`);
      }
      send() {}
    }
    @Module({ providers: [{ provide: 'NAME', useValue: 'acme' }], exports: ['NAME'] })
    class NameModule {}

    const error = await failureOf(
      boot({ imports: [NameModule, RabbitModule.forRoot({ ...world.connection, middleware: [Broken] })] }),
    );

    expect([built, error.message]).toEqual([1, 'RabbitModule: cannot build the middleware Broken. No key for acme']);
  });

  @Injectable()
  class Needy {
    constructor(@Inject('MISSING') readonly missing) {}
    send() {}
  }
  @Injectable({ scope: Scope.REQUEST })
  class PerRequest {
    send() {}
  }

  test.each([
    [{ use() {} }, [], 'middleware[0] must have a send method'],
    [() => undefined, [], 'middleware[0] must have a send method'],
    [class Empty {}, [], 'the middleware Empty must have a send method'],
    [Needy, [], /cannot build the middleware Needy.*MISSING/s],
    [PerRequest, [PerRequest], /middleware PerRequest.*scope/s],
  ])('middleware that cannot work fails start-up: %#', async (middleware, providers, message) => {
    await expect(world.start({ providers, options: { middleware: [middleware as never] } })).rejects.toThrow(message);
  });

  const wrap =
    (copiesMetadata: boolean): MethodDecorator =>
    (_prototype, _key, descriptor: PropertyDescriptor) => {
      const original = descriptor.value;
      descriptor.value = function (...args) {
        return original.apply(this, args);
      };
      for (const key of copiesMetadata ? Reflect.getMetadataKeys(original) : [])
        Reflect.defineMetadata(key, Reflect.getMetadata(key, original), descriptor.value);
    };
  const bind: MethodDecorator = (_prototype, _key, { value }: PropertyDescriptor) => ({
    configurable: true,
    get() {
      return value.bind(this);
    },
  });

  test.each([
    ['QueueConsumer', [wrap(false), QueueConsumer('q')]],
    ['QueueConsumer', [bind, QueueConsumer('q')]],
    ['DeadLetter', [QueueConsumer('q'), wrap(false), DeadLetter({ retry: [0] })]],
  ])('a decorator that hides @%s fails start-up, in a subclass too', async (name, decorators) => {
    class Base {
      handle() {}
    }
    const descriptor = Object.getOwnPropertyDescriptor(Base.prototype, 'handle');
    Object.defineProperty(Base.prototype, 'handle', Reflect.decorate(decorators, Base.prototype, 'handle', descriptor));
    @Controller()
    class Orders extends Base {}

    await expect(world.start({ controllers: [Orders] })).rejects.toThrow(
      `Orders.handle: a decorator above @${name} replaces the method`,
    );
  });

  test('a wrapper that stands below, or that copies the metadata, runs', async () => {
    const handle = recorder();
    const decorators = [SetMetadata('a', 1), wrap(true), QueueConsumer('q'), wrap(false)];
    const { client } = await world.start({ controllers: [controllerWith(decorators, handle)] });
    await client.publish('q', 1);
    await world.until(() => expect(handle.payloads()).toEqual([1]));
  });

  test('@DelayedPublish on an async generator publishes each value, for a handler and for a direct call', async () => {
    @Controller()
    class Steps {
      @QueueConsumer('q')
      @DelayedPublish({ routingKey: 'out', delay: 10 })
      async *steps(first: number) {
        yield* [first, undefined, first + 1];
      }
    }
    const { app, client } = await world.start({ controllers: [Steps], options: { queues: ['out'] } });

    const yielded: unknown[] = [];
    for await (const value of app.get(Steps).steps(1)) yielded.push(value);
    await client.publish('q', 3);
    await world.pass(20);

    expect(yielded).toEqual([1, undefined, 2]);
    expect((await world.take('out', 4)).map(({ json }) => json).sort()).toEqual([1, 2, 3, 4]);
  });
});
