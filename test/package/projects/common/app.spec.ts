import { Test } from '@nestjs/testing';
import { RABBIT_BROKER, rabbitTransport } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { AppModule } from './app.module.js';
import { timers } from './timers.js';

afterEach(() => void timers.useRealTimers());

test.each(['real', 'fake'])('a call, a delay and retries run with %s timers, and leave no handle', async (kind) => {
  const handles = () => process.getActiveResourcesInfo().filter((type) => /Timeout|TCP/.test(type)).length;
  const before = handles();
  if (kind === 'fake') timers.useFakeTimers();
  const broker = new MemoryBroker();
  const moduleRef = await Test.createTestingModule({ imports: [AppModule] })
    .overrideProvider(RABBIT_BROKER)
    .useValue(broker)
    .compile();
  const app = moduleRef.createNestMicroservice(rabbitTransport());
  app.useLogger(false);
  await app.listen();

  await broker.publish('book.lent', { isbn: '7' }, { exchange: 'library' });
  await broker.advance('14d');
  expect(broker.messages('reminders.dlq')).toEqual([]);
  await broker.advance('2h');
  expect(broker.messages('reminders.dlq')).toMatchObject([{ payload: { title: 'Title of 7' } }]);

  await app.close();
  if (kind === 'fake') expect(timers.getTimerCount()).toBe(0);
  expect(handles()).toBeLessThanOrEqual(before);
});
