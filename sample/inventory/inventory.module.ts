import { Module } from '@nestjs/common';
import { InventoryController } from './inventory.controller.js';
import { Stock } from './stock.js';

@Module({ controllers: [InventoryController], providers: [Stock] })
export class InventoryModule {}
