// Uses every feature that holds a timer, a channel or a socket, and closes. Nothing here calls process.exit.
import { NestFactory } from '@nestjs/core';
import { DeadLetter, QueueConsumer, RabbitClient, RabbitModule, rabbitTransport, RpcHandler } from 'nestjs-warren';
import { controller, logger, moduleOf, record, settings } from './app.js';

const { url, options, closesWhen } = settings;

class Handlers {
  fail() {
    throw new Error('declined');
  }

  echo(payload) {
    return payload;
  }
}

const module = moduleOf({
  imports: [RabbitModule.forRoot({ url, ...options })],
  controllers: [
    controller(Handlers, {
      fail: [QueueConsumer({ queue: 'jobs', timeout: '1h' }), DeadLetter({ retry: ['1h'] })],
      echo: [RpcHandler('echo')],
    }),
  ],
});

try {
  const app = await NestFactory.createMicroservice(module, { ...rabbitTransport(), logger, abortOnError: false });
  await app.listen();
  const client = app.get(RabbitClient);
  await client.publish('jobs', 1, { timeout: '1h' });
  await client.publish('jobs', 2, { delay: '1h' });
  await client.request('echo', 3, { timeout: '1h' });
  await client.pull('jobs.dlq');
  if (closesWhen === 'signalled') {
    await new Promise((resolve) => process.once('SIGUSR2', resolve) && record('ready'));
    const calls = [client.publish('jobs', 4, { timeout: '1h' }), client.request('echo', 5, { timeout: '1h' })];
    for (const call of calls) call.catch((error) => record('rejected', { name: error.name }));
  }
  await app.close();
  record('closed');
} catch (error) {
  record('failed', { name: error.name });
}
