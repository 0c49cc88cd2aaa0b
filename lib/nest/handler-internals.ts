// The undocumented parts of Nest with which it builds a handler; internals.ts has the rest. Nest builds handlers only for
// controllers, and hides their errors from a transport. So we run its builder ourselves, on objects that inherit from
// Nest's and override a few steps. Nest's own objects and the user's classes stay as they are.
//
// `ExternalContextCreator` does not fit. It reduces an Observable to its last value, which breaks streams, and it applies
// the HTTP application's global enhancers whatever `inheritAppConfig` says.
import { Scope, type ArgumentsHost, type Type } from '@nestjs/common';
import {
  EXCEPTION_FILTERS_METADATA,
  GUARDS_METADATA,
  INTERCEPTORS_METADATA,
  PIPES_METADATA,
} from '@nestjs/common/constants.js';
import { ModuleRef, type ApplicationConfig, type ContextId } from '@nestjs/core';
import { ExecutionContextHost } from '@nestjs/core/helpers/execution-context-host.js';
import type { Injector } from '@nestjs/core/injector/injector.js';
import { InstanceWrapper } from '@nestjs/core/injector/instance-wrapper.js';
import { NestMicroservice, type MessageHandler, type Server } from '@nestjs/microservices';
import { listOn, parametersOf, patternsOn, type Host } from './internals.js';

type Arguments = [payload: unknown, context: object];
type ApplyPipes = (parameters: unknown[], ...args: Arguments) => Promise<unknown> | undefined;
type Pipeline = (...args: Arguments) => Promise<unknown>;

/** A handler's exception filters, in the order in which Nest tries them. */
export interface Filters {
  filters: { exceptionMetatypes: Type[]; func(error: unknown, host: ArgumentsHost): unknown }[];
  /** Nest's answer when a filter gives none. */
  catch(error: unknown, host: ArgumentsHost): unknown;
}

interface RpcContextCreator {
  create(instance: object, method: object, ...rest: unknown[]): MessageHandler;
  createGuardsFn(guards: unknown[], ...rest: unknown[]): unknown;
  createPipesFn(pipes: unknown[], parameters: { pipes: unknown[]; type: unknown }[]): ApplyPipes;
  handlerMetadataStorage: { get(): unknown; set(instance: object, key: string, metadata: unknown): void };
  interceptorsContextCreator: { create(...args: unknown[]): unknown[] };
  rpcProxy: { create(pipeline: Pipeline, filters: Filters): MessageHandler };
  interceptorsConsumer: {
    intercept(all: unknown[], args: Arguments, instance: object, method: object, next: unknown, type: string): unknown;
  };
}

interface ListenersController {
  registerPatternHandlers(wrapper: InstanceWrapper, server: Registry, moduleKey: string): void;
  metadataExplorer: { explore(): object[] };
  contextCreator: RpcContextCreator;
  injector: Injector;
  exceptionFiltersCache?: object;
  exceptionFiltersContext: {
    create(instance: object, method: object, ...rest: unknown[]): Filters | { handle: unknown };
  };
}

export interface Microservice {
  /** A hybrid application's microservice has its own, unless `inheritAppConfig` is set. */
  applicationConfig: ApplicationConfig;
  microservicesModule: { listenersController: ListenersController };
  getModulesToTriggerHooksOn(): { metatype: Type }[];
}

type Registry = Pick<Server, 'addHandler' | 'transportId'>;

/** A method of a controller or a provider. */
export interface HostedMethod {
  name: string;
  type: Type;
  key: string;
  method: object;
  host: Host;
}

/** Our steps in a handler. `isEnhanced` says that a guard, pipe, interceptor or parameter decorator runs before the method. */
export interface Steps {
  /** Calls the method. `isFirst` is false when an interceptor calls it again. */
  call(instance: object, parameters: unknown[], context: object, isEnhanced: boolean, isFirst: boolean): unknown;
  /** What interceptors, and then the job, get for the method's result. */
  outcomeOf(result: unknown, context: object, isEnhanced: boolean): unknown;
  /** Puts the filters around the guards, interceptors, pipes and method. */
  catching(pipeline: Pipeline, filters: Filters, isEnhanced: boolean): MessageHandler;
  /** A request-scoped provider could not be built. */
  failedToResolve(error: unknown, host: ArgumentsHost, filters: Filters): unknown;
}

const derive = <Base extends object>(base: Base, overrides: Partial<Base>): Base =>
  Object.assign(Object.create(base) as Base, overrides);

const isThenable = (value: unknown): value is PromiseLike<unknown> =>
  typeof (value as Partial<PromiseLike<unknown>> | null | undefined)?.then === 'function';

export function rpcHostOf(args: unknown[]): ArgumentsHost {
  const host = new ExecutionContextHost(args);
  host.setType('rpc');
  return host;
}

/**
 * Call it in a transport's `useFactory`. Nest gives a transport no reference to its microservice, so this intercepts the
 * next call of the constructor that is running. The prototype is as before when that constructor returns.
 */
export function onMicroserviceCreated(use: (microservice: Microservice) => void): void {
  const { prototype } = NestMicroservice;
  const restore = (): boolean => Reflect.deleteProperty(prototype, 'selectContextModule');
  Reflect.set(prototype, 'selectContextModule', function (this: NestMicroservice) {
    restore();
    use(this as unknown as Microservice);
    this.selectContextModule();
  });
  // The constructor may throw first.
  void Promise.resolve().then(restore);
}

export const bootsLast = (microservice: Microservice, type: Type): boolean =>
  microservice.getModulesToTriggerHooksOn().at(-1)?.metatype === type;

const ENHANCER_KEYS = {
  guard: GUARDS_METADATA,
  interceptor: INTERCEPTORS_METADATA,
  pipe: PIPES_METADATA,
  filter: EXCEPTION_FILTERS_METADATA,
} as const;

/** Nest does not look for enhancer classes on what a factory or a value provides, and would skip them in silence. */
async function loadEnhancers(
  injector: Injector,
  { type, key, method, host }: HostedMethod,
): Promise<InstanceWrapper[]> {
  const { module } = host;
  const wrappers: InstanceWrapper[] = [];
  for (const [kind, metadata] of Object.entries(ENHANCER_KEYS)) {
    const ofParameters = kind === 'pipe' ? parametersOf(type, key).flatMap(({ pipes = [] }) => pipes) : [];
    for (const enhancer of [...listOn(type, metadata), ...listOn(method, metadata), ...ofParameters]) {
      if (typeof enhancer !== 'function') continue;
      let wrapper = module.injectables.get(enhancer);
      if (!wrapper) {
        module.addInjectable(enhancer as Type, kind as keyof typeof ENHANCER_KEYS);
        wrapper = module.injectables.get(enhancer)!;
        injector.loadPrototype(wrapper, module.injectables);
        await injector.loadInjectable(wrapper, module);
      }
      wrappers.push(wrapper);
    }
  }
  return wrappers;
}

const scopedGlobalsOf = (config: ApplicationConfig): InstanceWrapper[] => [
  ...config.getGlobalRequestGuards(),
  ...config.getGlobalRequestInterceptors(),
  ...config.getGlobalRequestPipes(),
  ...config.getGlobalRequestFilters(),
];

/** What Nest's builder takes for a controller, and the injector that resolves it for a message. */
interface Target {
  wrapper: InstanceWrapper;
  injector: Injector;
}

const transientInstances = new WeakMap<InstanceWrapper, Promise<object>>();

/** Nest builds a transient provider only for those who inject it. All its handlers share one more instance. */
function transientInstanceOf({ wrapper, module }: Host): Promise<object> {
  const moduleRef = module.providers.get(ModuleRef)!.instance as ModuleRef;
  const instance = transientInstances.get(wrapper) ?? moduleRef.resolve<object>(wrapper.token as Type);
  transientInstances.set(wrapper, instance);
  return instance;
}

/** A provider gets a wrapper of its own, so that global request-scoped enhancers do not change its scope. */
async function providerTarget(microservice: Microservice, found: HostedMethod): Promise<Target> {
  const { injector } = microservice.microservicesModule.listenersController;
  const { wrapper: provider, module } = found.host;
  const enhancers = [...(await loadEnhancers(injector, found)), ...scopedGlobalsOf(microservice.applicationConfig)];
  const isStatic = provider.isDependencyTreeStatic();
  const scoped = enhancers.filter((each) => each.isTransient || !each.isDependencyTreeStatic());
  const perMessage = isStatic ? scoped : [provider, ...scoped];

  let instance = (isStatic ? provider.instance : Object.create(found.type.prototype as object)) as object;
  if (isStatic && provider.isTransient) instance = await transientInstanceOf(found.host);
  const wrapper = new InstanceWrapper({
    token: provider.token,
    name: found.type.name,
    metatype: found.type,
    host: module,
    instance,
    isResolved: true,
    scope: perMessage.length > 0 ? Scope.REQUEST : Scope.DEFAULT,
    durable: perMessage.every((each) => each.isDependencyTreeStatic() || each.isDependencyTreeDurable()),
  });
  for (const enhancer of scoped) wrapper.addEnhancerMetadata(enhancer);

  const loadPerContext = async (_instance: unknown, _module: unknown, _collection: unknown, id: ContextId) => {
    const loaded = isStatic
      ? instance
      : await injector.loadPerContext(instance, module, module.providers, id, provider);
    await injector.loadEnhancersPerContext(wrapper, id, wrapper);
    return loaded as never;
  };
  return { wrapper, injector: derive(injector, { loadPerContext }) };
}

/** Nest reads metadata from `blank` and the prototype's method, because a tool may have wrapped the instance or its methods. */
function creatorFor(base: RpcContextCreator, { method }: HostedMethod, blank: object, steps: Steps): RpcContextCreator {
  // Nest 11 keeps a provider's parameters under its class's name, which another class may share.
  let kept: unknown;
  const handlerMetadataStorage: RpcContextCreator['handlerMetadataStorage'] = {
    get: () => kept,
    set: (_instance, _key, metadata) => void (kept = metadata),
  };
  const create: RpcContextCreator['create'] = (instance, _method, ...rest) => {
    let applyPipes: ApplyPipes;
    let isEnhanced = false;
    // These make no promise unless they have one to wait for, because they run for every message.
    const call = (parameters: unknown[], context: object, isFirst: boolean): unknown => {
      const result = steps.call(instance, parameters, context, isEnhanced, isFirst);
      if (!isThenable(result)) return steps.outcomeOf(result, context, isEnhanced);
      return Promise.resolve(result).then((value) => steps.outcomeOf(value, context, isEnhanced));
    };
    const run = (args: Arguments, isFirst: boolean): unknown => {
      const parameters: unknown[] = [];
      const piped = applyPipes(parameters, ...args);
      return piped ? piped.then(() => call(parameters, args[1], isFirst)) : call(parameters, args[1], isFirst);
    };
    const creator = derive(base, {
      handlerMetadataStorage,
      createPipesFn(pipes, parameters) {
        // The type of a parameter from `createParamDecorator` is a string.
        isEnhanced ||=
          pipes.length > 0 || parameters.some((each) => each.pipes.length || typeof each.type === 'string');
        return (applyPipes = base.createPipesFn(pipes, parameters));
      },
      createGuardsFn(guards, ...others) {
        isEnhanced ||= guards.length > 0;
        return base.createGuardsFn(guards, ...others);
      },
      interceptorsContextCreator: {
        create(...args) {
          const interceptors = base.interceptorsContextCreator.create(...args);
          isEnhanced ||= interceptors.length > 0;
          return interceptors;
        },
      },
      interceptorsConsumer: {
        intercept(interceptors, args, _blank, _method, _next, type) {
          if (interceptors.length === 0) return run(args, true);
          let calls = 0;
          const next = (): Promise<unknown> => new Promise((resolve) => resolve(run(args, calls++ === 0)));
          return base.interceptorsConsumer.intercept(interceptors, args, blank, method, next, type);
        },
      },
      rpcProxy: { create: (pipeline, filters) => steps.catching(pipeline, filters, isEnhanced) },
    });
    return creator.create(blank, method, ...rest);
  };
  return derive(base, { create });
}

/** Loads what the method needs. The result builds its handlers, with the global enhancers of that moment, and adds them. */
export async function prepareHandler(
  microservice: Microservice,
  found: HostedMethod,
  steps: Steps,
): Promise<(registry: Registry) => void> {
  const { name, key, method, host } = found;
  const base = microservice.microservicesModule.listenersController;
  const { wrapper, injector } = host.isController
    ? { wrapper: host.wrapper, injector: base.injector }
    : await providerTarget(microservice, found);
  const blank = Object.create(host.prototype) as object;
  const { patterns = [name], extras = {}, isEventHandler = false } = patternsOn(method) ?? {};
  const listeners = derive(base, {
    injector,
    metadataExplorer: { explore: () => [{ methodKey: key, targetCallback: method, patterns, extras, isEventHandler }] },
    contextCreator: creatorFor(base.contextCreator, found, blank, steps),
    exceptionFiltersContext: {
      create(_instance, _method, ...rest) {
        const filters = base.exceptionFiltersContext.create(blank, method, ...rest) as Filters;
        return { handle: (error: unknown, host: ArgumentsHost) => steps.failedToResolve(error, host, filters) };
      },
    },
    // Nest 11 keeps filters here by method, and other transports must not find ours.
    exceptionFiltersCache: new WeakMap(),
  });
  return (registry) => listeners.registerPatternHandlers(wrapper, registry, host.moduleKey);
}
