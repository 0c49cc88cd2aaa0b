import { inspect } from 'node:util';
import { describe, expect, test } from '@jest/globals';
import { UseGuards, UsePipes } from '@nestjs/common';
import { RpcException } from '@nestjs/microservices';
import { type } from 'arktype';
import { ContractError, DeadLetter, DelayedPublish, QueueConsumer, RabbitModule, RpcHandler } from 'nestjs-warren';
import { defineEvent, defineRpc } from 'nestjs-warren/contracts';
import { concat, from, map, throwError } from 'rxjs';
import * as v from 'valibot';
import { z } from 'zod';
import { controllerOf, controllerWith, range, recorder } from '../support/handlers.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const SECRET = 'card-4111';
const double = (cents: number) => cents * 2;

/** The same schema in each library. Its transform shows how often it was applied. */
const LIBRARIES = Object.entries({
  zod: z.object({ cents: z.number().transform(double), lines: z.array(z.object({ count: z.number() })) }),
  'async zod': z.object({
    cents: z.number().transform(async (cents) => double(cents)),
    lines: z.array(z.object({ count: z.number() })),
  }),
  valibot: v.object({
    cents: v.pipe(v.number(), v.transform(double)),
    lines: v.array(v.object({ count: v.number() })),
  }),
  'async valibot': v.objectAsync({
    cents: v.pipeAsync(
      v.number(),
      v.transformAsync(async (cents) => double(cents)),
    ),
    lines: v.array(v.object({ count: v.number() })),
  }),
  arktype: type({ cents: type('number').pipe(double), lines: type({ count: 'number' }).array() }),
});
const good = { cents: 21, lines: [] };
const doubled = { cents: 42, lines: [] };
const bad: any = { cents: SECRET, lines: [{ count: 1 }, { count: SECRET }] };
const BAD_PATHS = [['cents'], ['lines', 1, 'count']];

const event = (schema, routingKey = 'booked') => defineEvent({ exchange: 'hotel', routingKey, schema });
const rpc = (request, response = request) => defineRpc({ routingKey: 'quote', request, response });
const pathsOf = (error) => error.issues.map(({ path }) => path);
const collect = async (items: AsyncIterable<unknown>, into: unknown[] = []) => {
  for await (const item of items) into.push(item);
  return into;
};

describeOnBrokers('a contract', (world) => {
  // No broker tells the libraries apart.
  const libraries = LIBRARIES.filter(([name]) => !world.node || name.endsWith('zod'));

  describe.each(libraries)('in %s', (_library, schema) => {
    test('sends what was given, hands on the output, and stops a breach at either end without its values', async () => {
      const Booked = event(schema);
      const handler = recorder();
      const { client } = await world.start({
        options: { queues: [{ name: 'wire', bindings: [{ exchange: 'hotel' }] }] },
        controllers: [
          controllerWith([QueueConsumer(Booked, 'bookings'), DeadLetter({ retry: ['1h'] })] as never, handler),
        ],
      });

      const error = await failureOf(client.publish(Booked, bad));
      expect([error instanceof ContractError, error.code, pathsOf(error)]).toEqual([true, 'CONTRACT', BAD_PATHS]);
      await client.publish(Booked, good);
      expect((await world.take('wire')).map(({ json }) => json)).toEqual([good]);

      await client.publish('booked', bad, { exchange: 'hotel' });
      await world.expectDepth('bookings.dlq', 1);
      const [letter] = await client.deadLetters('bookings').peek();
      expect(letter).toMatchObject({ payload: bad, deadLetter: { attempts: 1, error: { name: 'ContractError' } } });
      expect(letter!.deadLetter!.error!.message).toContain('at cents, lines[1].count.');
      await world.until(() => expect(handler.payloads()).toEqual([doubled]));
      expect(world.logger.text).toContain('lines[1].count');
      expect(
        inspect([error, JSON.stringify(error), letter!.deadLetter, world.logger.text], {
          showHidden: true,
          depth: null,
        }),
      ).not.toContain(SECRET);

      await client.deadLetters('bookings').replay({ transform: () => good });
      await world.until(() => expect(handler.payloads()).toEqual([doubled, doubled]));
    });

    test('checks requests and replies at both ends', async () => {
      const Quote = rpc(schema);
      const Lax = rpc(z.any());
      const handler = recorder(({ cents }) => (cents === 0 ? bad : { cents, lines: [] }));
      await world.start({ controllers: [controllerWith(RpcHandler(Quote) as never, handler)] });
      const { client } = await world.start();

      expect(await client.request(Quote, good)).toEqual({ cents: 84, lines: [] });
      const errors = [
        await failureOf(client.request(Quote, bad)),
        await failureOf(client.request(Lax, bad)),
        await failureOf(client.request(Lax, { ...good, cents: 0 })),
      ];
      expect(errors.map((error) => [error.constructor, pathsOf(error)])).toEqual(
        errors.map(() => [ContractError, BAD_PATHS]),
      );
      expect(errors[2].message).toContain('The reply from queue "quote"');
      expect(handler.payloads()).toEqual([doubled, { ...good, cents: 0 }]);
      expect(world.logger.problems).toContainEqual(
        expect.stringMatching(/Handlers.handle.*reply from.*lines\[1\].count/),
      );

      const byName = await failureOf(client.request('quote', bad));
      expect(byName).toMatchObject({ name: 'RpcRemoteError', details: { code: 'CONTRACT' } });
      expect(
        inspect([errors, errors.slice(1).map(({ issues }) => issues), byName, world.logger.text], { depth: null }),
      ).not.toContain(SECRET);
    });

    test('checks each item of a stream, in order, and ends it at the first breach', async () => {
      const Prices = rpc(z.int(), schema);
      const items = (count) => [...range(count).map((cents) => ({ cents, lines: [] })), bad, good];
      await world.start({ controllers: [controllerWith(RpcHandler(Prices) as never, (count) => from(items(count)))] });
      const { client } = await world.start();

      const seen: any[] = [];
      expect(pathsOf(await failureOf(collect(client.stream(Prices, 300), seen)))).toEqual(BAD_PATHS);
      expect(seen.map(({ cents }) => cents)).toEqual(range(300).map(double));
    });
  });

  test('is checked by the caller when the handler has none, and a breach stops the stream', async () => {
    const ended = deferred();
    async function* count() {
      try {
        for (let item = 1; ; item++) yield item === 3 ? SECRET : item;
      } finally {
        ended.resolve();
      }
    }
    const { client } = await world.start({
      controllers: [controllerWith(RpcHandler('quote'), (streams) => (streams ? count() : SECRET))],
    });
    const Quote = rpc(z.boolean(), z.int());

    expect(await failureOf(client.request(Quote, false))).toBeInstanceOf(ContractError);
    const seen = [];
    expect(await failureOf(collect(client.stream(Quote, true), seen))).toBeInstanceOf(ContractError);
    expect(seen).toEqual([1, 2]);
    await ended.promise;
  });

  test('a publish whose schema has not settled ends at an abort, unsent', async () => {
    const stuck = defineEvent({ routingKey: 'quote', schema: z.any().refine(() => new Promise(() => {})) });
    const { client } = await world.start({});
    const controller = new AbortController();
    const failure = failureOf(client.publish(stuck, 1, { signal: controller.signal }));
    controller.abort(new Error('Enough'));

    expect(await failure).toMatchObject({ outcome: 'not-sent', cause: controller.signal.reason });
  }, 5000);

  describe.each([
    ['a request', (client, contract, options) => client.request(contract, 1, options)],
    ['a stream', (client, contract, options) => collect(client.stream(contract, 1, options))],
  ])('on the replies to %s', (_kind, call) => {
    async function callWithStuckSchema(options) {
      const checking = deferred();
      const stuck = z.any().refine(() => (checking.resolve(), new Promise(() => {})));
      const { client } = await world.start({ controllers: [controllerWith(RpcHandler('quote'), () => 1)] });
      const failure = failureOf(call(client, rpc(z.int(), stuck), options));
      await checking.promise;
      return { failure };
    }

    test('a schema that never settles ends at the timeout', async () => {
      const { failure } = await callWithStuckSchema({ timeout: 500 });
      await world.pass(500);

      expect(await failure).toMatchObject({
        code: 'RPC_TIMEOUT',
        message: 'The reply from queue "quote" was not checked within 500ms. Its schema has not settled.',
        timeout: 500,
      });
    }, 5000);

    test('a schema that never settles ends at an abort', async () => {
      const controller = new AbortController();
      const { failure } = await callWithStuckSchema({ signal: controller.signal });
      controller.abort(new Error('Enough'));

      expect(await failure).toBe(controller.signal.reason);
    }, 5000);

    test('a breach whose path holds no keys is still a ContractError', async () => {
      const breach = { code: 'CONTRACT', issues: [{ path: ['cents', { key: { toString: 1 } }] }] };
      const handler = () => Promise.reject(new RpcException(breach));
      const { client } = await world.start({ controllers: [controllerWith(RpcHandler('quote'), handler)] });

      expect(pathsOf(await failureOf(call(client, rpc(z.int()), {})))).toEqual([['cents']]);
    }, 5000);
  });

  test('judges a payload as it travels, so that a receiver accepts what a sender does', async () => {
    const at = new Date('2030-01-02T03:04:05.678Z');
    const Coerced = event(z.object({ at: z.coerce.date() }), 'coerced');
    const { client, server } = await world.start();
    const handler = recorder();
    await server.subscribe(Coerced, 'bookings', handler);

    await client.publish(Coerced, { at }, { contentEncoding: 'gzip' });
    await world.until(() => expect(handler.payloads()).toEqual([{ at }]));
    expect((await failureOf(client.publish(event(z.object({ at: z.date() })), { at }))).message).toMatch(
      /at at\. A Date travels as ISO text/,
    );
    for (const [schema, payload] of [
      [z.set(z.int()), new Set([1])],
      [z.array(z.int().optional()), [undefined]],
      [v.number(), Infinity],
    ]) {
      expect(await failureOf(client.publish(event(schema), payload))).toBeInstanceOf(ContractError);
    }
  });

  test('gives guards, pipes and orderBy the checked value', async () => {
    const Booked = event(z.string().transform(Number));
    const seen = {};
    const see = (who, value) => (seen[who] = value);
    const decorators = [
      QueueConsumer(Booked, { queue: 'bookings', orderBy: (payload) => see('orderBy', payload) }),
      UseGuards({ canActivate: (context) => Boolean(see('guard', context.switchToRpc().getData())) }),
      UsePipes({ transform: (value) => (typeof value === 'object' ? value : see('pipe', value)) }),
    ];
    const { client } = await world.start({
      controllers: [controllerWith(decorators as never, (payload) => see('handler', payload))],
    });
    await client.publish(Booked, '7');

    await world.until(() => expect(seen).toEqual({ orderBy: 7, guard: 7, pipe: 7, handler: 7 }));
  });

  test('fails alone in a batch', async () => {
    const Booked = event(z.int());
    const handler = recorder();
    const { client, server } = await world.start();
    await server.subscribe(Booked, { queue: 'bookings', batch: { size: 3, wait: '1h' } }, handler);
    for (const payload of [1, 'x', 2, 3]) await client.publish('booked', payload, { exchange: 'hotel' });

    expect((await world.take('bookings.dlq'))[0]!.json).toBe('x');
    await world.until(() => expect(handler.payloads()).toEqual([[1, 2, 3]]));
  });

  test('with an asynchronous schema keeps the order of publishes, deliveries and replies', async () => {
    const slowerFirst = v.pipeAsync(
      v.number(),
      v.checkAsync((index) => sleep(20 - index * 4, true)),
    );
    const [Booked, Quote] = [event(slowerFirst), rpc(z.undefined(), slowerFirst)];
    const handler = recorder();
    const { client } = await world.start({
      controllers: [
        controllerOf({
          hear: [QueueConsumer(Booked, { queue: 'bookings', concurrency: 1 }) as never, handler],
          list: [RpcHandler(Quote) as never, () => from(range(5))],
        }),
      ],
    });
    await Promise.all([
      ...range(5).map((index) => client.publish(Booked, index)),
      client.publish('booked', 5, { exchange: 'hotel' }),
    ]);

    await world.until(() => expect(handler.payloads()).toEqual(range(6)));
    expect(await collect(client.stream(Quote, undefined))).toEqual(range(5));
    expect(await client.request(Quote, undefined)).toBe(4);
  });

  test('with an asynchronous schema sends each reply as it was emitted, and then the error that followed', async () => {
    const Quote = rpc(z.undefined(), z.object({ index: z.int().refine(async () => sleep(1, true)) }));
    const reused = { index: 0 };
    const items = from(range(3)).pipe(map((index) => Object.assign(reused, { index })));
    const list = () =>
      concat(
        items,
        throwError(() => new RpcException({ code: 'FULL' })),
      );
    const { client } = await world.start({ controllers: [controllerWith(RpcHandler(Quote) as never, list)] });

    const seen = [];
    expect((await failureOf(collect(client.stream(Quote, undefined), seen))).details).toEqual({ code: 'FULL' });
    expect(seen).toEqual(range(3).map((index) => ({ index })));
  });

  test("carries bytes and no value as replies, and keeps a handler's own breach from its caller", async () => {
    const Quote = rpc(z.string(), z.custom(Buffer.isBuffer).optional());
    const answers = {
      bytes: () => Buffer.from([255]),
      none: () => undefined,
      nested: () => client.publish(event(z.int()), 'x'),
    };
    const { client } = await world.start({
      controllers: [controllerWith(RpcHandler(Quote) as never, (name) => answers[name]())],
    });

    expect([await client.request(Quote, 'bytes'), await client.request(Quote, 'none')]).toEqual([
      Buffer.from([255]),
      undefined,
    ]);
    expect(await failureOf(client.request(Quote, 'nested'))).toMatchObject({
      name: 'RpcRemoteError',
      details: undefined,
    });
  });

  test.each([
    ['synchronous', z.int()],
    ['asynchronous', z.any().refine(async (value) => Number.isInteger(value))],
  ])('with a %s schema fails a whole transaction', async (_kind, schema) => {
    const Job = defineEvent({ routingKey: 'jobs', schema });
    const { client } = await world.start({ options: { queues: ['jobs'] } });
    const commit = (...payloads) => client.transaction((tx) => payloads.forEach((payload) => tx.publish(Job, payload)));

    expect(await failureOf(commit(1, 'x'))).toBeInstanceOf(ContractError);
    await commit(2, 3);
    expect((await world.take('jobs', 2)).map(({ json }) => json)).toEqual([2, 3]);
  });

  test('holds for @DelayedPublish, whose breach fails the handler', async () => {
    const Due = event(z.int(), 'due');
    const due = recorder();
    const { client } = await world.start({
      controllers: [
        controllerOf({
          start: [[QueueConsumer('start'), DelayedPublish(Due, { delay: 10 })] as never, (payload) => payload],
          due: [QueueConsumer(Due, 'due') as never, due],
        }),
      ],
    });
    await Promise.all([client.publish('start', 'x'), client.publish('start', 1)]);

    expect((await world.take('start.dlq'))[0]!.json).toBe('x');
    await world.until(() => expect(due.payloads()).toEqual([1]));
  });

  test("gives the whole route, whatever the module's defaults, on any exchange with keys or none", async () => {
    const Job = defineEvent({ routingKey: 'jobs', schema: z.int() });
    const News = defineEvent({ exchange: 'everyone', routingKey: 'news', schema: z.int() });
    const handler = recorder();
    const { client } = await world.start({
      options: {
        exchanges: [{ name: 'everyone', type: 'fanout' }],
        defaults: { publish: { exchange: 'elsewhere' }, consumer: { raw: true } },
      },
      controllers: [
        controllerOf({
          work: [QueueConsumer(Job) as never, handler],
          read: [QueueConsumer(News, 'news') as never, handler],
        }),
      ],
    });
    await Promise.all([client.publish(Job, 1), client.publish(News, 2)]);

    await world.until(() => expect(handler.payloads().sort()).toEqual([1, 2]));
    await expect(client.publish(Job, 1, { exchange: 'everyone' } as never)).rejects.toThrow('states the route');
    await expect(client.request(Job as never, 1)).rejects.toThrow('needs a contract from defineRpc');
  });
});

describeOnBrokers(
  'a misused contract',
  (world) => {
    const Booked = event(z.int());
    const Other = event(z.string());
    const consumer = (contract, options?) => controllerWith(QueueConsumer(contract, options) as never);

    test.each<[string, () => object]>([
      ['different contracts', () => ({ controllers: [consumer(Booked, 'a'), consumer(Other, 'b')] })],
      ['different contracts', () => ({ options: { sends: [Other] }, controllers: [consumer(Booked, 'a')] })],
      [
        'different contracts',
        () => ({ options: { sends: [Other] }, imports: [RabbitModule.forFeature({ sends: [Booked] })] }),
      ],
      [
        'different contracts',
        () => ({ controllers: [consumer(Booked, 'a'), controllerWith(DelayedPublish(Other, { delay: 1 }) as never)] }),
      ],
      ['queue is required', () => ({ controllers: [consumer(Booked)] })],
      ['states the route', () => ({ controllers: [consumer(Booked, { queue: 'a', routingKey: 'b' })] })],
      ['Remove raw', () => ({ controllers: [consumer(Booked, { queue: 'a', raw: true })] })],
      [
        'go to the queue "jobs"',
        () => ({ controllers: [consumer(defineEvent({ routingKey: 'jobs', schema: z.int() }), 'a')] }),
      ],
      ['needs a contract from defineEvent', () => ({ controllers: [consumer(rpc(z.int()))] })],
      ['must be a contract', () => ({ options: { sends: ['booked'] } })],
    ])('fails start-up: %s', async (reason, definition) => {
      await expect(world.start(definition())).rejects.toThrow(reason);
    });

    test('is refused by subscribe, until the other has left', async () => {
      const { server } = await world.start();
      const subscriptions = [
        await server.subscribe(Booked, 'a', () => {}),
        await server.subscribe(Booked, 'b', () => {}),
      ];
      for (const subscription of subscriptions) {
        await expect(server.subscribe(Other, 'c', () => {})).rejects.toThrow('different contracts');
        await subscription.unsubscribe();
      }
      expect((await server.subscribe(Other, 'c', () => {})).queue).toBe('c');
    });

    test('is refused where it is defined', () => {
      expect(() => event({ parse() {} })).toThrow('defineEvent: schema must be a Standard Schema');
      expect(() => event(z.int(), 'order.*')).toThrow('is a pattern');
      expect(() => defineRpc({ routingKey: 'a', request: z.int() } as never)).toThrow('response is required');
    });

    test('names a bounded number of paths, and keeps their text from forging a line', async () => {
      const { client } = await world.start();
      const payload = Object.fromEntries(range(5000).map((index) => [`\n${index}`, 'x']));
      const { message, issues } = await failureOf(client.publish(event(z.record(z.string(), z.int())), payload));

      expect(issues).toHaveLength(5000);
      expect(message).toMatch(/^.{0,400} and 4980 more\.$/);
    });
  },
  { only: (world) => !world.node },
);
