import { expect, test } from '@jest/globals';
import { Controller, Get, Injectable, Param, Scope, SetMetadata } from '@nestjs/common';
import { DelayedPublish, PublishError, QueueConsumer, TopologyError } from 'nestjs-warren';
import { lastValueFrom, of, toArray } from 'rxjs';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { failureOf } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('delays', (world) => {
  const publisher = (options = {}) =>
    world.start({ transport: false, options: { queues: [{ name: 'q', type: 'classic' }], ...options } });

  test('none is early, and a short one never waits behind a long one', async () => {
    const arrivals: { delay: number; waited: number }[] = [];
    const handle = ({ delay, sent }) => arrivals.push({ delay, waited: world.now() - sent });
    const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('q'), handle)] });
    const delays = [365 * 86_400_000, 60_000, 1203, 1000, 310, 21, 1];

    for (const delay of delays) await client.publish('q', { delay, sent: world.now() }, { delay });
    await world.pass(1203);

    await world.until(() => expect(arrivals.map(({ delay }) => delay).sort((a, b) => b - a)).toEqual(delays.slice(2)));
    expect(arrivals.filter(({ delay, waited }) => waited < delay)).toEqual([]);
  });

  test.each([
    ['direct', { routingKey: 'k' }],
    ['topic', { routingKey: '*' }],
    ['fanout', {}],
    ['headers', { headers: { tenant: 'x' } }],
  ])(
    'through a %s exchange, a consumer in any language sees the message as it was published',
    async (type, binding) => {
      const { client } = await publisher({
        queues: [{ name: 'q', type: 'classic', bindings: [{ exchange: { name: 'e', type }, ...binding }] }],
      });
      const options = {
        exchange: 'e',
        headers: { tenant: 'x' },
        messageId: 'm',
        timestamp: 5,
        priority: 2,
        ttl: '1m',
        userId: 'guest',
        replyTo: 'r',
      };
      await client.publish('k', { id: 1 }, options);
      await client.publish('k', { id: 1 }, { ...options, delay: 110 });
      await world.pass(110);

      const [direct, delayed] = await world.take('q', 2);
      expect({ ...delayed, tag: 0 }).toEqual({ ...direct, tag: 0 });
    },
  );

  test('CC and BCC route when the delay ends', async () => {
    const { client } = await publisher({ queues: ['q', 'cc', 'bcc'].map((name) => ({ name, type: 'classic' })) });
    await client.publish('q', 1, { delay: 10, headers: { CC: ['cc'], BCC: ['bcc'] } });
    for (const queue of ['q', 'cc', 'bcc'])
      expect((await world.take(queue))[0].properties.headers).toEqual({ CC: ['cc'] });
  });

  test('a ttl starts after the delay and does not shorten it', async () => {
    const { client } = await publisher();
    const sent = world.now();
    await client.publish('q', 1, { delay: 600, ttl: 100 });
    await world.pass(700);
    await world.expectDepth('q.dlq', 1);
    expect(world.now() - sent).toBeGreaterThanOrEqual(700);
    expect((await client.deadLetters('q').peek())[0].deadLetter).toMatchObject({ reason: 'expired', queue: 'q' });
  });

  test('deliverAt waits until then, and a past time means now', async () => {
    const { client } = await publisher();
    await client.publish('q', 'later', { deliverAt: new Date(Date.now() + 1500) });
    await client.publish('q', 'past', { deliverAt: 0 });
    expect(await world.depth('q')).toBe(1);
    await world.pass(1500);
    expect((await world.take('q', 2)).map(({ json }) => json)).toEqual(['past', 'later']);
  });

  test('deliverAt keeps its time through an outage', async () => {
    const { client } = await publisher();
    const lost = new Promise((resolve) => client.on('disconnect', resolve));
    world.goAway();
    await lost;
    const published = client.publish('q', 1, { deliverAt: Date.now() + 1000 });
    await world.pass(1000);
    world.comeBack();
    await published;

    await world.expectDepth('q', 1);
    expect(await world.exists('warren.v1.delay.1000ms')).toBe(false);
  });

  test('a consumer that started before the first delay takes over the relay once it sees one', async () => {
    const handle = recorder();
    const { client } = await world.start({
      controllers: [controllerWith(QueueConsumer({ queue: 'in', exchange: 'e' }), handle)],
    });
    const job = await publisher();
    await job.client.publish('k', 1, { exchange: 'e', delay: 500 });
    await job.close();
    await world.pass(1500);
    await world.until(async () =>
      expect([handle.calls.length, (await client.stats('warren.v1.due.e')).consumers]).toEqual([1, 1]),
    );
  });

  test('a bad duration or a missing exchange is refused before anything is sent', async () => {
    const { client } = await publisher();
    const bad = [-1, NaN, Infinity, 'soon', '', '5 weeks', null, '9999d'].map((delay) => ({ delay }));
    for (const options of [...bad, { deliverAt: new Date(NaN) }, { delay: 1, deliverAt: 1 }]) {
      const error = await failureOf(client.publish('q', 1, options as never));
      expect([error instanceof PublishError, error.outcome]).toEqual([true, 'not-sent']);
    }
    await expect(client.publish('k', 1, { exchange: 'misspelt', delay: 1 })).rejects.toThrow(TopologyError);
    expect([await world.exists('warren.v1.due'), await world.exists('warren.v1.due.misspelt')]).toEqual([false, false]);
  });

  test('it arrives although every application is down, and can be delayed a second time', async () => {
    const first = await publisher({ queues: [{ name: 'q', type: 'classic', bindings: [{ exchange: 'e' }] }] });
    await first.client.publish('k', 1, { exchange: 'e', delay: 500 });
    await first.close();
    await world.pass(1500);
    const [{ exchange, routingKey, properties }] = await world.take('q');
    expect([exchange, routingKey]).toEqual(['e', 'k']);

    const { client } = await publisher();
    await client.publish('k', 2, { exchange: 'e', delay: 500, headers: { 'x-death': properties.headers!['x-death'] } });
    await world.pass(500);
    expect((await world.take('q'))[0].json).toBe(2);
  });

  test('due messages with no route are parked, hold up no other, and replay once there is one', async () => {
    const { client } = await publisher({
      queues: [{ name: 'q', type: 'classic', bindings: [{ exchange: 'e', routingKey: 'good' }] }],
    });
    await Promise.all(range(100).map((number) => client.publish('bad', number, { exchange: 'e', delay: 10 })));
    await client.publish('bad', 'optional', { exchange: 'e', delay: 10, mandatory: false });
    await client.publish('good', 1, { exchange: 'e', delay: 10 });

    await world.expectDepth('q', 1);
    await world.expectDepth('warren.parked', 100);
    const parked = client.deadLetters('warren.parked');
    expect(await parked.peek(1)).toMatchObject([
      { exchange: 'e', routingKey: 'bad', deadLetter: { reason: 'unroutable' } },
    ]);

    await world.declareQueue('late', {}, { exchange: 'e', routingKey: 'bad' });
    expect(await parked.replay({ limit: 1 })).toBe(1);
    await client.publish('never', 0, { exchange: 'e', delay: 1 });
    await world.expectDepth('warren.parked', 100);
    await expect(parked.replay()).rejects.toThrow(/^99 were replayed, and 1 stay/);
    await world.expectDepth('late', 100);
  });

  test.each([
    ['warren.v1.due', 'warren.v1.due.e', 'queue', { 'warren-delay-to': 'e' }, 0],
    ['warren.v1.place.1', 'warren.v1.place.0', 'exchange', { 'warren-delay-1': '0' }, 1],
  ] as const)(
    'a binding from %s to %s that was made on first use is made again after a reconnect',
    async (source, destination, destinationType, match, refusals) => {
      const { client } = await publisher({ queues: [{ name: 'q', type: 'classic', bindings: [{ exchange: 'e' }] }] });
      await client.publish('k', 1, { exchange: 'e', delay: 1_000_000 });
      const lost = { source, destination, destinationType, routingKey: '', arguments: { 'x-match': 'all', ...match } };
      await world.raw((channel) => channel.unbind(lost));
      let refused = 0;
      world.intercept('bind', (binding, bind) => {
        const isRefused = binding.source === source && refused++ < refusals;
        return bind(isRefused ? { ...binding, source: 'missing' } : binding);
      });

      world.dropConnections();

      const headers = { 'warren-delay-1': '0', 'warren-delay-0': '0', 'warren-delay-to': 'e' };
      await world.until(async () => {
        await world.send('k', '2', { headers }, source);
        return (await world.depth('q')) > 0;
      }, 20_000);
      expect(world.logger.problems.filter((line) => line.includes('cannot be bound'))).toHaveLength(refusals);
    },
  );

  test('a delay queue that the broker refuses after a reconnect does not keep the others from being restored', async () => {
    const { client } = await publisher({ exchanges: ['old'], queues: [{ name: 'q', bindings: [{ exchange: 'e' }] }] });
    for (const exchange of ['old', 'e']) await client.publish('k', 1, { exchange, delay: 1_000_000 });
    const headers = { 'warren-delay-to': 'e' };
    const lost = { source: 'warren.v1.due', destination: 'warren.v1.due.e', destinationType: 'queue' } as const;
    await world.raw((channel) =>
      channel.unbind({ ...lost, routingKey: '', arguments: { 'x-match': 'all', ...headers } }),
    );
    world.intercept('declareQueue', (queue, declare) =>
      declare(queue.name === 'warren.v1.due.old' ? { ...queue, name: 'amq.reserved' } : queue),
    );

    world.dropConnections();

    await world.until(async () => {
      await world.send('k', '2', { headers }, lost.source);
      return (await world.depth('q')) > 0;
    });
    expect(world.logger.text).toContain('"warren.v1.due.old" may not be declared');
  });

  test('a later run relays what an earlier one left', async () => {
    const options = { exchanges: ['e'] };
    const first = await publisher(options);
    await first.client.publish('nobody', 1, { exchange: 'e', delay: 1000 });
    await first.close();
    await publisher(options);
    await world.pass(1000);
    await world.expectDepth('warren.parked', 1);
  });

  test('@DelayedPublish works on HTTP methods and providers, in any decorator order and scope', async () => {
    const delayed = (delay = 10) =>
      DelayedPublish({ routingKey: (result: { to: string }) => result.to, delay: () => delay });

    @Injectable({ scope: Scope.REQUEST })
    class Reminders {
      @DelayedPublish({ routingKey: 'q', delay: 20, type: 'reminder' })
      async remind(value?: string) {
        return value;
      }

      @DelayedPublish({ inject: ['DELAY'], useFactory: (delay: number) => ({ routingKey: 'q', delay }) })
      async several() {
        return of('x', 'y');
      }
    }

    @Controller()
    class Http {
      constructor(private readonly reminders: Reminders) {}

      @Get('above/:id')
      @delayed()
      async above(@Param('id') id: string) {
        await this.reminders.remind();
        return { to: 'q', id: await this.reminders.remind(id) };
      }

      @delayed()
      @SetMetadata('kept', true)
      @Get('below/:id')
      async below(@Param('id') id: string) {
        return {
          to: 'q',
          id: [id, ...(await lastValueFrom((await this.reminders.several()).pipe(toArray())))].join(''),
        };
      }
    }
    const providers = [Reminders, { provide: 'DELAY', useValue: 30 }];
    const app = (
      await world.compile({ controllers: [Http], providers, options: { queues: ['q'] } })
    ).createNestApplication({ logger: world.logger });
    world.onClose(() => app.close());
    await app.listen(0, '127.0.0.1');
    const get = async (path: string) =>
      (await fetch(`${await app.getUrl()}/${path}`, { headers: { connection: 'close' } })).json();

    expect([await get('above/a'), await get('below/b')]).toEqual([
      { to: 'q', id: 'a' },
      { to: 'q', id: 'bxy' },
    ]);

    const bodies = (await world.take('q', 5)).map(({ json }) => json.id ?? `plain ${json}`);
    expect(bodies.sort()).toEqual(['a', 'bxy', 'plain a', 'plain x', 'plain y']);
    expect(Reflect.getMetadata('kept', Http.prototype.below)).toBe(true);
  });

  test("a handler's message is parked, not acked, when its delayed publish fails", async () => {
    const handle = recorder(() => 1n);
    const { client } = await world.start({
      controllers: [controllerWith([DelayedPublish({ routingKey: 'q', delay: 10 }), QueueConsumer('q')], handle)],
    });
    await client.publish('q', 1);
    await world.expectDepth('q.dlq', 1);
    expect((await client.deadLetters('q').peek())[0].deadLetter!.error!.name).toBe('PublishError');
  });
});
