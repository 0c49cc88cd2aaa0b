import { randomUUID } from 'node:crypto';
import { Inject, Injectable } from '@nestjs/common';
import { and, eq } from 'drizzle-orm';
import { RabbitClient } from 'nestjs-warren';
import { WebhookDue } from './contracts.js';
import { DATABASE, endpoints, type Database } from './database.js';
import { keyOf } from './tenants.js';

/** What the rest of an application calls. */
@Injectable()
export class Webhooks {
  constructor(
    @Inject(DATABASE) private readonly db: Database,
    private readonly client: RabbitClient,
  ) {}

  async addEndpoint(tenant: string, url: string): Promise<void> {
    await this.db.insert(endpoints).values({ id: randomUUID(), tenant, url, enabled: true });
  }

  /** Queues the event for each of the tenant's enabled endpoints. The outbox makes that all or nothing. */
  emit(tenant: string, type: string): Promise<void> {
    const event = { id: randomUUID(), type };
    const isSubscribed = and(eq(endpoints.tenant, tenant), eq(endpoints.enabled, true));
    return this.db.transaction(async (outbox) => {
      for (const { id } of await outbox.select().from(endpoints).where(isSubscribed)) {
        const partitionKey = keyOf(tenant, id);
        await this.client.publish(WebhookDue, { tenant, endpoint: id, event }, { outbox, partitionKey });
      }
    });
  }
}
