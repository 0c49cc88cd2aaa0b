import { Controller, Injectable } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { eq } from 'drizzle-orm';
import { DeadLetterConsumer, QueueConsumer, RabbitContext } from 'nestjs-warren';
import type { PayloadOf } from 'nestjs-warren/contracts';
import { Inbox } from 'nestjs-warren/postgres';
import { DigestDue, type WebhookDue } from './contracts.js';
import { endpoints, failures, type Database } from './database.js';
import { Settings } from './settings.js';

/** Stands in for a mail provider. */
@Injectable()
export class Mailer {
  readonly sent: { tenant: string; failedEvents: string[] }[] = [];

  async send(tenant: string, failedEvents: string[]): Promise<void> {
    this.sent.push({ tenant, failedEvents });
  }
}

@Controller()
export class Digests {
  constructor(
    private readonly mailer: Mailer,
    private readonly settings: Settings,
  ) {}

  @DeadLetterConsumer('webhooks')
  @Inbox()
  async giveUp(@Payload() webhook: PayloadOf<typeof WebhookDue>, @Ctx() context: RabbitContext<Database>) {
    const { tenant, endpoint, event } = webhook;
    // Otherwise each of the endpoint's later webhooks would go through the whole backoff too, one after another.
    await context.transaction.update(endpoints).set({ enabled: false }).where(eq(endpoints.id, endpoint));
    await context.transaction.insert(failures).values({ tenant, event: event.type });
    // This replaces the tenant's waiting digest, so a burst of failures ends in one mail.
    await context.publish(DigestDue, { tenant }, { delay: this.settings.digestAfter, delayKey: `digest:${tenant}` });
  }

  @QueueConsumer(DigestDue, { queue: 'webhook-digests' })
  @Inbox()
  async mail(@Payload() { tenant }: PayloadOf<typeof DigestDue>, @Ctx() context: RabbitContext<Database>) {
    const rows = await context.transaction.delete(failures).where(eq(failures.tenant, tenant)).returning();
    const failedEvents = rows.map(({ event }) => event).sort();
    if (failedEvents.length > 0) await this.mailer.send(tenant, failedEvents);
  }
}
