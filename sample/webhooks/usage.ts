import { Injectable } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { sql } from 'drizzle-orm';
import { RabbitContext, StreamConsumer } from 'nestjs-warren';
import type { PayloadOf } from 'nestjs-warren/contracts';
import { Inbox } from 'nestjs-warren/postgres';
import { WebhookDue } from './contracts.js';
import { usage, type Database } from './database.js';

/** A read model that can be deployed at any time. Its group begins at the oldest webhook that the stream still has. */
@Injectable()
export class Usage {
  @StreamConsumer(WebhookDue, { stream: 'webhook-history', group: 'webhook-usage' })
  @Inbox()
  async count(@Payload() { tenant }: PayloadOf<typeof WebhookDue>, @Ctx() context: RabbitContext<Database>) {
    await context.transaction
      .insert(usage)
      .values({ tenant, webhooks: 1 })
      .onConflictDoUpdate({ target: usage.tenant, set: { webhooks: sql`${usage.webhooks} + 1` } });
  }
}
