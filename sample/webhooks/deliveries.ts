import { Controller, Inject } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { eq } from 'drizzle-orm';
import { DeadLetter, NonRetryableError, QueueConsumer, RabbitContext } from 'nestjs-warren';
import type { PayloadOf } from 'nestjs-warren/contracts';
import { WebhookDue } from './contracts.js';
import { DATABASE, endpoints, type Database } from './database.js';
import { Settings } from './settings.js';
import { rateLimitOf } from './tenants.js';

/** The injection token of `fetch`, which a test replaces. */
export const FETCH = Symbol('fetch');

const LONGEST_RETRY_AFTER_SECONDS = 3600;

@Controller()
export class Deliveries {
  constructor(
    @Inject(DATABASE) private readonly db: Database,
    @Inject(FETCH) private readonly send: typeof fetch,
  ) {}

  @QueueConsumer(WebhookDue, {
    queue: { name: 'webhooks', partitions: 4 },
    perKey: { rateLimit: rateLimitOf },
    timeout: '10s',
  })
  @DeadLetter({ inject: [Settings], useFactory: ({ backoff }: Settings) => ({ retry: backoff }) })
  async deliver(@Payload() webhook: PayloadOf<typeof WebhookDue>, @Ctx() context: RabbitContext) {
    const [endpoint] = await this.db.select().from(endpoints).where(eq(endpoints.id, webhook.endpoint));
    if (!endpoint?.enabled) throw new NonRetryableError('The endpoint is disabled.');

    const response = await this.send(endpoint.url, {
      method: 'POST',
      // A crash can repeat a delivery, so the receiver gets an id by which to recognize it.
      headers: { 'content-type': 'application/json', 'webhook-id': webhook.event.id },
      body: JSON.stringify(webhook.event),
      redirect: 'manual',
      signal: context.signal,
    });
    await response.body?.cancel();

    const seconds = Number(response.headers.get('retry-after'));
    if (response.status === 429 && seconds >= 1)
      return context.defer(Math.min(seconds, LONGEST_RETRY_AFTER_SECONDS) * 1000);
    if (response.status === 410) throw new NonRetryableError('The endpoint is gone.');
    if (!response.ok) throw new Error(`The endpoint answered ${response.status}.`);
  }
}
