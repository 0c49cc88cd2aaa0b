import { Module, type OnApplicationBootstrap, type OnApplicationShutdown, type OnModuleDestroy } from '@nestjs/common';
import { ModuleRef, ModulesContainer } from '@nestjs/core';
import type { Runtime } from '../../runtime/runtime.js';
import { beforeSigterm } from '../../runtime/sigterm.js';
import { Discovery } from '../discovery/discovery.js';
import { bootLast } from '../internals.js';

const discoveries = new WeakMap<ModulesContainer, Discovery>();

/**
 * Nest 11 builds a module's providers again when a lazily loaded module imports it, but an application needs a single
 * instance.
 */
function discoveryOf(modules: ModulesContainer, moduleRef: ModuleRef): Discovery {
  const discovery = discoveries.get(modules) ?? new Discovery(modules, moduleRef);
  discoveries.set(modules, discovery);
  return discovery;
}

@Module({
  providers: [{ provide: Discovery, inject: [ModulesContainer, ModuleRef], useFactory: discoveryOf }],
  exports: [Discovery],
})
export class RabbitDiscoveryModule {}

/**
 * Starts consumers after every module has booted, and drains them before any provider is destroyed.
 * It exports nothing, since Nest moves a module that others inject from to the front.
 */
@Module({ imports: [RabbitDiscoveryModule] })
export class RabbitLifecycleModule implements OnApplicationBootstrap, OnModuleDestroy, OnApplicationShutdown {
  private ignoreSigterm?: () => void;

  constructor(
    modules: ModulesContainer,
    private readonly discovery: Discovery,
  ) {
    bootLast(modules, RabbitLifecycleModule);
  }

  async onApplicationBootstrap(): Promise<void> {
    this.ignoreSigterm ??= beforeSigterm((endsProcess) => (endsProcess ? this.close() : this.onModuleDestroy()));
    await this.each((runtime) => runtime.bootstrap());
  }

  async onModuleDestroy(): Promise<void> {
    await this.each((runtime) => runtime.drain());
  }

  async onApplicationShutdown(): Promise<void> {
    this.ignoreSigterm?.();
    await Promise.all(this.discovery.lazyRuntimes().map((runtime) => runtime.close()));
  }

  /** A handler on one connection may still publish on another. */
  private async close(): Promise<void> {
    await this.onModuleDestroy();
    await this.each((runtime) => runtime.close());
  }

  private each(step: (runtime: Runtime) => Promise<void>): Promise<unknown> {
    return Promise.all(this.discovery.runtimes().map(step));
  }
}
