import { defineEvent } from 'nestjs-warren/contracts';
import { z } from 'zod';

const exchange = 'webhooks';

/** One event for one endpoint. */
export const WebhookDue = defineEvent({
  exchange,
  routingKey: 'webhook.due',
  schema: z.object({
    tenant: z.string(),
    endpoint: z.uuid(),
    event: z.object({ id: z.uuid(), type: z.string() }),
  }),
});

export const DigestDue = defineEvent({ exchange, routingKey: 'digest.due', schema: z.object({ tenant: z.string() }) });
