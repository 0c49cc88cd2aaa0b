import { Controller } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { DeadLetter, QueueConsumer, RabbitClient, RabbitContext } from 'nestjs-warren';
import type { Payment, PaymentRequest } from '../messages.js';
import { CardGateway } from './card-gateway.js';

@Controller()
export class PaymentsController {
  constructor(
    private readonly gateway: CardGateway,
    private readonly rabbit: RabbitClient,
  ) {}

  /** Three attempts in all. After the last, the message waits in `payments.dlq`. */
  @QueueConsumer({ queue: 'payments', exchange: 'shop', routingKey: 'payment.requested' })
  @DeadLetter({ retry: ['500ms', '2s'] })
  async charge(@Payload() { orderId, card }: PaymentRequest, @Ctx() context: RabbitContext): Promise<void> {
    await this.gateway.charge(orderId, card);
    const payment: Payment = { orderId, attempts: context.attempt };
    await this.rabbit.publish('payment.succeeded', payment, { exchange: 'shop' });
  }
}
