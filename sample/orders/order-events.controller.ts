import { Controller } from '@nestjs/common';
import { ConfigService } from '@nestjs/config';
import { Payload } from '@nestjs/microservices';
import { DelayedPublish, QueueConsumer } from 'nestjs-warren';
import type { OrderEvent, OrderLine, Payment } from '../messages.js';
import { OrdersService } from './orders.service.js';

@Controller()
export class OrderEventsController {
  constructor(private readonly orders: OrdersService) {}

  /** The result waits in the broker, so the timer outlives this process. */
  @QueueConsumer({ queue: 'orders', exchange: 'shop', routingKey: 'order.created' })
  @DelayedPublish({
    inject: [ConfigService],
    useFactory: (config: ConfigService) => ({
      exchange: 'shop',
      routingKey: 'order.overdue',
      delay: config.get<string>('ORDER_EXPIRY', '30m'),
    }),
  })
  startTimer(@Payload() { orderId }: OrderLine): OrderEvent {
    return { orderId };
  }

  @QueueConsumer({ queue: 'orders', exchange: 'shop', routingKey: 'order.overdue' })
  expire(@Payload() { orderId }: OrderEvent): Promise<void> {
    return this.orders.expireIfUnpaid(orderId);
  }

  @QueueConsumer({ queue: 'orders', exchange: 'shop', routingKey: 'payment.succeeded' })
  markPaid(@Payload() payment: Payment): void {
    this.orders.markPaid(payment);
  }
}
