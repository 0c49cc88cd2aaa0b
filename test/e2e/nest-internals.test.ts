// Each test pins one thing in lib/nest/internals.ts to what the installed Nest does.
import { afterEach, expect, jest, test } from '@jest/globals';
import { Controller, createParamDecorator, Global, Inject, Injectable, Module, Post } from '@nestjs/common';
import { LazyModuleLoader, ModuleRef, ModulesContainer, NestApplicationContext, NestFactory } from '@nestjs/core';
import { EventPattern, NestMicroservice, Payload, Server, Transport } from '@nestjs/microservices';
import { Test } from '@nestjs/testing';
import { QueueConsumer, RabbitClient, RabbitModule, RabbitServer, rabbitTransport } from 'nestjs-warren';
import * as nest from '../../lib/nest/internals.js';
import { controllerWith } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

afterEach(() => void jest.restoreAllMocks());

const enhancer = { canActivate: () => true, transform: (value) => value, intercept: (_context, next) => next.handle() };

test("decorators' metadata is where it is read from", () => {
  const Tenant = createParamDecorator(() => 'acme');
  class Orders {
    @EventPattern('created', Transport.RMQ, { a: 1 })
    created(@Payload(enhancer) _order, _skipped, @Tenant() _tenant) {}

    @Post()
    post() {}
  }
  const { created, post } = Orders.prototype;

  expect(nest.patternsOn(created)).toEqual({
    patterns: ['created'],
    transport: Transport.RMQ,
    extras: { a: 1 },
    isEventHandler: true,
  });
  expect([nest.patternsOn(post), nest.isHttpRoute(post), nest.isHttpRoute(created)]).toEqual([undefined, true, false]);
  expect(nest.parametersOf(Orders, 'created').sort((a, b) => a.index - b.index)).toMatchObject([
    { index: 0, pipes: [enhancer] },
    { index: 2 },
  ]);
});

test("a preview builds nothing, and knows each provider's dependencies", async () => {
  class Service {
    @Inject('value') property;
    constructor(@Inject('made') readonly parameter) {}
  }
  const useFactory = jest.fn(async (absent, value) => [absent, value]);
  const made = { provide: 'made', inject: [{ token: 'absent', optional: true }, 'value'], useFactory };
  @Module({ providers: [{ provide: 'value', useValue: 1 }, made, Service] })
  class Root {}
  const app = await NestFactory.createApplicationContext(Root, { preview: true, logger: false });
  const providers = nest.previewedProvidersOf(app.get(ModulesContainer));
  const [factory, service] = ['made', 'Service'].map((name) => providers.find((each) => each.name === name)!);

  expect(useFactory).not.toHaveBeenCalled();
  expect(service.dependencies()).toMatchObject([{ isFactory: true, module: Root }, { isBuilt: true }]);
  await factory.build();
  await service.build();
  expect({ ...app.get(Service) }).toEqual({ parameter: [undefined, 1], property: 1 });
});

test("the container gives each module's classes and injector", async () => {
  @Injectable()
  class Service {}
  @Controller()
  class Orders {}
  @Module({ providers: [Service], controllers: [Orders] })
  class Feature {}
  const app = await Test.createTestingModule({ imports: [Feature] }).compile();
  const modules = app.get(ModulesContainer);
  const owners = nest.injectorsOf(modules, Service).filter(({ provides }) => provides);

  expect(
    nest
      .hostsOf(modules)
      .filter(({ prototype }) => [Service.prototype, Orders.prototype].includes(prototype))
      .map(({ isController }) => isController),
  ).toEqual([true, false]);
  expect(owners.map(({ injector }) => injector.get(Service))).toEqual([app.get(Service)]);
});

test("the container lists every transport's server", async () => {
  const moduleRef = await Test.createTestingModule({ imports: [RabbitModule.forRoot()] }).compile();
  moduleRef.createNestMicroservice(rabbitTransport());

  expect(nest.serversOf(moduleRef.get(ModulesContainer))).toEqual([moduleRef.get(RabbitServer)]);
});

test('the root imports a global module however deep it is, unless it is loaded lazily', async () => {
  const globalWith = (provide) => ({ module: class {}, global: true, providers: [{ provide, useValue: 1 }] });
  const app = await Test.createTestingModule({
    imports: [{ module: class {}, imports: [globalWith('eager')] }],
  }).compile();
  await app.get(LazyModuleLoader).load(() => globalWith('lazy'));

  expect(['eager', 'lazy'].map((token) => nest.isImportedByRoot(app.get(ModulesContainer), token))).toEqual([
    true,
    false,
  ]);
});

test('a Nest from before the peer range is refused', () => {
  const descriptor = Object.getOwnPropertyDescriptor(Server.prototype, 'setOnProcessingStartHook')!;
  Reflect.deleteProperty(Server.prototype, 'setOnProcessingStartHook');
  try {
    expect(() => RabbitModule.forRoot()).toThrow('needs Nest 11.1.4 or later');
  } finally {
    Object.defineProperty(Server.prototype, 'setOnProcessingStartHook', descriptor);
  }
});

describeOnBrokers(
  'start-up',
  (world) => {
    @Global()
    @Module({})
    class Audit {
      inits = 0;
      constructor(readonly client: RabbitClient) {}
      onModuleInit() {
        this.inits++;
      }
    }

    test("finds Nest's order of hooks as it expects, and leaves modules as they were", async () => {
      const { app } = await world.start({ imports: [Audit] });

      expect(world.logger.problems).toEqual([]);
      expect(Object.keys(app.get(Audit)).sort()).toEqual(['client', 'inits']);
    });

    test('says so when Nest orders hooks in another way', async () => {
      const { prototype } = NestApplicationContext as any;
      const sorted = prototype.getModulesToTriggerHooksOn;
      jest.spyOn(prototype, 'getModulesToTriggerHooksOn').mockImplementation(function (this: never) {
        const modules = sorted.call(this);
        return [modules.at(-1), ...modules.slice(0, -1)];
      });

      const { app } = await world.start({ imports: [Audit] });

      expect(world.logger.problems).toEqual([
        expect.stringContaining('runs hooks in an order that nestjs-warren does not know'),
      ]);
      expect(app.get(Audit).inits).toBe(1);
    });

    test("leaves the user's classes and Nest's as they were", async () => {
      const Handlers = controllerWith(QueueConsumer('q'));
      const members = () =>
        [Handlers, NestMicroservice].map((type) => Object.getOwnPropertyDescriptors(type.prototype));
      const before = members();

      await world.start({ controllers: [Handlers], configure: () => expect(members()).toEqual(before) });

      expect(members()).toEqual(before);
    });
  },
  { only: (world) => !world.node },
);

test('a class that lacks a provider is told from one whose constructor throws', async () => {
  class Needy {
    constructor(@Inject('MISSING') readonly missing) {}
  }
  class Broken {
    constructor() {
      throw new Error('Broken');
    }
  }
  const injector = (await Test.createTestingModule({}).compile()).get(ModuleRef);

  expect(await injector.create(Needy).catch(nest.isMissingDependency)).toBe(true);
  expect(await injector.create(Broken).catch(nest.isMissingDependency)).toBe(false);
});
