import { expect } from '@jest/globals';
import { bodies, deadLetterTo, headersOf, QUEUE_TYPES, QUORUM, until, type Client } from './client.js';
import { conformance } from './suite.js';

const SINGLE = { 'x-single-active-consumer': true };

async function sendWithPriorities(client: Client, priorities: (number | undefined)[]): Promise<void> {
  for (const [index, priority] of priorities.entries()) await client.send('q', String(index), { priority });
}

for (const [type, args] of QUEUE_TYPES) {
  conformance(`consuming from a ${type} queue`, (it) => {
    it('get takes the oldest message, and tags count per channel', async ({ client, open }) => {
      const other = await open();
      await client.queue('q', args);
      expect(await client.channel.get('q')).toBeUndefined();
      await client.fill('q', 'abc');
      const taken = [await client.take('q'), await other.take('q'), await client.take('q')];
      expect(taken.map(({ tag, content }) => `${content}${tag}`)).toEqual(['a1', 'b1', 'c2']);
    });

    it('prefetch limits each consumer, and a multiple ack frees a place per message', async ({ client }) => {
      await client.queue('q', args);
      await client.fill('q', 'abcdefg');
      const inbox = await client.consume('q', { prefetch: 3 });
      await client.holds('q', 4);
      await inbox.received(3);
      client.channel.ack(2, true);
      expect(bodies(await inbox.received(5))).toEqual([...'abcde']);
      expect(await client.read('q')).toBe('fg');
    });

    it('a no-ack consumer has no limit and gives nothing back', async ({ client, open }) => {
      const other = await open();
      await client.queue('q', args);
      await client.fill('q', 'abc');
      await (await other.consume('q', { prefetch: 1, noAck: true })).received(3);
      await other.count('q');
      await other.channel.close();
      expect(await client.read('q')).toBe('');
    });

    it('consumers take turns, and a full one is passed over', async ({ client }) => {
      await client.queue('q', args);
      const inboxes = [
        await client.consume('q'),
        await client.consume('q', { prefetch: 1 }),
        await client.consume('q'),
      ];
      await client.fill('q', 'abcdef');
      await until(() => inboxes.flatMap(({ deliveries }) => deliveries).length === 6);
      expect(inboxes.map(({ deliveries }) => bodies(deliveries).join(''))).toEqual(['adf', 'b', 'ce']);
    });

    it('a consumer of higher priority is filled first', async ({ client }) => {
      await client.queue('q', args);
      const low = await client.consume('q');
      const high = await client.consume('q', { prefetch: 2, arguments: { 'x-priority': 1 } });
      await client.fill('q', 'abc');
      expect([bodies(await high.received(2)), bodies(await low.received(1))]).toEqual([['a', 'b'], ['c']]);
    });

    it('a multiple nack covers earlier tags, and skips those settled already', async ({ client }) => {
      await Promise.all([client.queue('q', { ...args, ...deadLetterTo('dead') }), client.queue('dead')]);
      await client.fill('q', 'abcd');
      await (await client.consume('q')).received(4);
      client.channel.ack(2, false);
      client.channel.nack(3, true, false);
      expect(await client.read('dead', 2)).toBe('ac');
    });

    it('tag 0 with multiple settles everything', async ({ client }) => {
      await client.queue('q', args);
      await client.fill('q', 'ab');
      await Promise.all([client.take('q'), client.take('q')]);
      client.channel.nack(0, true, true);
      expect(await client.read('q', 2)).toBe('ab');
    });

    it('closing a channel puts its messages back in front, as redelivered', async ({ client, open }) => {
      const other = await open();
      await client.queue('q', args);
      await client.fill('q', 'abc');
      await (await other.consume('q', { prefetch: 2 })).received(2);
      await other.channel.close();
      const back = await client.drain('q', 3);
      expect(back.map(({ content, redelivered }) => `${content} ${redelivered}`)).toEqual([
        'a true',
        'b true',
        'c false',
      ]);
    });

    it('settling a tag twice closes the channel, even with multiple', async ({ client, refusal }) => {
      await client.queue('q', args);
      await client.fill('q', 'ab');
      const reason = await refusal(async (other) => {
        await Promise.all([other.take('q'), other.take('q')]);
        other.channel.ack(2, false);
        other.channel.ack(2, true);
      });
      expect([reason, await client.read('q', 1)]).toEqual(['406 PRECONDITION_FAILED - unknown delivery tag 2', 'a']);
    });

    it('a cancelled consumer gets no more, and still holds what it has', async ({ client }) => {
      await client.queue('q', args);
      const inbox = await client.consume('q');
      await client.send('q', 'a');
      await inbox.received(1);
      await client.channel.cancel(inbox.tag);
      await client.send('q', 'b');
      expect(await client.read('q')).toBe('b');
      client.channel.reject(1, true);
      expect([await client.read('q', 1), client.cancelled]).toEqual(['a', []]);
    });

    it('deleting the queue cancels its consumers, whose acks then do no harm', async ({ client, open }) => {
      await client.queue('q', args);
      const inbox = await client.consume('q');
      await client.send('q', 'a');
      await inbox.received(1);
      await (await open()).channel.deleteQueue('q');
      await until(() => client.cancelled.length > 0);
      client.channel.ack(1, false);
      await client.channel.checkExchange('amq.topic');
      expect(client.cancelled).toEqual([inbox.tag]);
    });

    it('a single active consumer gets everything, until the next takes over', async ({ client, open }) => {
      const other = await open();
      await client.queue('q', { ...args, ...SINGLE });
      const [first, second] = [await other.consume('q', { prefetch: 2 }), await client.consume('q')];
      await client.fill('q', 'abc');
      expect([bodies(await first.received(2)), second.deliveries]).toEqual([['a', 'b'], []]);
      other.channel.ack(1, false);
      await first.received(3);
      await other.channel.close();
      expect(bodies(await second.received(2))).toEqual(['b', 'c']);
    });
  });
}

conformance('classic queues', (it) => {
  it('a requeued message returns to its old place', async ({ client }) => {
    await client.queue('q');
    await client.fill('q', 'abcd');
    for (let taken = 0; taken < 3; taken++) await client.take('q');
    for (const tag of [3, 1, 2]) client.channel.reject(tag, true);
    expect(await client.read('q', 4)).toBe('abcd');
  });

  it.versioned(
    'after a cancel, 3.10 leaves the next active consumer waiting for a nudge',
    async ({ client, open, old }) => {
      const other = await open();
      await client.queue('q', SINGLE);
      const [first, second] = [await other.consume('q', { prefetch: 1 }), await client.consume('q')];
      await client.fill('q', 'ab');
      await other.channel.cancel(first.tag);
      expect(await client.count('q')).toBe(old ? 1 : 0);
      await other.channel.close();
      expect(bodies(await second.received(2))).toEqual(old ? ['a', 'b'] : ['b', 'a']);
    },
  );

  it('a consumer that requeues gets the same message next', async ({ client }) => {
    await client.queue('q');
    await client.fill('q', 'ab');
    const inbox = await client.consume('q', { prefetch: 1 });
    client.channel.nack((await inbox.received(1))[0]!.tag, false, true);
    expect(bodies(await inbox.received(2))).toEqual(['a', 'a']);
  });

  it('priority orders messages: absent is 0, and excess is clamped', async ({ client }) => {
    await client.queue('q', { 'x-max-priority': 5 });
    await sendWithPriorities(client, [undefined, 1, 5, 200, 0]);
    expect(await client.read('q')).toBe('23104');
  });

  it.versioned('an x-max-priority of 0 means 1 on 4.3', async ({ client, old }) => {
    await client.queue('q', { 'x-max-priority': 0 });
    await sendWithPriorities(client, [0, 1, 2]);
    expect(await client.read('q')).toBe(old ? '012' : '120');
  });

  it('an exclusive consumer is alone', async ({ client, refusal }) => {
    for (const name of 'ab') await client.queue(name);
    await Promise.all([client.consume('a', { exclusive: true }), client.consume('b')]);
    expect([
      await refusal((other) => other.consume('a')),
      await refusal((other) => other.consume('b', { exclusive: true })),
    ]).toEqual([...'ab'].map((name) => `403 ACCESS_REFUSED - queue '${name}' in vhost '/' in exclusive use`));
  });
});

conformance('quorum queues', (it) => {
  it('requeued messages go first, in the order of their return, when there is a delivery limit', async ({ client }) => {
    await client.queue('q', { ...QUORUM, 'x-delivery-limit': 2_147_483_647 });
    await client.fill('q', 'abc');
    await Promise.all([client.take('q'), client.take('q')]);
    for (const tag of [2, 1]) client.channel.reject(tag, true);
    expect(await client.read('q', 3)).toBe('bac');
  });

  it('without a limit, 3.10 requeues to the back', async ({ client, old }) => {
    await client.queue('q', QUORUM);
    await client.fill('q', 'ab');
    client.channel.reject((await client.take('q')).tag, true);
    expect(await client.read('q', 2)).toBe(old ? 'ba' : 'ab');
  });

  it.versioned('x-delivery-count counts every return on 3.10, and no nack on 4.3', async ({ client, old }) => {
    await client.queue('q', QUORUM);
    await client.send('q', 'm');
    const inbox = await client.consume('q');
    await inbox.received(1);
    client.channel.nack(1, false, true);
    await inbox.received(2);
    client.channel.reject(2, true);
    expect((await inbox.received(3)).map(headersOf)).toEqual(
      old
        ? [{}, { 'x-delivery-count': 1 }, { 'x-delivery-count': 2 }]
        : [{}, { 'x-acquired-count': 1 }, { 'x-acquired-count': 2, 'x-delivery-count': 1 }],
    );
  });

  it.versioned('get reports a delivery count of 0 only on 3.10', async ({ client, old }) => {
    await client.queue('q', QUORUM);
    await client.send('q', 'm');
    expect(headersOf(await client.take('q'))).toEqual(old ? { 'x-delivery-count': 0 } : {});
  });

  it.versioned(
    'priority is ignored on 3.10; on 4.3 it is strict up to 31, and absent is 4',
    async ({ client, old }) => {
      await client.queue('q', QUORUM);
      await sendWithPriorities(client, [1, undefined, 5, 31, 200, 4]);
      expect(await client.read('q')).toBe(old ? '012345' : '342150');
    },
  );

  it('a consumer without a prefetch holds 2,000 messages', async ({ client }) => {
    await client.queue('q', QUORUM);
    await Promise.all(Array.from({ length: 2001 }, () => client.send('q', 'm')));
    await (await client.consume('q')).received(2000);
    expect(await client.count('q')).toBe(1);
  });

  it('whoever still holds a message counts as a consumer, and one that waits its turn does not', async ({ client }) => {
    await Promise.all([client.queue('q', QUORUM), client.queue('single', { ...QUORUM, ...SINGLE })]);
    await client.send('q', 'm');
    await client.take('q');
    await Promise.all([client.consume('single'), client.consume('single')]);
    for (const name of ['q', 'single']) expect(await client.channel.checkQueue(name)).toMatchObject({ consumers: 1 });
  });

  it.versioned('get is refused with a single active consumer', async ({ client, old, refusal }) => {
    await client.queue('q', { ...QUORUM, ...SINGLE });
    expect(await refusal(({ channel }) => channel.get('q'))).toBe(
      "405 RESOURCE_LOCKED - cannot obtain access to locked queue 'q' in vhost '/'. basic.get operations are not " +
        `supported by ${old ? 'quorum' : '<<"quorum">>'} queues with single active consumer`,
    );
  });

  it('after 3.10, an active consumer yields to a higher priority once it has settled', async ({ client, old }) => {
    await client.queue('q', { ...QUORUM, ...SINGLE });
    const low = await client.consume('q', { prefetch: 1 });
    await client.fill('q', 'ab');
    const high = await client.consume('q', { arguments: { 'x-priority': 1 } });
    client.channel.ack((await low.received(1))[0]!.tag, false);
    await until(() => low.deliveries.length + high.deliveries.length === 2);
    expect(bodies(high.deliveries)).toEqual(old ? [] : ['b']);
  });

  it.versioned(
    'the next active consumer is the oldest on 3.10, and the one with most room on 4.3',
    async ({ client, old }) => {
      await client.queue('q', { ...QUORUM, ...SINGLE });
      const active = await client.consume('q');
      const [oldest, roomiest] = [
        await client.consume('q', { prefetch: 1 }),
        await client.consume('q', { prefetch: 2 }),
      ];
      await client.channel.cancel(active.tag);
      await client.send('q', 'm');
      expect(bodies(await (old ? oldest : roomiest).received(1))).toEqual(['m']);
    },
  );

  it.versioned('3.10 widens the prefetch with each message that runs out of deliveries', async ({ client, old }) => {
    await client.queue('q', { ...QUORUM, 'x-delivery-limit': 0 });
    await client.fill('q', 'abcd');
    const inbox = await client.consume('q', { prefetch: 1 });
    client.channel.reject((await inbox.received(1))[0]!.tag, true);
    await inbox.received(2);
    expect(await client.read('q')).toBe(old ? 'd' : 'cd');
  });
});
