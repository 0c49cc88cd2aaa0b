import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { Payload } from '@nestjs/microservices';
import { connect } from 'amqplib';
import { QueueConsumer, RabbitHealthIndicator, RpcHandler, StreamConsumer } from 'nestjs-warren';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { startCluster } from '../support/rabbit/cluster.js';
import { ctl } from '../support/rabbit/ctl.js';
import { describeOnVersions, newest } from '../support/rabbit/suites.js';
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

    test.each([
      ['a group', 'reporting'],
      ['a lone reader', undefined],
    ])(
      'starts %s on a node that has no replica of its stream yet, and reads once it has',
      async (_, group) => {
        const [home, , other] = cluster.nodes;
        const stream = `history.${group}`;
        const connection = await connect(home.url);
        const channel = await connection.createConfirmChannel();
        await channel.assertQueue(stream, { arguments: { 'x-queue-type': 'stream', 'x-initial-cluster-size': 1 } });
        channel.sendToQueue(stream, Buffer.from('"before"'), { contentType: 'application/json' });
        await channel.waitForConfirms();
        await connection.close();

        const reader = recorder();
        const { app } = await world.start({
          controllers: [controllerWith(StreamConsumer({ stream, group, from: 'first' }), reader)],
          options: { url: other.url },
        });
        const health = () => app.get(RabbitHealthIndicator).check().rabbitmq;
        expect(health()).toMatchObject({
          status: 'down',
          message: expect.stringMatching(/no running replica.*add_replica/),
        });

        await ctl(home, 'eval', `rabbit_stream_queue:add_replica(<<"/">>, <<"${stream}">>, '${other.name}').`);
        await world.until(() => expect(reader.payloads()).toEqual(['before']), 60_000);
        await world.until(() => expect(health().status).toBe('up'));
      },
      120_000,
    );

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
