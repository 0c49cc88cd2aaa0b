// What a handler and its log lines know about their surroundings.
import { AsyncLocalStorage } from 'node:async_hooks';
import { once } from 'node:events';
import { expect, test } from '@jest/globals';
import { DeadLetter, QueueConsumer, RpcHandler } from 'nestjs-warren';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('the log line of a failure', (world) => {
  test('is written inside the context that middleware gave the handler', async () => {
    const tenant = new AsyncLocalStorage();
    const logged: unknown[] = [];
    for (const level of ['warn', 'error'] as const)
      world.logger[level] = (line) => void (line.includes('boom') && logged.push([level, tenant.getStore()]));
    const { client } = await world.start({
      options: { middleware: [{ receive: (context, next) => tenant.run(context.headers['x-tenant'], next) }] },
      controllers: [controllerWith([QueueConsumer('q'), DeadLetter({ retry: [10] })], () => fail())],
    });

    await client.publish('q', 1, { headers: { 'x-tenant': 'acme' } });

    await world.expectDepth('q.dlq', 1);
    await world.until(() => logged.length >= 2);
    expect(logged).toEqual([
      ['warn', 'acme'],
      ['error', 'acme'],
    ]);
  });
});

describeOnBrokers('context.stopping', (world) => {
  /** A long job, which ends when it is told to save its place. */
  function longJob() {
    const stopped: unknown[] = [];
    const handle = recorder(async (payload, { stopping, signal }) => {
      if (!stopping.aborted) await once(stopping, 'abort');
      stopped.push({ payload, isSignalAborted: signal.aborted });
    });
    return { handle, stopped };
  }

  test('tells a long job that shutdown has begun, in time for its message to be acked', async () => {
    const { handle, stopped } = longJob();
    const { client, close } = await world.start({ controllers: [controllerWith(QueueConsumer('q'), handle)] });
    await client.publish('q', 'job');
    await world.until(() => handle.calls.length === 1);
    expect(handle.calls[0].context.stopping?.aborted).toBe(false);

    await close();

    expect(stopped).toEqual([{ payload: 'job', isSignalAborted: false }]);
    expect([await world.depth('q'), await world.depth('q.dlq')]).toEqual([0, 0]);
  });

  test('tells the jobs of a partition that is handed over, and no others', async () => {
    const { handle, stopped } = longJob();
    const consumer = () => QueueConsumer({ queue: { name: 'q', partitions: 2 }, exchange: 'events' });
    const { client } = await world.start({ controllers: [controllerWith(consumer(), handle)] });
    // These keys go to different partitions.
    const keys = ['k0', 'k4'];
    for (const n of range(4)) await client.publish('job', n, { exchange: 'events', partitionKey: keys[n % 2] });
    await world.until(() => handle.calls.length >= 2);
    expect(handle.calls.map(({ context }) => context.stopping?.aborted)).toEqual([false, false]);

    const newcomer = recorder();
    await world.start({ controllers: [controllerWith(consumer(), newcomer)] });

    await world.until(() => expect(newcomer.calls).toHaveLength(1));
    expect(stopped).toEqual([{ payload: newcomer.payloads()[0] - 2, isSignalAborted: false }]);
  });
});

describeOnBrokers('a handler that throws what context.stopping gives', (world) => {
  const untilStopped = async (_payload, { stopping }) => {
    if (!stopping.aborted) await once(stopping, 'abort');
    stopping.throwIfAborted();
  };

  test.each([
    ['alone', {}],
    [
      'in batches, one of which starts during the shutdown',
      { concurrency: 1, prefetch: 10, batch: { size: 2, wait: '1h' } },
    ],
  ])('has its messages requeued in order with no attempt used, %s', async (_how, options) => {
    const handle = recorder(untilStopped);
    const { client, close } = await world.start({
      options: { drainTimeout: '20s' },
      controllers: [controllerWith(QueueConsumer({ queue: 'q', ...options }), handle)],
    });
    for (const n of range(3)) await client.publish('q', n);
    await world.expectDepth('q', 0);
    await world.until(() => handle.calls.length > 0);

    await close();

    const requeued = await world.take('q', 3);
    expect(requeued.map(({ json, properties }) => [json, properties.headers!['warren-attempt']])).toEqual(
      range(3).map((n) => [n, undefined]),
    );
    expect(world.logger.problems).toEqual([]);
  });

  test('leaves a call to another instance', async () => {
    const stopped = recorder(untilStopped);
    const first = await world.start({ controllers: [controllerWith(RpcHandler('r'), stopped)] });
    const { client } = await world.start({ transport: false });
    const reply = client.request('r', 1);
    await world.until(() => stopped.calls.length === 1);
    await world.start({ controllers: [controllerWith(RpcHandler('r'), () => 'answer')] });

    await first.close();

    expect(await reply).toBe('answer');
  });
});
