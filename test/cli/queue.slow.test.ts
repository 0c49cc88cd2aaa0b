import { expect, test } from '@jest/globals';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { controllerOf, fail, range } from '../support/handlers.js';
import { listBindings } from '../support/rabbit/node.js';
import { Worker } from './fixtures/on-call.js';
import { describeOnNodes, onCall } from './on-call.js';

describeOnNodes('warren queue', (world) => {
  const { start, run, json, managed } = onCall(world);
  const bound = (name: string, more = {}) => ({ name, bindings: [{ exchange: 'e' }], ...more });

  test('move keeps the order, the headers and the address by which each message finds its method', async () => {
    const { client, server } = await world.start({ options: { queues: [bound('old'), 'new'] } });
    for (const id of range(30)) await client.publish(`key.${id}`, id, { exchange: 'e', headers: { id }, ttl: '1h' });

    expect((await run('queue', 'move', 'old', 'new', '--dry-run')).stdout).toBe(
      'Would move 30 messages from "old" to "new".\n',
    );
    expect(await json('queue', 'move', 'old', 'new', '--limit', '11')).toMatchObject({ code: 0, moved: 11 });
    await world.expectDepth('old', 19);
    expect(await json('queue', 'move', 'old', 'new')).toMatchObject({ moved: 19 });

    const seen: unknown[] = [];
    await server.subscribe({ queue: 'new', concurrency: 1 }, (id, { exchange, routingKey, headers, properties }) => {
      seen.push([id, exchange, routingKey, headers.id, properties.expiration]);
    });
    await world.until(() => expect(seen).toEqual(range(30).map((id) => [id, 'e', `key.${id}`, id, '3600000'])));
  });

  test('move empties every partition, and keeps the order of each key', async () => {
    const { client, server } = await world.start({ options: { queues: [bound('old', { partitions: 3 }), 'new'] } });
    for (const id of range(12)) await client.publish('k', id, { exchange: 'e', partitionKey: `${id % 4}` });

    expect(await json('queue', 'move', 'old', 'new')).toMatchObject({ code: 0, moved: 12 });

    const byKey = {};
    await server.subscribe(
      { queue: 'new', concurrency: 1 },
      (id, { partitionKey }) => void (byKey[partitionKey!] ??= []).push(id),
    );
    await world.until(() => expect(byKey).toEqual({ 0: [0, 4, 8], 1: [1, 5, 9], 2: [2, 6, 10], 3: [3, 7, 11] }));
  });

  test('a dead letter that is moved keeps the key that it was published with', async () => {
    const { client, server } = await world.start({ options: { queues: [bound('old'), 'new'] } });
    await client.publish('first.key', 1, { exchange: 'e' });
    await (await client.pull('old'))!.reject();

    expect(await json('queue', 'move', 'old.dlq', 'new')).toMatchObject({ moved: 1 });

    const seen: unknown[] = [];
    await server.subscribe('new', (_, { exchange, routingKey }) => void seen.push([exchange, routingKey]));
    await world.until(() => expect(seen).toEqual([['e', 'first.key']]));
  });

  test("dead letters find their methods from a queue of any name, and from behind a queue's own exchange", async () => {
    await world.declareExchange('dlx', 'fanout');
    await world.declareQueue('alerts', {}, { exchange: 'dlx' });
    await world.declareQueue('legacy', { 'x-dead-letter-exchange': 'dlx', 'x-dead-letter-routing-key': 'dead' });
    const seen: string[] = [];
    const method = (queue: string, routingKey: string, ...others): [MethodDecorator[], any] => [
      [QueueConsumer({ exchange: 'e', routingKey, queue }), ...others],
      (_, context) => (context.deadLetter ? seen.push(`${queue} ${routingKey} ${context.routingKey}`) : fail()),
    ];
    const Handlers = controllerOf({
      a: method('legacy', 'order.*'),
      b: method('legacy', 'refund.*'),
      c: method('own', 'order.*', DeadLetter({ queue: 'failed' })),
      d: method('own', 'refund.*', DeadLetter({ queue: 'failed' })),
    });
    const { client } = await world.start({ controllers: [Handlers] });
    for (const key of ['order.1', 'refund.2']) await client.publish(key, 1, { exchange: 'e' });
    for (const queue of ['alerts', 'failed']) await world.expectDepth(queue, 2);

    await Promise.all([json('queue', 'move', 'alerts', 'legacy'), json('queue', 'move', 'failed', 'own')]);

    const expected = ['legacy', 'own'].flatMap((queue) => [`${queue} order.* order.1`, `${queue} refund.* refund.2`]);
    await world.until(() => expect(seen.sort()).toEqual(expected));
  });

  test('a move that is killed loses nothing', async () => {
    const count = 4000;
    const { client, server } = await world.start({ options: { queues: ['old', 'new'] } });
    await Promise.all(range(count).map((id) => client.publish('old', id)));
    const arrived = new Set();
    const { child, ended } = start(['queue', 'move', 'old', 'new']);
    await server.subscribe('new', (id) => void (arrived.add(id).size === 100 && child.kill('SIGKILL')));

    expect(await ended).toMatchObject({ code: 'SIGKILL' });
    expect(arrived.size).toBeLessThan(count);
    await world.until(async () => expect((await world.raw((channel) => channel.checkQueue('old'))).consumers).toBe(0));
    expect(await run('queue', 'move', 'old', 'new')).toMatchObject({ code: 0 });
    await world.until(() => expect(arrived.size).toBe(count));
  });

  test('what a missing or full queue does not take stays where it was', async () => {
    await world.declareQueue('old');
    await world.declareQueue('small', { 'x-max-length': 2, 'x-overflow': 'reject-publish' });
    for (const id of range(5)) await world.send('old', `${id}`);

    const [missing, full] = await Promise.all([
      run('queue', 'move', 'old', 'typo'),
      run('queue', 'move', 'old', 'small'),
    ]);

    expect(missing).toMatchObject({ code: 4, stderr: 'warren: There is no queue "typo".\n' });
    expect(full.code).toBe(1);
    expect((await world.take('small', 2)).map(({ json }) => json)).toEqual([0, 1]);
    await world.expectDepth('old', 3);
  });

  test('unbind removes only the chosen bindings, and none in a dry run', async () => {
    await (await world.start({ controllers: [Worker] })).close();
    await world.declareQueue('old', {}, { exchange: 'shop', routingKey: 'a/b.#' });
    await world.declareQueue('old', {}, { exchange: 'shop', routingKey: 'c' });
    await world.declareQueue('old', {}, { exchange: 'amq.headers', routingKey: '', arguments: { level: 1.5 } });
    const left = async () =>
      (await listBindings(world.vhost))
        .filter(({ source }) => ['shop', 'amq.headers'].includes(source))
        .map(({ routing_key }) => routing_key)
        .sort();

    const [listed, named, wrong] = await Promise.all([
      json('queue', 'unbind', 'old', '--all', '--dry-run', ...managed()),
      run('queue', 'unbind', 'old', '-e', 'shop', '--key', 'c', '--dry-run'),
      run('queue', 'unbind', 'old', '--key', 'typo', ...managed()),
    ]);
    expect([listed.unbound.length, wrong.code]).toEqual([3, 4]);
    expect(named.stdout).toBe('Would remove the binding of "old" to "shop" with the key "c".\n');
    expect(await left()).toEqual(['', 'a/b.#', 'c', 'entry', 'order.*']);

    await Promise.all([
      run('queue', 'unbind', 'old', '-e', 'shop', '--key', 'c'),
      run('queue', 'unbind', 'ledger', '-e', 'shop', '--key', 'entry'),
    ]);
    expect(await left()).toEqual(['', 'a/b.#', 'order.*']);
    expect(await run('queue', 'unbind', 'old', '--all', ...managed())).toMatchObject({ code: 0 });
    expect(await left()).toEqual(['order.*']);
  });

  test('unbind tells a wrong queue from a wrong binding', async () => {
    await world.start({ options: { queues: [bound('old'), 'loose'] } });
    const problemOf = async (...words: string[]) => (await run('queue', 'unbind', ...words, ...managed())).stderr;

    expect(await problemOf('typo', '--all')).toBe('warren: There is no queue "typo".\n');
    expect(await problemOf('loose', '--all')).toBe('warren: "loose" has no bindings.\n');
    expect(await problemOf('old', '-e', 'typo')).toContain('"old" has no such binding');
  });

  test.each(['..', '.'])('unbind removes the key "%s", which a URL would take for a step in its path', async (key) => {
    await world.declareQueue('old', {}, { exchange: 'amq.direct', routingKey: key });
    await world.declareQueue('old', {}, { exchange: 'amq.direct', routingKey: 'kept' });

    expect(await run('queue', 'unbind', 'old', '--key', key, ...managed())).toMatchObject({ code: 0, stderr: '' });
    const left = (await listBindings(world.vhost)).filter(({ source }) => source === 'amq.direct');
    expect(left.map(({ routing_key }) => routing_key)).toEqual(['kept']);
  });
});
