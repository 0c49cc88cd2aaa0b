// What release 0.1.0 stored, before and after "warren migrate".
import { join } from 'node:path';
import { beforeAll, expect, test } from '@jest/globals';
import * as current from 'nestjs-warren';
import { warren } from '../cli/warren.js';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { callManagement } from '../support/rabbit/node.js';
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
    released = await import(join(buildReleased('0.1.0'), 'dist/esm/index.js'));
  }, NODE_START);

  function start(library: typeof current, handle?, retry = ['2s']) {
    const decorators = [library.QueueConsumer({ queue: 'q', exchange: 'e' }), library.DeadLetter({ retry })];
    return startWith(world, library, handle ? [controllerWith(decorators, handle)] : []);
  }

  async function command(...argv: string[]) {
    const { code, stdout, stderr } = await warren([...argv, '--json'], { url: world.vhost.url });
    return { code, ...JSON.parse(stdout || stderr) };
  }
  const managed = () => ['--management', `http://127.0.0.1:${world.node.managementPort}`];
  const consumersOf = async (queue: string) => (await world.raw((channel) => channel.checkQueue(queue))).consumers;

  /** A quorum queue counts a closed consumer for a moment longer. */
  async function stop(old: { close(): Promise<void> }, ...dueQueues: string[]) {
    await old.close();
    for (const queue of dueQueues) await world.until(async () => expect(await consumersOf(queue)).toBe(0));
  }

  /** Does what the broker will when a wait is over, so that no test races a real one. */
  async function endWait(wait: number, count = 1) {
    const next = `warren.v1.place.${String(wait).length - 2}`;
    const waiting = await world.take(`warren.v1.delay.${wait}ms`, count);
    await Promise.all(
      waiting.map(({ routingKey, content, properties }) => world.send(routingKey, content, properties, next)),
    );
  }

  test('after the migration, its delays, retries and dead letters arrive whole', async () => {
    const old = await start(
      released,
      (name) => fail(name === 'letter' ? new released.NonRetryableError('no') : undefined),
      ['800s'],
    );
    await world.declareQueue('blind');
    const options = { exchange: 'e', headers: { tenant: 'x' }, priority: 3, ttl: '1m', type: 't', userId: 'guest' };
    await old.client.publish('k', 'letter', options);
    await old.client.publish('k', 'retry', options);
    await old.client.publish('k', 'delay', { ...options, delay: 700_345 });
    await old.client.publish('nobody', 'blind', { delay: 600_000, headers: { BCC: ['blind'] } });
    await old.client.publish('k', 'years', { ...options, delay: 90_000_000_010 });
    await world.until(() => expect(world.logger.text).toContain('retrying in'));
    await world.expectDepth('q.dlq', 1);
    await stop(old, 'warren.v1.due', 'warren.v1.due.e');

    const handle = recorder();
    const { client } = await start(current, handle);
    const done = { code: 0, migrated: ['warren.v1.due', 'warren.v1.due.e'] };
    expect(await command('migrate', ...managed())).toMatchObject(done);
    expect(await command('migrate', ...managed())).toMatchObject(done);
    expect(await client.deadLetters('q').peek()).toMatchObject([
      {
        payload: 'letter',
        deadLetter: { queue: 'q', attempts: 1, error: { name: 'NonRetryableError', message: 'no' } },
      },
    ]);
    await client.deadLetters('q').replay();
    for (const wait of [600_000, 700_000, 800_000, 90_000_000_000]) await endWait(wait);

    await world.until(() => expect(handle.payloads().sort()).toEqual(['delay', 'letter', 'retry', 'years']));
    for (const { payload, context } of handle.calls) {
      expect(context).toMatchObject({ exchange: 'e', routingKey: 'k', attempt: payload === 'retry' ? 2 : 1 });
      expect(context.properties).toMatchObject({ priority: 3, expiration: '60000', type: 't', userId: 'guest' });
      expect(context.headers).toEqual({ tenant: 'x' });
    }
    expect((await world.take('blind'))[0].properties.headers).toEqual({});
  });

  test('a delay that is migrated while it waits is not early, and keeps its ttl and BCC', async () => {
    await world.declareExchange('foreign', 'direct');
    for (const queue of ['seen', 'blind'])
      await world.declareQueue(queue, {}, { exchange: 'foreign', routingKey: queue });
    const old = await start(released);
    const options = { exchange: 'foreign', delay: 902_000, ttl: '1m', headers: { BCC: ['blind'] } };
    await old.client.publish('seen', 1, options);
    await stop(old, 'warren.v1.due.foreign');

    // No application has made the present due queue yet.
    expect(await command('migrate', ...managed())).toMatchObject({ code: 0, migrated: ['warren.v1.due.foreign'] });
    const resumed = Date.now();
    await endWait(900_000);
    await world.expectDepth('warren.v2.due', 1);
    expect(Date.now() - resumed).toBeGreaterThanOrEqual(2000);
    await start(current);

    for (const queue of ['seen', 'blind']) {
      const [{ properties }] = await world.take(queue);
      expect([properties.expiration, properties.headers]).toEqual(['60000', {}]);
    }
  });

  test('before the migration, the broker delivers what falls due, and keeps what has no route until it has one', async () => {
    const old = await start(released);
    await Promise.all(range(40).map((number) => old.client.publish('q', number, { delay: 900_000 })));
    await stop(old, 'warren.v1.due');
    const job = await start(current);
    await endWait(900_000, 40);
    await world.until(async () => expect(await world.node.readLog()).toMatch(/Cannot forward any dead-letter/));

    await world.declareQueue('other');
    await job.client.publish('other', 1, { delay: 10 });
    await world.expectDepth('other', 1);
    expect(await consumersOf('warren.v1.due')).toBe(0);

    const handle = recorder();
    await start(current, handle);
    await world.until(() => expect(ascending(new Set(handle.payloads()))).toEqual(range(40)), PATIENCE);
    expect(handle.calls[0].context).toMatchObject({ exchange: '', routingKey: 'q', deadLetter: undefined });
  }, 60_000);

  test('status and doctor recommend the migration until it is done, and it waits for the old release to stop', async () => {
    const old = await start(released);
    await old.client.publish('q', 1, { delay: '1h' });
    await world.until(async () => expect(await consumersOf('warren.v1.due')).toBe(1));
    const advice = async () => [
      ...(await command('status', ...managed())).problems,
      ...(await command('doctor', ...managed())).findings
        .filter(({ check }) => check === 'old-format')
        .map(({ cure }) => cure),
    ];
    expect(await command('migrate')).toMatchObject({ code: 7, migrated: [], inUse: ['warren'] });
    await stop(old, 'warren.v1.due');

    expect(await command('migrate', '--dry-run')).toMatchObject({ code: 0, migrated: ['warren.v1.due'] });
    expect(await advice()).toEqual(Array(2).fill(expect.stringContaining('warren migrate --management')));
    expect(await command('migrate')).toMatchObject({ code: 0, migrated: ['warren.v1.due'] });
    expect(await advice()).toEqual([]);
  }, 60_000);

  test('a migration that was killed between its steps loses nothing, and is finished by the next', async () => {
    await world.declareQueue('plain');
    const old = await start(released);
    await old.client.publish('plain', 1, { delay: 900_000 });
    await old.client.publish('plain', 2, { delay: 800_000 });
    await stop(old, 'warren.v1.due');
    await start(current);
    await world.until(() => world.exists('warren.v2.due'));
    const firstStep = {
      source: 'warren.v1.due',
      destination: 'warren.v2.due',
      destinationType: 'queue',
      routingKey: '',
    } as const;
    await world.raw((channel) =>
      channel.bind({ ...firstStep, arguments: { 'x-match': 'all', 'warren-delay-to': '' } }),
    );

    await endWait(900_000);
    await world.expectDepth('plain', 2);
    await command('migrate');
    await endWait(800_000);

    await world.expectDepth('plain', 3);
    const bindings = await callManagement(world.node, 'GET', [
      'exchanges',
      world.vhost.name,
      'warren.v1.due',
      'bindings',
      'source',
    ]);
    expect(bindings.map(({ destination }) => destination)).toEqual(['warren.v2.due']);
  });

  test('an application that connects does not ask for it', async () => {
    const handle = recorder();
    const { client, close } = await start(current, handle);
    await client.publish('k', 1, { exchange: 'e', delay: 10 });
    await world.until(() => handle.calls.length === 1);
    await close();

    // The log is written in order, so once this line is there, so are the application's.
    await world.exists('last-question');
    await world.until(async () => expect(await world.node.readLog()).toContain('last-question'));
    const lines = (await world.node.readLog()).split('\n').filter((line) => line.includes(world.vhost.name));
    expect(lines.join('\n')).toContain('last-question');
    expect(lines.filter((line) => line.includes('warren.v1'))).toEqual([]);
  });
});
