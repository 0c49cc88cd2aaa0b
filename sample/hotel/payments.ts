import { Controller, Injectable } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { DeadLetter, NonRetryableError, QueueConsumer, RabbitContext } from 'nestjs-warren';
import type { PayloadOf } from 'nestjs-warren/contracts';
import { Inbox } from 'nestjs-warren/postgres';
import { BookingMade, PaymentTaken } from './contracts.js';
import { payments, type Database } from './database.js';
import { currentTenant } from './tenant.js';

/** Stands in for a card company. */
@Injectable()
export class CardGateway {
  /** How many of the next calls fail. */
  outage = 0;
  readonly charges = new Map<string, number>();

  async charge(card: string, cents: number, idempotencyKey: string): Promise<void> {
    if (this.outage > 0 && this.outage--) throw new Error('The card gateway is down.');
    if (card === 'declined') throw new NonRetryableError('The card was declined.');
    this.charges.set(idempotencyKey, cents);
  }
}

@Controller()
export class Payments {
  constructor(private readonly gateway: CardGateway) {}

  @QueueConsumer(BookingMade, {
    queue: { name: 'hotel-payments', partitions: 4 },
    rateLimit: { max: 20, per: '1s' },
    breaker: { failures: 3, coolDown: '1s' },
  })
  @DeadLetter({ retry: ['200ms', '1s', '10s'] })
  @Inbox()
  async charge(@Payload() { id, card, cents }: PayloadOf<typeof BookingMade>, @Ctx() context: RabbitContext<Database>) {
    // No rollback reaches the card company, so it gets a key by which to know a repeat.
    await this.gateway.charge(card, cents, id);
    await context.transaction.insert(payments).values({ booking: id, tenant: currentTenant(), cents });
    await context.publish(PaymentTaken, { id });
  }
}
