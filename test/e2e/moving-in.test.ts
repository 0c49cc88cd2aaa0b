// What the migration pages promise, where no peer need take part.
import { Nack } from '@golevelup/nestjs-rabbitmq/lib/amqp/handlerResponses.js';
import { expect, jest, test } from '@jest/globals';
import { Controller, Param, Query, UseGuards, UseInterceptors } from '@nestjs/common';
import { Ctx, EventPattern, MessagePattern, Payload, Transport } from '@nestjs/microservices';
import {
  DeadLetter,
  RpcRemoteError,
  QueueConsumer,
  RabbitClient,
  RabbitContext,
  RabbitModule,
  rabbitTransport,
  RpcHandler,
} from 'nestjs-warren';
import { lastValueFrom, map, of } from 'rxjs';
import { AmqpChannel } from '../../lib/broker/amqp/amqp-channel.js';
import { MemoryChannel } from '../../lib/broker/memory/memory-channel.js';
import { controllerOf, controllerWith, range, recorder } from '../support/handlers.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('moving in', (world) => {
  test.each([
    ['by position', [], 2],
    ['after the payload', [Payload()], 2],
    ["by a decorator of golevelup's headers' kind", [Payload(), Query()], 2],
    ["by a decorator of golevelup's raw message's kind", [Param(), Ctx()], 1],
  ])('a parameter that is taken %s fails start-up', async (_name, decorators, position) => {
    @Controller()
    class Billing {
      @QueueConsumer('q')
      created(_message, _rawMessage) {}
    }
    decorators.forEach((decorator, index) => decorator(Billing.prototype, 'created', index));

    await expect(world.start({ controllers: [Billing] })).rejects.toThrow(
      `Billing.created: its parameter ${position} would get no value`,
    );
  });

  test('a lone parameter needs no decorator, and one with a default value is left alone', async () => {
    @Controller()
    class Prices {
      @RpcHandler('r')
      total(price, tax = 2) {
        return price + tax;
      }
    }
    expect(await (await world.start({ controllers: [Prices] })).client.request('r', 1)).toBe(3);
  });

  test('the recipe for allowNonJsonMessages gives JSON, or else the text', async () => {
    const jsonOrText = {
      transform(body: Buffer): unknown {
        try {
          return JSON.parse(body.toString());
        } catch {
          return body.toString();
        }
      },
    };
    const seen: unknown[] = [];
    @Controller()
    class Inbox {
      @QueueConsumer({ queue: 'q', raw: true, concurrency: 1 })
      receive(@Payload(jsonOrText) message) {
        seen.push(message);
      }
    }
    await world.start({ controllers: [Inbox] });

    for (const body of ['{"a":1}', '{a:', '']) await world.send('q', body);

    await world.until(() => expect(seen).toEqual([{ a: 1 }, '{a:', '']));
  });

  async function hybrid(options: object) {
    const asked: string[] = [];
    const guard = (name: string) => ({
      canActivate: (context) => (context.switchToRpc().getContext() instanceof RabbitContext && asked.push(name), true),
    });
    const moduleRef = await world.compile({
      controllers: [controllerWith([RpcHandler('r'), UseGuards(guard('own'))])],
    });
    const app = moduleRef.createNestApplication({ logger: world.logger });
    world.onClose(() => app.close());
    app.useGlobalGuards(guard('before'));
    app.connectMicroservice(rabbitTransport(), options);
    return { app, guard, asked };
  }

  test.each([
    [{ inheritAppConfig: true }, false, ['before', 'own']],
    [{ inheritAppConfig: true }, true, ['before', 'after', 'own']],
    [{ inheritAppConfig: true, deferInitialization: true }, true, ['before', 'after', 'own']],
    [{}, true, ['own']],
    [{ deferInitialization: true }, true, ['own']],
  ])('global guards reach handlers as %j says', async (options, setsLate, expected) => {
    const { app, guard, asked } = await hybrid(options);
    if (setsLate) app.useGlobalGuards(guard('after'));
    await (await app.startAllMicroservices()).init();

    await app.get(RabbitClient).request('r');

    expect(asked).toEqual(expected);
  });

  const wrapping = UseInterceptors({ intercept: (_context, next) => next.handle().pipe(map((data) => ({ data }))) });

  test.each([
    ['returned', [], (requeue) => new Nack(requeue)],
    ['resolved', [], async (requeue) => new Nack(requeue)],
    ['emitted', [], (requeue) => of(new Nack(requeue))],
    ['wrapped by an interceptor', [wrapping], async (requeue) => new Nack(requeue)],
  ])("golevelup's Nack is a failure when it is %s", async (_name, decorators, handle) => {
    const Handlers = controllerOf({
      plain: [[QueueConsumer('plain'), ...decorators], handle],
      retried: [[QueueConsumer('retried'), DeadLetter({ retry: [0] }), ...decorators], handle],
      request: [[RpcHandler('r'), ...decorators], handle],
    });
    const { client } = await world.start({ controllers: [Handlers] });

    await client.publish('plain', true);
    for (const requeue of [false, true]) await client.publish('retried', requeue);

    await world.expectDepth('plain.dlq', 1);
    await world.expectDepth('retried.dlq', 2);
    const letters = await client.deadLetters('retried').peek();
    expect(letters.map(({ payload, deadLetter }) => [payload, deadLetter!.attempts]).sort()).toEqual([
      [false, 1],
      [true, 2],
    ]);
    expect(letters[0]!.deadLetter!.error!.message).toContain("golevelup's Nack");
    await expect(client.request('r', false)).rejects.toBeInstanceOf(RpcRemoteError);
  });

  test("a body that has a Nack's fields is an ordinary result", async () => {
    const { client } = await world.start({ controllers: [controllerWith(RpcHandler('r'), (body) => body)] });
    const body = { _requeue: true, requeue: true };
    expect(await client.request('r', body)).toEqual(body);
  });

  test('a request with no payload is JSON on the wire, and no payload to our own handlers', async () => {
    const Handlers = controllerOf({
      decoded: [RpcHandler('decoded'), (payload) => typeof payload],
      raw: [RpcHandler({ queue: 'raw', raw: true }), (payload) => payload.length],
    });
    const { client, close } = await world.start({ controllers: [Handlers], options: { queues: ['other'] } });
    const unanswered = failureOf(client.request('other'));

    expect([await client.request('decoded'), await client.request('decoded', {}), await client.request('raw')]).toEqual(
      ['undefined', 'object', 0],
    );
    expect((await world.take('other'))[0]!.json).toEqual({});
    await Promise.all([close(), unanswered]);
  });

  test('calls and streams that share a correlationId each get their own replies', async () => {
    const Handlers = controllerOf({
      one: [
        RpcHandler('one'),
        async (number, { properties, headers }) => (
          await sleep(10 - number),
          [number, properties.correlationId, headers]
        ),
      ],
      many: [
        RpcHandler('many'),
        async function* (number) {
          for (const index of range(300)) yield number + index;
        },
      ],
    });
    const { client } = await world.start({ controllers: [Handlers] });
    const options = { correlationId: 'checkout' };
    const read = async (number: number) => {
      const items: unknown[] = [];
      for await (const item of client.stream('many', number, options)) items.push(item);
      return items;
    };

    expect(await Promise.all(range(3).map((number) => client.request('one', number, options)))).toEqual(
      range(3).map((number) => [number, 'checkout', {}]),
    );
    expect(await Promise.all([0, 1000].map(read))).toEqual(
      [0, 1000].map((first) => range(300).map((index) => first + index)),
    );
    await expect(client.request('missing', 1, options)).rejects.toMatchObject({ code: 'UNROUTABLE' });
  });

  test('the late reply to a call is not taken for that of the next with its correlationId', async () => {
    const gates = [deferred(), deferred()];
    const handle = recorder((number) => gates[number]!.promise.then(() => number));
    const { client } = await world.start({ controllers: [controllerWith(RpcHandler('r'), handle)] });
    const abort = new AbortController();
    const first = failureOf(client.request('r', 0, { correlationId: 'c', signal: abort.signal }));
    await world.until(() => handle.calls.length === 1);
    abort.abort();
    await first;

    const second = client.request('r', 1, { correlationId: 'c' });
    await world.until(() => handle.calls.length === 2);
    for (const gate of gates) gate.resolve();

    expect(await second).toBe(1);
  });

  test('a server that echoes only the correlationId answers one call, and fails two that it cannot tell apart', async () => {
    const { client } = await world.start({ options: { queues: ['r'] } });
    const answer = async (count: number) => {
      const [{ properties }] = (await world.take('r', count)) as any;
      await world.send(properties.replyTo, '"done"', { correlationId: properties.correlationId });
    };
    const call = () => client.request('r', 1, { correlationId: 'c' });

    expect((await Promise.all([call(), answer(1)]))[0]).toBe('done');
    const [first, second] = await Promise.all([failureOf(call()), failureOf(call()), answer(2)]);
    for (const { message } of [first, second]) expect(message).toContain('Give each call its own correlationId');
  });

  function wildcardService() {
    const heard: string[] = [];
    const hear = (name: string) => (_data, context) => heard.push(`${name} ${context.getPattern()}`);
    const Handlers = controllerOf({
      one: [EventPattern('order.*'), hear('one')],
      any: [EventPattern('order.#'), hear('any')],
      exact: [EventPattern('order.paid'), hear('exact')],
      stock: [MessagePattern('stock.*'), (data) => data + 1],
      total: [MessagePattern({ cmd: 'total' }), () => 'total'],
    });
    return { heard, controllers: [Handlers] };
  }

  test.each([
    ['q', {}],
    ['shop', { exchange: 'shop' }],
    ['all', { exchange: { name: 'all', type: 'fanout' } }],
  ])('patterns with wildcards are served through the exchange %s', async (exchange, patterns) => {
    const { heard, controllers } = wildcardService();
    const imports = [RabbitModule.registerClient({ name: 'PROXY', exchange, envelope: 'nest' })];
    const { app } = await world.start({
      controllers,
      imports,
      options: { patterns: { queue: 'q', concurrency: 1, ...patterns } },
    });
    const proxy = app.get('PROXY');

    for (const pattern of ['order.created', 'order.paid', 'order.line.added'])
      await lastValueFrom(proxy.emit(pattern, 1));

    expect(await lastValueFrom(proxy.send('stock.add', 1))).toBe(2);
    expect(await lastValueFrom(proxy.send({ cmd: 'total' }, 1))).toBe('total');
    expect(heard).toEqual(['one order.created', 'exact order.paid', 'any order.line.added']);
  });

  test("Nest's consumerTag and exchangeArguments have their equivalents", async () => {
    const consume = jest.spyOn((world.memory ? MemoryChannel : AmqpChannel).prototype, 'consume');
    world.onClose(() => consume.mockRestore());
    const exchange = { name: 'e', type: 'topic', arguments: { 'alternate-exchange': 'other' } };
    const queues = [{ name: 'rest', bindings: [{ exchange: 'other' }] }];
    const { controllers } = wildcardService();
    await world.start({
      controllers,
      options: { queues, patterns: { queue: 'q', exchange, consumerTag: 'billing-1' } },
    });

    await world.send('refund.made', '1', {}, 'e');

    await world.expectDepth('rest', 1);
    expect(consume.mock.calls.find(([queue]) => queue === 'q')![1]).toMatchObject({ consumerTag: 'billing-1' });
  });

  test('an envelope cannot choose another handler than its routing key does', async () => {
    const { controllers } = wildcardService();
    await world.start({ controllers, options: { patterns: { queue: 'q' } } });
    await world.declareQueue('replies');

    await world.send(
      'order.created',
      JSON.stringify({ pattern: 'stock.add', data: 1, id: 'c' }),
      { replyTo: 'replies' },
      'q',
    );

    expect((await world.take('replies'))[0]!.json.err).toContain('no matching message handler');
  });

  test.each([
    [{ name: 'e', type: 'direct' }, 'order.*', /Handlers.handle.*direct exchange/],
    ['e', 'order*', /Handlers.handle.*whole word/],
    ['e', 'x'.repeat(256), /Handlers.handle.*255 bytes/],
  ])('a pattern that its exchange could never match fails start-up: %#', async (exchange, pattern, message) => {
    const controllers = [controllerWith(EventPattern(pattern))];
    await expect(world.start({ controllers, options: { patterns: { queue: 'q', exchange } } })).rejects.toThrow(
      message,
    );
  });

  test('a pattern handler that nothing serves is named, and fails start-up if it asks for RabbitMQ', async () => {
    await world.start({
      controllers: [controllerWith(EventPattern('a')), controllerWith(EventPattern('b', Transport.KAFKA))],
    });
    expect(world.logger.problems).toEqual([expect.stringMatching(/Handlers.handle: nothing serves.*patterns/)]);

    await expect(world.start({ controllers: [controllerWith(EventPattern('a', Transport.RMQ))] })).rejects.toThrow(
      'Handlers.handle: nothing serves',
    );
  });
});
