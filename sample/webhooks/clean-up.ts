import { Injectable } from '@nestjs/common';
import { Ctx } from '@nestjs/microservices';
import { eq } from 'drizzle-orm';
import { CronConsumer, DeadLetter, RabbitContext } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { endpoints, type Database } from './database.js';

@Injectable()
export class CleanUp {
  /** Runs on one instance each night. If none was up at that time, it runs at the next start. */
  @CronConsumer({ queue: 'webhook-clean-up', cron: '0 3 * * *', timeZone: 'Europe/Berlin' })
  @DeadLetter({ retry: ['1m', '10m'] })
  @Inbox()
  async removeDisabledEndpoints(@Ctx() context: RabbitContext<Database>) {
    await context.transaction.delete(endpoints).where(eq(endpoints.enabled, false));
  }
}
