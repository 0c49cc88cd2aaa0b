import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { Payload } from '@nestjs/microservices';
import { connect } from 'amqplib';
import { QueueConsumer, RabbitHealthIndicator, RpcHandler, StreamConsumer } from 'nestjs-warren';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { startCluster } from '../support/rabbit/cluster.js';
import { ctl } from '../support/rabbit/ctl.js';
import { describeOnVersions, newest } from '../support/rabbit/suites.js';
import { deferred } from '../support/waiting.js';
import { World } from '../support/world.js';
import { NODE_START, PATIENCE } from './support.js';

describeOnVersions(
  'a cluster that loses a node',
  (version) => {
    const world = new World();
    let cluster;
    beforeAll(async () => void (cluster = await startCluster({ version })), NODE_START);
    afterEach(() => world.close());
    afterAll(() => cluster?.dispose());

    /** A stream with one message, and a replica on the first node alone. */
    async function streamOnOneNode(stream: string) {
      const [home, , other] = cluster.nodes;
      const connection = await connect(home.url);
      world.onClose(() => connection.close());
      const channel = await connection.createConfirmChannel();
      await channel.assertQueue(stream, { arguments: { 'x-queue-type': 'stream', 'x-initial-cluster-size': 1 } });
      const write = (text: string) => {
        channel.sendToQueue(stream, Buffer.from(JSON.stringify(text)), { contentType: 'application/json' });
        return channel.waitForConfirms();
      };
      await write('before');
      const change = (action: string) => () =>
        ctl(home, 'eval', `rabbit_stream_queue:${action}(<<"/">>, <<"${stream}">>, '${other.name}').`);
      const readOn = async ({ url }, options, reader = recorder()) => {
        const controllers = [controllerWith(StreamConsumer({ stream, ...options }), reader)];
        const { app, close } = await world.start({ controllers, options: { url } });
        return {
          close,
          payloads: () => reader.payloads(),
          health: () => app.get(RabbitHealthIndicator).check().rabbitmq,
        };
      };
      return { home, other, write, readOn, addReplica: change('add_replica'), deleteReplica: change('delete_replica') };
    }

    const LACKS_REPLICA = { status: 'down', message: expect.stringMatching(/no running replica.*add_replica/) };

    test('starts readers on a node that has no replica of their stream yet, and they skip nothing once it has', async () => {
      const { other, write, readOn, addReplica } = await streamOnOneNode('late');
      const [all, ...news] = [
        await readOn(other, { group: 'reporting' }),
        await readOn(other, { group: 'alerts', from: 'next' }),
        await readOn(other, {}),
      ];
      for (const reader of [all, ...news]) expect(reader.health()).toMatchObject(LACKS_REPLICA);
      await write('meanwhile');

      await addReplica();
      await world.until(() => expect(all.payloads()).toEqual(['before', 'meanwhile']), 60_000);
      for (const reader of news) await world.until(() => expect(reader.payloads()).toContain('meanwhile'), 60_000);
      await world.until(() => expect([all, ...news].map(({ health }) => health().status)).toEqual(['up', 'up', 'up']));
    }, 180_000);

    test('lets a group read on a node that has a replica, when its reader loses its own or never had one', async () => {
      const { home, other, write, readOn, addReplica, deleteReplica } = await streamOnOneNode('moving');
      const options = { group: 'billing', from: { offset: 0 } };
      const away = await readOn(other, options);
      await world.until(() => expect(away.health()).toMatchObject(LACKS_REPLICA), PATIENCE);
      const first = await readOn(home, options);
      await world.until(() => expect(first.payloads()).toEqual(['before']), PATIENCE);

      await addReplica();
      await first.close();
      await write('on the replica');
      await world.until(() => expect(away.payloads()).toEqual(['on the replica']), 60_000);

      const second = await readOn(home, options);
      await deleteReplica();
      await world.until(() => expect(away.health()).toMatchObject(LACKS_REPLICA), PATIENCE);
      await write('after');
      await world.until(() => expect(second.payloads()).toEqual(['after']), PATIENCE);
    }, 180_000);

    test('reads on beside a long handler when its replica comes back', async () => {
      const { other, write, readOn, addReplica, deleteReplica } = await streamOnOneNode('flapping');
      await addReplica();
      const longJob = deferred();
      const handler = recorder((text) => (text === 'before' ? longJob.promise : undefined));
      const reader = await readOn(other, { group: 'exports', concurrency: 2 }, handler);
      await world.until(() => expect(reader.payloads()).toEqual(['before']), 60_000);

      await deleteReplica();
      await world.until(() => expect(reader.health()).toMatchObject(LACKS_REPLICA), PATIENCE);
      await addReplica();
      await write('after');
      await world.until(() => expect(reader.payloads()).toEqual(['before', 'after']), 60_000);
      longJob.resolve();
    }, 180_000);

    // RabbitMQ 4 takes over a minute to refuse the declaration of a classic queue whose node is gone.
    test('keeps its quorum queues served, and new instances booting, while the classic queue of an RPC handler is away with that node', async () => {
      const received: unknown[] = [];

      @Controller()
      class Service {
        @RpcHandler('echo')
        echo(@Payload() payload) {
          return payload;
        }

        @QueueConsumer('jobs')
        run(@Payload() payload) {
          received.push(payload);
        }
      }

      const url = cluster.nodes.map((node) => node.url);
      const { client } = await world.start({ controllers: [Service], options: { url } });
      // A classic queue lives on the node that it was declared through.
      const [home] = cluster.nodes;
      await home.kill();
      await client.publish('jobs', 'without the node', { timeout: PATIENCE });
      await world.until(() => expect(received).toContain('without the node'), PATIENCE);

      const { app } = await world.start({ controllers: [Service], options: { url: url.slice(1) } });
      const health = () => app.get(RabbitHealthIndicator).check().rabbitmq;
      expect(health()).toMatchObject({
        status: 'down',
        consumers: { echo: 'recovering', jobs: 'consuming' },
        message: expect.stringMatching(/"echo".*Start that node again/),
      });

      await home.start();
      await world.until(() => expect(health().status).toBe('up'), 90_000);
      await world.until(
        async () => expect(await client.request('echo', 'back', { timeout: 1000 })).toBe('back'),
        90_000,
      );
    }, 240_000);

    test('relays and publishes on while thousands of delays fall due for a quorum queue that has lost its majority', async () => {
      const [node, , away] = cluster.nodes;
      const connection = await connect(away.url);
      const alone = { 'x-queue-type': 'quorum', 'x-quorum-initial-group-size': 1 };
      await (await connection.createChannel()).assertQueue('alone', { arguments: alone });
      await connection.close();
      const healthy = recorder();
      const { client, server } = await world.start({
        controllers: [controllerWith(QueueConsumer('healthy'), healthy)],
        options: { url: node.url },
      });
      // A channel that has not used the queue before would be refused at once.
      await client.publish('alone', 'before', { delay: 1 });
      await world.until(async () => expect(await client.stats('alone')).toMatchObject({ messages: 1 }));
      await away.kill();

      await Promise.all(range(2000).map((number) => client.publish('alone', number, { delay: '1s' })));
      await client.publish('healthy', 'delayed', { delay: '2s' });
      await world.until(() => expect(world.logger.text).toMatch(/"alone".*no answer/), PATIENCE);
      await client.publish('healthy', 'plain', { timeout: PATIENCE });
      await world.until(() => expect(new Set(healthy.payloads())).toEqual(new Set(['delayed', 'plain'])), PATIENCE);

      await away.start();
      const arrived = new Set();
      await world.until(() => client.stats('alone'), 90_000);
      await server.subscribe('alone', (payload) => arrived.add(payload));
      await world.until(() => expect(arrived).toEqual(new Set(['before', ...range(2000)])), 90_000);
    }, 240_000);
  },
  { only: newest },
);
