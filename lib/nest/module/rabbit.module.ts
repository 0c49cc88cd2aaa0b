import {
  Inject,
  Logger,
  Module,
  Optional,
  type DynamicModule,
  type FactoryProvider,
  type ModuleMetadata,
  type OnApplicationShutdown,
  type OnModuleInit,
  type Provider,
  type Type,
} from '@nestjs/common';
import { ApplicationConfig, ModuleRef, ModulesContainer } from '@nestjs/core';
import type { Broker } from '../../broker/port.js';
import { aContract } from '../../contracts/contract.js';
import { aFunction, aName, anything, aRecord, listOf, options, refuse, within } from '../../util/checks.js';
import { DEFAULTS } from '../../util/defaults.js';
import { quote } from '../../util/errors.js';
import { anExchange, aQueue } from '../../topology/plan/options.js';
import type { ConnectionChoice } from '../../runtime/handler-options.js';
import { tokenOf, type Provided } from '../../runtime/tokens.js';
import { chooseBroker } from '../../runtime/choose-broker.js';
import { checkProxyOptions, RabbitClientProxy, type RabbitClientProxyOptions } from '../compat/client-proxy.js';
import { RabbitClient } from '../../runtime/client.js';
import { Discovery } from '../discovery/discovery.js';
import { RabbitHealthIndicator } from '../../runtime/health.js';
import { checkNestVersion } from '../internals.js';
import { buildMiddleware, initialMiddleware } from './build-middleware.js';
import { RabbitDiscoveryModule, RabbitLifecycleModule } from './lifecycle.module.js';
import { checkModuleOptions, type RabbitModuleOptions } from '../../runtime/module-options.js';
import { Runtime } from '../../runtime/runtime.js';
import { RabbitServer } from './server.js';

/** A provider that gives the options of `RabbitModule.forRootAsync`. */
export interface RabbitOptionsFactory {
  /** Runs once, at start-up. */
  createRabbitOptions(): RabbitModuleOptions | Promise<RabbitModuleOptions>;
}

/** The options of `RabbitModule.forRootAsync`. Give one of `useFactory`, `useClass` and `useExisting`. */
export interface RabbitModuleAsyncOptions {
  /** Names a second connection. It is set here because injection tokens are created before the factory runs. */
  name?: string;
  /** The modules that export what is injected. */
  imports?: ModuleMetadata['imports'];
  /** The providers to pass to `useFactory`. */
  inject?: FactoryProvider['inject'];
  /** Gives the options. */
  useFactory?(...providers: never[]): RabbitModuleOptions | Promise<RabbitModuleOptions>;
  /** A class for Nest to build. */
  useClass?: new (...dependencies: never[]) => RabbitOptionsFactory;
  /** A provider that one of `imports`, or a global module, exports. */
  useExisting?: (abstract new (...dependencies: never[]) => RabbitOptionsFactory) | string | symbol;
}

/** The options of `RabbitModule.registerClientAsync`. */
export interface RabbitClientProxyAsyncOptions extends Pick<RabbitModuleAsyncOptions, 'imports' | 'inject'> {
  /** The injection token. It is set here because tokens are created before the factory runs. */
  name: string | symbol;
  /** Gives the other options of `registerClient`. */
  useFactory(...providers: never[]): ClientSettings | Promise<ClientSettings>;
}

type ClientSettings = Omit<RabbitClientProxyOptions, 'name'>;

const checkAsyncClient = options<RabbitClientProxyAsyncOptions>(
  { name: anything, imports: listOf(anything), inject: listOf(anything), useFactory: aFunction },
  'name',
  'useFactory',
);

/** The options of `RabbitModule.forFeature`. */
export interface RabbitFeatureOptions
  extends Pick<RabbitModuleOptions, 'exchanges' | 'queues' | 'sends'>, ConnectionChoice {}

const checkFeature = options<RabbitFeatureOptions>({
  exchanges: listOf(anExchange),
  queues: listOf(aQueue),
  sends: listOf(aContract),
  connection: aName,
});

function optionsProvider({
  name,
  inject = [],
  useFactory,
  useClass,
  useExisting,
}: RabbitModuleAsyncOptions): FactoryProvider {
  if ([useFactory, useClass, useExisting].filter(Boolean).length !== 1)
    refuse('RabbitModule.forRootAsync: give one of useFactory, useClass and useExisting.');
  const fromProvider = (factory: RabbitOptionsFactory): ReturnType<RabbitOptionsFactory['createRabbitOptions']> => {
    aFunction(factory.createRabbitOptions, 'RabbitModule.forRootAsync: createRabbitOptions');
    return factory.createRabbitOptions();
  };
  const create: NonNullable<typeof useFactory> = useFactory ?? fromProvider;
  const factoryClass = useClass ?? useExisting;
  return {
    provide: tokenOf('Options', name),
    inject: factoryClass ? [factoryClass] : inject,
    useFactory: async (...providers: never[]): Promise<RabbitModuleOptions> => {
      const given = await create(...providers);
      within('RabbitModule', () => {
        checkModuleOptions(given, '');
        if (given.name !== undefined && given.name !== name)
          refuse('Give name to forRootAsync itself, beside useFactory.');
      });
      return { ...given, name };
    },
  };
}

function refuseMissingRoot(origin: string, connection?: string): never {
  const call = connection === undefined ? 'forRoot' : `forRoot({ name: ${quote(connection)} })`;
  return refuse(`${origin} needs RabbitModule.${call}.`);
}

/** For a connection whose name a factory gives. Unlike `get`, injection waits for a provider that Nest is still building. */
async function findRuntime(injector: ModuleRef, connection?: string): Promise<Runtime | undefined> {
  class Holder {
    constructor(@Optional() @Inject(tokenOf('Runtime', connection)) readonly runtime?: Runtime) {}
  }
  return (await injector.create(Holder)).runtime;
}

/** Injects a connection's runtime, and says which import is missing if there is none. */
function withRuntime<T>(
  origin: string,
  connection: string | undefined,
  create: (runtime: Runtime) => T,
): Omit<FactoryProvider<T>, 'provide'> {
  return {
    inject: [{ token: tokenOf('Runtime', connection), optional: true }],
    useFactory: (runtime?: Runtime) => create(runtime ?? refuseMissingRoot(origin, connection)),
  };
}

function connectionProviders(name?: string): (Provider & { provide: FactoryProvider['provide'] })[] {
  const token = (provided: Provided): string => tokenOf(provided, name);
  const logger = new Logger(name === undefined ? 'RabbitMQ' : `RabbitMQ:${name}`);
  const fromRuntime = <T>(
    provided: Provided,
    type: Type<T>,
    create: (runtime: Runtime, config: ApplicationConfig, discovery: Discovery) => T,
  ): ReturnType<typeof connectionProviders> => {
    const factory = { inject: [token('Runtime'), ApplicationConfig, Discovery], useFactory: create };
    // Registered under its class, so that overriding the class in a test overrides the token too.
    return name === undefined
      ? [
          { provide: type, ...factory },
          { provide: token(provided), useExisting: type },
        ]
      : [{ provide: token(provided), ...factory }];
  };
  return [
    {
      provide: token('Broker'),
      inject: [token('Options')],
      useFactory: async (options: RabbitModuleOptions) => {
        const broker = within('RabbitModule', () => chooseBroker(options, logger));
        if (broker !== 'memory') return broker;
        // Loaded only now, and kept in the same file by a bundler.
        const { MemoryBroker } = await import(/* webpackMode: "eager" */ '../../testing/memory-broker.js');
        return new MemoryBroker({ codecs: options.codecs, history: DEFAULTS.memoryHistory });
      },
    },
    {
      provide: token('Runtime'),
      inject: [token('Options'), token('Broker'), Discovery],
      useFactory: (options: RabbitModuleOptions, broker: Broker, discovery: Discovery) => {
        const runtime = new Runtime(options, broker, logger, () => discovery.declaredFor(options));
        discovery.register(runtime);
        runtime.services.middleware.push(...initialMiddleware(options));
        return runtime;
      },
    },
    {
      provide: token('Hooks'),
      inject: [token('Runtime'), ModuleRef, ModulesContainer],
      useFactory: async (
        runtime: Runtime,
        own: ModuleRef,
        modules: ModulesContainer,
      ): Promise<OnModuleInit & OnApplicationShutdown> => {
        await buildMiddleware(runtime.services.middleware, runtime.options, own, modules);
        return { onModuleInit: () => runtime.start(), onApplicationShutdown: () => runtime.close() };
      },
    },
    ...fromRuntime('Client', RabbitClient, (runtime) => new RabbitClient(runtime)),
    ...fromRuntime('Server', RabbitServer, (...parts) => new RabbitServer(...parts)),
    ...fromRuntime('HealthIndicator', RabbitHealthIndicator, (runtime) => new RabbitHealthIndicator(runtime)),
  ];
}

/** Connects an application to RabbitMQ. It is global: import it once for each connection. */
@Module({})
export class RabbitModule {
  /** With options that are known when the module is written. */
  static forRoot(options: RabbitModuleOptions = {}): DynamicModule {
    return RabbitModule.forRootAsync({ name: options.name, useFactory: () => options });
  }

  /** With options from providers, such as `ConfigService`. */
  static forRootAsync(options: RabbitModuleAsyncOptions): DynamicModule {
    checkNestVersion();
    const providers = [optionsProvider(options), ...connectionProviders(options.name)];
    return {
      module: RabbitModule,
      global: true,
      imports: [RabbitDiscoveryModule, RabbitLifecycleModule, ...(options.imports ?? [])],
      providers: options.useClass ? [options.useClass, ...providers] : providers,
      exports: [RabbitDiscoveryModule, ...providers.map(({ provide }) => provide)],
    };
  }

  /** Declares the exchanges and queues that a feature module owns. */
  static forFeature(feature: RabbitFeatureOptions): DynamicModule {
    const origin = 'RabbitModule.forFeature';
    within(origin, () => checkFeature(feature, ''));
    const provider = withRuntime(origin, feature.connection, (runtime) => runtime.declare(origin, feature));
    return { module: RabbitModule, providers: [{ provide: Symbol(origin), ...provider }] };
  }

  /** Provides a Nest `ClientProxy` under the token `name`, to the module that imports this. */
  static registerClient(options: RabbitClientProxyOptions): DynamicModule {
    const origin = 'RabbitModule.registerClient';
    within(origin, () => checkProxyOptions(options));
    const provider = withRuntime(origin, options.connection, (runtime) => new RabbitClientProxy(runtime, options));
    return { module: RabbitModule, providers: [{ provide: options.name, ...provider }], exports: [options.name] };
  }

  /** As `registerClient`, with options from providers, such as `ConfigService`. */
  static registerClientAsync(given: RabbitClientProxyAsyncOptions): DynamicModule {
    const origin = 'RabbitModule.registerClientAsync';
    within(origin, () => {
      checkAsyncClient(given, '');
      checkProxyOptions({ name: given.name });
    });
    const { name, imports, inject = [] } = given;
    const useFactory = async (injector: ModuleRef, ...providers: never[]): Promise<RabbitClientProxy> => {
      const settings = await given.useFactory(...providers);
      const options = { name, ...settings };
      within(origin, () => {
        aRecord(settings, 'The result of useFactory');
        if (options.name !== name) refuse('Give name to registerClientAsync itself, beside useFactory.');
        checkProxyOptions(options);
      });
      const runtime = await findRuntime(injector, options.connection);
      return new RabbitClientProxy(runtime ?? refuseMissingRoot(origin, options.connection), options);
    };
    const provider = { provide: name, inject: [ModuleRef, ...inject], useFactory };
    return { module: RabbitModule, imports, providers: [provider], exports: [name] };
  }
}
