import { Inject, type Type } from '@nestjs/common';
import type { ModuleRef, ModulesContainer } from '@nestjs/core';
import type { RabbitMiddleware } from '../../runtime/middleware.js';
import { aMiddlewareObject, type RabbitModuleOptions } from '../../runtime/module-options.js';
import { refuse } from '../../util/checks.js';
import { ConfigurationError, messageOf } from '../../util/errors.js';
import { asksForRequestScope, injectorsOf, isMissingDependency, isRequestScoped } from '../internals.js';

/** Unlike `get`, injection waits for a provider that Nest is still building. */
async function injectProvider(type: Type<RabbitMiddleware>, injector: ModuleRef): Promise<RabbitMiddleware> {
  class Holder {
    constructor(@Inject(type) readonly middleware: RabbitMiddleware) {}
  }
  return (await injector.create(Holder)).middleware;
}

/** Only a missing dependency is a reason to try the next module: any other failure is the class's own. */
async function createInFirst(injectors: ModuleRef[], type: Type<RabbitMiddleware>): Promise<RabbitMiddleware> {
  let firstError: unknown;
  for (const injector of injectors) {
    try {
      return await injector.create(type);
    } catch (error) {
      if (!isMissingDependency(error)) throw error;
      firstError ??= error;
    }
  }
  throw firstError;
}

/** The application's own instance if it has one. Otherwise it is built in the first module that has its dependencies. */
async function build(
  type: Type<RabbitMiddleware>,
  own: ModuleRef,
  modules: ModulesContainer,
): Promise<RabbitMiddleware> {
  const all = injectorsOf(modules, type);
  const provider = all.find(({ provides }) => provides)?.injector;
  const injectors = [own, ...all.map(({ injector }) => injector)];
  try {
    return await (provider ? injectProvider(type, provider) : createInFirst(injectors, type));
  } catch (cause) {
    throw new ConfigurationError(`RabbitModule: cannot build the middleware ${type.name}. ${messageOf(cause)}`, {
      cause,
    });
  }
}

const placeholderFor = ({ name }: Type): RabbitMiddleware => ({
  send: () => refuse(`Nest has not built the middleware ${name} yet. Send from onModuleInit or later.`),
});

/**
 * Fills `list` while Nest builds providers, and therefore before any lifecycle hook. A middleware class may inject the
 * client, so the client cannot depend on the middleware.
 */
export async function buildMiddleware(
  list: RabbitMiddleware[],
  { middleware = [] }: RabbitModuleOptions,
  own: ModuleRef,
  modules: ModulesContainer,
): Promise<void> {
  for (const [index, given] of middleware.entries()) {
    if (typeof given !== 'function') continue;
    const type = given as Type<RabbitMiddleware>;
    // Nest 12.0 would wait for such a provider for ever.
    if (!asksForRequestScope(modules, type)) list[index] = await build(type, own, modules);
    if (isRequestScoped(modules, type))
      refuse(`RabbitModule: the middleware ${type.name} serves every message, so it cannot have request scope.`);
    aMiddlewareObject(list[index], `RabbitModule: the middleware ${given.name}`);
  }
}

/** Until a middleware class is built, a placeholder rejects every send, so that no message bypasses the middleware. */
export const initialMiddleware = ({ middleware = [] }: RabbitModuleOptions): RabbitMiddleware[] =>
  middleware.map((given) => (typeof given === 'function' ? placeholderFor(given) : given));
