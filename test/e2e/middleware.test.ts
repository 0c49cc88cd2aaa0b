import { AsyncLocalStorage } from 'node:async_hooks';
import { expect, test } from '@jest/globals';
import { Catch, UseFilters, UseGuards } from '@nestjs/common';
import { EventPattern, RpcException } from '@nestjs/microservices';
import { catchError, firstValueFrom, interval, map, of } from 'rxjs';
import { DeadLetter, QueueConsumer, RabbitModule, RpcHandler, RpcRemoteError } from 'nestjs-warren';
import { controllerOf, controllerWith, fail, recorder } from '../support/handlers.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const storage = new AsyncLocalStorage<unknown>();

describeOnBrokers('receive middleware', (world) => {
  const start = (receive, decorators, handle?) =>
    world.start({ options: { middleware: [{ receive }] }, controllers: [controllerWith(decorators, handle)] });

  test('the first is outermost, and all wrap the guards, for events, requests, patterns and subscribe', async () => {
    const steps: string[] = [];
    const named = (name: string) => ({
      async receive(_context, next) {
        steps.push(`>${name}`);
        await next();
        steps.push(`<${name}`);
      },
    });
    const guard = UseGuards({ canActivate: () => steps.push('guard') > 0 });
    const handle = () => sleep(2).then(() => steps.push('handler'));
    const { app, client, server } = await world.start({
      options: { middleware: [named('a'), { send() {} }, named('b')], patterns: { queue: 'patterns' } },
      imports: [RabbitModule.registerClient({ name: 'NEST', queue: 'patterns', envelope: 'nest' })],
      controllers: [
        controllerOf({
          event: [[QueueConsumer('q'), guard], handle],
          call: [[RpcHandler('call'), guard], handle],
          pattern: [[EventPattern('p'), guard], handle],
        }),
      ],
    });
    await server.subscribe('plain', () => (steps.push('guard'), handle()));

    for (const send of [
      () => client.publish('q', 1),
      () => client.request('call', 1),
      () => firstValueFrom(app.get('NEST').emit('p', 1)),
      () => client.publish('plain', 1),
    ]) {
      await send();
      await world.until(() => expect(steps).toEqual(['>a', '>b', 'guard', 'handler', '<b', '<a']));
      steps.length = 0;
    }
  });

  test('next rejects with what the handler threw, past a filter, and swallowing that makes no ack', async () => {
    @Catch()
    class Silent {
      catch() {}
    }
    const thrown = new Error('boom');
    const heard: unknown[] = [];
    const receive = (_context, next) => next().catch((error) => void heard.push(error));
    const { client } = await start(receive, [QueueConsumer('q'), UseFilters(new Silent())], () => fail(thrown));
    await client.publish('q', 1);

    await world.expectDepth('q.dlq', 1);
    expect(heard).toEqual([thrown]);
  });

  test.each([
    ['before', () => fail(new Error('own'))],
    ['after', (_context, next) => next().then(() => fail(new Error('own')))],
  ])('what it throws %s the handler takes the retry path', async (_when, receive) => {
    const { client } = await start(receive, [QueueConsumer('q'), DeadLetter({ retry: [0] })]);
    await client.publish('q', 1);

    await world.expectDepth('q.dlq', 1);
    expect((await client.deadLetters('q').peek())[0].deadLetter).toMatchObject({
      attempts: 2,
      error: { message: 'own' },
    });
  });

  test('returning without next acks an event and fails a call', async () => {
    const handle = recorder();
    const skipped = recorder();
    const { client, close } = await start(
      skipped,
      [QueueConsumer({ queue: 'q', ack: 'manual' }), RpcHandler('call')],
      handle,
    );
    await client.publish('q', 1);
    await expect(client.request('call', 1)).rejects.toThrow(RpcRemoteError);
    await world.until(() => skipped.calls.length === 2);
    await close();

    expect([handle.calls.length, await world.depth('q'), await world.depth('q.dlq')]).toEqual([0, 0, 0]);
  });

  test('one that does not await next has nothing acked under the handler', async () => {
    const { client } = await start(
      (_context, next) => void next(),
      QueueConsumer('q'),
      () => sleep(20).then(() => fail()),
    );
    await client.publish('q', 1);
    await world.expectDepth('q.dlq', 1);
  });

  test('a caller gets the RpcException that it throws, and it ends when a stream is left', async () => {
    const ended = deferred();
    const receive = (context, next) =>
      context.headers.deny ? fail(new RpcException('denied')) : next().finally(ended.resolve);
    const { client } = await start(receive, RpcHandler('call'), () => interval(1));

    expect((await failureOf(client.request('call', 1, { headers: { deny: true } }))).details).toBe('denied');
    for await (const item of client.stream('call')) if (item === 2) break;
    await ended.promise;
  });

  test('next rejects when the handler has outlasted its timeout', async () => {
    const gate = deferred();
    const heard = deferred<Error>();
    const receive = (_context, next) => next().catch(heard.resolve);
    const { client } = await start(receive, QueueConsumer({ queue: 'q', timeout: 20 }), () => gate.promise);
    await client.publish('q', 1);
    await world.expectDepth('q.dlq', 1);
    gate.resolve();

    expect((await heard.promise).name).toBe('HandlerTimeoutError');
  });

  test('what one message sets with enterWith never reaches another', async () => {
    const found: unknown[] = [];
    const receive = (context, next) => {
      if (context.headers.tenant) storage.enterWith(context.headers.tenant);
      return next();
    };
    const { client, server } = await start(receive, QueueConsumer({ queue: 'q', concurrency: 2, prefetch: 9 }), () =>
      found.push(storage.getStore()),
    );
    const tenants = ['a', undefined, undefined, 'b', undefined, undefined, undefined];
    await server.pause('q');
    await Promise.all(tenants.map((tenant) => client.publish('q', 1, { headers: { tenant } })));
    await server.resume('q');

    await world.until(() => expect(found).toEqual(tenants));
  });

  test("what is piped from a ClientProxy's reply or timeout runs in its caller's context", async () => {
    const { app } = await world.start({
      imports: [RabbitModule.registerClient({ name: 'proxy', timeout: '1s' })],
      controllers: [controllerWith(RpcHandler({ queue: 'served' }), () => 1)],
      options: { queues: ['silent'] },
    });
    const tenantAfter = (queue) =>
      app
        .get('proxy')
        .send(queue, 1)
        .pipe(
          catchError(() => of(0)),
          map(() => storage.getStore()),
        );
    const found = ['served', 'silent'].map((queue) => storage.run(queue, () => firstValueFrom(tenantAfter(queue))));

    expect(await Promise.all(found)).toEqual(['served', 'silent']);
  });

  test("a batch's headers are those that all its messages share", async () => {
    const handle = recorder();
    const { client } = await start(
      (_context, next) => next(),
      QueueConsumer({ queue: 'q', batch: { size: 2, wait: '1m' } }),
      handle,
    );
    await client.publish('q', 1, { headers: { tenant: 'a', region: ['eu'], only: 1 } });
    await client.publish('q', 2, { headers: { tenant: 'b', region: ['eu'] } });

    await world.until(() => handle.calls.length === 1);
    const { headers, messages } = handle.calls[0].context;
    expect(headers).toEqual({ region: ['eu'] });
    expect(messages.map((each) => each.headers.tenant)).toEqual(['a', 'b']);
  });
});
