import { Module, type INestApplication, type INestMicroservice, type LogLevel, type Type } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { rabbitTransport, type RabbitModuleOptions } from 'nestjs-warren';
import { infrastructure } from './infrastructure.js';
import { InventoryModule } from './inventory/inventory.module.js';
import { OrdersModule } from './orders/orders.module.js';
import { PaymentsModule } from './payments/payments.module.js';

export interface ServiceOptions {
  rabbit?: RabbitModuleOptions;
  logger?: LogLevel[];
}

function rootModule(feature: Type, rabbit?: RabbitModuleOptions): Type {
  @Module({ imports: [...infrastructure(rabbit), feature] })
  class ServiceModule {}
  return ServiceModule;
}

/** A worker has no HTTP server. */
async function startWorker(feature: Type, { rabbit, logger }: ServiceOptions = {}): Promise<INestMicroservice> {
  const app = await NestFactory.createMicroservice(rootModule(feature, rabbit), { ...rabbitTransport(), logger });
  await app.listen();
  return app;
}

export const startPayments = (options?: ServiceOptions) => startWorker(PaymentsModule, options);
export const startInventory = (options?: ServiceOptions) => startWorker(InventoryModule, options);

/** A hybrid application: HTTP and RabbitMQ in one process. */
export async function startOrders(port: number, { rabbit, logger }: ServiceOptions = {}): Promise<INestApplication> {
  const app = await NestFactory.create(rootModule(OrdersModule, rabbit), { logger });
  app.connectMicroservice(rabbitTransport(), { inheritAppConfig: true });
  await app.startAllMicroservices();
  await app.listen(port, '127.0.0.1');
  return app;
}
