// Libraries that keep a transaction in the async context, and @nestjs/cqrs.
import { createRequire } from 'node:module';
import { expect, jest, test } from '@jest/globals';
import { Module } from '@nestjs/common';
import {
  AggregateRoot,
  CqrsModule,
  EventBus,
  EventPublisher,
  EventsHandler,
  UnhandledExceptionBus,
} from '@nestjs/cqrs';
import { DeadLetter, RabbitClient, RabbitContext, RabbitModule, rabbitTransport } from 'nestjs-warren';
import { fromTypeOrm } from 'nestjs-warren/postgres';
import { Test } from '@nestjs/testing';
import pg from 'pg';
import { fail, range } from '../support/handlers.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { failureOf } from '../support/waiting.js';
import { inbox } from './inbox-suite.js';

const require = createRequire(import.meta.url);
const describeWithPostgres = withPostgres();
const options = { queues: ['out'] };
const NEST_MODULES = [
  '@nestjs/common',
  '@nestjs/core',
  '@nestjs/core/injector/injector.js',
  '@nestjs/core/errors/exceptions/unknown-dependencies.exception.js',
];

/** Each gives what an application sets up, its `@Transactional()`, and the manager that its services use. */
const AMBIENT = {
  async '@nestjs-cls/transactional'(dataSource) {
    // These are CommonJS, and jest cannot require Nest's ES modules by itself.
    for (const name of NEST_MODULES) {
      const loaded = await import(name);
      jest.doMock(name, () => loaded);
    }
    const { ClsModule } = require('nestjs-cls');
    const { ClsPluginTransactional, Transactional, TransactionHost } = require('@nestjs-cls/transactional');
    const { TransactionalAdapterTypeOrm } = require('@nestjs-cls/transactional-adapter-typeorm');
    @Module({ providers: [{ provide: 'source', useValue: dataSource }], exports: ['source'] })
    class DatabaseModule {}
    const adapter = new TransactionalAdapterTypeOrm({ dataSourceToken: 'source' });
    const plugins = [new ClsPluginTransactional({ imports: [DatabaseModule], adapter })];
    return {
      imports: [ClsModule.forRoot({ global: true, plugins })],
      inject: [TransactionHost],
      transaction: (host) => (work) => host.withTransaction(() => work(host.tx)),
      Transactional,
      manager: () => TransactionHost.getInstance().tx,
    };
  },

  async 'typeorm-transactional'(dataSource) {
    const library = require('typeorm-transactional');
    library.initializeTransactionalContext({ storageDriver: library.StorageDriver.ASYNC_LOCAL_STORAGE });
    library.deleteDataSourceByName('default');
    library.addTransactionalDataSource(dataSource);
    return {
      imports: [],
      inject: [],
      transaction: () => (work) => library.runInTransaction(() => work(dataSource.manager)),
      Transactional: library.Transactional,
      manager: () => dataSource.manager,
    };
  },
};

for (const [name, setUp] of Object.entries(AMBIENT)) {
  describeWithPostgres(
    name,
    (world, site) => {
      const payloadsIn = (queue) => world.memory!.messages(queue).map(({ payload }) => payload);

      async function start(controllers = [] as ReturnType<typeof inbox>) {
        const { DataSource } = require('typeorm');
        const dataSource = await new DataSource({ type: 'postgres', driver: pg, url: site.url }).initialize();
        world.onClose(() => dataSource.destroy());
        const { imports, inject, transaction, Transactional, manager } = await setUp(dataSource);
        const rabbit = RabbitModule.forRootAsync({
          inject,
          useFactory: (host) => ({
            ...world.connection,
            ...options,
            database: fromTypeOrm(dataSource, { transaction: transaction(host) }),
          }),
        });
        const builder = Test.createTestingModule({ imports: [...imports, rabbit], controllers });
        const moduleRef = await builder.setLogger(world.logger).compile();
        const app = moduleRef.createNestMicroservice({ ...rabbitTransport(), logger: world.logger });
        world.onClose(() => app.close());
        await app.listen();
        const client = app.get(RabbitClient);

        class Orders {
          @Transactional()
          async place(text, andThen = (): unknown => undefined) {
            await manager().query('insert into notes (text) values ($1)', [text]);
            await client.publish('out', text, { outbox: manager() });
            await andThen();
          }
        }
        return { client, manager, orders: new Orders() };
      }

      test('a publish inside its transaction commits or rolls back with it', async () => {
        const { client, manager, orders } = await start();

        await orders.place('kept');
        await failureOf(orders.place('dropped', fail));
        const outside = await failureOf(client.publish('out', 'outside', { outbox: manager() }));
        await world.memory!.idle();

        expect(outside.message).toContain('not an open transaction');
        expect([await site.notes(), payloadsIn('out')]).toEqual([['kept'], ['kept']]);
      });

      test('a call that asks to stay out of its transaction does', async () => {
        const { client, orders } = await start();
        await client.publish('out', 'cancelled', { outbox: true, delay: '1h', messageId: 'm' });

        const apart = async () => {
          await client.publish('out', 'alone', { outbox: true });
          await client.cancel('m', { outbox: false });
          fail();
        };
        await failureOf(orders.place('dropped', apart));
        await world.memory!.advance('61m');

        expect(payloadsIn('out')).toEqual(['alone']);
      });

      test("its service joins the inbox's transaction, so a retry applies the write once", async () => {
        const handle = async (n, context) => {
          await orders.place(`${n} by the service`);
          await context.publish('out', `${n} by the handler`);
          if (context.attempt === 1) fail();
        };
        const { client, orders } = await start(inbox(handle, {}, DeadLetter({ retry: ['1m'] })));

        await Promise.all([0, 1, 2, 0].map((n) => client.publish('q', n, { messageId: `m${n}` })));
        await world.memory!.advance('3m');

        expect((await site.notes()).sort()).toEqual(range(3).map((n) => `${n} by the service`));
        expect(payloadsIn('out').sort()).toEqual(
          range(3).flatMap((n) => [`${n} by the handler`, `${n} by the service`]),
        );
      });
    },
    inMemory,
  );
}

describeWithPostgres(
  "the adapter's transaction function",
  (world, site) => {
    test('cannot turn a failure into a success by swallowing it', async () => {
      const transaction = (work) => db.transaction(work).catch(() => {});
      const { client, db } = await site.start({ adapter: { transaction }, controllers: inbox(() => fail()) });

      await client.publish('q', 1);

      await world.expectDepth('q.dlq', 1);
      expect(await site.count('inbox')).toBe(0);
    });

    test.each([
      ['never calls work', async () => {}, 'must call work'],
      ['gives the pool', (work, db) => work(db.root), 'must call work with a client of pg'],
      [
        'forgets BEGIN',
        (work, db) => db.root.connect().then((tx) => work(tx).finally(tx.release)),
        'transaction blocks',
      ],
    ])('loses no message if it %s', async (_, broken, reason) => {
      let isMended = false;
      const transaction = (work) => (isMended ? db.transaction(work) : broken(work, db));
      const handle = (_payload, context) => context.publish('out', isMended);
      const { client, db } = await site.start({ options, adapter: { transaction }, controllers: inbox(handle) });

      await client.publish('q', 1);
      await world.until(() => expect(world.logger.text).toContain(reason));
      isMended = true;

      expect((await world.take('out'))[0].json).toBe(true);
    });
  },
  inMemory,
);

describeWithPostgres(
  '@nestjs/cqrs',
  (world, site) => {
    class Placed {
      constructor(readonly n: number) {}
    }
    class Order extends AggregateRoot {}
    const sent = () => world.memory!.messages('out').map(({ payload }) => payload);

    test("an aggregate's events commit with the handler, or with the application's transaction", async () => {
      const place = (n, where) => {
        const order = app.get(EventPublisher).mergeObjectContext(new Order());
        order.apply(new Placed(n));
        return order.commit(where);
      };
      const handle = async (n, context) => {
        await place(n, context);
        if (n % 2) fail();
      };
      const imports = [CqrsModule.forRoot()];
      const { app, client, db } = await site.start({ options, imports, controllers: inbox(handle) });
      // As the manual has it.
      const publish = (event, where) =>
        where instanceof RabbitContext ? where.publish('out', event) : client.publish('out', event, { outbox: where });
      app.get(EventBus).publisher = {
        publish,
        async publishAll(events, where) {
          for (const event of events) await publish(event, where);
        },
      };

      await Promise.all(range(40).map((n) => client.publish('q', n)));
      await db.transaction(async (tx) => place(40, tx));
      await failureOf(db.transaction(async (tx) => (await place(41, tx), fail())));
      await world.memory!.idle({ timeout: '20s' });

      expect(
        sent()
          .map(({ n }) => n)
          .sort((a, b) => a - b),
      ).toEqual(range(21).map((n) => 2 * n));
    });

    test("an event handler's plain publish, while the @Inbox handler commits, arrives or is reported", async () => {
      @EventsHandler(Placed)
      class Forward {
        async handle({ n }) {
          // From before the handler's end until after its commit.
          for (let left = n % 8; left > 0; left--) await db.execute(db.root, 'select 1');
          await client.publish('out', n);
        }
      }
      const handle = (n) => void app.get(EventBus).publish(new Placed(n));
      const definition = { options, imports: [CqrsModule.forRoot()], providers: [Forward], controllers: inbox(handle) };
      const { app, client, db } = await site.start(definition);
      const reported = new Map<number, string>();
      app.get(UnhandledExceptionBus).subscribe(({ cause, exception }) => reported.set(cause.n, exception.message));

      await Promise.all(range(40).map((n) => client.publish('q', n)));

      await world.until(() => expect([...sent(), ...reported.keys()].sort()).toEqual(range(40).sort()));
      expect(reported.get(0)).toMatch(/context\.publish.*outbox: false/);
      expect(sent().length).toBeGreaterThan(0);
    });
  },
  inMemory,
);
