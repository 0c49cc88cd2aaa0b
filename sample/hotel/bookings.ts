import { randomUUID } from 'node:crypto';
import { Controller, Inject, Injectable } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { and, eq } from 'drizzle-orm';
import { QueueConsumer, RabbitClient, RabbitContext, type Duration } from 'nestjs-warren';
import type { PayloadOf } from 'nestjs-warren/contracts';
import { Inbox } from 'nestjs-warren/postgres';
import { BookingMade, HoldExpired, PaymentTaken } from './contracts.js';
import { bookings, DATABASE, type Database } from './database.js';
import { currentTenant } from './tenant.js';

const holdOf = (id: string) => `hold-${id}`;
const own = (id: string) => and(eq(bookings.id, id), eq(bookings.tenant, currentTenant()));

@Injectable()
export class Bookings {
  constructor(
    @Inject(DATABASE) private readonly db: Database,
    private readonly client: RabbitClient,
  ) {}

  /** The row, the event and the end of the hold commit together, or not at all. */
  book(card: string, cents: number, hold: Duration = '15m'): Promise<string> {
    const id = randomUUID();
    return this.db.transaction(async (outbox) => {
      await outbox.insert(bookings).values({ id, tenant: currentTenant(), status: 'held' });
      await this.client.publish(HoldExpired, { id }, { outbox, delay: hold, messageId: holdOf(id) });
      await this.client.publish(BookingMade, { id, card, cents }, { outbox, partitionKey: id });
      return id;
    });
  }

  async statusOf(id: string) {
    return (await this.db.select().from(bookings).where(own(id)))[0]?.status;
  }
}

@Controller()
export class BookingEvents {
  constructor(private readonly client: RabbitClient) {}

  @QueueConsumer(PaymentTaken, { queue: 'bookings' })
  @Inbox()
  async confirm(@Payload() { id }: PayloadOf<typeof PaymentTaken>, @Ctx() context: RabbitContext<Database>) {
    const wasHeld = await this.client.cancel(holdOf(id), { outbox: context.transaction });
    const status = wasHeld ? 'confirmed' : 'paid too late';
    await context.transaction.update(bookings).set({ status }).where(own(id));
  }

  @QueueConsumer(HoldExpired, { queue: 'bookings' })
  @Inbox()
  async release(@Payload() { id }: PayloadOf<typeof HoldExpired>, @Ctx() context: RabbitContext<Database>) {
    const isHeld = and(own(id), eq(bookings.status, 'held'));
    await context.transaction.update(bookings).set({ status: 'released' }).where(isHeld);
  }
}
