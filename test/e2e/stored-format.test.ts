// Users' brokers hold these names, arguments and headers. A release must keep reading them, so this file only grows.
import { expect, test } from '@jest/globals';
import { DeadLetter, QueueConsumer, RpcHandler } from 'nestjs-warren';
import { controllerOf, controllerWith, fail, recorder } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

const SAFE = { 'x-queue-type': 'quorum', 'x-dead-letter-strategy': 'at-least-once', 'x-overflow': 'reject-publish' };
const UNLIMITED = { 'x-queue-type': 'quorum', 'x-delivery-limit': 2147483647, 'x-overflow': 'reject-publish' };

const RETRY = { 'warren-attempt': 2, 'warren-exchange': 'e', 'warren-routing-key': 'k' };
const SAVED = { 'warren-cc': ['other'], 'warren-expiration': '60000' };
const V1_DELAY = { 'warren-delay-1': '2', 'warren-delay-0': '0', 'warren-delay-to': '' };
const DELAY = { 'warren-delay-to': '', 'warren-delay-key': 'q', 'warren-delay-due': 1_700_000_000_000 };
const DEAD = {
  'warren-dead-reason': 'rejected',
  'warren-dead-queue': 'q',
  'warren-dead-exchange': 'e',
  'warren-dead-routing-key': 'k',
  'warren-dead-attempts': 2,
  'warren-dead-time': '2027-01-01T00:00:00.000Z',
  'warren-dead-error-name': 'Error',
  'warren-dead-error-message': 'boom',
  'warren-dead-error-stack': 'Error: boom',
};

describeOnBrokers('the stored format', (world) => {
  const consumer = (retry) => [QueueConsumer({ queue: 'q', exchange: 'e' }), DeadLetter({ retry })];

  test('the generated topology has these names and arguments', async () => {
    const { server } = await world.start({
      controllers: [controllerOf({ q: [consumer([20_020])], r: [RpcHandler('r')] })],
    });
    const { exchanges, queues, bindings } = server.topology();
    const waiting = {
      ...UNLIMITED,
      ...SAFE,
      'x-dead-letter-exchange': '',
      'x-dead-letter-routing-key': 'warren.v2.due',
    };

    expect(Object.fromEntries(queues.map((queue) => [queue.name, queue.arguments]))).toEqual({
      q: {
        ...SAFE,
        'x-delivery-limit': 2147483647,
        'x-dead-letter-exchange': '',
        'x-dead-letter-routing-key': 'q.dlq',
      },
      'q.dlq': UNLIMITED,
      r: { 'x-queue-type': 'classic' },
      'warren.parked': UNLIMITED,
      'warren.v2.delay.1000ms': { ...waiting, 'x-message-ttl': 950 },
      'warren.v2.delay.20000ms': { ...waiting, 'x-message-ttl': 19_950 },
      'warren.v2.due': { ...waiting, 'x-dead-letter-routing-key': 'warren.parked' },
    });
    expect(exchanges.map(({ name, type }) => `${name} ${type}`)).toEqual(['e topic']);
    expect(bindings.map(({ source, destination }) => [source, destination])).toEqual([['e', 'q']]);
  });

  test.each([
    ['v1', 'warren.v1.due', 'q', V1_DELAY],
    ['v2', '', 'warren.v2.due', DELAY],
  ])('a due retry of format %s and a dead letter are read', async (_format, exchange, key, delay) => {
    const handle = recorder();
    const { client } = await world.start({ controllers: [controllerWith(consumer([20]), handle)] });
    // As "warren migrate" binds it.
    await world.declareExchange('warren.v1.due', 'fanout');
    await world.raw((channel) =>
      channel.bind({
        source: 'warren.v1.due',
        destination: 'warren.v2.due',
        destinationType: 'queue',
        routingKey: '',
        arguments: {},
      }),
    );
    await world.send(key, '1', { headers: { ...RETRY, ...SAVED, ...delay } }, exchange);
    await world.send('q.dlq', '2', { headers: { ...DEAD, ...SAVED } });
    const original = {
      exchange: 'e',
      routingKey: 'k',
      headers: { CC: ['other'] },
      properties: { expiration: '60000' },
    };

    await world.until(() => expect(handle.calls).toMatchObject([{ payload: 1, context: { ...original, attempt: 2 } }]));
    const error = { name: 'Error', message: 'boom', stack: 'Error: boom' };
    await world.expectDepth('q.dlq', 1);
    expect(await client.deadLetters('q').peek()).toMatchObject([
      {
        ...original,
        deadLetter: { reason: 'rejected', queue: 'q', attempts: 2, time: new Date(DEAD['warren-dead-time']), error },
      },
    ]);
  });

  test("a waiting message repeats its queue's TTL, which does not follow it to its destination", async () => {
    const handle = recorder();
    const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('q'), handle)] });
    await client.publish('q', 'waits', { delay: '20s', ttl: '1m' });
    await client.publish('q', 'arrives', { delay: '1s' });
    await world.pass(1000);
    await world.until(() => handle.calls.length === 1);

    expect(handle.calls[0].context.properties.expiration).toBeUndefined();
    expect((await world.take('warren.v2.delay.20000ms'))[0].properties.expiration).toBe('19950');
  });

  test('they are written with the same headers', async () => {
    const { client } = await world.start({
      controllers: [
        controllerWith(consumer([0]), (name, context) => (name === 'waits' ? context.retry('9000s') : fail())),
      ],
    });
    for (const name of ['waits', 'dies'])
      await client.publish('k', name, { exchange: 'e', ttl: '1m', headers: { CC: ['other'] } });
    await world.until(() => world.exists('warren.v2.delay.9000000ms'));
    const ours = async (queue: string) =>
      Object.fromEntries(
        Object.entries((await world.take(queue))[0].properties.headers!).filter(([name]) => !name.startsWith('x-')),
      );

    expect(await ours('warren.v2.delay.9000000ms')).toEqual({
      ...RETRY,
      ...SAVED,
      ...DELAY,
      'warren-delay-due': expect.closeTo(world.now() + 9_000_000, -5),
    });
    expect(await ours('q.dlq')).toEqual({
      ...DEAD,
      ...SAVED,
      'warren-dead-time': expect.stringMatching(/Z$/),
      'warren-dead-order': expect.any(Number),
      'warren-dead-error-stack': expect.stringMatching(/^Error: boom\n/),
    });
  });
});
