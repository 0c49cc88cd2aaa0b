import { Module } from '@nestjs/common';
import { infrastructure } from './infrastructure.js';
import { InventoryModule } from './inventory/inventory.module.js';
import { OrdersModule } from './orders/orders.module.js';
import { PaymentsModule } from './payments/payments.module.js';

/** The three services as one application, for the e2e test and for `warren topology`. */
@Module({ imports: [...infrastructure(), OrdersModule, PaymentsModule, InventoryModule] })
export class ShopModule {}
