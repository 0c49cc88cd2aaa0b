// Builds only the providers that the topology plan depends on. Nest has loaded the application in preview mode, and
// built none.
import type { InjectionToken } from '@nestjs/common';
import type { ModulesContainer } from '@nestjs/core';
import { declarationsOf } from '../nest/discovery/declarations.js';
import { scanMethods } from '../nest/discovery/scan-methods.js';
import { previewedProvidersOf, type PreviewedProvider } from '../nest/internals.js';
import { RabbitModule } from '../nest/module/rabbit.module.js';
import { Runtime } from '../runtime/runtime.js';
import { tokenOf } from '../runtime/tokens.js';
import { isRecord } from '../util/checks.js';
import { messageOf, RabbitError } from '../util/errors.js';
import { CLI } from '../util/tuning/admin.js';
import { ignore } from '../util/waiting.js';
import { misuse } from './command.js';
import { shellWord, type Terminal } from './terminal.js';

/**
 * A proxy that returns itself for every property and call. Option validation rejects it, so it cannot end up in a plan.
 */
function stub(name: string): unknown {
  const refuseAsText = (): never => misuse(`The options need a value from ${name}, so it cannot be left out.`);
  const self: unknown = new Proxy(() => undefined, {
    get: (_target, key) => (key === 'then' ? undefined : key === Symbol.toPrimitive ? refuseAsText : self),
    has: () => true,
    apply: () => self,
  });
  return self;
}

/** What the `useFactory` options of decorators inject. */
function injectedByDecorators(modules: ModulesContainer): Set<unknown> {
  const declarations = scanMethods(modules).flatMap((method) => [
    ...method.declarations,
    ...declarationsOf(method.type),
  ]);
  return new Set(
    declarations.flatMap(({ options }) => (isRecord(options) && (options.inject as InjectionToken[])) || []),
  );
}

/** The provider's module, and the modules of all its direct and indirect dependencies. */
function modulesNeededBy(provider: PreviewedProvider): unknown[] {
  const needed = new Set([provider]);
  for (const each of needed) for (const dependency of each.dependencies()) if (dependency) needed.add(dependency);
  return Array.from(needed, ({ module }) => module);
}

/**
 * The factories that may initialize this provider. A module can fill an export from a factory that nothing injects, as
 * `ConfigModule` does.
 */
function initializersOf(provider: PreviewedProvider, all: PreviewedProvider[]): PreviewedProvider[] {
  if (provider.isBuilt || provider.module === RabbitModule) return [];
  const reached = new Set(modulesNeededBy(provider));
  return all.filter(
    (other) =>
      other.isFactory &&
      other.module === provider.module &&
      modulesNeededBy(other).every((module) => reached.has(module)),
  );
}

/** `without` names providers to replace by a stub. */
export async function buildPlanners(modules: ModulesContainer, without: string[], terminal: Terminal): Promise<void> {
  const all = previewedProvidersOf(modules);
  const unknown = without.find((name) => !all.some((provider) => provider.name === name));
  if (unknown !== undefined) misuse(`--without: the module has no provider ${shellWord(unknown)}.`);
  const injected = injectedByDecorators(modules);
  // The hooks would build the middleware, which no plan depends on.
  const isOurs = ({ module, name }: PreviewedProvider): boolean =>
    module === RabbitModule && !name.startsWith(tokenOf('Hooks'));

  const started = new Set<PreviewedProvider>();
  const build = async (provider: PreviewedProvider): Promise<void> => {
    if (started.has(provider)) return;
    started.add(provider);
    if (without.includes(provider.name)) return provider.replace(stub(provider.name));
    for (const dependency of provider.dependencies())
      if (dependency)
        await (dependency.module === provider.module ? build(dependency) : buildWithInitializers(dependency));
    const advice = `If the topology does not depend on it, add --without ${shellWord(provider.name)}.`;
    const timer = setTimeout(() => terminal.note(`Still building ${provider.name}. ${advice}`), CLI.slowProvider);
    const instance = await provider
      .build()
      .catch((error: unknown) => {
        if (isOurs(provider) || error instanceof RabbitError) throw error;
        misuse(`The options depend on ${provider.name}, which cannot be built: ${messageOf(error)}\n${advice}`);
      })
      .finally(() => clearTimeout(timer));
    // Never connect, even if a provider's constructor publishes.
    if (instance instanceof Runtime) instance.services.connector.open = ignore;
  };
  const buildWithInitializers = async (provider: PreviewedProvider): Promise<void> => {
    await build(provider);
    if (!without.includes(provider.name))
      for (const initializer of initializersOf(provider, all)) await build(initializer);
  };
  for (const provider of all)
    if (isOurs(provider) || injected.has(provider.token)) await buildWithInitializers(provider);
}
