import { runService } from './service.js';
import { setTimeout as sleep } from 'node:timers/promises';
import { NestFactory } from '@nestjs/core';
import {
  CronConsumer,
  DeadLetter,
  QueueConsumer,
  RabbitServer,
  rabbitTransport,
  RpcHandler,
  StreamConsumer,
} from 'nestjs-warren';
import { controller, record, settings } from '../faults/process/app.js';
import { SCHEDULE } from './ticks.js';
import {
  EXCHANGE,
  featureKey,
  isLimited,
  PLANNED_FAILURE,
  QUEUE,
  QUEUES,
  RETRIES,
  RPC_QUEUES,
  STREAM,
  TENANT_LIMITS,
  TENANT_RETRIES,
} from './workload.js';

const awaitingDelivery = [];

class Work {
  async handle({ id, kind, work, failures = 0 }, context) {
    if (context.queue === QUEUE) for (const resolve of awaitingDelivery.splice(0)) resolve(Date.now());
    if (kind === 'probe') return;
    const { attempt } = context;
    record('started', { id, attempt });
    // The mistake that the ledger exists to catch.
    if (settings.ackFirst) context.ack();
    await sleep(work);
    if (attempt <= failures) {
      record('threw', { id, attempt });
      throw new Error(PLANNED_FAILURE);
    }
    record('handled', { id });
  }

  async tick({ scheduledFor }, { redelivered }) {
    const [tick, since] = [Date.parse(scheduledFor), Date.now()];
    record('tick started', { tick, isRepeat: redelivered });
    await sleep(50);
    record('tick handled', { tick, since });
  }

  doubleOnClassic({ value }) {
    return value * 2;
  }

  doubleOnQuorum({ value }) {
    return value * 2;
  }
}

const on = (queue, options, retry = RETRIES) => [
  QueueConsumer({ queue, exchange: EXCHANGE, routingKey: queue.name ?? queue, ...options }),
  DeadLetter({ retry }),
];
const perKey = {
  concurrency: (key) => (isLimited(key) ? TENANT_LIMITS.concurrency : 1),
  rateLimit: (key) => (isLimited(key) ? TENANT_LIMITS.rateLimit : undefined),
};
const features = Array.from({ length: settings.version }, (_, index) => featureKey(index + 1));
const events = {
  work: on(QUEUE),
  side: on({ name: QUEUES.side, maxLength: 20 }, { prefetch: 5 }),
  // RabbitMQ 3.10 ignores this argument.
  slow: on({ name: QUEUES.slow, arguments: { 'x-consumer-timeout': 4000 } }, { concurrency: 1 }),
  keyed: on({ name: QUEUES.keyed, partitions: 4 }),
  streamed: [
    StreamConsumer({
      stream: STREAM,
      group: QUEUES.streamed,
      exchange: EXCHANGE,
      routingKey: QUEUES.streamed,
      concurrency: 20,
      orderBy: (_payload, { partitionKey }) => partitionKey,
    }),
    DeadLetter({ retry: RETRIES }),
  ],
  // With one partition, every tenant shares it with the others.
  tenants: on({ name: QUEUES.tenants, partitions: 1 }, { perKey }, TENANT_RETRIES),
  ...Object.fromEntries(features.map((routingKey) => [routingKey, on(QUEUE, { routingKey })])),
};
for (const name of Object.keys(events)) {
  Work.prototype[name] = function (payload, context) {
    return this.handle(payload, context);
  };
}

await runService({
  controllers: [
    controller(Work, {
      ...events,
      tick: [CronConsumer(SCHEDULE)],
      doubleOnClassic: [RpcHandler(RPC_QUEUES.classic)],
      doubleOnQuorum: [RpcHandler({ queue: { name: RPC_QUEUES.quorum, type: 'quorum' } })],
    }),
  ],
  async create(module, options) {
    const app = await NestFactory.createMicroservice(module, { ...rabbitTransport(), ...options });
    await app.listen();
    return app;
  },
  questions: (_client, app) => ({
    nextDelivery: () => new Promise((resolve) => awaitingDelivery.push(resolve)),
    pause: (queue) => app.get(RabbitServer).pause(queue),
    resume: (queue) => app.get(RabbitServer).resume(queue),
  }),
});
