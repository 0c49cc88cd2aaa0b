import { runService } from './service.js';
import { NestFactory } from '@nestjs/core';
import { record, settings } from '../faults/process/app.js';
import { EXCHANGE, nextKeyedMessage, nextMessage, QUEUE, seededRandom } from './workload.js';

const TICK = 50;
const KEYS = 20;
const KEYED_RUN = 5;
const PADDING = '.'.repeat(200);
const random = seededRandom(settings.seed);
let count = 0;
let ticker;
const busyKeys = new Set();

/** Resolves to its id once it has settled. */
async function call(client, content = nextMessage(random)) {
  const message = { id: `${settings.name}-${++count}`, ...content };
  const { id, kind, queue, value, delay, timeout, key = QUEUE, exchange = EXCHANGE } = message;
  record('called', message);
  try {
    if (kind === 'rpc') {
      const reply = await client.request(queue, message);
      record('settled', { id, outcome: reply === value * 2 ? 'replied' : 'wrong reply' });
    } else {
      // The mistake that the check of order exists to catch.
      const partitionKey = settings.ignoreKeys ? undefined : message.partitionKey;
      await client.publish(key, { ...message, padding: PADDING }, { exchange, delay, timeout, partitionKey });
      record('settled', { id, outcome: 'confirmed' });
    }
  } catch (error) {
    record('settled', { id, outcome: error.outcome ?? error.name });
  }
  return id;
}

/** Each is published when the one before it has settled, which is what gives them an order. */
async function keyedRun(client) {
  const kind = settings.noStream ? 'keyed' : random.pick(['keyed', 'streamed']);
  const partitionKey = `${settings.name}/${kind}/${random.below(KEYS)}`;
  if (busyKeys.has(partitionKey)) return;
  busyKeys.add(partitionKey);
  for (let sent = 0; sent < KEYED_RUN; sent++) await call(client, { ...nextKeyedMessage(random, kind), partitionKey });
  busyKeys.delete(partitionKey);
}

function burst(client, size) {
  for (let sent = 0; sent < size; sent++) void (random() < 0.04 ? keyedRun(client) : call(client));
}

await runService({
  create: (module, options) => NestFactory.createApplicationContext(module, options),
  questions: (client) => ({
    burst: (size) => burst(client, size),
    send: (size, content) => Promise.all(Array.from({ length: size }, () => call(client, content))),
    // The load does not wait for its calls, so it goes on through every fault.
    setRate(perSecond) {
      clearInterval(ticker);
      if (perSecond > 0) ticker = setInterval(() => burst(client, Math.ceil((perSecond * TICK) / 1000)), TICK);
    },
  }),
});
