import { expect, test } from '@jest/globals';
import { DeadLetterConsumer, QueueConsumer } from 'nestjs-warren';
import { Inbox } from 'nestjs-warren/postgres';
import { controllerOf, controllerWith, fail } from '../support/handlers.js';
import { withPostgres } from '../support/postgres/suites.js';

withPostgres()('@Inbox on a queue that replaces another', (world, site) => {
  const note = (text, context) => context.transaction.query('insert into notes (text) values ($1)', [text]);
  const consumer = (queue) => [QueueConsumer({ queue, exchange: 'events', routingKey: 'made' }), Inbox()];
  const start = (queue, handle = note) => site.start({ controllers: [controllerWith(consumer(queue), handle)] });
  const expectNotes = (notes) => world.until(async () => expect((await site.notes()).sort()).toEqual(notes.sort()));

  test.each([{}, { singleActiveConsumer: true }])(
    'has one effect of each message under traffic, with %j',
    async (more) => {
      const old = await start({ name: 'old', ...more });
      const ids: string[] = [];
      const publish = async ({ client }, count: number) => {
        for (let left = count; left > 0; left--) {
          const messageId = `m${ids.length}`;
          ids.push(messageId);
          await client.publish('made', messageId, { exchange: 'events', messageId });
        }
      };
      await publish(old, 10);
      const [next] = await Promise.all([start({ name: 'new', replaces: 'old', ...more }), publish(old, 30)]);
      // An old instance binds its queue again when it reconnects, and both queues then get every message.
      const binding = {
        source: 'events',
        destination: 'old',
        destinationType: 'queue',
        routingKey: 'made',
        arguments: {},
      };
      await world.raw((channel) => channel.bind(binding as never));
      await publish(next, 30);
      for (const messageId of ids.slice(0, 10)) await next.client.publish('new', messageId, { messageId });
      await old.close();
      await publish(next, 1);

      await world.until(async () => expect(new Set(await site.notes()).size).toBe(ids.length));
      for (const queue of ['old', 'new']) await world.expectDepth(queue, 0);
      await next.close();
      expect((await site.notes()).sort()).toEqual(ids.sort());
    },
  );

  test('lets each of two queues that replace the same one handle its copy', async () => {
    const instances = [
      await start({ name: 'left', replaces: 'old' }, (_, context) => note('left', context)),
      await start({ name: 'right', replaces: 'old' }, (_, context) => note('right', context)),
    ];

    await instances[0].client.publish('made', 1, { exchange: 'events' });

    await expectNotes(['left', 'right']);
  });

  test("knows the dead letters that the old queue's handler has handled", async () => {
    const failing = (queue) =>
      site.start({
        controllers: [
          controllerOf({
            live: [QueueConsumer({ queue }), () => fail()],
            dead: [[DeadLetterConsumer({ queue: queue.name, concurrency: 1 }), Inbox()], note],
          }),
        ],
      });
    const old = await failing({ name: 'old' });
    await old.client.publish('old', 'first', { messageId: 'm' });
    await expectNotes(['first']);
    await old.close();

    const { client } = await failing({ name: 'new', replaces: 'old' });
    await client.publish('new.dlq', 'copy', { messageId: 'm' });
    await client.publish('new', 'second');

    await world.until(async () => expect(await site.notes()).toContain('second'));
    expect(await site.notes()).toEqual(['first', 'second']);
  });
});
