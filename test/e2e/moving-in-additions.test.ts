import { expect, test } from '@jest/globals';
import { Module } from '@nestjs/common';
import { ConfigModule, ConfigService } from '@nestjs/config';
import { NestFactory } from '@nestjs/core';
import { EventPattern } from '@nestjs/microservices';
import {
  DeadLetter,
  QueueConsumer,
  RabbitClient,
  RabbitModule,
  RabbitServer,
  RpcHandler,
  UnroutableError,
} from 'nestjs-warren';
import { defineEvent, defineRpc } from 'nestjs-warren/contracts';
import { MemoryBroker } from 'nestjs-warren/testing';
import { firstValueFrom } from 'rxjs';
import { z } from 'zod';
import { controllerOf, controllerWith, fail, recorder } from '../support/handlers.js';
import { failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const inMemory = { only: (world) => !world.node };
const Booked = defineEvent({ exchange: 'hotel', routingKey: 'booked', schema: z.object({ id: z.string() }) });

describeOnBrokers('moving in', (world) => {
  test('context.consumerTag is the stated tag or the broker’s, for a backlog, a retry in place and a request', async () => {
    await world.declareQueue('backlog');
    await world.send('backlog', '1');
    const backlog = recorder();
    const ordered = recorder((_payload, { attempt }) => attempt === 1 && fail());
    const Handlers = controllerOf({
      backlog: [QueueConsumer('backlog'), backlog],
      ordered: [
        [QueueConsumer({ queue: { name: 'ordered', partitions: 2 }, consumerTag: 'mine' }), DeadLetter({ retry: [1] })],
        ordered,
      ],
      answer: [RpcHandler({ queue: 'ask', consumerTag: 'answers' }), (_payload, { consumerTag }) => consumerTag],
    });
    const { client } = await world.start({ controllers: [Handlers] });
    await client.publish('ordered', 1, { partitionKey: 'a' });

    const tagsOf = ({ calls }) => calls.map(({ context }) => context.consumerTag);
    await world.until(() => expect(tagsOf(ordered)).toEqual(['mine', 'mine']));
    await world.until(() => expect(tagsOf(backlog)).toEqual([expect.stringMatching(/^amq\.ctag-./)]));
    expect(await client.request('ask')).toBe('answers');
  });

  test('a publisher that declares a consumer’s queue keeps the events from before its first deploy', async () => {
    const queue = { name: 'billing.orders', bindings: [{ exchange: 'orders', routingKey: 'order.created' }] };
    const route = { exchange: 'orders', routingKey: 'order.created' };
    const [broadcast, billing] = [recorder(), recorder((_payload, { attempt }) => attempt === 1 && fail())];
    const { client } = await world.start({
      options: { queues: [queue] },
      controllers: [controllerWith(QueueConsumer({ queue: { exclusive: true }, ...route }), broadcast)],
    });
    await client.publish('order.created', 7, { exchange: 'orders' });
    await world.until(() => expect(broadcast.payloads()).toEqual([7]));

    const decorators = [QueueConsumer({ queue: 'billing.orders', ...route }), DeadLetter({ retry: [1] })];
    await world.start({ controllers: [controllerWith(decorators, billing)] });
    await world.until(() => expect(billing.payloads()).toEqual([7, 7]));
  });

  test('a connection that is added at run time publishes and consumes in a context of its own', async () => {
    const options = { abortOnError: false, logger: world.logger };
    const context = await NestFactory.createApplicationContext(RabbitModule.forRoot(world.connection), options);
    world.onClose(() => context.close());
    const handler = recorder();
    await context.get(RabbitServer).subscribe('orders', handler);
    await context.get(RabbitClient).publish('orders', 7);

    await world.until(() => expect(handler.payloads()).toEqual([7]));
  });

  test('an UnroutableError names the test kit only where there is one', async () => {
    const { client } = await world.start({ options: { exchanges: ['orders'] } });
    const errors = [
      await failureOf(client.publish('nowhere', 1)),
      await failureOf(client.publish('k', 1, { exchange: 'orders' })),
      await failureOf(client.transaction((transaction) => transaction.publish('nowhere', 1))),
      await failureOf(client.request('nowhere')),
    ];
    expect(errors).toEqual(Array(4).fill(expect.any(UnroutableError)));
    expect(errors.map(({ message }) => /broker\.(\w+)\(/.exec(message)?.[1])).toEqual(
      world.memory ? ['listen', 'listen', 'listen', 'reply'] : Array(4).fill(undefined),
    );
  });
});

describeOnBrokers(
  'registerClientAsync',
  (world) => {
    test('takes its queue from ConfigService', async () => {
      const handler = recorder();
      const config = ConfigModule.forFeature(() => ({ billingQueue: 'billing' }));
      const billing = RabbitModule.registerClientAsync({
        name: 'BILLING',
        imports: [config],
        inject: [ConfigService],
        useFactory: async (settings: ConfigService) => ({ queue: settings.get('billingQueue'), envelope: 'nest' }),
      });
      const { app } = await world.start({
        options: { patterns: { queue: 'billing' } },
        imports: [billing],
        controllers: [controllerWith(EventPattern('paid'), handler)],
      });

      await firstValueFrom(app.get('BILLING').emit('paid', { id: 7 }));
      await world.until(() => expect(handler.payloads()).toEqual([{ id: 7 }]));
    });

    test('waits for the connection that its factory names', async () => {
      const audit = new MemoryBroker();
      const token = Symbol('audit');
      const imports = [
        RabbitModule.registerClientAsync({ name: token, useFactory: () => ({ connection: 'audit' }) }),
        RabbitModule.forRootAsync({
          name: 'audit',
          useFactory: () => sleep(20).then(() => ({ broker: audit, queues: ['log'] })),
        }),
      ];
      const { app } = await world.start({ imports });

      await firstValueFrom(app.get(token).emit('log', 1));
      expect(audit.messages('log')).toMatchObject([{ payload: 1 }]);
    });

    test.each([
      [{ connection: 'audit' }, 'registerClientAsync needs RabbitModule.forRoot({ name: "audit" })'],
      [{ queue: 'q' }, "registerClientAsync: queue needs envelope: 'nest'"],
      [{ name: 'OTHER' }, 'Give name to registerClientAsync itself'],
      [undefined, 'The result of useFactory must be'],
    ])('refuses a factory that gives %j', async (settings, message) => {
      const imports = [RabbitModule.registerClientAsync({ name: 'C', useFactory: () => settings as never })];
      await expect(world.start({ imports })).rejects.toThrow(message);
    });

    test('refuses a call without a name or a factory', () => {
      expect(() => RabbitModule.registerClientAsync({ name: 'C' } as never)).toThrow(/useFactory/);
      expect(() => RabbitModule.registerClientAsync({ useFactory: () => ({}) } as never)).toThrow(/name/);
    });

    test('a feature module that calls forRootAsync is told of forFeature', async () => {
      @Module({ imports: [RabbitModule.forRootAsync({ useFactory: () => ({ ...world.connection }) })] })
      class Feature {}
      await expect(world.start({ imports: [Feature] })).rejects.toThrow(/imported twice.*RabbitModule\.forFeature/);
    });
  },
  inMemory,
);

describeOnBrokers(
  'broker.listen',
  (world) => {
    const broker = () => world.memory!;

    test('routes by name, pattern and contract, through a restart, until it is stopped', async () => {
      const stops = [
        await broker().listen('mail'),
        await broker().listen('order.*', { exchange: 'orders' }),
        await broker().listen(Booked),
      ];
      const { client } = await world.start();
      const publishAll = async () => {
        const results = await Promise.allSettled([
          client.publish('mail', 1),
          client.publish('order.paid', 2, { exchange: 'orders' }),
          client.publish(Booked, { id: 'a' }),
          client.publish('user.left', 3, { exchange: 'orders' }),
        ]);
        return results.map((result) => (result.status === 'fulfilled' ? 'routed' : result.reason.code));
      };

      expect(await publishAll()).toEqual(['routed', 'routed', 'routed', 'UNROUTABLE']);
      expect(broker().published(Booked)).toMatchObject([{ payload: { id: 'a' } }]);
      broker().restart();
      await broker().idle();
      expect(await publishAll()).toEqual(['routed', 'routed', 'routed', 'UNROUTABLE']);
      for (const stop of [...stops, ...stops]) await stop();
      expect(await publishAll()).toEqual(Array(4).fill('UNROUTABLE'));
    });

    test.each(['direct', 'fanout'] as const)(
      'works before and after an application declares a %s exchange',
      async (type) => {
        const stopFirst = await broker().listen(Booked);
        const { client } = await world.start({ options: { exchanges: [{ name: 'hotel', type }] } });
        await client.publish(Booked, { id: 'a' });
        await broker().listen(Booked);
        await stopFirst();
        await client.publish(Booked, { id: 'b' }, { delay: '1h' });
        await broker().advance('1h');

        expect(broker().published(Booked)).toMatchObject([{ payload: { id: 'a' } }, { payload: { id: 'b' } }]);
        expect(world.logger.problems).toEqual([]);
      },
    );

    test('takes nothing from the application or from another listener', async () => {
      const handler = recorder();
      const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('own'), handler)] });
      const [stopOwn, stopShared] = [await broker().listen('own'), await broker().listen('shared')];
      await broker().listen('shared');
      await Promise.all([stopOwn(), stopShared(), stopShared()]);
      await Promise.all([client.publish('own', 1), client.publish('shared', 2)]);
      await broker().idle();

      expect([handler.payloads(), broker().messages('shared')]).toMatchObject([[1], [{ payload: 2 }]]);
    });

    test('refuses what could never match', async () => {
      const Ask = defineRpc({ routingKey: 'ask', request: z.int(), response: z.int() });
      await expect(broker().listen('order.*')).rejects.toThrow('is a pattern, which needs an exchange');
      await expect(broker().listen('')).rejects.toThrow('The routing key');
      await expect(broker().listen('k', { exchnage: 'e' } as never)).rejects.toThrow('exchnage');
      await expect(broker().listen(Ask as never)).rejects.toMatchObject({ code: 'CONFIGURATION' });
      broker().stop();
      await expect(broker().listen('mail')).rejects.toMatchObject({ code: 'CONNECTION' });
    });
  },
  inMemory,
);
