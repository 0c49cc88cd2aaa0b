import { expect, test } from '@jest/globals';
import { context, metrics, propagation, trace } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { NodeTracerProvider } from '@opentelemetry/sdk-trace-node';
import { RabbitClient, RabbitHealthIndicator, RabbitModule, getRabbitClientToken } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { warren } from '../cli/warren.js';
import { range } from '../support/handlers.js';
import { LIBRARIES, type Library } from '../support/postgres/libraries.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { failureOf } from '../support/waiting.js';

const describeWithPostgres = withPostgres();
const options = { queues: ['q'] };

class Reader extends MetricReader {
  async onForceFlush() {}
  async onShutdown() {}
}

describeWithPostgres(
  'the tables',
  (world, site) => {
    test('are made once when instances of every library start together', async () => {
      await site.query(`alter database ${site.name} set default_transaction_isolation = 'repeatable read'`);
      const libraries: Library[] = [];
      for (const open of Object.values(LIBRARIES)) libraries.push(await open(site.url, 2));
      for (const db of libraries) world.onClose(() => db.close());

      await Promise.all(libraries.map((db) => world.start({ options: { database: db.adapter() } })));

      expect(await site.query('select version from warren.warren_version')).toEqual([{ version: 1 }, { version: 2 }]);
    }, 60_000);

    test('come from "warren sql" for a role that may create nothing', async () => {
      await site.query(`create role ${site.name} login`);
      const url = site.server.urlOf(site.name, { user: site.name });
      const start = (migrate: boolean) => site.start({ url, options, adapter: { schema: 'My "mail"', migrate } });
      expect((await failureOf(start(false))).message).toContain(String.raw`warren sql --schema "My \"mail\""`);
      expect((await failureOf(start(true))).message).toMatch(/Cannot prepare the outbox tables.*permission denied/);

      await site.query((await warren(['sql', '--schema', 'My "mail"'])).stdout);
      await site.query(`grant usage on schema "My ""mail""" to ${site.name};
        grant select, insert, update, delete on all tables in schema "My ""mail""" to ${site.name}`);

      for (const migrate of [false, true]) await (await start(migrate)).send('q', migrate, { partitionKey: 'k' });
      await world.expectDepth('q', 2);
      expect(JSON.parse((await warren(['sql', '--from', '2', '--json'])).stdout)).toEqual({
        version: 2,
        statements: [],
      });
      expect((await warren(['sql', '--from', '3'])).stderr).toContain('--from must be at most 2');
    });

    test('of a later release are refused', async () => {
      await (await site.start()).close();
      await site.query('insert into warren.warren_version values (3)');
      expect((await failureOf(site.start())).message).toContain('has version 3 of the outbox tables');
    });

    test('of version 1 are read as they were written', async () => {
      await site.start({ options });
      const envelope = `{"exchange":"","routingKey":"q","mandatory":true,"properties":{"messageId":"m","deliveryMode":2,
        "headers":{"a":[1,{"bytes":"AP8="}],"b":{"table":{"bytes":"text"}}}}}`;
      await site.query(
        "insert into warren.warren_outbox_delayed (due_at, connection, message_id, envelope, body) values (1, '', 'm', $1, '7')",
        [envelope],
      );

      const [{ json, properties }] = await world.take('q');

      expect(json).toBe(7);
      expect(properties).toMatchObject({
        messageId: 'm',
        headers: { a: [1, Buffer.from([0, 255])], b: { bytes: 'text' } },
      });
    });

    test('keep the messages of two connections apart', async () => {
      const db = await LIBRARIES.pg(site.url, 5);
      world.onClose(() => db.close());
      const [database, broker] = [db.adapter(), new MemoryBroker()];
      const { app, client } = await world.start({
        options: { ...options, database },
        imports: [RabbitModule.forRoot({ ...options, name: 'other', broker, database })],
      });

      await db.transaction(async (outbox) => {
        await client.publish('q', 'unnamed', { outbox });
        await app.get<RabbitClient>(getRabbitClientToken('other')).publish('q', 'other', { outbox });
      });

      await Promise.all([broker.idle(), world.memory!.idle()]);
      expect(world.memory!.messages('q')).toMatchObject([{ payload: 'unnamed' }]);
      expect(broker.messages('q')).toMatchObject([{ payload: 'other' }]);
    });

    test('keep a row that can be neither sent nor parked, out of the way of the others', async () => {
      const { app, send } = await site.start({ options: { ...options, limits: { bodySize: 2 ** 25 } } });
      await send('q', Buffer.alloc(2 ** 24 + 1));
      await site.query("insert into warren.warren_outbox (due_at, connection, envelope, body) values (1, '', '{', '')");
      await send('q', 1);

      await world.expectDepth('q', 1);
      const health = () => app.get(RabbitHealthIndicator).check().rabbitmq;
      await world.until(() => expect(health().outbox).toEqual({ backlog: 0, age: 0, stuck: 2 }));
      expect(world.logger.text).toContain('can be neither sent nor parked');
    });

    test('lose old inbox records, and only those', async () => {
      await site.start();
      await site.query(
        `insert into warren.warren_inbox
        select case when n = 0 then $1::bigint else 1 end, 'q', n from generate_series(0, 3500) as n`,
        [world.now() + 3_600_000],
      );
      await world.until(async () => expect(await site.count('inbox')).toBe(1));
      expect(await site.query('select message_id from warren.warren_inbox')).toEqual([{ message_id: '0' }]);
    });
  },
  inMemory,
);

describeWithPostgres(
  'the outbox',
  (world, site) => {
    test('shows its backlog and age in health and metrics, and keeps the trace of the call', async () => {
      const reader = new Reader();
      metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
      new NodeTracerProvider().register();
      world.onClose(() => [trace, metrics, context, propagation].forEach((api) => api.disable()));
      const { app, send } = await site.start({ options });
      const outbox = () => app.get(RabbitHealthIndicator).check().rabbitmq.outbox!;
      world.goAway();

      const traceId = await trace
        .getTracer('test')
        .startActiveSpan('http', (span) => send('q', 1).then(() => span.spanContext().traceId));
      await send('q', 2);
      await send('q', 'not due', { delay: '1d' });
      await world.pass(60_000);

      await world.until(() => expect(outbox().backlog).toBe(2));
      expect(Math.floor(outbox().age / 60_000)).toBe(1);
      const collected = (await reader.collect()).resourceMetrics.scopeMetrics.flatMap(
        (scope) => scope.metrics as any[],
      );
      const gauge = (name) => collected.find(({ descriptor }) => descriptor.name === name).dataPoints[0].value;
      expect(gauge('warren.outbox.backlog')).toBe(2);
      expect(Math.floor(gauge('warren.outbox.age') / 60)).toBe(1);

      world.comeBack();
      expect((await world.take('q'))[0].properties.headers!.traceparent).toContain(traceId);
      await world.until(() => expect(outbox()).toEqual({ backlog: 0, age: 0, stuck: 0 }));
    });

    test('outlives a database restart with every library, and repeats nothing that was confirmed meanwhile', async () => {
      const libraries = Object.keys(LIBRARIES);
      const instances: Awaited<ReturnType<typeof site.start>>[] = [];
      for (const library of libraries)
        instances.push(await site.start({ library, options, adapter: { schema: library } }));
      const health = () => instances.map(({ app }) => app.get(RabbitHealthIndicator).check().rabbitmq);
      world.memory!.block();
      for (const [index, { send }] of instances.entries()) await send('q', index);
      for (const library of libraries)
        await world.until(
          async () =>
            (await site.query(`select from "${library}".warren_outbox_lease where expires_at > now()`)).length === 1,
        );

      await site.server.stop();
      try {
        world.memory!.unblock();
        await world.until(() => {
          for (const { message } of health()) expect(message).toContain('The outbox relay cannot use the database');
        });
      } finally {
        await site.server.start();
      }

      await world.until(() => health().every(({ status }) => status === 'up'));
      for (const [index, { send }] of instances.entries()) await send('q', libraries.length + index);
      await world.memory!.idle();
      const payloads = world.memory!.messages<number>('q').map(({ payload }) => payload);
      expect(payloads.sort((a, b) => a - b)).toEqual(range(2 * libraries.length));
    }, 60_000);
  },
  inMemory,
);
