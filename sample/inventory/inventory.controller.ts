import { Controller } from '@nestjs/common';
import { Payload } from '@nestjs/microservices';
import { QueueConsumer, RpcHandler } from 'nestjs-warren';
import type { OrderEvent, OrderLine, Reservation } from '../messages.js';
import { Stock } from './stock.js';

@Controller()
export class InventoryController {
  constructor(private readonly stock: Stock) {}

  @RpcHandler('stock.reserve')
  reserve(@Payload() line: OrderLine): Reservation {
    return { reserved: this.stock.reserve(line) };
  }

  @QueueConsumer({ queue: 'inventory', exchange: 'shop', routingKey: 'order.expired' })
  release(@Payload() { orderId }: OrderEvent): void {
    this.stock.release(orderId);
  }
}
