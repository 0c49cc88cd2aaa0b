// Replays the dead letters of "jobs". With `dieAfter`, it is killed while the copies of the next page are on their way.
import { NestFactory } from '@nestjs/core';
import { RabbitClient, RabbitModule } from 'nestjs-warren';
import { logger, moduleOf, record, settings } from './app.js';

const { url, dieAfter = Infinity } = settings;
const app = await NestFactory.createApplicationContext(moduleOf({ imports: [RabbitModule.forRoot({ url })] }), {
  logger,
});
let chosen = 0;
const filter = () => {
  if (++chosen === dieAfter) setTimeout(() => process.kill(process.pid, 'SIGKILL'));
  return true;
};
record('replayed', { count: await app.get(RabbitClient).deadLetters('jobs').replay({ filter }) });
await app.close();
