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
      expect((await world.take(queue))[0].properties.headers).toEqual({
        CC: ['cc'],
        'warren-stream-headers': '{"CC":["cc"]}',
      });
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
    const published = client.publish('q', 1, { deliverAt: world.now() + 1000 });
    await world.pass(1000);
    world.comeBack();
    await published;

    await world.expectDepth('q', 1);
    expect(await world.exists('warren.v2.delay.1000ms')).toBe(false);
  });

  test('a bad duration or a missing exchange is refused before anything is sent', async () => {
    const { client } = await publisher();
    const bad = [-1, NaN, Infinity, 'soon', '', '5 weeks', null, '9999d'].map((delay) => ({ delay }));
    for (const options of [
      ...bad,
      { deliverAt: new Date(NaN) },
      { delay: 1, deliverAt: 1 },
      { delay: 1, userId: 'guest' },
    ]) {
      const error = await failureOf(client.publish('q', 1, options as never));
      expect([error instanceof PublishError, error.outcome]).toEqual([true, 'not-sent']);
    }
    await expect(client.publish('k', 1, { exchange: 'misspelt', delay: 1 })).rejects.toThrow(TopologyError);
    expect([await world.exists('warren.parked'), await world.depth('q')]).toEqual([false, 0]);
  });

  test('it waits, countable, while every application is down, and can be delayed a second time', async () => {
    const first = await publisher({ queues: [{ name: 'q', type: 'classic', bindings: [{ exchange: 'e' }] }] });
    await first.client.publish('k', 1, { exchange: 'e', delay: 1000 });
    await first.close();
    expect(world.logger.problems).toEqual([expect.stringMatching(/nobody consumes "warren.v2.due".*warren relay/)]);
    await world.pass(1000);
    await world.expectDepth('warren.v2.due', 1);
    expect(await world.depth('q')).toBe(0);

    const { client } = await publisher();
    expect(await world.take('q')).toMatchObject([{ exchange: 'e', routingKey: 'k' }]);
    const deaths = [{ queue: 'warren.v2.due', reason: 'expired', count: 1, exchange: '', 'routing-keys': ['q'] }];
    await client.publish('k', 2, { exchange: 'e', delay: 1000, headers: { 'x-death': deaths } });
    await world.pass(1000);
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
    await world.memory?.advance('3s');
    await world.expectDepth('warren.parked', 100);
    const parked = client.deadLetters('warren.parked');
    expect(await parked.peek(1)).toMatchObject([
      { exchange: 'e', routingKey: 'bad', deadLetter: { reason: 'unroutable' } },
    ]);

    await world.declareQueue('late', {}, { exchange: 'e', routingKey: 'bad' });
    expect(await parked.replay({ limit: 1 })).toBe(1);
    await client.publish('never', 0, { exchange: 'e', delay: 1 });
    await world.memory?.advance('3s');
    await world.expectDepth('warren.parked', 100);
    await expect(parked.replay()).rejects.toThrow(/^99 were replayed, and 1 stay/);
    await world.expectDepth('late', 100);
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
