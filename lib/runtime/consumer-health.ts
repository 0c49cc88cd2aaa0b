import type { Consumer } from '../consuming/consumer.js';
import type { BlockingKey } from '../consuming/source/source.js';
import type { ConsumedQueue } from './consumed-queue.js';
import type { Services } from './services.js';

/** Adds what the consumers know to health and to the gauges. */
export function reportConsumerHealth(services: Services, queues: () => ConsumedQueue[]): void {
  const consumers = (): Consumer[] => queues().map(({ consumer }) => consumer);
  const breakers = (): [string, boolean][] =>
    consumers().flatMap(({ queue, breaker }) => (breaker ? [[queue, breaker.isOpen]] : []));
  services.health.add(() => {
    const states = breakers().map(([queue, isOpen]) => [queue, isOpen ? 'open' : 'closed'] as const);
    return { fields: states.length > 0 ? { breakers: Object.fromEntries(states) } : {} };
  });
  services.health.add(() => ({
    problem: queues().find(({ state, problem }) => state === 'recovering' && problem)?.problem?.message,
  }));
  services.health.add(() => ({
    problem: consumers()
      .map(({ blockedReason }) => blockedReason)
      .find(Boolean),
  }));
  const blockingKeys = (): [string, BlockingKey[]][] =>
    consumers().flatMap(({ queue, blockingKeys: keys }) => (keys.length > 0 ? [[queue, keys]] : []));
  services.health.add(() => {
    const blocked = blockingKeys();
    return { fields: blocked.length > 0 ? { blockingKeys: Object.fromEntries(blocked) } : {} };
  });
  services.telemetry.gauge({
    name: 'warren.look_ahead.blocking_messages',
    unit: '{message}',
    description: "The waiting messages of each key that fills a queue's look-ahead.",
    observe: (record) => {
      for (const [queue, keys] of blockingKeys())
        for (const { key, messages } of keys)
          record(messages, { 'messaging.destination.name': queue, 'warren.key': key });
    },
  });
  services.telemetry.gauge({
    name: 'warren.breaker.open',
    unit: '1',
    description: "1 while a queue's breaker is open.",
    observe: (record) => {
      for (const [queue, isOpen] of breakers()) record(Number(isOpen), { 'messaging.destination.name': queue });
    },
  });
}
