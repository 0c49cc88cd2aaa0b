import { expect, test } from '@jest/globals';
import {
  BadRequestException,
  Catch,
  Controller,
  ForbiddenException,
  HttpException,
  Inject,
  Injectable,
  Post,
  Scope,
  UseFilters,
  UseGuards,
  UseInterceptors,
  UsePipes,
  ValidationPipe,
} from '@nestjs/common';
import { APP_FILTER } from '@nestjs/core';
import { CONTEXT, Payload, RpcException } from '@nestjs/microservices';
import { IsInt } from 'class-validator';
import { DeadLetter, QueueConsumer, RabbitClient, RabbitServer, rabbitTransport, RpcHandler } from 'nestjs-warren';
import { catchError, EMPTY, from, map, mergeMap, of, Subject, throwError } from 'rxjs';
import { z } from 'zod';
import { controllerOf, controllerWith, fail, range, recorder } from '../support/handlers.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

class Order {
  @IsInt() id!: number;
}

class DeclinedError extends Error {}

const passThrough = { intercept: (_context, next) => next.handle() };

function filterOf(handle, ...types) {
  @Catch(...types)
  class Filter {
    catch = handle;
  }
  return new Filter();
}

describeOnBrokers("Nest's pipeline", (world) => {
  const retrying = () => [QueueConsumer('q'), DeadLetter({ retry: [0] })];

  async function parked(client: RabbitClient, count = 1) {
    await world.expectDepth('q.dlq', count);
    return (await client.deadLetters('q').peek(count)).map(({ payload, deadLetter }) => ({
      payload,
      attempts: deadLetter!.attempts,
      ...deadLetter!.error,
    }));
  }

  test('a guard, an interceptor and a pipe run in order around the handler, in an rpc context', async () => {
    const steps: string[] = [];
    const decorators = [
      RpcHandler('r'),
      UseGuards({
        canActivate: (context) =>
          steps.push(`guard ${context.getType()} ${context.switchToRpc().getContext().queue}`) > 0,
      }),
      UseInterceptors({
        intercept: (_context, next) => (
          steps.push('interceptor'),
          next.handle().pipe(map((value) => ({ wrapped: value })))
        ),
      }),
      UsePipes({ transform: (value) => (typeof value === 'number' ? (steps.push('pipe'), value + 1) : value) }),
    ];
    const { client } = await world.start({ controllers: [controllerWith(decorators, (payload) => payload * 10)] });

    expect(await client.request('r', 1)).toEqual({ wrapped: 20 });
    expect(steps).toEqual(['guard rpc r', 'interceptor', 'pipe']);
  });

  test.each([
    ['an Observable', [], (gate) => from(gate).pipe(mergeMap(() => throwError(() => new Error('late'))))],
    [
      'a promise behind an interceptor',
      [UseInterceptors(passThrough)],
      (gate) => gate.then(() => fail(new Error('late'))),
    ],
    [
      'an async generator behind an interceptor',
      [UseInterceptors(passThrough)],
      async function* (gate) {
        yield await gate;
        fail(new Error('late'));
      },
    ],
  ])('%s is followed to its end before the message is settled', async (_name, decorators, result) => {
    const gate = deferred();
    const handle = recorder(() => result(gate.promise));
    const { client } = await world.start({
      controllers: [controllerWith([QueueConsumer('q'), ...decorators], handle)],
    });

    await client.publish('q', 1);
    await world.until(() => handle.calls.length === 1);
    gate.resolve();

    expect(await parked(client)).toMatchObject([{ message: 'late' }]);
  });

  class RefusingGuard {
    async canActivate() {
      throw new ForbiddenException('no entry');
    }
  }
  class RefusingPipe {
    transform() {
      throw new BadRequestException('not an order');
    }
  }

  test.each([
    ['a guard that returns false', UseGuards({ canActivate: () => false }), 'Forbidden resource'],
    ['a guard that throws', UseGuards(RefusingGuard), 'no entry'],
    ['a pipe that throws', UsePipes(RefusingPipe), 'not an order'],
    [
      "a pipe that throws a schema's issues",
      UsePipes({ transform: (value) => z.string().parse(value) }),
      expect.stringContaining('invalid_type'),
    ],
    ['a guard that throws an RpcException', UseGuards({ canActivate: () => fail(new RpcException('who?')) }), 'who?'],
  ])('%s skips the retries, and its own error is recorded', async (_name, decorator, message) => {
    const handle = recorder();
    const { client } = await world.start({ controllers: [controllerWith([...retrying(), decorator], handle)] });
    await client.publish('q', 1);
    expect(await parked(client)).toMatchObject([{ attempts: 1, message }]);
    expect(handle.calls).toEqual([]);
  });

  class LookingUpGuard {
    canActivate() {
      return (function queryDatabase() {
        throw new Error('database down');
      })();
    }
  }

  test.each([
    ['a guard whose database is down', [UseGuards(LookingUpGuard)], undefined],
    ['a pipe that throws a plain error', [UsePipes({ transform: () => fail() })], undefined],
    [
      'a guard that wraps a failure',
      [UseGuards({ canActivate: () => fail(new RpcException(new Error('down'))) })],
      undefined,
    ],
    ...[408, 425, 429, 503].map(
      (status) =>
        [
          `a guard's ${status}`,
          [UseGuards({ canActivate: () => fail(new HttpException('later', status)) })],
          undefined,
        ] as [string, MethodDecorator[], undefined],
    ),
    ["a handler's own 400 behind a pipe", [UsePipes({ transform: (value) => value })], new BadRequestException()],
    ["a handler's own 400", [], new BadRequestException()],
    ["a handler's own RpcException", [], new RpcException('busy')],
    [
      'an error that an interceptor maps',
      [
        UseInterceptors({
          intercept: (_c, next) => next.handle().pipe(catchError(() => throwError(() => new RpcException('mapped')))),
        }),
      ],
      new Error(),
    ],
  ])('%s is retried', async (_name, decorators, error) => {
    const { client } = await world.start({
      controllers: [controllerWith([...retrying(), ...decorators], () => fail(error))],
    });
    await client.publish('q', 1);
    expect(await parked(client)).toMatchObject([{ attempts: 2 }]);
  });

  test.each([
    ['only logs', async () => undefined],
    ['returns a value', () => of('fine')],
    ['replaces the error', () => throwError(() => 'other')],
    ['throws', () => fail(new TypeError('no response object'))],
  ])('a filter that %s runs, and each message is still parked with its own error', async (_name, result) => {
    const filtered: string[] = [];
    const filter = filterOf((error) => (filtered.push(error.message), result()), DeclinedError);
    const handle = async (number) => {
      await sleep((number * 7) % 5);
      fail(number % 2 ? new DeclinedError(`error ${number}`) : new Error(`error ${number}`));
    };
    const { client } = await world.start({
      controllers: [controllerWith([UseFilters(filter), QueueConsumer('q')], handle)],
    });

    await Promise.all(range(10).map((number) => client.publish('q', number)));

    for (const { payload, message, name } of await parked(client, 10)) {
      expect([name, message]).toEqual([Number(payload) % 2 ? 'DeclinedError' : 'Error', `error ${payload}`]);
    }
    expect(filtered.sort()).toEqual([1, 3, 5, 7, 9].map((number) => `error ${number}`));
    expect(world.logger.problems).toHaveLength(10);
  });

  test("an Observable that fails from another handler's run is its own job's failure, and meets its own filter", async () => {
    const subject = new Subject();
    const filtered: string[] = [];
    const filter = () =>
      UseFilters(filterOf((error, host) => (filtered.push(`${host.getArgByIndex(1).queue} ${error.message}`), EMPTY)));
    const Handlers = controllerOf({
      waits: [[QueueConsumer('q'), filter()], async () => subject],
      breaks: [[QueueConsumer('other'), filter()], () => subject.error(new Error('remote'))],
    });
    const { client, close } = await world.start({ controllers: [Handlers] });
    await client.publish('q', 1);
    await world.until(() => subject.observed);
    await client.publish('other', 2);

    expect(await parked(client)).toMatchObject([{ message: 'remote' }]);
    await close();
    expect([filtered, await world.depth('other.dlq')]).toEqual([['q remote'], 0]);
  });

  test("an interceptor maps a generator's items, a filter sees its error, and a direct call still gets the generator", async () => {
    const filtered: string[] = [];
    @Controller()
    @UseInterceptors({ intercept: (_context, next) => next.handle().pipe(map((data) => ({ data }))) })
    @UseFilters(filterOf((error) => (filtered.push(error.message), throwError(() => 'dry'))))
    class Feed {
      @RpcHandler('r')
      @QueueConsumer('q')
      async *items() {
        yield* [1, 2];
        fail();
      }
    }
    const { app, client } = await world.start({ controllers: [Feed] });

    const stream = client.stream('r');
    expect([(await stream.next()).value, (await stream.next()).value]).toEqual([{ data: 1 }, { data: 2 }]);
    expect((await failureOf(stream.next())).details).toBe('dry');
    await client.publish('q', 1);
    expect(await parked(client)).toMatchObject([{ message: 'boom' }]);
    expect([filtered, await app.get(Feed).items().next()]).toEqual([['boom', 'boom'], { value: 1, done: false }]);
  });

  test("an error from the handler's own helper is retried, whatever the two are called", async () => {
    class CacheInvalidationError extends Error {
      name = 'CacheInvalidationError';
    }
    class ImportPipe {
      transform() {
        throw new CacheInvalidationError();
      }
    }
    const { client } = await world.start({
      controllers: [controllerWith(retrying(), () => new ImportPipe().transform())],
    });
    await client.publish('q', 1);
    expect(await parked(client)).toMatchObject([{ attempts: 2 }]);
  });

  test("among messages that run at once, a parameter's pipe refuses only its own", async () => {
    const onlyEven = {
      transform: async (number) => (await sleep(number % 3), number % 2 ? fail(new BadRequestException()) : number),
    };
    @Controller()
    class Numbers {
      @QueueConsumer('q')
      @DeadLetter({ retry: [0] })
      handle(@Payload(onlyEven) _number) {
        throw new BadRequestException();
      }
    }
    const { client } = await world.start({ controllers: [Numbers] });

    await Promise.all(range(10).map((number) => client.publish('q', number)));

    for (const { payload, attempts } of await parked(client, 10)) expect(attempts).toBe(Number(payload) % 2 ? 1 : 2);
  });

  test('a method that also serves HTTP answers its request with the HTTP error', async () => {
    @Controller()
    class Both {
      @Post('orders')
      @QueueConsumer('q')
      handle() {
        throw new ForbiddenException('closed');
      }
    }
    const app = (await world.compile({ controllers: [Both] })).createNestApplication({ logger: world.logger });
    world.onClose(() => app.close());
    app.connectMicroservice(rabbitTransport());
    await app.startAllMicroservices();
    await app.listen(0, '127.0.0.1');

    const response = await fetch(`${await app.getUrl()}/orders`, {
      method: 'POST',
      signal: AbortSignal.timeout(10_000),
    });
    await app.get(RabbitClient).publish('q', 1);

    expect([response.status, await response.json()]).toMatchObject([403, { message: 'closed' }]);
    expect(await parked(app.get(RabbitClient))).toMatchObject([{ message: 'closed' }]);
  });

  test('a filter may ack the message itself', async () => {
    const filter = filterOf((_error, host) => host.switchToRpc().getContext().ack());
    const handle = recorder(() => fail());
    const { client, close } = await world.start({
      controllers: [controllerWith([QueueConsumer('q'), UseFilters(filter)], handle)],
    });
    await client.publish('q', 1);
    await world.until(() => handle.calls.length === 1);
    await close();
    expect([await world.depth('q'), await world.depth('q.dlq')]).toEqual([0, 0]);
  });

  test("a global filter shapes an RPC's error or answers in its place, and a silent one still fails the call", async () => {
    const results = {
      shaped: () => throwError(() => ({ code: 'E1' })),
      answered: () => of('default'),
      silent: async () => undefined,
    };
    const providers = [{ provide: APP_FILTER, useValue: filterOf((error) => results[error.message]()) }];
    const { client } = await world.start({
      providers,
      controllers: [controllerWith(RpcHandler('r'), (name) => fail(new Error(name)))],
    });

    expect((await failureOf(client.request('r', 'shaped'))).details).toEqual({ code: 'E1' });
    expect(await client.request('r', 'answered')).toBe('default');
    expect(await failureOf(client.request('r', 'silent'))).toMatchObject({
      name: 'RpcRemoteError',
      details: undefined,
    });
  });

  test('an interceptor that expects HTTP fails the message once, under the name of its handler', async () => {
    const readsHttp = {
      intercept: (context, next) => (context.switchToHttp().getRequest().headers.host, next.handle()),
    };
    const { client } = await world.start({
      controllers: [controllerWith(QueueConsumer('q'))],
      configure: (app) => app.useGlobalInterceptors(readsHttp),
    });
    await client.publish('q', {});
    expect(await parked(client)).toMatchObject([{ name: 'TypeError' }]);
    expect(world.logger.problems).toEqual([expect.stringContaining('Handlers.handle failed')]);
  });

  test('request scope gives each message its own providers, and keeps the original error', async () => {
    const seen: unknown[] = [];
    @Injectable({ scope: Scope.REQUEST })
    class Unit {
      constructor(@Inject(CONTEXT) readonly request) {}
    }
    @Controller()
    class Scoped {
      constructor(private readonly unit: Unit) {}

      @QueueConsumer({ queue: 'q', concurrency: 1 })
      handle(@Payload() number) {
        seen.push([this.unit.request.getData(), this.unit.request.getContext().queue]);
        if (number === 2) throw new DeclinedError('two');
      }
    }
    const { client } = await world.start({ controllers: [Scoped], providers: [Unit] });

    for (const number of [1, 2]) await client.publish('q', number);

    expect(await parked(client)).toMatchObject([{ name: 'DeclinedError', message: 'two' }]);
    expect(seen).toEqual([
      [1, 'q'],
      [2, 'q'],
    ]);
  });

  test('the processing hooks wrap every handler run', async () => {
    const steps: string[] = [];
    const configure = (app) => {
      const server = app.get(RabbitServer);
      server.setOnProcessingStartHook((_id, context, done) => (steps.push(`start ${context.queue}`), done()));
      server.setOnProcessingEndHook((_id, context) => steps.push(`end ${context.queue}`));
    };
    const { client } = await world.start({
      configure,
      controllers: [controllerWith(QueueConsumer('q'), () => (steps.push('run'), fail()))],
    });
    await client.publish('q', 1);
    await world.until(() => expect(steps).toEqual(['start q', 'run', 'end q']));
  });

  async function hybrid(controller, hybridOptions, configure) {
    const app = (await world.compile({ controllers: [controller] })).createNestApplication({ logger: world.logger });
    world.onClose(() => app.close());
    configure.app?.(app);
    const microservice = app.connectMicroservice(rabbitTransport(), hybridOptions);
    configure.microservice?.(microservice);
    await app.startAllMicroservices();
    await app.init();
    return app.get(RabbitClient);
  }

  test.each([
    [true, undefined],
    [true, (errors) => new RpcException(errors.map(String).join())],
    [false, undefined],
  ])(
    'in a hybrid application, a global ValidationPipe applies only with inheritAppConfig: %s',
    async (inheritAppConfig, exceptionFactory) => {
      const handled: unknown[] = [];
      @Controller()
      class Orders {
        @QueueConsumer({ queue: 'q', concurrency: 1 })
        @DeadLetter({ retry: [0] })
        handle(@Payload() order: Order) {
          handled.push(order.id);
        }
      }
      const pipe = new ValidationPipe(exceptionFactory && { exceptionFactory });
      const client = await hybrid(Orders, { inheritAppConfig }, { app: (app) => app.useGlobalPipes(pipe) });

      await client.publish('q', { id: 'x' });
      await client.publish('q', { id: 1 });

      await world.until(() => expect(handled).toEqual(inheritAppConfig ? [1] : ['x', 1]));
      const expected = { attempts: 1, message: expect.stringMatching(/id must be an integer|isInt/) };
      expect(await parked(client, inheritAppConfig ? 1 : 0)).toMatchObject(inheritAppConfig ? [expected] : []);
    },
  );

  test("a filter that is set on a hybrid application's microservice runs", async () => {
    const filter = filterOf(() => throwError(() => 'from the filter'));
    const controller = controllerWith(RpcHandler('r'), () => fail());
    const client = await hybrid(
      controller,
      { deferInitialization: true },
      { microservice: (microservice) => microservice.useGlobalFilters(filter) },
    );
    expect((await failureOf(client.request('r'))).details).toBe('from the filter');
  });
});
