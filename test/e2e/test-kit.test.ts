import 'reflect-metadata';
import { afterEach, describe, expect, jest, test } from '@jest/globals';
import { Test } from '@nestjs/testing';
import {
  DeadLetter,
  QueueConsumer,
  RABBIT_BROKER,
  RabbitClient,
  RabbitHealthIndicator,
  RabbitModule,
  rabbitTransport,
  RpcHandler,
  RpcTimeoutError,
  UnroutableError,
} from 'nestjs-warren';
import { IdleTimeoutError, MemoryBroker } from 'nestjs-warren/testing';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers(
  'the test kit',
  (world) => {
    const broker = () => world.memory!;
    afterEach(() => void jest.useRealTimers());

    test('idle waits for slow handlers, calls and parking, across applications', async () => {
      const steps: string[] = [];
      await world.start({
        controllers: [controllerWith(RpcHandler('r'), () => sleep(60).then(() => steps.push('served')))],
      });
      const { client } = await world.start({
        controllers: [
          controllerWith(QueueConsumer('q'), async () =>
            fail(new Error(`${await client.request('r')} ${await sleep(60)}`)),
          ),
        ],
      });

      await broker().publish('q', { id: 7 });
      await broker().idle();

      expect(steps).toEqual(['served']);
      expect(broker().messages('q.dlq')).toMatchObject([
        { payload: { id: 7 }, routingKey: 'q', deadLetter: { error: { message: '1 undefined' } } },
      ]);
    });

    test('idle never hangs without saying on what', async () => {
      const gate = deferred();
      const { client, server } = await world.start({
        controllers: [controllerOf({ stuck: [QueueConsumer('q'), () => gate.promise], r: [RpcHandler('r')] })],
      });
      await server.pause('r');
      await Promise.all(range(2).map(() => broker().publish('q', 1)));
      const call = client.request('r');

      const error = await failureOf(broker().idle({ timeout: 50 }));

      expect(error).toBeInstanceOf(IdleTimeoutError);
      expect(error.message).toMatch(/Handlers.stuck on "q" \(×2\)/);
      expect(error.message).toContain('a call to queue "r"');
      gate.resolve();
      await Promise.all([server.resume('r'), call]);
    });

    test.each(['real', 'fake'])(
      'with %s timers, advance fires deadlines, TTLs, retries and delays in order, and none early',
      async (timers) => {
        if (timers === 'fake') jest.useFakeTimers();
        const steps: string[] = [];
        const Handlers = controllerOf({
          flaky: [
            [QueueConsumer('flaky'), DeadLetter({ retry: ['1h', '2d'] })],
            (_payload, { attempt }) => (steps.push(`attempt ${attempt}`), fail()),
          ],
          due: [QueueConsumer('due'), (name) => steps.push(name)],
          expired: [QueueConsumer('ttl.dlq'), () => steps.push('expired')],
        });
        const { client } = await world.start({ controllers: [Handlers], options: { queues: ['ttl', 'silent'] } });
        await client.publish('due', '29 days', { delay: '29d' });
        await client.publish('due', '30 minutes', { delay: '30m' });
        await client.publish('ttl', 1, { ttl: '1d' });
        await client.publish('flaky', 1);
        const call = client.request('silent').catch((error) => steps.push(error.name));

        await broker().advance('29m');
        expect(steps).toEqual(['attempt 1', 'RpcTimeoutError']);
        await broker().advance('1m');
        expect(steps.at(-1)).toBe('30 minutes');
        await broker().advance('30d');

        await call;
        expect(steps.slice(3)).toEqual(['attempt 2', 'expired', 'attempt 3', '29 days']);
      },
    );

    test('advance lets a handler finish real work before it jumps to a deadline, and gives up on one that hangs', async () => {
      const { client } = await world.start({
        controllers: [controllerWith(RpcHandler('r'), (ms) => (ms ? sleep(ms, 'done') : new Promise(() => undefined)))],
      });
      const [working, hanging] = [client.request('r', 100), failureOf(client.request('r', 0))];
      await broker().advance('1m');
      expect(await working).toBe('done');
      expect(await hanging).toBeInstanceOf(RpcTimeoutError);
    });

    test('a delay of three years arrives then, and not a minute sooner', async () => {
      const { client } = await world.start({ options: { queues: ['q'] } });
      await client.publish('q', 1, { delay: '1095d' });
      await broker().advance(1095 * 86_400_000 - 60_000);
      expect(broker().messages('q')).toEqual([]);
      await broker().advance('1m');
      expect(broker().messages('q')).toHaveLength(1);
    });

    test('advance gives a retry its real time, although the attempt before it hung', async () => {
      const handle = recorder((_payload, { attempt }) => (attempt === 1 ? new Promise(() => undefined) : sleep(80)));
      await world.start({
        controllers: [
          controllerWith([QueueConsumer({ queue: 'q', timeout: '5s' }), DeadLetter({ retry: ['1s'] })], handle),
        ],
      });
      await broker().publish('q', 1);
      await broker().advance('1m');
      expect([handle.calls.length, broker().messages('q.dlq')]).toEqual([2, []]);
    });

    test("published shows what applications sent, each once, and not the test's or the library's own", async () => {
      const Handlers = controllerOf({
        q: [[QueueConsumer({ queue: 'q', exchange: 'e' }), DeadLetter({ retry: [5] })], () => fail()],
        r: [RpcHandler('r'), () => 'reply'],
      });
      const { client } = await world.start({ controllers: [Handlers] });
      await broker().publish('q', 'from the test');
      await client.publish('later', 'delayed', { exchange: 'e', delay: '1h' });
      await client.publish('now', 'plain', { exchange: 'e', headers: { a: 1 } });
      await client.request('r', 'request');
      await broker().advance('2h');

      expect(
        broker()
          .published()
          .map(({ payload }) => payload),
      ).toEqual(['plain', 'request', 'delayed']);
      expect(broker().published({ exchange: 'e', routingKey: 'now' })).toMatchObject([
        { headers: { a: 1 }, properties: { deliveryMode: 2 } },
      ]);
      broker().clearPublished();
      expect(broker().published()).toEqual([]);
    });

    test('published keeps only the latest messages', async () => {
      const small = new MemoryBroker({ history: 3 });
      const { client } = await world.start({ options: { broker: small, queues: ['q'] } });
      for (const number of range(20)) await client.publish('q', number);
      expect(small.published().map(({ payload }) => payload)).toEqual([17, 18, 19]);
    });

    test('a misspelt queue, key or filter fails the test', async () => {
      await world.start({ options: { queues: ['q'] } });
      expect(() => broker().messages('typo')).toThrow(/no queue "typo". It has .*"q"/);
      expect(() => broker().published({ key: 'q' } as never)).toThrow(/filter.key is not an option/);
      await expect(broker().publish('typo', 1)).rejects.toThrow(UnroutableError);
      await expect(broker().publish('k', 1, { exchange: 'typo' })).rejects.toThrow(/"typo" does not exist/);
    });

    test('a restart keeps persistent messages, retries and delays, drops the rest, and idle waits for the recovery', async () => {
      const handle = recorder((name, { attempt }) => name === 'retried' && attempt === 1 && fail());
      const controllers = [controllerWith([QueueConsumer('q'), DeadLetter({ retry: ['1m'] })], handle)];
      const { client } = await world.start({ controllers, options: { queues: [{ name: 'kept', type: 'classic' }] } });
      await client.publish('kept', 'persistent');
      await client.publish('kept', 'transient', { persistent: false });
      await client.publish('q', 'delayed', { delay: '1h' });
      await client.publish('q', 'retried');
      await broker().idle();

      broker().restart();
      await broker().advance('1h');

      expect(handle.payloads()).toEqual(['retried', 'retried', 'delayed']);
      expect(broker().messages('kept')).toMatchObject([{ payload: 'persistent' }]);
    });

    test('while publishes are blocked they wait or time out, health is down, and consumers go on acking', async () => {
      const handle = recorder();
      const { app, client, server } = await world.start({
        controllers: [controllerWith(QueueConsumer({ queue: 'q', prefetch: 2 }), handle)],
      });
      await server.pause('q');
      await Promise.all(range(20).map((number) => client.publish('q', number)));

      broker().block();
      const sent = failureOf(client.publish('q', 'sent'));
      await new Promise((resolve) => client.on('blocked', resolve));
      const [unsent, patient] = [
        failureOf(client.publish('q', 'unsent')),
        client.publish('q', 'patient', { timeout: '1h' }),
      ];
      await server.resume('q');
      await broker().advance('30s');

      expect(handle.payloads()).toEqual(range(20));
      expect([(await sent).outcome, (await unsent).outcome]).toEqual(['unknown', 'not-sent']);
      expect(app.get(RabbitHealthIndicator).check('r').r).toMatchObject({ status: 'down', blocked: true });
      broker().unblock();
      await patient;
      await broker().idle();
      expect(handle.payloads().slice(20)).toEqual(['sent', 'patient']);
    });

    test('a stopped broker is idle, and after deleteQueue idle waits for the consumer to be back', async () => {
      const handle = recorder();
      await world.start({ controllers: [controllerWith(QueueConsumer('q'), handle)] });
      broker().stop();
      await broker().advance('30d');
      await expect(broker().publish('q', 0)).rejects.toThrow(/stopped/);
      broker().start();
      await broker().idle();

      broker().deleteQueue('q');
      await broker().idle();
      await broker().publish('q', 1);
      await broker().idle();
      expect(handle.payloads()).toEqual([1]);
    });
  },
  { only: (world) => !world.node },
);

describe('choosing the broker', () => {
  const compile = (options) =>
    Test.createTestingModule({ imports: [RabbitModule.forRoot({ queues: ['q'], ...options })] });
  const nodeEnv = process.env.NODE_ENV;
  afterEach(() => void (process.env.NODE_ENV = nodeEnv));

  test.each([{ url: 'memory://' }, {}, { url: '' }])(
    '%j runs in memory under test, and opens no socket',
    async (options) => {
      const sockets = () => process.getActiveResourcesInfo().filter((kind) => kind.startsWith('TCP')).length;
      const before = sockets();
      const app = await (await compile(options).compile()).init();
      await app.get(RabbitClient).publish('q', 1);
      expect(app.get<MemoryBroker>(RABBIT_BROKER).messages('q')).toHaveLength(1);
      expect(sockets()).toBeLessThanOrEqual(before);
      await app.close();
    },
  );

  test('overriding RABBIT_BROKER wins over any url', async () => {
    const broker = new MemoryBroker({ version: '3.10' });
    const moduleRef = await compile({ url: 'not a url' }).overrideProvider(RABBIT_BROKER).useValue(broker).compile();
    const app = moduleRef.createNestMicroservice(rabbitTransport());
    await app.listen();
    expect(broker.queues()).toContain('q');
    await app.close();
  });

  test.each([{}, { startup: { wait: false } }])(
    'outside tests, no url fails start-up and says what to set (%j)',
    async (options) => {
      process.env.NODE_ENV = 'production';
      await expect((await compile(options).compile()).init()).rejects.toThrow(/has no broker. Set url/);
    },
  );
});
