import { runService } from './service.js';
import { NestFactory } from '@nestjs/core';
import { record, settings } from '../faults/process/app.js';
import { EXCHANGE, nextMessage, QUEUE, seededRandom } from './workload.js';

const TICK = 50;
const PADDING = '.'.repeat(200);
const random = seededRandom(settings.seed);
let count = 0;
let ticker;

async function call(client) {
  const message = { id: `${settings.name}-${++count}`, ...nextMessage(random) };
  const { id, kind, queue, value, delay, timeout } = message;
  record('called', message);
  try {
    if (kind === 'rpc') {
      const reply = await client.request(queue, message);
      record('settled', { id, outcome: reply === value * 2 ? 'replied' : 'wrong reply' });
    } else {
      await client.publish(QUEUE, { ...message, padding: PADDING }, { exchange: EXCHANGE, delay, timeout });
      record('settled', { id, outcome: 'confirmed' });
    }
  } catch (error) {
    record('settled', { id, outcome: error.outcome ?? error.name });
  }
}

function burst(client, size) {
  for (let sent = 0; sent < size; sent++) void call(client);
}

await runService({
  create: (module, options) => NestFactory.createApplicationContext(module, options),
  questions: (client) => ({
    burst: (size) => burst(client, size),
    // The load does not wait for its calls, so it goes on through every fault.
    setRate(perSecond) {
      clearInterval(ticker);
      if (perSecond > 0) ticker = setInterval(() => burst(client, Math.ceil((perSecond * TICK) / 1000)), TICK);
    },
  }),
});
