import { Controller, Module } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import {
  DeadLetter,
  DelayedPublish,
  QueueConsumer,
  RabbitClient,
  RabbitContext,
  RabbitModule,
  RpcHandler,
} from 'nestjs-warren';

@Controller()
export class Loans {
  constructor(private readonly client: RabbitClient) {}

  @QueueConsumer({ queue: 'loans', exchange: 'library', routingKey: 'book.lent' })
  @DelayedPublish({ routingKey: 'reminders', delay: '14d' })
  async lend(@Payload() loan: { isbn: string }) {
    return { title: await this.client.request<string>('titles', loan) };
  }

  @QueueConsumer('reminders')
  @DeadLetter({ retry: ['1m', '1h'] })
  remind(@Ctx() context: RabbitContext) {
    throw new Error(`No mail server on attempt ${context.attempt}`);
  }

  @RpcHandler('titles')
  title(@Payload('isbn') isbn: string) {
    return `Title of ${isbn}`;
  }
}

@Module({ imports: [RabbitModule.forRoot({ url: process.env.AMQP_URL })], controllers: [Loans] })
export class AppModule {}
