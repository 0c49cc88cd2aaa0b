import { setTimeout as sleep } from 'node:timers/promises';
import { expect } from '@jest/globals';
import { AT_LEAST_ONCE, bodies, deadLetterTo, headersOf, QUEUE_TYPES, QUORUM, type Client } from './client.js';
import { conformance } from './suite.js';

const deathsOf = (message) =>
  headersOf(message)['x-death'].map(({ queue, reason, count }) => `${queue} ${reason} ${count}`);

/** Declares `q`, which dead-letters to `dead`. */
async function withDeadLetters(client: Client, args: object): Promise<void> {
  await client.queue('dead');
  await client.queue('q', { ...args, ...deadLetterTo('dead') });
}

async function rejectNext(client: Client, queue: string, requeue = false): Promise<void> {
  client.channel.reject((await client.take(queue)).tag, requeue);
}

for (const [type, args] of Object.entries({ classic: {}, quorum: QUORUM, 'at-least-once': AT_LEAST_ONCE })) {
  conformance(`dead letters of a ${type} queue`, (it) => {
    it('a rejected message keeps its properties, loses its expiration and records its death', async ({
      client,
      old,
    }) => {
      await withDeadLetters(client, args);
      await client.bind('amq.direct', 'q', 'k');
      await client.send('k', 'm', { exchange: 'amq.direct', expiration: '60000', messageId: 'id', headers: { a: 1 } });
      await rejectNext(client, 'q');
      const letter = await client.take('dead');
      const summary = (which: string) => ({
        [`x-${which}-death-queue`]: 'q',
        [`x-${which}-death-reason`]: 'rejected',
        [`x-${which}-death-exchange`]: 'amq.direct',
      });
      const death = {
        ...{ count: 1, reason: 'rejected', queue: 'q', exchange: 'amq.direct', 'routing-keys': ['k'] },
        time: { '!': 'timestamp', value: expect.closeTo(Date.now() / 1000, -2) },
        'original-expiration': '60000',
      };
      expect(letter).toMatchObject({ exchange: '', routingKey: 'dead', content: Buffer.from('m') });
      expect(letter.properties).toEqual({
        messageId: 'id',
        headers: { a: 1, 'x-death': [death], ...summary('first'), ...(!old && summary('last')) },
      });
    });

    it('the lower of the two TTLs wins, and neither ends early', async ({ client }) => {
      await withDeadLetters(client, { ...args, 'x-message-ttl': 150 });
      const inbox = await client.consume('dead');
      for (const [index, [expiration, least]] of (
        [
          ['60000', 150],
          ['50', 50],
        ] as const
      ).entries()) {
        const sent = Date.now();
        await client.send('q', 'm', { expiration });
        expect(deathsOf((await inbox.received(index + 1))[index])).toEqual(['q expired 1']);
        // Both clocks count whole milliseconds.
        expect(Date.now() - sent).toBeGreaterThanOrEqual(least - 1);
      }
    });

    it('a message expires only at the head', async ({ client }) => {
      await withDeadLetters(client, args);
      await client.send('q', 'a');
      await client.send('q', 'b', { expiration: '1' });
      await client.queue('clock', { 'x-message-ttl': 50 });
      await client.send('clock', 'tick');
      await client.holds('clock', 0);
      expect([await client.count('q'), await client.count('dead')]).toEqual([2, 0]);
      expect([bodies([await client.take('q')]), await client.read('dead', 1)]).toEqual([['a'], 'b']);
    });

    it('a held message does not expire, and a requeue keeps its deadline', async ({ client }) => {
      await withDeadLetters(client, { ...args, 'x-message-ttl': 100 });
      const inbox = await client.consume('q', { prefetch: 1 });
      await client.fill('q', 'ab');
      expect(await client.read('dead', 1)).toBe('b');
      client.channel.nack((await inbox.received(1))[0]!.tag, false, true);
      expect([await client.read('dead', 1), bodies(inbox.deliveries)]).toEqual(['a', ['a']]);
    });

    it('a TTL of 0 delivers now or never, without a return', async ({ client }) => {
      await withDeadLetters(client, args);
      await client.send('q', 'a', { expiration: '0', mandatory: true });
      expect([await client.read('dead', 1), client.returned]).toEqual(['a', []]);
      const inbox = await client.consume('q');
      await client.send('q', 'b', { expiration: '0' });
      expect(bodies(await inbox.received(1))).toEqual(['b']);
    });

    it('repeated deaths are counted in one entry, newest first', async ({ client }) => {
      await client.queue('work', { ...args, ...deadLetterTo('wait') });
      await client.queue('wait', { ...args, 'x-message-ttl': 1, ...deadLetterTo('work') });
      await client.send('work', 'm');
      for (let round = 0; round < 3; round++) await rejectNext(client, 'work');
      const message = await client.take('work');
      expect(deathsOf(message)).toEqual(['wait expired 3', 'work rejected 3']);
      expect(headersOf(message)['x-first-death-queue']).toBe('work');
    });

    it('a copy that would go round without a rejection is not delivered', async ({ client }) => {
      await client.queue('q', { ...args, 'x-message-ttl': 1, 'x-dead-letter-exchange': 'amq.fanout' });
      await client.queue('witness');
      for (const name of ['q', 'witness']) await client.bind('amq.fanout', name);
      await client.send('q', 'a');
      await client.holds('witness', 1);
      await client.send('q', 'b');
      expect(await client.read('witness', 2)).toBe('ab');
    });

    it('a ladder of TTL queues under headers exchanges keeps the routing key', async ({ client }) => {
      await client.exchange('out', 'topic');
      await client.exchange('ones', 'headers', { 'alternate-exchange': 'out' });
      await client.exchange('tens', 'headers', { 'alternate-exchange': 'ones' });
      await client.exchange('in', 'fanout');
      await client.queue('30', { ...args, 'x-message-ttl': 30, 'x-dead-letter-exchange': 'ones' });
      await client.queue('5', { ...args, 'x-message-ttl': 5, 'x-dead-letter-exchange': 'out' });
      await client.queue('q');
      await Promise.all([client.bind('in', 'tens'), client.bind('out', 'q', 'order.*')]);
      await Promise.all([client.bind('tens', '30', '', { tens: 3 }), client.bind('ones', '5', '', { ones: 5 })]);
      await client.send('order.due', 'm', { exchange: 'in', headers: { tens: 3, ones: 5 } });
      const due = await client.take('q');
      expect([due.exchange, due.routingKey, deathsOf(due)]).toEqual([
        'out',
        'order.due',
        ['5 expired 1', '30 expired 1'],
      ]);
    });
  });
}

conformance('dead-lettering', (it) => {
  it('a bad expiration closes the channel', async ({ refusal }) => {
    const complaints = { '1.5': '{leftover_string,".5"}', soon: 'no_integer', '-1': '{value_negative,-1}' };
    for (const [expiration, complaint] of Object.entries(complaints)) {
      expect(await refusal((other) => other.send('q', 'm', { expiration }))).toBe(
        `406 PRECONDITION_FAILED - invalid expiration '${expiration}': ${complaint}`,
      );
    }
  });

  it('without a key of its own, a dead letter follows its CC and BCC too', async ({ client }) => {
    await client.queue('q', { 'x-dead-letter-exchange': 'amq.direct' });
    await client.queue('dead');
    await client.bind('amq.direct', 'dead', 'blind');
    await client.send('q', 'm', { headers: { CC: ['copy'], BCC: ['blind'] } });
    await rejectNext(client, 'q');
    expect(headersOf(await client.take('dead'))['x-death'][0]['routing-keys']).toEqual(['q', 'copy']);
  });

  it('a dead-letter routing key removes CC only on 3.10', async ({ client, old }) => {
    await withDeadLetters(client, {});
    await client.send('q', 'm', { headers: { CC: ['copy'] } });
    await rejectNext(client, 'q');
    expect(headersOf(await client.take('dead')).CC).toEqual(old ? undefined : ['copy']);
  });

  it('a republished x-death is continued on 3.10, and replaced after it', async ({ client, old }) => {
    await withDeadLetters(client, {});
    await client.send('q', 'm');
    await rejectNext(client, 'q');
    await client.send('q', 'm', { headers: headersOf(await client.take('dead')) });
    await rejectNext(client, 'q');
    expect(deathsOf(await client.take('dead'))).toEqual([`q rejected ${old ? 2 : 1}`]);
  });

  it('on 3.10 a message that was once rejected goes round two TTL queues for ever', async ({ client, old }) => {
    await client.queue('start', deadLetterTo('a'));
    await client.queue('a', { 'x-message-ttl': 1, 'x-dead-letter-exchange': 'amq.fanout' });
    await client.queue('b', { 'x-message-ttl': 1, ...deadLetterTo('a') });
    await client.queue('witness');
    for (const name of ['b', 'witness']) await client.bind('amq.fanout', name);
    await client.send('start', 'm');
    await rejectNext(client, 'start');
    await client.take('witness');
    if (!old) await client.send('a', 'n');
    expect(bodies([await client.take('witness')])).toEqual([old ? 'm' : 'n']);
    if (old) for (let round = 0; round < 5; round++) await client.take('witness');
  });

  it('3.10 turns the older x-death entries round with each death', async ({ client, old }) => {
    await client.queue('d');
    for (const [name, next] of ['ab', 'bc', 'cd'])
      await client.queue(name!, { 'x-message-ttl': 0, ...deadLetterTo(next!) });
    await client.send('a', 'm');
    expect(deathsOf(await client.take('d'))).toEqual([...(old ? 'cab' : 'cba')].map((name) => `${name} expired 1`));
  });

  it.versioned('on 4.3 a dead letter takes its failed deliveries into the next queue', async ({ client, old }) => {
    await client.queue('dead', QUORUM);
    await client.queue('q', deadLetterTo('dead'));
    await client.fill('q', 'ab');
    await rejectNext(client, 'q');
    client.channel.nack((await client.take('q')).tag, false, false);
    const letters = await (await client.consume('dead')).received(2);
    expect(letters.map((letter) => [letter.redelivered, headersOf(letter)['x-delivery-count']])).toEqual([
      old ? [false, undefined] : [true, 1],
      [false, undefined],
    ]);
  });

  it('a message returned more often than the delivery limit dies, whether by reject or by closing', async (rig) => {
    await withDeadLetters(rig.client, { ...AT_LEAST_ONCE, 'x-delivery-limit': 1 });
    await rig.client.send('q', 'm');
    await rejectNext(rig.client, 'q', true);
    const other = await rig.open();
    await other.take('q');
    await other.channel.close();
    expect(deathsOf(await rig.client.take('dead'))).toEqual(['q delivery_limit 1']);
  });

  it('the delivery limit is 20 by default, except on 3.10', async ({ client, old }) => {
    await withDeadLetters(client, QUORUM);
    await client.send('q', 'm');
    for (let returns = 0; returns < 21; returns++) await rejectNext(client, 'q', true);
    expect(await client.read(old ? 'q' : 'dead', 1)).toBe('m');
  });

  it('a delivery limit of -1 is none, except on 3.10, where the first return kills', async ({ client, old }) => {
    await withDeadLetters(client, { ...QUORUM, 'x-delivery-limit': -1 });
    await client.send('q', 'm');
    await rejectNext(client, 'q', true);
    expect(await client.read(old ? 'dead' : 'q', 1)).toBe('m');
  });

  it('at least once, 32 dead letters without a route hold up the rest', async ({ client }) => {
    await client.queue('q', { ...AT_LEAST_ONCE, 'x-message-ttl': 1, 'x-dead-letter-exchange': 'amq.direct' });
    await client.queue('dead');
    await Promise.all([client.bind('amq.direct', 'dead', 'good'), client.bind('amq.topic', 'q', '#')]);
    const sending = { exchange: 'amq.topic' };
    await client.fill('bad', 'x'.repeat(31), sending);
    await client.send('good', 'a', sending);
    expect(await client.read('dead', 1)).toBe('a');
    await client.send('bad', 'x', sending);
    await client.send('good', 'b', sending);
    await client.holds('q', 0);
    await client.queue('clock', { 'x-message-ttl': 100, ...deadLetterTo('dead') });
    await client.send('clock', 't');
    expect(bodies([await client.take('dead')])).toEqual(['t']);
  });

  it.versioned(
    'held dead letters count against the length limit, and only 4.3 purges them',
    async ({ client, old }) => {
      await client.queue('q', { ...AT_LEAST_ONCE, 'x-max-length': 0, 'x-message-ttl': 1, ...deadLetterTo('missing') });
      await client.send('q', 'a');
      await client.holds('q', 0);
      expect([await client.send('q', 'b'), await client.channel.purgeQueue('q')]).toEqual([false, old ? 0 : 1]);
    },
  );
});

conformance('length limits', (it) => {
  for (const [type, args] of QUEUE_TYPES) {
    it(`a full ${type} queue drops its head, not counting what is held`, async ({ client }) => {
      await withDeadLetters(client, { ...args, 'x-max-length': 2 });
      await client.send('q', 'a');
      await client.take('q');
      expect(await client.fill('q', 'bcd')).toEqual([true, true, true]);
      const dead = await client.drain('dead', 1);
      expect([bodies(dead), deathsOf(dead[0]), await client.read('q')]).toEqual([['b'], ['q maxlen 1'], 'cd']);
    });

    it(`dropping the head of a ${type} queue lets the message behind it expire`, async ({ client }) => {
      await withDeadLetters(client, { ...args, 'x-max-length': 2 });
      await client.send('q', 'a');
      await client.send('q', 'b', { expiration: '0' });
      await client.send('q', 'c');
      expect([await client.read('dead', 2), await client.read('q')]).toEqual(['ab', 'c']);
    });
  }

  it('a classic queue refuses at its limit, in messages or body bytes', async ({ client }) => {
    await withDeadLetters(client, { 'x-max-length': 1, 'x-overflow': 'reject-publish-dlx' });
    await client.queue('bytes', { 'x-max-length-bytes': 2, 'x-overflow': 'reject-publish' });
    expect([await client.fill('q', 'ab'), await client.read('dead', 1)]).toEqual([[true, false], 'b']);
    expect(await client.fill('bytes', 'abc', { messageId: 'not counted' })).toEqual([true, true, false]);
  });

  it('a quorum queue takes one too many, then refuses until it is down to 80%', async ({ client }) => {
    await client.queue('q', { ...QUORUM, 'x-max-length': 5, 'x-overflow': 'reject-publish' });
    await client.fill('q', 'abcdef');
    const accepted: boolean[] = [];
    for (let length = 6; length >= 4; length--) {
      await client.holds('q', length);
      accepted.push(await client.send('q', 'g'));
      await client.take('q');
    }
    expect(accepted).toEqual([false, false, true]);
  });

  it.versioned('a quorum queue on 4.3 counts encoded properties as bytes, without BCC', async ({ client, old }) => {
    // One byte of body, two of property flags and four of an empty table.
    await client.queue('q', { ...QUORUM, 'x-max-length-bytes': 14 });
    await client.fill('q', 'abc', { headers: { BCC: ['elsewhere'] } });
    expect(await client.read('q')).toBe(old ? 'abc' : 'bc');
  });

  it('a quorum queue overflows before a TTL of 0 runs out', async ({ client }) => {
    await withDeadLetters(client, { ...QUORUM, 'x-max-length': 0 });
    await client.send('q', 'm', { expiration: '0' });
    expect(deathsOf(await client.take('dead'))).toEqual(['q maxlen 1']);
  });

  it.versioned(
    '3.10 dead-letters overflow before what ran out of deliveries with it',
    async ({ client, open, old }) => {
      await withDeadLetters(client, { ...QUORUM, 'x-max-length': 0, 'x-delivery-limit': 1 });
      const other = await open();
      const inbox = await other.consume('q');
      await client.send('q', 'a');
      other.channel.reject((await inbox.received(1))[0]!.tag, true);
      await inbox.received(2);
      await client.send('q', 'b');
      await inbox.received(3);
      await other.channel.close();
      expect(await client.read('dead', 2)).toBe(old ? 'ba' : 'ab');
    },
  );

  it.versioned('3.10 goes on sending a queue its own dead letters once it is full', async ({ client, old }) => {
    await client.queue('q', { ...AT_LEAST_ONCE, 'x-max-length': 3, ...deadLetterTo('q') });
    await client.fill('q', 'abcd');
    const inbox = await client.consume('q', { prefetch: 1 });
    await inbox.received(1);
    client.channel.reject(1, false);
    await inbox.received(2);
    await client.holds('q', 3);
    client.channel.reject(2, false);
    await inbox.received(3);
    await client.holds('q', old ? 3 : 2);
    await client.channel.cancel(inbox.tag);
    expect(await client.read('q')).toBe(old ? 'dab' : 'da');
  });

  it.versioned('a cancel makes a classic queue on 4.3 notice an expired head', async ({ client, old }) => {
    await withDeadLetters(client, { 'x-max-priority': 2 });
    const inbox = await client.consume('q', { prefetch: 1 });
    await client.fill('q', 'ab');
    await client.send('q', 'c', { priority: 2, expiration: '0' });
    await sleep(20);
    await client.channel.cancel(inbox.tag);
    expect(await client.count('q')).toBe(old ? 2 : 1);
  });

  it('a queue does not take back its own dead letter while holding it fills the queue', async ({ client }) => {
    await client.queue('witness');
    await client.queue('q', { ...AT_LEAST_ONCE, 'x-max-length': 0, 'x-dead-letter-exchange': 'amq.fanout' });
    for (const name of ['q', 'witness']) await client.bind('amq.fanout', name);
    await client.send('q', 'm');
    await rejectNext(client, 'q');
    expect([await client.read('witness', 1), await client.read('q')]).toEqual(['m', '']);
  });

  it.versioned(
    '3.10 dead-letters what overflows a quorum queue together newest first',
    async ({ client, open, old }) => {
      await withDeadLetters(client, { ...QUORUM, 'x-max-length': 0 });
      const other = await open();
      const inbox = await other.consume('q');
      await client.fill('q', 'ab');
      await inbox.received(2);
      await other.channel.close();
      expect(await client.read('dead', 2)).toBe(old ? 'ba' : 'ab');
    },
  );
});
