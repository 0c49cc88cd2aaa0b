// One private node for each version, with tight limits, which the tests also block and restart.
import { expect, test } from '@jest/globals';
import { MessagePattern } from '@nestjs/microservices';
import { PublishError, RabbitHealthIndicator, RabbitModule, RpcHandler, type RabbitContext } from 'nestjs-warren';
import { lastValueFrom } from 'rxjs';
import { controllerOf } from '../support/handlers.js';
import { AmqpBroker } from '../../lib/broker/amqp/amqp-broker.js';
import { expectNodeAckTimeout } from '../conformance/node-ack-timeout.js';
import { MODELLED, Rig } from '../conformance/suite.js';
import { describeOnVersions } from '../support/rabbit/suites.js';
import { deferred, failureOf, sleep } from '../support/waiting.js';
import { ascending, NODE_START, PATIENCE, privateWorld, range } from './support.js';

const LARGEST_MESSAGE = 100_000;
const FRAME = 8192;

describeOnVersions('a strict node', (version) => {
  const world = privateWorld(() => ({
    version,
    config: [`max_message_size = ${LARGEST_MESSAGE}`, `frame_max = ${FRAME}`, 'consumer_timeout = 2000'],
    // By default acks are checked once a minute, and a hop that fails while the node boots is repeated after three.
    advancedConfig: `[{rabbit, [
      {channel_tick_interval, 200}, {quorum_tick_interval, 200}, {dead_letter_worker_publisher_confirm_timeout, 1000}
    ]}].`,
  }));

  (MODELLED.includes(version) ? test : test.skip)('times out an ack as the memory broker does', async () => {
    const rig = await new Rig(new AmqpBroker([world.vhost.url]), version).start();
    world.onClose(() => rig.disconnect());
    await expectNodeAckTimeout(rig, 2000);
  });

  test('that times out an ack has the consumer restored, the late ack discarded and the message parked with the cure', async () => {
    const { client, server, close } = await world.start();
    const deliveries: RabbitContext[] = [];
    const events: string[] = [];
    for (const name of ['cancel', 'consume', 'disconnect'] as const) client.on(name, () => events.push(name));
    const late = deferred();
    await server.subscribe('jobs', (_, context) => (deliveries.push(context) === 1 ? late.promise : undefined));
    await client.publish('jobs', 'slow');

    await world.until(() => deliveries[0]?.signal.aborted === true, PATIENCE);
    await world.until(() => events.length === 3);
    late.resolve();
    await client.publish('jobs', 'next');
    await world.expectDepth('jobs.dlq', 1);
    await world.until(() => deliveries.length === 2);
    expect(deliveries.map(({ content }) => content.toString())).toEqual(['"slow"', '"next"']);
    expect((await client.stats('jobs')).consumers).toBe(1);

    await close();
    expect(events).toEqual(['consume', 'cancel', 'consume']);
    expect(world.logger.text).toMatch(/consumer of "jobs".*timed out/);
    expect(await world.depth('jobs')).toBe(0);
    const [{ properties }] = await world.take('jobs.dlq');
    expect(properties.headers!['warren-dead-error-message']).toMatch(/ack timeout.*consumer_timeout/);
  });

  test('refuses a message over its size limit alone, among hundreds of good ones', async () => {
    const { client, server } = await world.start();
    const received = new Set<number>();
    await server.subscribe<{ index: number }>('jobs', ({ index }) => received.add(index));
    const isHuge = (index: number) => index === 200 || index === 400;
    const results = await Promise.allSettled(
      range(600).map((index) =>
        client.publish('jobs', { index, text: 'x'.repeat(isHuge(index) ? LARGEST_MESSAGE : 1) }),
      ),
    );

    expect(results.map(({ status }) => status === 'rejected')).toEqual(range(600).map(isHuge));
    const { reason } = results[200] as PromiseRejectedResult;
    expect(reason).toBeInstanceOf(PublishError);
    expect(reason).toMatchObject({ outcome: 'refused', message: expect.stringContaining(`size ${LARGEST_MESSAGE}`) });
    await world.until(() => expect(ascending(received)).toEqual(range(600).filter((index) => !isHuge(index))));
  });

  test('fails a publish or transaction over its size limit with no duplicate of any other', async () => {
    const { client } = await world.start({ options: { queues: ['jobs'] } });
    const body = (index: number) =>
      Buffer.alloc(index === 100 ? LARGEST_MESSAGE + 1 : index === 150 ? LARGEST_MESSAGE : 1);
    await Promise.allSettled(range(200).map((index) => client.publish('jobs', body(index))));
    const error = await failureOf(
      client.transaction((tx) => [1, 100].forEach((index) => tx.publish('jobs', body(index)))),
    );
    expect(error).toMatchObject({ outcome: 'refused', message: expect.stringContaining('max_message_size') });
    expect(await world.depth('jobs')).toBe(199);
  });

  test('fails a call whose request, reply or item is over its size limit alone, and says why', async () => {
    const goOn = deferred();
    const text = (length: number) => 'x'.repeat(length);
    async function* items(lengths: number[]) {
      for (const length of lengths) yield length === 0 ? await goOn.promise.then(() => '') : text(length);
    }
    const Handlers = controllerOf({
      sized: [RpcHandler('sized'), text],
      slow: [RpcHandler('slow'), (value) => goOn.promise.then(() => value)],
      items: [RpcHandler('items'), items],
      pattern: [MessagePattern('sized'), text],
    });
    const { app, client } = await world.start({
      options: { patterns: { queue: 'legacy' } },
      imports: [RabbitModule.registerClient({ name: 'nest', envelope: 'nest', queue: 'legacy' })],
      controllers: [Handlers],
    });
    const others = Promise.all(range(50).map((index) => client.request('slow', index)));
    const stream = client.stream('items', [1, 2, 0, 50_000, 3]);
    await stream.next();

    const tooLarge = /max_message_size.*100000/;
    await expect(client.request('sized', LARGEST_MESSAGE)).rejects.toThrow(tooLarge);
    await expect(client.request('slow', text(LARGEST_MESSAGE))).rejects.toThrow(tooLarge);
    await expect(lastValueFrom(app.get('nest').send('sized', LARGEST_MESSAGE))).rejects.toMatch(tooLarge);
    const broken = client.stream('items', [1, 2, LARGEST_MESSAGE, 4]);
    expect([(await broken.next()).value, (await broken.next()).value]).toEqual(['x', 'xx']);
    await expect(broken.next()).rejects.toThrow(tooLarge);

    goOn.resolve();
    expect(await others).toEqual(range(50));
    const lengths: number[] = [];
    for await (const item of stream) lengths.push((item as string).length);
    expect(lengths).toEqual([2, 0, 50_000, 3]);
    expect(world.logger.problems).toEqual(Array(3).fill(expect.stringMatching(tooLarge)));
  });

  test('with small frames refuses headers that cannot fit before they cost the connection', async () => {
    const { client } = await world.start({ options: { queues: ['jobs'] } });
    const [error] = await Promise.all([
      failureOf(client.publish('jobs', 1, { headers: { note: 'x'.repeat(FRAME) } })),
      client.publish('jobs', 2),
    ]);
    expect(error).toMatchObject({ name: 'PublishError', outcome: 'not-sent', message: expect.stringMatching(/frame/) });
    expect(await world.depth('jobs')).toBe(1);
    expect(world.logger.problems).toEqual([]);
  });

  test.each([1000, 5000])(
    'with small frames retries and parks a message with %i bytes of headers and a long error',
    async (size) => {
      const { client, server } = await world.start();
      const note = 'x'.repeat(size);
      const notes: unknown[] = [];
      await server.subscribe({ queue: 'jobs', deadLetter: { retry: [110] } }, (_, { headers }) => {
        notes.push(headers.note);
        throw new Error(`Declined: ${'é'.repeat(100_000)}`);
      });
      await client.publish('jobs', 1, { headers: { note } });

      await world.expectDepth('jobs.dlq', 1);
      const [letter] = await client.deadLetters('jobs').peek();
      expect(letter).toMatchObject({ payload: 1, deadLetter: { reason: 'rejected', queue: 'jobs' } });
      expect([...notes, letter!.headers.note].map((each) => each === note)).toEqual([true, true, true]);
      expect(letter!.deadLetter).toMatchObject({
        attempts: 2,
        error: { message: expect.stringMatching(/^Declined: é/) },
      });
      expect(world.logger.text).not.toContain('was lost');
    },
  );

  test('with small frames parks a message whole, rather than retry it without a header that leaves no room', async () => {
    const { client, server } = await world.start();
    const note = 'x'.repeat(7000);
    let attempts = 0;
    await server.subscribe({ queue: 'jobs', deadLetter: { retry: [110] } }, () => {
      throw new Error(`Declined on attempt ${++attempts}`);
    });
    await client.publish('jobs', 1, { headers: { note } });

    await world.expectDepth('jobs.dlq', 1);
    const [letter] = await client.deadLetters('jobs').peek();
    expect([attempts, letter!.headers.note === note]).toEqual([1, true]);
    expect(world.logger.text).toMatch(/headers/);
  });

  test('under a memory alarm looks at dead letters only where a requeue counts against no limit', async () => {
    const { client } = await world.start({ options: { queues: ['jobs'] } });
    await client.publish('jobs.dlq', 1);
    const letters = client.deadLetters('jobs');
    await world.node.setMemoryAlarm(true);
    try {
      if (world.version >= '4.3') expect(await letters.peek()).toMatchObject([{ payload: 1 }]);
      else await expect(letters.peek()).rejects.toThrow(/blocking publishes.*None was touched/);
    } finally {
      await world.node.setMemoryAlarm(false);
    }
    await world.until(async () => expect(await letters.peek()).toMatchObject([{ payload: 1 }]));
  }, 60_000);

  test('under a memory alarm shows as blocked, times publishes out, takes acks, and lets an application close', async () => {
    const { app, client, server } = await world.start({ options: { queues: ['jobs', 'outbox'] } });
    const leaving = await world.start({ options: { drainTimeout: '1h' } });
    await Promise.all(range(500).map((index) => client.publish('jobs', index)));
    await leaving.client.publish('jobs', 500);
    const statuses: string[] = [];
    client.status.subscribe((status) => statuses.push(status));

    let caught;
    await world.node.setMemoryAlarm(true);
    try {
      // The broker blocks a connection only once it has published.
      caught = client.publish('outbox', 'caught', { timeout: '1h' });
      const abandoned = failureOf(leaving.client.publish('jobs.dlq', 'abandoned', { timeout: '1h' }));
      await world.until(() => statuses.includes('blocked'));
      expect(app.get(RabbitHealthIndicator).check().rabbitmq).toMatchObject({ status: 'down', blocked: true });
      expect(await failureOf(client.publish('outbox', 'late', { timeout: 100 }))).toMatchObject({
        outcome: 'not-sent',
        message: expect.stringContaining('blocking publishes'),
      });

      // Five times the prefetch, so the acks must be getting through.
      const handled = new Set();
      await server.subscribe('jobs', (index) => handled.add(index));
      await world.until(() => expect(handled.size).toBe(501));

      await leaving.close();
      expect(await abandoned).toBeInstanceOf(PublishError);
    } finally {
      await world.node.setMemoryAlarm(false);
    }
    await caught;
    await client.publish('outbox', 'after');
    expect((await world.take('outbox', 2)).map(({ json }) => json)).toEqual(['caught', 'after']);
    expect(statuses).toEqual(['connected', 'blocked', 'connected']);
  }, 60_000);

  test(
    'that is killed keeps messages, retries, delays and dead letters, which wait until an application is back',
    async () => {
      const wait = 8000;
      const queues = ['waiting', { name: 'reminders', bindings: [{ exchange: 'orders' }] }];
      const failing = await world.start({ options: { queues } });
      const bystander = await world.start({ options: { namespace: 'bystander', queues: ['heartbeats'] } });
      const heard: unknown[] = [];
      await bystander.server.subscribe('heartbeats', (payload) => heard.push(payload));
      const fail = () => Promise.reject(new Error('declined'));
      await failing.server.subscribe({ queue: 'retried', deadLetter: { retry: [wait] } }, fail);
      await failing.server.subscribe('parked', fail);
      for (const queue of ['waiting', 'parked', 'retried']) await failing.client.publish(queue, queue);
      await failing.client.publish('order.due', 'delayed', { exchange: 'orders', delay: wait });
      await world.until(() => world.logger.text.includes('retrying in'));
      await world.expectDepth('parked.dlq', 1);
      await failing.close();
      // A kill could undo the newest declaration: RabbitMQ 3 may keep its commit mark in a write cache for two seconds.
      await sleep(3000);
      expect([await world.depth('retried'), await world.depth('reminders')]).toEqual([0, 0]);

      await world.node.kill();
      const duringOutage = bystander.client.publish('heartbeats', 'A', { timeout: '1h' });
      await world.node.start();
      await Promise.all([duringOutage, bystander.client.publish('heartbeats', 'B')]);
      await world.until(() => expect(heard).toEqual(['A', 'B']));
      await bystander.close();

      await world.until(async () => (await world.depth('warren.v2.due')) === 2, PATIENCE);
      const { client, server } = await world.start();
      expect((await world.take('waiting'))[0]!.json).toBe('waiting');
      const [reminder] = await world.take('reminders');
      expect([reminder!.json, reminder!.exchange, reminder!.routingKey]).toEqual(['delayed', 'orders', 'order.due']);
      const retries: unknown[] = [];
      await server.subscribe('retried', (payload, { attempt }) => retries.push([payload, attempt]));
      await world.until(() => expect(retries).toEqual([['retried', 2]]));
      expect(await client.deadLetters('parked').peek()).toMatchObject([
        { payload: 'parked', deadLetter: { error: { message: 'declined' } } },
      ]);
    },
    NODE_START,
  );
});
