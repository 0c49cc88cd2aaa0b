import {
  Logger,
  Module,
  type OnApplicationBootstrap,
  type OnApplicationShutdown,
  type OnModuleDestroy,
  type OnModuleInit,
} from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';
import type { Runtime } from '../../runtime/runtime.js';
import { beforeSigterm } from '../../runtime/sigterm.js';
import { Discovery } from '../discovery/discovery.js';
import { bootLast, moduleInstancesOf } from '../internals.js';

@Module({ providers: [Discovery], exports: [Discovery] })
export class RabbitDiscoveryModule {}

/** Calls `notice` if Nest still initialises one of these modules. Returns a function that stops watching. */
function watchInit(modules: Partial<OnModuleInit>[], notice: () => void): () => void {
  const restorers = modules.map((module) => {
    const own = Object.getOwnPropertyDescriptor(module, 'onModuleInit');
    const hook = module.onModuleInit;
    Reflect.set(module, 'onModuleInit', (): unknown => (notice(), hook?.call(module)));
    return () =>
      own ? Reflect.defineProperty(module, 'onModuleInit', own) : Reflect.deleteProperty(module, 'onModuleInit');
  });
  return () => restorers.forEach((restore) => restore());
}

/**
 * Starts consumers after every module has booted, and drains them before any provider is destroyed.
 * It exports nothing, since Nest moves a module that others inject from to the front.
 */
@Module({ imports: [RabbitDiscoveryModule] })
export class RabbitLifecycleModule
  implements OnModuleInit, OnApplicationBootstrap, OnModuleDestroy, OnApplicationShutdown
{
  private ignoreSigterm?: () => void;
  private stopWatching?: () => void;

  constructor(
    private readonly modules: ModulesContainer,
    private readonly discovery: Discovery,
  ) {
    bootLast(modules, RabbitLifecycleModule);
  }

  /** Nest runs every kind of hook in one order, so this round shows whether it has kept this module last. */
  onModuleInit(): void {
    const others = moduleInstancesOf(this.modules).filter((module) => module !== this);
    this.stopWatching ??= watchInit(others, () => {
      this.stopWatching!();
      new Logger('RabbitMQ').error(
        'This version of Nest runs hooks in an order that nestjs-warren does not know. Consumers may start before every ' +
          'module has booted, and providers may be destroyed under running handlers. Upgrade nestjs-warren.',
      );
    });
  }

  async onApplicationBootstrap(): Promise<void> {
    this.stopWatching?.();
    this.ignoreSigterm ??= beforeSigterm((endsProcess) => (endsProcess ? this.close() : this.onModuleDestroy()));
    await this.each((runtime) => runtime.bootstrap());
  }

  async onModuleDestroy(): Promise<void> {
    await this.each((runtime) => runtime.drain());
  }

  onApplicationShutdown(): void {
    this.ignoreSigterm?.();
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
