import { runService } from './service.js';
import { setTimeout as sleep } from 'node:timers/promises';
import { NestFactory } from '@nestjs/core';
import { DeadLetter, QueueConsumer, rabbitTransport, RpcHandler } from 'nestjs-warren';
import { controller, record, settings } from '../faults/process/app.js';
import { EXCHANGE, PLANNED_FAILURE, QUEUE, RETRIES, RPC_QUEUES } from './workload.js';

const awaitingDelivery = [];

class Work {
  async handle({ id, kind, work, failures = 0 }, context) {
    for (const resolve of awaitingDelivery.splice(0)) resolve(Date.now());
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

  doubleOnClassic({ value }) {
    return value * 2;
  }

  doubleOnQuorum({ value }) {
    return value * 2;
  }
}

await runService({
  controllers: [
    controller(Work, {
      handle: [QueueConsumer({ queue: QUEUE, exchange: EXCHANGE, routingKey: QUEUE }), DeadLetter({ retry: RETRIES })],
      doubleOnClassic: [RpcHandler(RPC_QUEUES.classic)],
      doubleOnQuorum: [RpcHandler({ queue: { name: RPC_QUEUES.quorum, type: 'quorum' } })],
    }),
  ],
  async create(module, options) {
    const app = await NestFactory.createMicroservice(module, { ...rabbitTransport(), ...options });
    await app.listen();
    return app;
  },
  questions: () => ({ nextDelivery: () => new Promise((resolve) => awaitingDelivery.push(resolve)) }),
});
