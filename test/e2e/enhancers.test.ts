// Guards, pipes, interceptors and filters, on every kind of class that can hold a handler. `npm run test:versions` runs
// this on each supported version of Nest.
import { describe, expect, test } from '@jest/globals';
import {
  BadRequestException,
  Catch,
  Controller,
  Inject,
  Injectable,
  Scope,
  UseFilters,
  UseGuards,
  UseInterceptors,
  UsePipes,
} from '@nestjs/common';
import { APP_FILTER, APP_GUARD, APP_INTERCEPTOR, APP_PIPE } from '@nestjs/core';
import { Payload, RpcException } from '@nestjs/microservices';
import { DeadLetter, QueueConsumer, RpcHandler } from 'nestjs-warren';
import { map, of, throwError } from 'rxjs';
import { controllerWith, fail } from '../support/handlers.js';
import { failureOf } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

class Declined extends Error {}

const HOSTS = {
  controller: (type) => ({ controllers: [type] }),
  class: (type) => ({ providers: [type] }),
  useClass: (type) => ({ providers: [{ provide: 'orders', useClass: type }] }),
  useFactory: (type) => ({
    providers: [{ provide: 'orders', inject: ['steps'], useFactory: (steps) => new type(steps) }],
  }),
  useValue: (type, steps) => ({ providers: [{ provide: 'orders', useValue: new type(steps) }] }),
  'class with aliases': (type) => ({
    providers: [
      { provide: 'passed on', inject: [type], useFactory: (it) => it },
      { provide: 'alias', useExisting: type },
      type,
    ],
  }),
  'transient class': (type) => ({ providers: [{ provide: 'orders', useClass: type, scope: Scope.TRANSIENT }] }),
  'request-scoped class': (type) => ({ providers: [{ provide: 'orders', useClass: type, scope: Scope.REQUEST }] }),
  'request-scoped factory': (type, steps) => ({
    providers: [{ provide: type, useFactory: () => new type(steps), scope: Scope.REQUEST }],
  }),
};

/** Each enhancer notes its step through an injected list, so it fails unless Nest has built it. */
function enhancersOf(scope: Scope) {
  @Injectable({ scope })
  class Guard {
    constructor(@Inject('steps') readonly steps) {}
    canActivate(context) {
      this.steps.push(`guard ${context.getType()} ${context.getClass().name}.${context.getHandler().name}`);
      return context.switchToRpc().getData() !== 'forbidden';
    }
  }
  @Injectable({ scope })
  class Interceptor {
    constructor(@Inject('steps') readonly steps) {}
    intercept(_context, next) {
      this.steps.push('interceptor');
      return next.handle().pipe(map((data) => ({ data })));
    }
  }
  @Injectable({ scope })
  class Pipe {
    constructor(@Inject('steps') readonly steps) {}
    transform(value) {
      this.steps.push('pipe');
      return value === 'invalid' ? fail(new BadRequestException('not an order')) : value.toUpperCase();
    }
  }
  @Catch(Declined)
  @Injectable({ scope })
  class Filter {
    constructor(@Inject('steps') readonly steps) {}
    catch() {
      this.steps.push('filter');
      return { isDeclined: true };
    }
  }
  return { Guard, Interceptor, Pipe, Filter };
}

describeOnBrokers(
  'enhancers',
  (world) => {
    describe.each([
      ['on the class', false, Scope.DEFAULT],
      ['on the class, with request scope', false, Scope.REQUEST],
      ['that are global', true, Scope.DEFAULT],
      ['that are global, with request scope', true, Scope.REQUEST],
    ])('%s', (_name, isGlobal, scope) => {
      test.each(Object.keys(HOSTS))('apply to the events and requests of a %s', async (host) => {
        const steps: string[] = [];
        const { Guard, Interceptor, Pipe, Filter } = enhancersOf(scope);
        @Controller()
        class Orders {
          constructor(@Inject('steps') readonly steps) {}

          @QueueConsumer('q')
          @DeadLetter({ retry: [0] })
          event(@Payload() order) {
            return this.run(order);
          }

          @RpcHandler('r')
          request(order) {
            return this.run(order);
          }

          async run(order) {
            this.steps.push(`method ${order}`);
            if (order === 'DECLINED') throw new Declined('no funds');
            return order === 'BROKEN' ? fail(new BadRequestException('broken')) : order;
          }
        }
        if (!isGlobal)
          Reflect.decorate(
            [UseGuards(Guard), UseInterceptors(Interceptor), UsePipes(Pipe), UseFilters(Filter)],
            Orders,
          );
        const globals = Object.entries({
          [APP_GUARD]: Guard,
          [APP_INTERCEPTOR]: Interceptor,
          [APP_PIPE]: Pipe,
          [APP_FILTER]: Filter,
        })
          .filter(() => isGlobal)
          .map(([provide, useClass]) => ({ provide, useClass, scope }));
        const { controllers, providers = [] } = HOSTS[host](Orders, steps);
        const { client } = await world.start({
          controllers,
          providers: [{ provide: 'steps', useValue: steps }, ...globals, ...providers],
        });

        expect(await client.request('r', 'ok')).toEqual({ data: 'OK' });
        expect(steps.splice(0)).toEqual(['guard rpc Orders.request', 'interceptor', 'pipe', 'method OK']);
        await client.publish('q', 'ok');
        await world.memory!.idle();
        expect(steps.splice(0)).toEqual(['guard rpc Orders.event', 'interceptor', 'pipe', 'method OK']);

        expect((await failureOf(client.request('r', 'forbidden'))).details).toBe('Forbidden resource');
        expect((await failureOf(client.request('r', 'invalid'))).details).toMatchObject({ message: 'not an order' });
        expect(await client.request('r', 'declined')).toEqual({ isDeclined: true });

        for (const order of ['forbidden', 'invalid', 'declined', 'broken']) await client.publish('q', order);
        await world.expectDepth('q.dlq', 4);
        const letters = await client.deadLetters('q').peek(4);
        expect(letters.map(({ deadLetter }) => [deadLetter!.error!.message, deadLetter!.attempts]).sort()).toEqual([
          ['Forbidden resource', 1],
          ['broken', 2],
          ['no funds', 2],
          ['not an order', 1],
        ]);
        expect(steps.filter((step) => step === 'filter')).toHaveLength(3);
      });
    });

    describe.each([
      ['alone', []],
      ['behind an interceptor', [UseInterceptors({ intercept: (_context, next) => next.handle() })]],
    ])('a filter %s', (_name, decorators) => {
      async function request(answer) {
        const handlers = controllerWith([RpcHandler('r'), UseFilters({ catch: answer }), ...decorators], () => fail());
        return (await world.start({ controllers: [handlers] })).client.request('r');
      }

      test.each([[{ code: 1 }], ['text'], [[1, 2]], [0], [false]])(
        'may answer with the plain value %j',
        async (value) => {
          expect(await request(() => value)).toEqual(value);
        },
      );

      test('may answer with a promise of an Observable', async () => {
        expect(await request(async () => of('late'))).toBe('late');
      });

      test.each([
        ['a failing Observable', () => throwError(() => new RpcException('shaped')), 'shaped'],
        ['nothing', () => undefined, undefined],
        ['a promise of nothing', async () => undefined, undefined],
        ['an error of its own', () => fail(new TypeError('secret')), undefined],
      ])('fails the call with %s', async (_answer, answer, details) => {
        expect(await failureOf(request(answer))).toMatchObject({ name: 'RpcRemoteError', details });
      });
    });
  },
  { only: (world) => !world.node },
);
