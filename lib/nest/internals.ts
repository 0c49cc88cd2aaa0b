// Everything of Nest that this library leans on and that Nest does not document. No other file may reach past Nest's
// main entry points. test/e2e/nest-internals.test.ts fails when one of these changes.
import { Scope, type Type } from '@nestjs/common';
import {
  EXCEPTION_FILTERS_METADATA,
  FILTER_CATCH_EXCEPTIONS,
  GUARDS_METADATA,
  INTERCEPTORS_METADATA,
  PATH_METADATA,
  PIPES_METADATA,
} from '@nestjs/common/constants.js';
import { ModuleRef, type ApplicationConfig, type ModulesContainer } from '@nestjs/core';
import { UnknownDependenciesException } from '@nestjs/core/errors/exceptions/unknown-dependencies.exception.js';
import { Server } from '@nestjs/microservices';
import {
  PARAM_ARGS_METADATA,
  PATTERN_EXTRAS_METADATA,
  PATTERN_METADATA,
  TRANSPORT_METADATA,
} from '@nestjs/microservices/constants.js';
import { isRecord, refuse } from '../util/checks.js';

const listOn = <Item>(holder: object, key: string): Item[] =>
  (Reflect.getMetadata(key, holder) as Item[] | undefined) ?? [];

/** Nest exports no version. The processing hooks came with the oldest one that builds a strategy from providers. */
export function checkNestVersion(): void {
  if (!('setOnProcessingStartHook' in Server.prototype))
    refuse('nestjs-warren needs Nest 11.1.4 or later. Upgrade @nestjs/common, @nestjs/core and @nestjs/microservices.');
}

/**
 * Nest boots modules from the most distant to the root, and destroys them the other way; no public hook runs before
 * every `onModuleDestroy`. From 12.8 this holds only for a module from which no global one injects.
 */
export function bootLast(modules: ModulesContainer, type: Type): void {
  for (const module of modules.values()) if (module.metatype === type) module.distance = -1;
}

/** Nest calls a module class's hook after those of its providers. */
export const moduleInstancesOf = (modules: ModulesContainer): object[] =>
  Array.from(modules.values(), ({ instance }) => instance);

/** Each module's injector, and whether the module provides `token` itself. Usable while providers are being built. */
export const injectorsOf = (modules: ModulesContainer, token: Type): { injector: ModuleRef; provides: boolean }[] =>
  Array.from(modules.values(), ({ providers }) => ({
    injector: providers.get(ModuleRef)!.instance as ModuleRef,
    provides: providers.has(token),
  }));

/** Whether `ModuleRef.create` failed for want of a provider, and so before it ran the constructor. */
export const isMissingDependency = (error: unknown): boolean => error instanceof UnknownDependenciesException;

export const asksForRequestScope = (modules: ModulesContainer, token: Type): boolean =>
  [...modules.values()].some(({ providers }) => providers.get(token)?.scope === Scope.REQUEST);

/** Known once Nest has resolved the provider's dependencies. */
export const isRequestScoped = (modules: ModulesContainer, token: Type): boolean =>
  [...modules.values()].some(({ providers }) => providers.get(token)?.isDependencyTreeStatic() === false);

/** Controllers come in the order in which Nest registers their handlers. */
export function* classesOf(modules: ModulesContainer): Generator<{ prototype: object; isController: boolean }> {
  for (const module of modules.values()) {
    for (const wrappers of [module.controllers, module.providers]) {
      for (const { instance, metatype } of wrappers.values()) {
        const prototype: unknown =
          typeof instance === 'object' && instance ? Object.getPrototypeOf(instance) : metatype?.prototype;
        if (isRecord(prototype)) yield { prototype, isController: wrappers === module.controllers };
      }
    }
  }
}

/** What `@MessagePattern` or `@EventPattern` recorded. Nest hands this very `extras` object to the server with the handler. */
export function patternsOn(method: object): { patterns: unknown[]; transport: unknown; extras: object } | undefined {
  const extras = Reflect.getMetadata(PATTERN_EXTRAS_METADATA, method) as object | undefined;
  return (
    extras && {
      patterns: listOn(method, PATTERN_METADATA),
      transport: Reflect.getMetadata(TRANSPORT_METADATA, method),
      extras,
    }
  );
}

export const isHttpRoute = (method: object): boolean => Reflect.hasMetadata(PATH_METADATA, method);

/** Classes or instances. Nest asks the last first, with `instanceof`, and runs only the first that matches. */
export const filtersOn = (holder: object): object[] => listOn(holder, EXCEPTION_FILTERS_METADATA);

/** An empty list catches everything. */
export const errorsCaughtBy = (filter: object): Type[] =>
  listOn(typeof filter === 'function' ? filter : filter.constructor, FILTER_CATCH_EXCEPTIONS);

/** A parameter that has a decorator, such as `@Payload()`. */
export interface Parameter {
  index: number;
  pipes?: unknown[];
  /** Set by `createParamDecorator`. */
  factory?: unknown;
  /** Nest's transports give it null. golevelup's `@RabbitHeader` and `@RabbitRequest` are of these kinds. */
  isForHttp: boolean;
}

export function parametersOf(type: Type, key: string): Parameter[] {
  const byKind = (Reflect.getMetadata(PARAM_ARGS_METADATA, type, key) as Record<string, Parameter> | undefined) ?? {};
  return Object.entries(byKind).map(([kind, parameter]) => ({ ...parameter, isForHttp: /^[45]:/.test(kind) }));
}

/** Every transport's server that the application has so far. */
export function serversOf(modules: ModulesContainer): unknown[] {
  const servers: unknown[] = [];
  modules
    .getRpcTargetRegistry()
    .subscribe((server) => servers.push(server))
    .unsubscribe();
  return servers;
}

/** Whether it has a guard, pipe or interceptor. */
export const isEnhanced = (holder: object): boolean =>
  [GUARDS_METADATA, PIPES_METADATA, INTERCEPTORS_METADATA].some((key) => listOn(holder, key).length > 0);

/** The enhancers that apply to every handler. */
export interface GlobalEnhancers {
  /** Classes or instances. */
  filters: object[];
  /** Whether there is a guard, pipe or interceptor. */
  hasOthers: boolean;
}

export const globalEnhancersOf = (config: ApplicationConfig): GlobalEnhancers => ({
  filters: [
    ...config.getGlobalFilters(),
    ...config.getGlobalRequestFilters().map(({ metatype }) => metatype ?? Object),
  ],
  hasOthers: [
    config.getGlobalGuards(),
    config.getGlobalRequestGuards(),
    config.getGlobalPipes(),
    config.getGlobalRequestPipes(),
    config.getGlobalInterceptors(),
    config.getGlobalRequestInterceptors(),
  ].some((enhancers) => enhancers.length > 0),
});

/**
 * Nest builds a handler with the global enhancers of that moment. They are the application's only with
 * `inheritAppConfig`, and that Nest asks the application's config for its guards is the only sign of it.
 */
export class LateEnhancers {
  private isAsked = false;
  private applied?: object[];

  /** Before Nest builds the handlers. */
  constructor(private readonly config: ApplicationConfig) {
    const getGlobalGuards = config.getGlobalGuards.bind(config);
    config.getGlobalGuards = () => ((this.isAsked = true), getGlobalGuards());
  }

  handlerBuilt(): void {
    if (this.isAsked) this.applied ??= this.current();
  }

  /** The global enhancers that a handler was built without. */
  list(): object[] {
    const { applied } = this;
    return applied ? this.current().filter((enhancer) => !applied.includes(enhancer)) : [];
  }

  private current(): object[] {
    const { config } = this;
    return [
      ...config.getGlobalGuards(),
      ...config.getGlobalPipes(),
      ...config.getGlobalInterceptors(),
      ...config.getGlobalFilters(),
    ];
  }
}

/**
 * Options for `connectMicroservice` that fill `seen`. A hybrid application's microservice has an `ApplicationConfig` of
 * its own, and passing each global enhancer through `instrument` is the only sign that Nest gives of it.
 */
export function watchEnhancers(seen: () => GlobalEnhancers | undefined): { instrument?: undefined } {
  const instanceDecorator = (instance: unknown): unknown => {
    const enhancers = seen();
    if (!enhancers || !isRecord(instance)) return instance;
    enhancers.hasOthers ||= Boolean(instance.canActivate ?? instance.transform ?? instance.intercept);
    if (
      typeof instance.catch === 'function' &&
      !enhancers.filters.some((known) => known.constructor === instance.constructor)
    )
      enhancers.filters.push(instance);
    return instance;
  };
  return { instrument: { instanceDecorator } as unknown as undefined };
}

/** A provider of an application that Nest has only previewed: it has found the dependencies, and built nothing. */
export interface PreviewedProvider {
  token: unknown;
  name: string;
  module: Type;
  isFactory: boolean;
  /** A value, or one of Nest's own. */
  isBuilt: boolean;
  /** An optional one may be absent. */
  dependencies(): (PreviewedProvider | undefined)[];
  /** Call it when the dependencies have been built. Resolves to the instance. */
  build(): Promise<unknown>;
  replace(instance: unknown): void;
}

export function previewedProvidersOf(modules: ModulesContainer): PreviewedProvider[] {
  const found = new Map<object | undefined, PreviewedProvider>();
  for (const module of modules.values()) {
    for (const wrapper of module.providers.values()) {
      const { token, metatype, isFactory } = wrapper;
      const isBuilt = !metatype || token === ModuleRef || module.initOnPreview;
      // A missing optional parameter is a hole.
      const parameters = Array.from(wrapper.getCtorMetadata() ?? [], (each?: typeof wrapper) => each);
      const properties = wrapper.getPropertiesMetadata() ?? [];
      const create = (values: unknown[]): unknown => {
        if (isFactory) return (metatype as (...values: unknown[]) => unknown)(...values);
        const instance = new (metatype as Type<object>)(...values);
        for (const property of properties) Reflect.set(instance, property.key, property.wrapper.instance);
        // Another provider of a circle already holds the unbuilt instance.
        return wrapper.forwardRef ? Object.assign(wrapper.instance as object, instance) : instance;
      };
      found.set(wrapper, {
        token,
        name: String(wrapper.name),
        module: module.metatype,
        isFactory,
        isBuilt,
        dependencies: () => [...parameters, ...properties.map((each) => each.wrapper)].map((each) => found.get(each)),
        build: async () =>
          (wrapper.instance = await (isBuilt ? wrapper.instance : create(parameters.map((each) => each?.instance)))),
        replace: (instance) => void (wrapper.instance = instance),
      });
    }
  }
  return [...found.values()];
}
