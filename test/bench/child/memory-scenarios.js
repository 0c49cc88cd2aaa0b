// Scenarios that only the memory broker runs.
import { Test } from '@nestjs/testing';
import { RABBIT_BROKER, rabbitTransport } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { OrdersService } from '../sample/orders/orders.service.js';
import { ShopModule } from '../sample/shop.module.js';
import { closedLoop, percentiles, startPhase } from './measure.js';
import { Arrivals, payloads } from './messages.js';

/** One order is paid after a retry, and another expires after 30 minutes. */
async function runOrderFlow() {
  const broker = new MemoryBroker();
  const moduleRef = await Test.createTestingModule({ imports: [ShopModule] })
    .overrideProvider(RABBIT_BROKER)
    .useValue(broker)
    .compile();
  const app = moduleRef.createNestMicroservice({ ...rabbitTransport(), logger: false });
  await app.listen();
  const orders = app.get(OrdersService);
  const paid = await orders.place('carrot', 2);
  const forgotten = await orders.place('carrot', 1);
  await orders.pay(paid.id, 'flaky');
  await broker.advance('30m');
  const statuses = [paid, forgotten].map(({ id }) => orders.get(id).status).join(' and ');
  if (statuses !== 'paid and expired') throw new Error(`The orders ended as ${statuses}.`);
  await app.close();
}

export async function orderFlow(job) {
  await closedLoop({ count: job.warmUp, inFlight: 1 }, runOrderFlow);
  const end = startPhase(job);
  const times = await closedLoop({ count: job.count, inFlight: 1 }, runOrderFlow);
  return { ...end(job.count), ...percentiles(times) };
}

/** Fills the queue to `depth` and drains it, until `count` messages have passed. */
export async function queued(job, start) {
  const { warmUp, count, depth } = job;
  const payloadOf = payloads(job);
  const arrivals = new Arrivals(warmUp + count);
  const app = await start({ onEvent: ({ id }) => arrivals.add(id) });
  const optionsOf = (id) => job.isRanked && { priority: id % 10, ttl: 3_600_000 + ((id * 7919) % 3_600_000) };
  const fillAndDrain = async (size) => {
    const first = arrivals.count;
    await app.pause();
    await closedLoop({ first, count: size, inFlight: 500 }, (id) => app.publish(payloadOf(id), optionsOf(id)));
    if (arrivals.count !== first) throw new Error('Messages were handled while the queue was paused.');
    await app.resume();
    await arrivals.reach(first + size);
  };

  await fillAndDrain(warmUp);
  const end = startPhase(job);
  for (let left = count; left > 0; left -= depth) await fillAndDrain(Math.min(depth, left));
  return end(count);
}
