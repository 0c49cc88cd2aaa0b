// More connections, and more consumers on one of them, than Node allows listeners without a warning.
import { vitals } from './vitals.js';
import { ModulesContainer, NestFactory } from '@nestjs/core';
import { getRabbitClientToken, getRabbitHealthToken, getRabbitServerToken, RabbitModule } from 'nestjs-warren';
import { answer, logger, moduleOf, record, settings } from './app.js';

const { url, size } = settings;
const names = Array.from({ length: size }, (_, index) => `c${index}`);
const imports = names.map((name) => RabbitModule.forRoot({ name, url }));
const app = await NestFactory.createApplicationContext(moduleOf({ imports }), { logger });

const server = app.get(getRabbitServerToken(names[0]));
server.on('consume', (queue) => record('consume', { queue }));
for (const name of names) {
  app.get(getRabbitClientToken(name)).on('connect', () => record('connect'));
  await server.subscribe({ queue: { name, type: 'classic' } }, () => {});
}

answer({
  isUp: () => names.every((name) => app.get(getRabbitHealthToken(name)).check().rabbitmq.status === 'up'),
  async publishAll() {
    const { signal } = new AbortController();
    await Promise.all(names.map((name) => app.get(getRabbitClientToken(name)).publish(name, {}, { signal })));
  },
  vitals: () => vitals(app.get(ModulesContainer)),
});
