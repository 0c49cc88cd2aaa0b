import { Module, type DynamicModule } from '@nestjs/common';
import { RabbitModule } from 'nestjs-warren';
import { fromDrizzle } from 'nestjs-warren/postgres';
import { DigestDue, WebhookDue } from './contracts.js';
import { DATABASE, type Database } from './database.js';
import { Deliveries, FETCH } from './deliveries.js';
import { Digests, Mailer } from './digests.js';
import { Settings } from './settings.js';
import { Webhooks } from './webhooks.js';

@Module({ controllers: [Deliveries, Digests], providers: [Webhooks, Mailer, { provide: FETCH, useValue: fetch }] })
export class WebhooksModule {
  static on(db: Database, url = 'memory://', settings = new Settings()): DynamicModule {
    return {
      module: WebhooksModule,
      imports: [RabbitModule.forRoot({ url, database: fromDrizzle(db), sends: [WebhookDue, DigestDue] })],
      providers: [
        { provide: DATABASE, useValue: db },
        { provide: Settings, useValue: settings },
      ],
    };
  }
}
