// The crash guard blames only a message whose process really dies, and holds up little else while it looks for one.
import { randomUUID } from 'node:crypto';
import { expect, test } from '@jest/globals';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { controllerOf, controllerWith, range, recorder } from '../support/handlers.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('the crash guard', (world) => {
  /** Starts an instance, and cuts it off for good once `isReady`, as if it had been killed. */
  async function kill(controller, isReady: () => unknown, { duringShutdown = false } = {}) {
    const { close } = await world.start({
      options: { drainTimeout: duringShutdown ? 300 : 1 },
      controllers: [controller],
    });
    await world.until(isReady);
    if (duringShutdown) await Promise.race([close(), sleep(100)]);
    world.goAway();
    await sleep(20);
    await close();
    world.comeBack();
  }

  test('takes no running message of another instance for a crash, even among messages that look the same', async () => {
    const consumer = () => QueueConsumer({ queue: { name: 'q', type: 'classic' }, prefetch: 4 });
    const hang = recorder(() => deferred().promise);
    await (await world.start({ controllers: [controllerWith(consumer())] })).close();
    for (let count = 0; count < 60; count++) await world.send('q', '"tick"', { deliveryMode: 2 });
    await world.raw(async (channel) => {
      for (let count = 0; count < 60; count++) await channel.get('q');
    });
    await kill(controllerWith(consumer(), hang), () => hang.calls.length === 4);

    const handle = recorder(() => sleep(5 + (handle.calls.length % 7) * 5));
    await Promise.all(range(2).map(() => world.start({ controllers: [controllerWith(consumer(), handle)] })));

    await world.until(() => expect(handle.calls).toHaveLength(60));
    expect(await world.depth('q.dlq')).toBe(0);
  });

  test('does not blame a long job for being killed during each of many shutdowns', async () => {
    const hang = recorder(() => deferred().promise);
    const { client } = await world.start({ options: { queues: ['q'] }, transport: false });
    await client.publish('q', 'long job');

    for (const round of range(9))
      await kill(controllerWith(QueueConsumer('q'), hang), () => hang.calls.length > round, { duringShutdown: true });

    expect(await world.depth('q.dlq')).toBe(0);
  });

  test('does not run a crashing message again while its dead letter is refused', async () => {
    const hang = recorder(() => deferred().promise);
    const handler = () => controllerWith([QueueConsumer('q'), DeadLetter({ exchange: 'failures' })], hang);
    const logged = (text) => world.logger.problems.filter((line) => line.includes(text)).length;
    await (await world.start({ controllers: [handler()] })).close();
    const full = { 'x-max-length': 0, 'x-overflow': 'reject-publish' };
    await world.declareQueue('full', full, { exchange: 'failures', routingKey: '#' });
    await world.send('q', '"crashes"', { deliveryMode: 2 });
    const isRefused = () => logged('until it can be republished') > 0;
    for (let round = 0; !isRefused(); round++) await kill(handler(), () => hang.calls.length > round || isRefused());
    const runs = hang.calls.length;

    await kill(handler(), () => hang.calls.length > runs || logged('ProcessCrashed') > 1);

    expect(hang.calls).toHaveLength(runs);
    await world.expectDepth('q', 1);
  });

  test('stops watching messages once a rolling deploy has replaced the instance that saw a crash', async () => {
    const consumer = () => QueueConsumer({ queue: { name: 'q', type: 'classic' } });
    const start = (handler) => world.start({ controllers: [controllerWith(consumer(), handler)] });
    const redeliverUntil = async (isEnough: () => boolean) => {
      await world.raw(async (channel) => {
        await channel.consume('q', {}, () => {});
        for (const n of range(12)) await world.send('q', String(n), { messageId: randomUUID() });
      });
      await world.until(isEnough);
    };
    const redeliveries = ({ calls }) => calls.filter(({ context }) => context.redelivered).length;
    const hang = recorder(() => deferred().promise);
    await (await start(hang)).close();
    await world.send('q', '"hangs"', { deliveryMode: 2 });
    for (const round of range(2)) await kill(controllerWith(consumer(), hang), () => hang.calls.length > round);

    const [before, after] = [recorder(), recorder()];
    const old = await start(before);
    await world.until(() => before.calls.length === 1);
    await start(after);
    await redeliverUntil(() => before.calls.length + after.calls.length === 13);
    expect(redeliveries(after)).toBeGreaterThan(0);
    await old.close();

    const notes = new Map();
    await world.raw(async (channel) => {
      let isRead = false;
      await channel.consume('warren.v2.crashes', {}, ({ properties: { headers } }) => {
        isRead ||= headers.isEnd;
        if (headers['warren-journal-name']?.startsWith('queue '))
          notes.set(headers['warren-journal-name'], headers.score);
      });
      await world.send('warren.v2.crashes', '', { headers: { isEnd: true } });
      await world.until(() => isRead);
    });
    expect([...notes.values()].filter((score) => score !== undefined)).toEqual([0]);
  });

  test('lets other queues go on while it starts the jobs that were running at a crash', async () => {
    const [hang, other] = [recorder(() => deferred().promise), recorder()];
    const handlers = () => controllerOf({ long: [QueueConsumer('q'), hang], other: [QueueConsumer('other'), other] });
    const { client } = await world.start({ options: { queues: ['q'] }, transport: false });
    await Promise.all(range(3).map((n) => client.publish('q', n)));
    for (const round of range(4)) await kill(handlers(), () => hang.calls.length === 3 * (round + 1));

    await world.start({ options: { drainTimeout: 1 }, controllers: [handlers()] });
    await world.until(() => hang.calls.length > 12);
    await world.send('other', '1');

    await world.until(() => expect(other.calls).toHaveLength(1));
    await world.until(() => expect(hang.calls).toHaveLength(15));
  });
});
