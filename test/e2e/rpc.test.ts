import { PassThrough } from 'node:stream';
import { expect, test } from '@jest/globals';
import { InternalServerErrorException, NotFoundException, UseInterceptors } from '@nestjs/common';
import { RpcException } from '@nestjs/microservices';
import {
  ConnectionError,
  RpcHandler,
  RpcRemoteError,
  RpcTimeoutError,
  TopologyError,
  UnroutableError,
} from 'nestjs-warren';
import { concat, EMPTY, finalize, interval, NEVER, Observable, of, range as emitRange, throwError } from 'rxjs';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const untilAborted = ({ signal }) => new Promise((resolve) => signal.addEventListener('abort', resolve));

async function collect(stream, into: unknown[] = []) {
  for await (const item of stream) into.push(item);
  return into;
}

describeOnBrokers('RPC', (world) => {
  /** A server and, in an application of its own, its caller. */
  async function serve(handle, options: any = 'r', ...decorators) {
    const server = await world.start({ controllers: [controllerWith([RpcHandler(options), ...decorators], handle)] });
    const caller = await world.start({ transport: false });
    return { client: caller.client, caller, server };
  }

  test('each of many calls gets its own reply, whatever its kind', async () => {
    const { client } = await serve(async (payload) => (await sleep(Math.random() * 5), payload));
    const payloads = [...range(300), 'text', false, null, undefined, { a: [1] }, Buffer.from([0, 255])];
    expect(await Promise.all(payloads.map((payload) => client.request('r', payload)))).toEqual(payloads);
  });

  test('handlers that share an exchange and a queue are picked by key', async () => {
    const on = (routingKey: string) =>
      RpcHandler({ queue: { name: 'stock', type: 'quorum' }, exchange: 'rpc', routingKey });
    const { client } = await world.start({
      controllers: [controllerOf({ a: [on('stock.a'), () => 'a'], b: [on('stock.b.*'), () => 'b'] })],
    });
    expect(
      await Promise.all(['stock.a', 'stock.b.1'].map((key) => client.request(key, 0, { exchange: 'rpc' }))),
    ).toEqual(['a', 'b']);

    await world.raw((channel) =>
      channel.bind({ source: 'rpc', destination: 'stock', destinationType: 'queue', routingKey: 'old', arguments: {} }),
    );
    await expect(client.request('old', 0, { exchange: 'rpc' })).rejects.toThrow(/no handler there serves it/);
  });

  test('a key or exchange that nothing serves fails at once, and fails no other call', async () => {
    const gate = deferred();
    const { client } = await serve(() => gate.promise.then(() => 'fine'));
    const pending = client.request('r');
    await expect(client.request('nobody', 0, { timeout: '1h' })).rejects.toThrow(UnroutableError);
    await expect(client.request('r', 0, { exchange: 'misspelt', timeout: '1h' })).rejects.toThrow(TopologyError);
    gate.resolve();
    expect(await pending).toBe('fine');
  });

  test.each([
    ['an RpcException', new RpcException({ code: 'OUT_OF_STOCK' }), { code: 'OUT_OF_STOCK' }],
    ['an RpcException with text', new RpcException('sold out'), 'sold out'],
    [
      'a 4xx HttpException',
      new NotFoundException('no such item'),
      { statusCode: 404, error: 'Not Found', message: 'no such item' },
    ],
    ['a 5xx HttpException', new InternalServerErrorException('secret'), undefined],
    ['a plain error', new Error('secret'), undefined],
    [
      'an error inside an RpcException',
      new RpcException(Object.assign(new Error('secret'), { status: 1, sql: 'secret' })),
      undefined,
    ],
  ])('%s answers once, with no more detail than it should', async (_name, thrown, details) => {
    const handle = recorder(() => fail(thrown));
    const { client, server } = await serve(handle);

    const error = await failureOf(client.request('r'));

    expect(error).toBeInstanceOf(RpcRemoteError);
    expect(error.details).toEqual(details);
    expect(error.message).not.toContain('secret');
    expect(world.logger.problems).toHaveLength(details === undefined ? 1 : 0);
    await server.close();
    expect([handle.calls.length, await world.depth('r')]).toEqual([1, 0]);
  });

  test('a request that cannot be decoded, and a result that cannot be encoded, are errors to the caller', async () => {
    const { client } = await serve(() => 1n);
    await expect(client.request('r', Buffer.from('{'), { contentType: 'application/json' })).rejects.toThrow(
      /not valid JSON/,
    );
    await expect(client.request('r')).rejects.toThrow(/Internal server error/);
  });

  test("at the deadline the caller fails, the handler's signal aborts, and the late reply is dropped", async () => {
    const handle = recorder((payload, context) => (payload === 'slow' ? untilAborted(context) : payload));
    const { client } = await serve(handle, { routingKey: 'r', concurrency: 1 });

    const slow = failureOf(client.request('r', 'slow', { timeout: 400 }));
    await world.pass(400);

    expect(await slow).toBeInstanceOf(RpcTimeoutError);
    expect(await client.request('r', 'next')).toBe('next');
    expect(handle.calls[0].context.signal.aborted).toBe(true);
  });

  test('a handler behind an interceptor keeps its slot past its deadline too', async () => {
    const gate = deferred();
    const handle = recorder((payload) => (payload === 'slow' ? gate.promise : payload));
    const intercepted = UseInterceptors({ intercept: (_context, next) => next.handle() });
    const { client } = await world.start({
      controllers: [controllerWith([RpcHandler({ routingKey: 'r', concurrency: 1 }), intercepted], handle)],
    });
    await expect(client.request('r', 'slow', { timeout: 300 })).rejects.toThrow(RpcTimeoutError);
    await world.until(() => handle.calls[0].context.signal.aborted);

    const next = client.request('r', 'next');
    await sleep(100);
    expect(handle.calls).toHaveLength(1);
    gate.resolve();

    expect(await next).toBe('next');
  });

  test('trial messages reach no queue and no handler, and are not among those published', async () => {
    const handle = recorder();
    const { client } = await world.start({
      controllers: [controllerWith(RpcHandler({ routingKey: 'r', exchange: 'e' }), handle)],
      options: { queues: [{ name: 'all', type: 'classic', bindings: [{ exchange: 'e' }] }] },
    });

    await client.request('r', 'x'.repeat(10_000), { exchange: 'e' });
    await client.publish('other', 'x'.repeat(50_000), { exchange: 'e' });

    expect([handle.calls.length, await world.depth('all')]).toEqual([1, 2]);
    if (world.memory) expect(world.memory.published().filter(({ exchange }) => exchange === 'e')).toHaveLength(2);
  });

  test('an exchange that is deleted after use fails no call through another', async () => {
    const gate = deferred();
    const handle = recorder((payload) => payload === 'slow' && gate.promise.then(() => payload));
    const { client } = await serve(handle, { routingKey: 'r', exchange: 'kept' });
    await world.declareExchange('gone', 'topic');
    await expect(client.request('r', 1, { exchange: 'gone' })).rejects.toThrow(UnroutableError);
    const slow = client.request('r', 'slow', { exchange: 'kept' });
    await world.until(() => handle.calls.length === 1);

    await world.raw((channel) => channel.deleteExchange('gone'));
    await expect(client.request('r', 1, { exchange: 'gone' })).rejects.toThrow(TopologyError);
    gate.resolve();

    expect(await slow).toBe('slow');
  });

  test('a handler that runs on past its deadline keeps its slot, and its failure is logged', async () => {
    const gate = deferred();
    const handle = recorder((payload) => (payload === 'slow' ? gate.promise : payload));
    const { client } = await serve(handle, { routingKey: 'r', concurrency: 1 });
    await expect(client.request('r', 'slow', { timeout: 300 })).rejects.toThrow(RpcTimeoutError);
    await world.until(() => handle.calls[0].context.signal.aborted);

    const next = client.request('r', 'next');
    await sleep(100);
    expect(handle.calls).toHaveLength(1);
    gate.reject(new Error('late'));

    expect(await next).toBe('next');
    expect(world.logger.problems).toEqual([expect.stringMatching(/late — no caller waits/)]);
  });

  test.each([1, of(1)])(
    'shutdown waits for a handler that runs on past its deadline, and no longer (%#)',
    async (result) => {
      const gate = deferred();
      const handle = recorder(() => gate.promise.then(() => result));
      const { client, server } = await serve(handle);
      await expect(client.request('r', 1, { timeout: 300 })).rejects.toThrow(RpcTimeoutError);
      await world.until(() => handle.calls[0].context.signal.aborted);

      const closed = server.close().then(() => 'closed');
      expect(await Promise.race([closed, sleep(300, 'waiting')])).toBe('waiting');
      gate.resolve();
      expect(await Promise.race([closed, sleep(1500, 'waiting', { ref: false })])).toBe('closed');
    },
  );

  test("another client's correlation id is no deadline, even if it looks like a time", async () => {
    await serve(() => sleep(600, 'done'));
    await world.declareQueue('replies');
    await world.send('r', '1', { replyTo: 'replies', expiration: '10000', correlationId: String(world.now() + 400) });

    expect((await world.take('replies'))[0].json).toBe('done');
  });

  test('what a handler gives after shutdown has aborted it is no answer; another instance serves the request', async () => {
    const cutShort = recorder((_payload, context) => untilAborted(context).then(() => 'cut short'));
    const first = await world.start({
      controllers: [controllerWith(RpcHandler('r'), cutShort)],
      options: { drainTimeout: 0 },
    });
    const { client } = await world.start({ transport: false });
    const answer = client.request('r');
    await world.until(() => cutShort.calls.length === 1);

    await first.close();
    await world.start({ controllers: [controllerWith(RpcHandler('r'), () => 'whole')] });

    expect(await answer).toBe('whole');
  });

  test('leaving a stream closes a source that has gone quiet, without waiting for a pending item', async () => {
    const source = new PassThrough({ objectMode: true });
    source.write(1);
    const { client } = await serve(() => source);
    const stream = client.stream('r', 0, { timeout: '1h' });
    await stream.next();

    const pending = stream.next();
    await stream.return!();

    expect((await pending).done).toBe(true);
    await world.until(() => source.destroyed);
  });

  test('a teardown that throws does not keep the error from the caller', async () => {
    const { client } = await serve(
      () => new Observable((subscriber) => (setTimeout(() => subscriber.next(1n), 1), () => fail())),
    );
    await expect(collect(client.stream('r'))).rejects.toThrow(RpcRemoteError);
  });

  test('a request expires in its queue, so nobody runs it after its caller has given up', async () => {
    const handle = recorder();
    const { client, server } = await serve(handle);
    await server.server.pause('r');

    const unanswered = failureOf(client.request('r', 'old', { timeout: 300 }));
    await world.pass(300);
    expect(await unanswered).toBeInstanceOf(RpcTimeoutError);
    await world.expectDepth('r', 0);

    await server.server.resume('r');
    await client.request('r', 'new');
    expect(handle.payloads()).toEqual(['new']);
  });

  test('a signal cancels a call with its own reason', async () => {
    const gate = deferred();
    const { client } = await serve(() => gate.promise);
    const controller = new AbortController();
    const call = failureOf(client.request('r', 0, { signal: controller.signal }));
    controller.abort('changed my mind');
    expect(await call).toBe('changed my mind');
    expect(await failureOf(client.request('r', 0, { signal: controller.signal }))).toBe('changed my mind');
    gate.resolve();
  });

  test('a lost connection fails pending calls promptly, a call while it is down fails once, and the next works', async () => {
    const gate = deferred();
    const handle = recorder((payload) => (payload === 'pending' ? gate.promise : payload));
    const { client } = await serve(handle);
    const pending = failureOf(client.request('r', 'pending', { timeout: '1h' }));
    await world.until(() => handle.calls.length === 1);

    world.goAway();
    expect(await pending).toBeInstanceOf(ConnectionError);
    expect(await failureOf(client.request('r', 'unsent', { timeout: 100 }))).toBeInstanceOf(ConnectionError);
    world.comeBack();
    gate.resolve();

    expect(await client.request('r', 'after')).toBe('after');
    expect(handle.payloads()).not.toContain('unsent');
  });

  test('a caller with a reply queue of its own gets the bare result, and a publish that fails is parked', async () => {
    const { client } = await serve((payload) => (payload === 'bad' ? fail() : of(1, 2, payload)));
    await world.declareQueue('replies');
    await world.send('r', '3', { replyTo: 'replies', correlationId: 'c1' });
    expect(await world.take('replies')).toMatchObject([{ json: 3, properties: { correlationId: 'c1' } }]);

    await client.publish('r', 'bad');
    expect((await world.take('warren.parked'))[0].json).toBe('bad');
  });

  const passThrough = UseInterceptors({ intercept: (_context, next) => next.handle() });
  async function* count(length: number) {
    yield* range(length);
  }

  test.each([
    ['an Observable', () => emitRange(0, 1000), range(1000), []],
    ['an async iterable', () => count(1000), range(1000), []],
    ['an async iterable behind an interceptor', () => count(300), range(300), [passThrough]],
    ['an empty stream', () => EMPTY, [], []],
    ['a single value', () => 7, [7], []],
    ['a single value behind an interceptor', () => 7, [7], [passThrough]],
  ])('stream reads %s, and request its last value', async (_name, handle, expected, decorators) => {
    const { client } = await serve(handle, 'r', ...decorators);
    expect(await collect(client.stream('r'))).toEqual(expected);
    expect(await client.request('r')).toEqual(expected.at(-1));
  });

  test('a stream of one value, as an interceptor makes of any result, is one reply', async () => {
    await serve(() => 7, 'r', passThrough);
    await world.declareQueue('replies');
    await world.send('r', '1', { replyTo: 'replies', headers: { 'warren-rpc-stream': 1000 } });

    const [reply] = await world.take('replies');
    expect([reply.json, reply.properties.headers ?? {}]).toEqual([7, {}]);
  });

  test('a lone first item does not wait for a second, and comes before an error', async () => {
    const { client } = await serve((fails) => concat(of(1), fails ? throwError(() => new RpcException('dry')) : NEVER));
    const open = client.stream('r', false);
    expect((await open.next()).value).toBe(1);
    await open.return!();

    const items = [];
    expect((await failureOf(collect(client.stream('r', true), items))).details).toBe('dry');
    expect(items).toEqual([1]);
  });

  test('a stream that fails yields its items and then throws', async () => {
    const { client } = await serve(() =>
      concat(
        emitRange(0, 600),
        throwError(() => new RpcException('dry')),
      ),
    );
    const items = [];
    expect((await failureOf(collect(client.stream('r'), items))).details).toBe('dry');
    expect(items).toEqual(range(600));
  });

  test('a stream whose server closes or goes silent is an error, never a short success', async () => {
    const handle = async function* (_payload, context) {
      yield 1;
      await untilAborted(context);
    };
    const server = await world.start({
      controllers: [controllerWith(RpcHandler('r'), handle)],
      options: { drainTimeout: 0 },
    });
    const { client } = await world.start({ transport: false });

    const silent = client.stream('r', 0, { timeout: 600 });
    await silent.next();
    const timedOut = failureOf(silent.next());
    await world.pass(600);
    expect(await timedOut).toBeInstanceOf(RpcTimeoutError);

    const cut = client.stream('r');
    await cut.next();
    await server.close();
    await expect(cut.next()).rejects.toThrow(/broke off/);
  });

  test('an async iterable waits for a slow caller, even past the timeout, and stops when the caller leaves', async () => {
    let produced = 0;
    const stopped = deferred();
    const { client } = await serve(async function* () {
      try {
        for (;;) yield produced++;
      } finally {
        stopped.resolve();
      }
    });

    const stream = client.stream('r', 0, { timeout: 2400 });
    await stream.next();
    await sleep(2700);
    expect(produced).toBeLessThan(300);
    for await (const item of stream) if (item === 700) break;

    await stopped.promise;
  });

  test.each(['cancels', 'loses its connection for good'])(
    'an endless Observable stops when its caller %s',
    async (how) => {
      const stopped = deferred();
      const { client, caller } = await serve(() => interval(5).pipe(finalize(stopped.resolve)));
      const controller = new AbortController();
      const stream = client.stream('r', 0, { timeout: 2000, signal: controller.signal });
      await stream.next();

      if (how === 'cancels') controller.abort();
      else await caller.app.get<any>('RabbitRuntime').services.connector.close();

      await stopped.promise;
      await expect(collect(stream)).rejects.toThrow();
    },
  );
});
