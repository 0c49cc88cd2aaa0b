// The released code, which stores format v1, on one broker with this.
import { join } from 'node:path';
import { beforeAll, expect, test } from '@jest/globals';
import * as current from 'nestjs-warren';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { describeOnVersions } from '../support/rabbit/suites.js';
import { buildReleased } from '../support/released.js';
import { startWith } from './start-with.js';
import { ascending, NODE_START, PATIENCE, privateWorld } from './support.js';

describeOnVersions('format v1', (version) => {
  // By default, RabbitMQ looks for a route for what a due queue holds only every three minutes.
  const world = privateWorld(() => ({
    version,
    advancedConfig: '[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 1000}]}].',
  }));
  let released: typeof current;
  beforeAll(async () => {
    released = await import(join(buildReleased(), 'dist/esm/index.js'));
  }, NODE_START);

  function start(library: typeof current, handle?, retry = ['2s']) {
    const decorators = [library.QueueConsumer({ queue: 'q', exchange: 'e' }), library.DeadLetter({ retry })];
    return startWith(world, library, handle ? [controllerWith(decorators, handle)] : []);
  }

  test('its delays, retries and dead letters arrive whole', async () => {
    const old = await start(released, (name) =>
      fail(name === 'letter' ? new released.NonRetryableError('no') : undefined),
    );
    await world.declareQueue('blind');
    const options = { exchange: 'e', headers: { tenant: 'x' }, priority: 3, ttl: '1m', type: 't', userId: 'guest' };
    await old.client.publish('k', 'letter', options);
    await old.client.publish('k', 'retry', options);
    await old.client.publish('k', 'delay', { ...options, delay: 2345 });
    await old.client.publish('nobody', 'blind', { delay: 2000, headers: { BCC: ['blind'] } });
    await old.client.publish('k', 'years', { ...options, delay: 90_000_000_010 });
    await world.until(() => expect(world.logger.text).toContain('retrying in'));
    await world.expectDepth('q.dlq', 1);
    await old.close();

    const handle = recorder();
    const { client } = await start(current, handle);
    expect(await client.deadLetters('q').peek()).toMatchObject([
      {
        payload: 'letter',
        deadLetter: { queue: 'q', attempts: 1, error: { name: 'NonRetryableError', message: 'no' } },
      },
    ]);
    await client.deadLetters('q').replay();
    // As the broker will, when its longest wait is over.
    const [{ routingKey, content, properties }] = await world.take('warren.v1.delay.90000000000ms');
    await world.send(routingKey, content, properties, 'warren.v1.place.9');

    await world.until(() => expect(handle.payloads().sort()).toEqual(['delay', 'letter', 'retry', 'years']));
    for (const { payload, context } of handle.calls) {
      expect(context).toMatchObject({ exchange: 'e', routingKey: 'k', attempt: payload === 'retry' ? 2 : 1 });
      expect(context.properties).toMatchObject({ priority: 3, expiration: '60000', type: 't', userId: 'guest' });
      expect(context.headers).toEqual({ tenant: 'x' });
    }
    expect((await world.take('blind'))[0].properties.headers).toEqual({});
  });

  test('its delays keep ttl and BCC on an exchange that the application only delays to', async () => {
    await world.declareExchange('foreign', 'direct');
    for (const queue of ['seen', 'blind'])
      await world.declareQueue(queue, {}, { exchange: 'foreign', routingKey: queue });
    const old = await start(released);
    await old.client.publish('seen', 1, { exchange: 'foreign', delay: 2000, ttl: '1m', headers: { BCC: ['blind'] } });
    await old.close();

    await (await start(current)).client.publish('seen', 2, { exchange: 'foreign', delay: '1h' });

    for (const queue of ['seen', 'blind']) {
      const [{ properties }] = await world.take(queue);
      expect([properties.expiration, properties.headers]).toEqual(['60000', {}]);
    }
  });

  test('what one of its due queues is holding stops nothing new, and arrives once it has a route', async () => {
    const old = await start(released);
    await Promise.all(range(40).map((number) => old.client.publish('q', number, { delay: 1000 })));
    await old.close();
    await world.expectDepth('warren.v1.due', 40);
    await world.expectDepth('warren.v1.due', 0);

    const job = await start(current);
    await world.declareQueue('other');
    await job.client.publish('other', 1, { delay: 10 });
    await world.expectDepth('other', 1);

    const handle = recorder();
    await start(current, handle);
    await world.until(() => expect(ascending(new Set(handle.payloads()))).toEqual(range(40)), PATIENCE);
    expect(handle.calls[0].context).toMatchObject({ exchange: '', routingKey: 'q', deadLetter: undefined });
  });

  test.each(['released', 'current'])(
    'old and new run side by side, where the %s one made the queues',
    async (first) => {
      const handled = new Set<number>();
      const ran = new Set<string>();
      const handlerOf =
        (name: string) =>
        (number, { attempt }) => {
          ran.add(`${name} ${attempt}`);
          if (attempt < 3 || number % 10 === 0) fail();
          handled.add(number);
        };
      const libraries = { released, current };
      const apps: Awaited<ReturnType<typeof start>>[] = [];
      for (const name of first === 'current' ? ['current', 'released'] : ['released', 'current'])
        apps.push(await start(libraries[name], handlerOf(name), ['50ms', '1s']));

      await Promise.all(range(100).map((n) => apps[n % 2].client.publish('k', n, { exchange: 'e', delay: 10 * n })));

      await world.until(() => expect(handled.size).toBe(90));
      await world.expectDepth('q.dlq', 10);
      expect(ran.size).toBe(6);
      for (const { client } of apps) {
        const letters = await client.deadLetters<number>('q').peek();
        expect(ascending(letters.map(({ payload }) => payload))).toEqual(range(10).map((n) => n * 10));
        for (const letter of letters) expect(letter).toMatchObject({ routingKey: 'k', deadLetter: { attempts: 3 } });
      }
      expect(world.logger.problems.filter((line) => !line.includes('boom'))).toEqual([]);
    },
  );
});
