// The undocumented parts of Nest that this library depends on. Only this file and handler-internals.ts may import from
// beyond Nest's main entry points. test/e2e/nest-internals.test.ts fails when one of these parts changes.
import { Scope, type Type } from '@nestjs/common';
import { PATH_METADATA } from '@nestjs/common/constants.js';
import { ModuleRef, type ModulesContainer, type NestContainer } from '@nestjs/core';
import type { InstanceWrapper } from '@nestjs/core/injector/instance-wrapper.js';
import type { Module } from '@nestjs/core/injector/module.js';
import { UnknownDependenciesException } from '@nestjs/core/errors/exceptions/unknown-dependencies.exception.js';
import { Server } from '@nestjs/microservices';
import {
  PARAM_ARGS_METADATA,
  PATTERN_EXTRAS_METADATA,
  PATTERN_HANDLER_METADATA,
  PATTERN_METADATA,
  TRANSPORT_METADATA,
} from '@nestjs/microservices/constants.js';
import { PatternHandler } from '@nestjs/microservices/enums/pattern-handler.enum.js';
import { isRecord, refuse } from '../util/checks.js';

export const listOn = <Item>(holder: object, key: string): Item[] =>
  (Reflect.getMetadata(key, holder) as Item[] | undefined) ?? [];

/**
 * Nest exports no version number, so this looks for the processing hooks. They were added in the first release that can
 * build a strategy from providers.
 */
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

/** Nest adds each global module to the root's imports at start-up, and never one that is loaded lazily. */
export function isImportedByRoot(modules: ModulesContainer, token: string): boolean {
  const [, root] = modules.values();
  return [...root!.imports].some(({ providers }) => providers.has(token));
}

/** Each module's injector, and whether the module provides `token` itself. Usable while providers are being built. */
export const injectorsOf = (modules: ModulesContainer, token: Type): { injector: ModuleRef; provides: boolean }[] =>
  Array.from(modules.values(), ({ providers }) => ({
    injector: providers.get(ModuleRef)!.instance as ModuleRef,
    provides: providers.has(token),
  }));

/** Whether `ModuleRef.create` failed because a dependency is missing. If so, the constructor has not run. */
export const isMissingDependency = (error: unknown): boolean => error instanceof UnknownDependenciesException;

export const asksForRequestScope = (modules: ModulesContainer, token: Type): boolean =>
  [...modules.values()].some(({ providers }) => providers.get(token)?.scope === Scope.REQUEST);

/** Known once Nest has resolved the provider's dependencies. */
export const isRequestScoped = (modules: ModulesContainer, token: Type): boolean =>
  [...modules.values()].some(({ providers }) => providers.get(token)?.isDependencyTreeStatic() === false);

/** A controller or a provider, and where Nest keeps it. */
export interface Host {
  prototype: object;
  isController: boolean;
  wrapper: InstanceWrapper;
  module: Module;
  moduleKey: string;
}

const isPreviewed = (module: Module): boolean =>
  (module as unknown as { container: NestContainer }).container.contextOptions?.preview === true;

/**
 * If a factory has not run (in preview mode, or because of its scope), we assume that it returns an instance of its
 * token.
 */
function prototypeOf(wrapper: InstanceWrapper<unknown>, module: Module): unknown {
  const { instance, metatype, token, isFactory } = wrapper;
  if (typeof instance === 'object' && instance) return Object.getPrototypeOf(instance);
  // A factory that ran and returned nothing has disabled its provider.
  if (isFactory && wrapper.isDependencyTreeStatic() && !wrapper.isTransient && !isPreviewed(module)) return undefined;
  const type = isFactory ? token : metatype;
  return typeof type === 'function' ? type.prototype : undefined;
}

/**
 * Every controller, in the order in which Nest registers their handlers, and then one provider of each other class.
 * A factory or a value may only pass an instance on, so a provider that Nest builds from its class is preferred.
 */
export function hostsOf(modules: ModulesContainer): Host[] {
  const controllers: Host[] = [];
  const providers = new Map<object, Host>();
  for (const [moduleKey, module] of modules) {
    for (const wrappers of [module.controllers, module.providers]) {
      for (const wrapper of wrappers.values()) {
        const prototype = wrapper.isAlias ? undefined : prototypeOf(wrapper, module);
        if (!isRecord(prototype)) continue;
        const host = { prototype, isController: wrappers === module.controllers, wrapper, module, moduleKey };
        const known = providers.get(prototype)?.wrapper;
        if (host.isController) controllers.push(host);
        else if (!known || (known.isNotMetatype && !wrapper.isNotMetatype)) providers.set(prototype, host);
      }
    }
  }
  for (const { prototype } of controllers) providers.delete(prototype);
  return [...controllers, ...providers.values()];
}

/** What `@MessagePattern` or `@EventPattern` recorded. */
export function patternsOn(
  method: object,
): { patterns: unknown[]; transport: unknown; extras: object; isEventHandler: boolean } | undefined {
  const extras = Reflect.getMetadata(PATTERN_EXTRAS_METADATA, method) as object | undefined;
  return (
    extras && {
      patterns: listOn(method, PATTERN_METADATA),
      transport: Reflect.getMetadata(TRANSPORT_METADATA, method),
      extras,
      isEventHandler: Reflect.getMetadata(PATTERN_HANDLER_METADATA, method) === PatternHandler.EVENT,
    }
  );
}

export const isHttpRoute = (method: object): boolean => Reflect.hasMetadata(PATH_METADATA, method);

/** A parameter that has a decorator, such as `@Payload()`. */
export interface Parameter {
  index: number;
  pipes?: unknown[];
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

/** A provider of an application that Nest has only previewed: it has found the dependencies, and built nothing. */
export interface PreviewedProvider {
  token: unknown;
  name: string;
  module: Type;
  isFactory: boolean;
  /** True for a value provider, and for one of Nest's own. */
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
      // A missing optional parameter leaves a hole in the array.
      const parameters = Array.from(wrapper.getCtorMetadata() ?? [], (each?: typeof wrapper) => each);
      const properties = wrapper.getPropertiesMetadata() ?? [];
      const create = (values: unknown[]): unknown => {
        if (isFactory) return (metatype as (...values: unknown[]) => unknown)(...values);
        const instance = new (metatype as Type<object>)(...values);
        for (const property of properties) Reflect.set(instance, property.key, property.wrapper.instance);
        // In a circular dependency, another provider already holds the placeholder instance.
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
