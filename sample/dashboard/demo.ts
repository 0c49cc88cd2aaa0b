// Runs the shop on the memory broker with made-up customers, and serves its dashboard.
import { setTimeout as sleep } from 'node:timers/promises';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { RabbitClient, rabbitTransport } from 'nestjs-warren';
import { RabbitDashboardModule } from 'nestjs-warren/dashboard';
import { infrastructure } from '../infrastructure.js';
import { InventoryModule } from '../inventory/inventory.module.js';
import { OrdersModule } from '../orders/orders.module.js';
import { OrdersService } from '../orders/orders.service.js';
import { PaymentsModule } from '../payments/payments.module.js';
import { ShippingController } from './shipping.controller.js';
import { Traffic } from './traffic.js';

const MINUTES_OF_TRAFFIC = 60;

process.env.ORDER_EXPIRY ??= '20s';

@Module({
  imports: [
    ...infrastructure({ url: 'memory://' }),
    OrdersModule,
    PaymentsModule,
    InventoryModule,
    // This lets everybody in, which suits only made-up data on loopback.
    RabbitDashboardModule.register({ path: 'queues', authorize: () => ({ user: 'demo', canWrite: true }) }),
  ],
  controllers: [ShippingController],
})
class DemoModule {}

// The failures are on purpose, and the page shows them.
const app = await NestFactory.create(DemoModule, { logger: ['fatal'], abortOnError: false });
app.connectMicroservice(rabbitTransport(), { inheritAppConfig: true });
await app.startAllMicroservices();
await app.listen(process.env.PORT ?? 3000, '127.0.0.1');
console.log(`The dashboard is at ${await app.getUrl()}/queues. Stop it with Ctrl+C.`);

/** A rush of orders, and then waves of them. */
async function shop(traffic: Traffic): Promise<void> {
  for (let order = 0; order < 45; order++) await traffic.next();
  for (let second = 0; second < MINUTES_OF_TRAFFIC * 60; second++) {
    for (let order = 0; order < 9 + 9 * Math.sin(second / 3); order++) await traffic.next();
    await sleep(1000);
  }
}

await shop(new Traffic(app.get(OrdersService), app.get(RabbitClient))).catch((error: unknown) =>
  console.log(`The customers have left. ${String(error)}`),
);
