import { expect, test } from '@jest/globals';
import { QueueConsumer, TopologyError } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { Client } from '../conformance/client.js';
import { readStreamDelivery } from '../../lib/message/stream-headers.js';
import { controllerWith } from '../support/handlers.js';
import { failureOf } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const STREAM = { 'x-queue-type': 'stream' };

describeOnBrokers('a stream', (world) => {
  test('is never pulled, purged or browsed, though another application declared it', async () => {
    for (const name of ['log', 'q.dlq']) await world.declareQueue(name, STREAM);
    const { client } = await world.start();
    const letters = client.deadLetters('q');

    for (const call of [() => client.pull('log'), () => letters.peek(), () => letters.purge()]) {
      const error = await failureOf(call());
      expect(error).toBeInstanceOf(TopologyError);
      expect(error.message).toContain('is a stream');
    }
  });

  test('is used with the retention that it has, and refuses a queue consumer and a decimal header', async () => {
    await world.declareQueue('log', { ...STREAM, 'x-max-age': '7D' });
    const { client } = await world.start({ options: { queues: [{ name: 'log', type: 'stream' }] } });
    const headers = { price: { '!': 'decimal', value: { places: 1, digits: 15 } } };

    expect(await world.exists('log.dlq')).toBe(false);
    await expect(client.publish('log', 1, { headers })).rejects.toThrow('cannot store a decimal header');
    await expect(world.start({ controllers: [controllerWith(QueueConsumer('log'))] })).rejects.toThrow('is a stream');
  });

  test('gives back whole the headers that were published to it', async () => {
    const { client } = await world.start({
      options: { queues: [{ name: 'log', type: 'stream', maxLengthBytes: 1e6 }] },
    });
    const headers = { list: [1, null], table: { bytes: 'a' }, bytes: Buffer.from([255]), 'x-exchange': 'e' };
    await client.publish('log', 1, { headers });
    const delivery = await (client as any).runtime.services.connector.withChannel('read', async (channel) => {
      await channel.setPrefetch(1);
      return new Promise((resolve) => channel.consume('log', { arguments: { 'x-stream-offset': 0 } }, resolve));
    });

    expect(readStreamDelivery(delivery)).toEqual({ offset: 0, lostHeaders: [] });
    expect(delivery.properties.headers).toEqual({ ...headers, 'x-stream-offset': 0 });
  });

  test('refuses options that it cannot have', async () => {
    const start = (queue) => world.start({ options: { queues: [{ name: 'log', ...queue }] } });
    await expect(start({ type: 'stream', messageTtl: '1h' })).rejects.toThrow('Use maxAge');
    await expect(start({ type: 'stream', partitions: 2 })).rejects.toThrow('does not support partitions');
    await expect(start({ maxAge: '1h' })).rejects.toThrow('Only a stream has a maxAge');
  });

  test('gets a copy of the headers that it would change, however they are published', async () => {
    await world.declareQueue('q');
    const { client } = await world.start();
    const headers = { list: [1, null], table: { bytes: 'a' }, bytes: Buffer.from([255]), 'x-exchange': 'e' };
    await client.publish('q', 1, { headers });
    await client.transaction((transaction) => transaction.publish('q', 2, { headers }));
    await client.publish('q', 3, { headers: { plain: 1 } });
    await client.publish('q', 4, { headers: { large: Buffer.alloc(30_000) } });
    await client.publish('q', 5, { headers, delay: 1 });
    await world.pass(100);

    const taken = (await world.take('q', 5)).sort((a, b) => a.json - b.json).map((each) => each.properties.headers);
    const read = taken.map((wire) => {
      const properties = { headers: { 'warren-stream-headers': wire['warren-stream-headers'] } };
      return { ...readStreamDelivery({ properties }), headers: properties.headers };
    });
    for (const index of [0, 1, 4]) {
      expect(taken[index]).toMatchObject(headers);
      expect(read[index].headers).toEqual(headers);
    }
    expect(taken[2]).toEqual({ plain: 1 });
    expect(read[3].lostHeaders).toEqual(['large']);
  });
});

test('the memory broker deletes by age on its own clock, and keeps the newest message', async () => {
  const broker = new MemoryBroker();
  const connection = await broker.connect({ address: 0, name: 'test' }, { closed() {}, blocked() {}, unblocked() {} });
  await (await new Client().open(connection)).queue('log', { ...STREAM, 'x-max-age': '1h' });
  await connection.close();
  const retained = () => broker.messages('log').map(({ payload }) => payload);
  await broker.publish('log', 1);
  await broker.advance('40m');
  await broker.publish('log', 2);
  await broker.publish('log', 3);
  expect(retained()).toEqual([1, 2, 3]);
  await broker.advance('40m');
  expect(retained()).toEqual([2, 3]);
  await broker.advance('1d');
  expect(retained()).toEqual([3]);
});
