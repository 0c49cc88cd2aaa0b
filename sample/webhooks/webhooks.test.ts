import { afterAll, afterEach, beforeAll, beforeEach, expect, jest, test } from '@jest/globals';
import type { INestMicroservice, Provider } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { RABBIT_BROKER, rabbitTransport } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { endpoints, openDatabase, usage } from './database.js';
import { FETCH } from './deliveries.js';
import { Mailer } from './digests.js';
import { Usage } from './usage.js';
import { Webhooks } from './webhooks.js';
import { WebhooksModule } from './webhooks.module.js';

// A simulated day takes real seconds, because the outbox asks PGlite for work at each timer on the way.
jest.setTimeout(120_000);

const MINUTE = 60_000;
const DAY = 24 * 60;

let database: Awaited<ReturnType<typeof openDatabase>>;
let broker: MemoryBroker;
let app: INestMicroservice;
/** The fake endpoints, by URL. */
const receivers = new Map<string, (type: string) => Response>();

async function deploy(providers: Provider[] = []) {
  const module = await Test.createTestingModule({ imports: [WebhooksModule.on(database.db)], providers })
    .overrideProvider(RABBIT_BROKER)
    .useValue(broker)
    .overrideProvider(FETCH)
    .useValue(async (url, { body }) => receivers.get(url)?.(JSON.parse(body).type))
    .compile();
  app = module.createNestMicroservice({ ...rabbitTransport(), logger: false });
  await app.listen();
}

/** Adds an endpoint that answers its nth request with `answer(n)`. Returns the list of its requests, which grows. */
async function addEndpoint(tenant: string, answer: (request: number) => ResponseInit = () => ({ status: 200 })) {
  const url = `https://${tenant}.test/${receivers.size}`;
  const start = broker.clock.now();
  const requests: { type: string; time: number }[] = [];
  receivers.set(url, (type) => new Response(null, answer(requests.push({ type, time: broker.clock.now() - start }))));
  await app.get(Webhooks).addEndpoint(tenant, url);
  return requests;
}

async function emit(tenant: string, ...types: string[]) {
  for (const type of types) await app.get(Webhooks).emit(tenant, type);
  await broker.idle();
}

const byMinute = (requests) => requests.map(({ type, time }) => [type, Math.floor(time / MINUTE)]);

beforeAll(async () => {
  database = await openDatabase();
});
afterAll(() => database.close());

beforeEach(async () => {
  await database.db.delete(endpoints);
  broker = new MemoryBroker({ idleTimeout: '60s' });
  await deploy();
  // Each test begins on the same date, so the inbox would take its ticks for those of the test before.
  await database.db.execute('DELETE FROM warren.warren_inbox');
});
afterEach(() => app.close());

test('an endpoint that is down for two days gets its webhooks in order, across a deploy', async () => {
  const down = await addEndpoint('garage', (request) => ({ status: request <= 4 ? 503 : 200 }));
  const healthy = await addEndpoint('garage');

  await emit('garage', 'first', 'second');
  expect(healthy.map(({ type }) => type)).toEqual(['first', 'second']);

  await broker.advance('2d');
  await app.close();
  await deploy();
  await broker.advance('26h');

  expect(byMinute(down)).toEqual([
    ['first', 0],
    ['first', 1],
    ['first', 61],
    ['first', 61 + DAY],
    ['first', 61 + 3 * DAY],
    ['second', 61 + 3 * DAY],
  ]);
  expect(healthy).toHaveLength(2);
  expect(app.get(Mailer).sent).toEqual([]);
});

test('a dead endpoint is given up after three days, and its tenant gets one digest', async () => {
  await addEndpoint('garage', () => ({ status: 503 }));
  await emit('garage', 'first', 'second', 'third');

  await broker.advance('3d');
  expect(app.get(Mailer).sent).toEqual([]);

  await broker.advance('2h');
  expect(app.get(Mailer).sent).toEqual([{ tenant: 'garage', failedEvents: ['first', 'second', 'third'] }]);
});

test('the nightly job removes an endpoint that was disabled, and keeps the others', async () => {
  await addEndpoint('garage', () => ({ status: 410 }));
  await addEndpoint('florist');
  await emit('garage', 'first');

  // One day of the year has 25 hours.
  await broker.advance('25h');
  expect(await database.db.select().from(endpoints)).toMatchObject([{ tenant: 'florist' }]);
});

test('each failure postpones the digest', async () => {
  for (const type of ['first', 'second']) {
    await addEndpoint('garage', () => ({ status: 410 }));
    await emit('garage', type);
    await broker.advance('8m');
  }
  expect(app.get(Mailer).sent).toEqual([]);

  await broker.advance('3m');
  expect(app.get(Mailer).sent).toEqual([{ tenant: 'garage', failedEvents: ['first', 'second'] }]);
});

test('Retry-After holds back one endpoint, and uses up no attempt', async () => {
  const tooMany = { status: 429, headers: { 'retry-after': '1800' } };
  const busy = await addEndpoint('florist', (request) => (request <= 6 ? tooMany : { status: 200 }));
  const other = await addEndpoint('florist');

  await emit('florist', 'first', 'second');
  await broker.advance('4h');

  const everyHalfHour = [0, 30, 60, 90, 120, 150, 180].map((minute) => ['first', minute]);
  expect(byMinute(busy)).toEqual([...everyHalfHour, ['second', 180]]);
  expect(byMinute(other)).toEqual([
    ['first', 0],
    ['second', 0],
  ]);
});

test.each([
  ['bakery', 2],
  ['bigshop', 50],
])('the plan of %s allows an endpoint %i webhooks a second', async (tenant, limit) => {
  const types = Array.from({ length: 2 * limit + 1 }, (_, index) => `order.${index}`);
  // The first answer holds the endpoint back until the whole backlog is queued.
  const requests = await addEndpoint(tenant, (request) => ({ status: request === 1 ? 503 : 200 }));

  await emit(tenant, ...types);
  await broker.advance('2m');

  const delivered = requests.slice(1);
  expect(delivered.map(({ type }) => type)).toEqual(types);
  // Two full windows pass before the last one may start. A request is sent a query later than its handler starts.
  expect(delivered[2 * limit].time - delivered[0].time).toBeGreaterThan(1500);
  // Under the free plan, the big shop's backlog would take 50 s.
  expect(delivered[2 * limit].time - delivered[0].time).toBeLessThan(30_000);
});

test('a read model that is deployed late counts the webhooks that came before it, each once', async () => {
  await addEndpoint('garage');
  await emit('garage', 'first', 'second');

  for (const type of ['third', 'fourth']) {
    await app.close();
    await deploy([Usage]);
    await emit('garage', type);
  }

  expect(await database.db.select().from(usage)).toEqual([{ tenant: 'garage', webhooks: 4 }]);
});
