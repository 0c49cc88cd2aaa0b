import { Module, type DynamicModule } from '@nestjs/common';
import { RabbitModule } from 'nestjs-warren';
import { fromDrizzle } from 'nestjs-warren/postgres';
import { CleanUp } from './clean-up.js';
import { DigestDue, WebhookDue } from './contracts.js';
import { DATABASE, type Database } from './database.js';
import { Deliveries, FETCH } from './deliveries.js';
import { Digests, Mailer } from './digests.js';
import { Settings } from './settings.js';
import { Webhooks } from './webhooks.js';

/** Keeps every webhook for a year, for read models that do not exist yet. */
const HISTORY = {
  name: 'webhook-history',
  type: 'stream',
  maxAge: '365d',
  bindings: [{ exchange: WebhookDue.exchange, routingKey: WebhookDue.routingKey }],
} as const;

@Module({
  controllers: [Deliveries, Digests],
  providers: [Webhooks, Mailer, CleanUp, { provide: FETCH, useValue: fetch }],
})
export class WebhooksModule {
  static on(db: Database, url = 'memory://', settings = new Settings()): DynamicModule {
    return {
      module: WebhooksModule,
      imports: [
        RabbitModule.forRoot({ url, database: fromDrizzle(db), sends: [WebhookDue, DigestDue], queues: [HISTORY] }),
      ],
      providers: [
        { provide: DATABASE, useValue: db },
        { provide: Settings, useValue: settings },
      ],
    };
  }
}
