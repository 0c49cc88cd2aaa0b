// One instance of the application that schedules.js measures, with default options.
import { answer, controller, logger, moduleOf, record, settings } from '../../faults/process/app.js';
import { NestFactory } from '@nestjs/core';
import { CronConsumer, RabbitModule, rabbitTransport } from 'nestjs-warren';

class Ticks {
  run({ scheduledFor }, { redelivered }) {
    record('tick', { time: Date.parse(scheduledFor), redelivered });
  }
}

const module = moduleOf({
  imports: [RabbitModule.forRoot({ url: settings.url })],
  controllers: [controller(Ticks, { run: [CronConsumer({ queue: 'ticks', cron: '* * * * * *' })] })],
});
const app = await NestFactory.createMicroservice(module, { ...rabbitTransport(), logger });
await app.listen();
answer({ ready() {} });
