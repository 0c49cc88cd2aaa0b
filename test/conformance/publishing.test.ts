import { expect } from '@jest/globals';
import { DIRECT_REPLY_TO } from '../../lib/broker/port.js';
import { bodies, headersOf, QUORUM, until, type Client } from './client.js';
import { conformance, type Rig } from './suite.js';

conformance('the wire', (it) => {
  it('every property arrives as it was sent', async ({ client }) => {
    const properties = {
      ...{ contentType: 'a/b', contentEncoding: 'gzip', headers: { a: 1 }, deliveryMode: 2, priority: 200 },
      ...{ correlationId: 'c', replyTo: 'r', expiration: '60000', messageId: 'm', timestamp: 1_700_000_000 },
      ...{ type: 't', userId: 'guest', appId: 'é' },
    };
    await client.queue('q');
    await client.send('q', 'm', properties);
    await client.send('q', '');
    const [full, bare] = await client.drain('q');
    expect(full).toEqual({
      tag: 1,
      redelivered: false,
      exchange: '',
      routingKey: 'q',
      content: Buffer.from('m'),
      properties,
    });
    expect([bare!.content.length, bare!.properties]).toEqual([0, { headers: {} }]);
  });

  it('headers come back as AMQP can carry them', async ({ client }) => {
    const kept = {
      ...{
        text: 'é😀',
        yes: true,
        nothing: null,
        numbers: [0, -129, 2 ** 31, 2 ** 53, 1.5],
        bytes: Buffer.from([0, 255]),
      },
      nested: { list: [{ a: [] }] },
      time: { '!': 'timestamp', value: 5 },
      money: { '!': 'decimal', value: { places: 2, digits: 199 } },
      marked: { '!': 'table', value: { '!': 'x' } },
    };
    const changed = { absent: undefined, date: new Date(), view: new Uint8Array([7]), lone: '\ud800', zero: -0 };
    const typed = { float: { '!': 'float', value: 0.1 }, long: { '!': 'long', value: 3 } };
    await client.queue('q');
    await client.send('q', 'm', { headers: { ...kept, ...changed, ...typed } as any });
    expect(headersOf(await client.take('q'))).toEqual({
      ...kept,
      ...{ date: {}, view: { 0: 7 }, lone: '\ufffd', zero: 0, float: Math.fround(0.1), long: 3 },
    });
  });

  it('what cannot be encoded throws at once, and leaves the channel and its count alone', async ({ client }) => {
    const unfit: [any, RegExp][] = [
      [{ headers: { a: 1n } }, /Unknown type to encode: bigint/],
      [{ headers: { a: [undefined] } }, /Unknown type to encode: undefined/],
      [{ headers: { a: { '!': 'byte', value: 200 } } }, /out of range/],
      [{ headers: { a: 'x'.repeat(65_526) } }, /exceeds the 65536 byte/],
      [{ messageId: 'é'.repeat(128) }, /'messageId' is the wrong type/],
      [{ messageId: 7 }, /'messageId' is the wrong type/],
      [{ priority: 256 }, /out of range/],
      [{ timestamp: 1.5 }, /not an integer/],
    ];
    for (const [properties, error] of unfit) expect(() => client.send('q', 'm', properties)).toThrow(error);
    expect(() => client.send('k'.repeat(256), 'm')).toThrow(/'routingKey' is the wrong type/);
    await client.send('q', 'm', { headers: { a: 'x'.repeat(65_525) } });
    expect(client.answers).toEqual(['ack 1']);
  });

  it('nobody shares a body or headers with anybody else', async ({ client }) => {
    const [content, headers] = [Buffer.from('m'), { list: ['a'], CC: ['b'] }];
    for (const name of 'ab') await client.queue(name);
    const sent = client.send('a', content, { headers });
    content.fill(0);
    headers.list.push('publisher');
    await sent;
    const first = await client.take('a');
    first.content.fill(0);
    headersOf(first).list.push('consumer');
    client.channel.reject(first.tag, true);
    for (const copy of [await client.take('a'), await client.take('b')]) {
      expect([copy.content.toString(), headersOf(copy).list]).toEqual(['m', ['a']]);
    }
  });

  it('nothing arrives inside the call that caused it', async ({ client }) => {
    await client.queue('q');
    const inbox = await client.consume('q');
    void client.send('q', 'm');
    await Promise.resolve();
    expect([inbox.deliveries, client.answers]).toEqual([[], []]);
    expect(bodies(await inbox.received(1))).toEqual(['m']);
  });

  it('a publisher that outruns the wire is asked to wait, and told when to go on', async ({ open }) => {
    const client = await open({ confirms: false });
    const message = { exchange: '', routingKey: 'nowhere', content: Buffer.alloc(1), properties: {} };
    // More than the socket takes at once, however fast the broker reads.
    client.channel.publish({ ...message, content: Buffer.alloc(2_000_000) }, false);
    let taken = 1;
    while (client.channel.publish(message, false) && taken < 5000) taken++;
    await until(() => client.drains === 1);
    expect(taken).toBeLessThan(5000);
  });

  it("a user id other than the login's closes the channel", async ({ refusal }) => {
    expect(await refusal((other) => other.send('q', 'a', { userId: 'someone' }))).toBe(
      "406 PRECONDITION_FAILED - user_id property set to 'someone' but authenticated user was 'guest'",
    );
  });

  it('a body over the limit closes the channel', async ({ old, refusal }) => {
    const limit = (old ? 128 : 16) * 1024 * 1024;
    expect(await refusal((other) => other.send('q', Buffer.alloc(limit + 1)))).toBe(
      `406 PRECONDITION_FAILED - message size ${limit + 1} is larger than configured max size ${limit}`,
    );
  });
});

conformance('confirms', (it) => {
  it('an unroutable message is acked, after its return if it was mandatory', async ({ client }) => {
    await client.send('nowhere', 'a');
    await client.send('nowhere', 'b', { mandatory: true, messageId: 'id', headers: { BCC: ['none'] } });
    expect(client.answers).toEqual(['ack 1', 'return', 'ack 2']);
    expect(client.returned).toMatchObject([{ exchange: '', routingKey: 'nowhere', properties: { messageId: 'id' } }]);
    expect(headersOf(client.returned[0])).toEqual({});
  });

  it('each message of a burst gets its own answer', async ({ client }) => {
    await client.queue('q', { 'x-max-length': 2, 'x-overflow': 'reject-publish' });
    const keys = ['q', 'nowhere', 'q', 'q', 'nowhere', 'q'];
    expect(await Promise.all(keys.map((key) => client.send(key, 'm')))).toEqual([true, true, true, false, true, false]);
  });

  it('one queue that refuses nacks the publish, and the others keep their copies', async ({ client }) => {
    await Promise.all([client.queue('full', { 'x-max-length': 0, 'x-overflow': 'reject-publish' }), client.queue('q')]);
    expect(await client.send('full', 'm', { headers: { CC: ['q'] } })).toBe(false);
    expect(await client.read('q', 1)).toBe('m');
  });

  it('a missing exchange closes the channel, and what follows is lost', async ({ client, refusal }) => {
    await client.queue('q');
    const reason = await refusal((other) => [other.send('q', 'a', { exchange: 'missing' }), other.send('q', 'b')]);
    expect([reason, await client.read('q')]).toEqual(["404 NOT_FOUND - no exchange 'missing' in vhost '/'", '']);
  });
});

async function transactional({ open }: Rig): Promise<Client> {
  const client = await open({ confirms: false });
  await client.channel.enableTransactions();
  return client;
}

conformance('transactions', (it) => {
  it('publishes take effect, and are returned, at the commit and never after a rollback', async (rig) => {
    const tx = await transactional(rig);
    await tx.queue('q');
    void tx.send('q', 'a');
    await tx.channel.rollback();
    for (const key of ['q', 'nowhere', 'q']) void tx.send(key, 'b', { mandatory: true });
    expect([await tx.count('q'), tx.returned]).toEqual([0, []]);
    await tx.channel.commit();
    expect([bodies(tx.returned), await tx.read('q')]).toEqual([['b'], 'bb']);
  });

  it('a rolled-back ack leaves the message held, and an uncommitted one is undone by closing', async (rig) => {
    const tx = await transactional(rig);
    await tx.queue('q');
    await rig.client.fill('q', 'ab');
    const [a, b] = [await tx.take('q'), await tx.take('q')];
    tx.channel.ack(a.tag, false);
    await tx.channel.rollback();
    expect(await tx.count('q')).toBe(0);
    tx.channel.ack(a.tag, false);
    await tx.channel.commit();
    tx.channel.ack(b.tag, false);
    await tx.channel.close();
    expect(await rig.client.read('q', 1)).toBe('b');
  });

  it('like settlements in a row are committed as one, oldest first', async (rig) => {
    const tx = await transactional(rig);
    await tx.queue('q');
    const inbox = await tx.consume('q', { prefetch: 2 });
    await rig.client.fill('q', 'ab');
    await inbox.received(2);
    for (const tag of [2, 1]) tx.channel.nack(tag, false, true);
    await tx.channel.commit();
    expect(bodies(await inbox.received(4))).toEqual([...'abab']);
  });

  it('a full classic queue fails the commit, while a full quorum queue drops the message in silence', async (rig) => {
    const full = { 'x-max-length': 0, 'x-overflow': 'reject-publish' };
    const tx = await transactional(rig);
    await Promise.all([tx.queue('classic', full), tx.queue('quorum', { ...full, ...QUORUM })]);
    await rig.client.send('quorum', 'a');
    void tx.send('quorum', 'b');
    await tx.channel.commit();
    expect(await tx.read('quorum')).toBe('a');
    void tx.send('classic', 'c');
    await expect(tx.channel.commit()).rejects.toThrow('PRECONDITION_FAILED - partial tx completion');
  });

  it.versioned(
    'a commit to a queue deleted meanwhile returns the message on 3.10, and ends the connection on 4.3',
    async (rig) => {
      const tx = await transactional(rig);
      await tx.queue('q');
      void tx.send('q', 'm', { mandatory: true });
      await tx.channel.deleteQueue('q');
      await tx.channel.commit().catch(() => undefined);
      expect([bodies(tx.returned), rig.events]).toEqual(
        rig.old
          ? [['m'], []]
          : [[], [expect.stringMatching(/^506 RESOURCE_ERROR - failed to deliver message: .not_found/)]],
      );
    },
  );

  it.versioned('a commit reaches a queue declared after the publish only on 3.10', async (rig) => {
    const tx = await transactional(rig);
    void tx.send('q', 'm');
    await tx.queue('q');
    await tx.channel.commit();
    expect(await tx.read('q')).toBe(rig.old ? 'm' : '');
  });

  it('transactions and confirms exclude each other', async (rig) => {
    expect(await rig.refusal(({ channel }) => channel.enableTransactions())).toMatch(
      /^406 .* from confirm to tx mode$/,
    );
    expect(await rig.refusal(({ channel }) => channel.commit())).toMatch(/^406 .* channel is not transactional$/);
    await expect((await transactional(rig)).channel.enableConfirms()).rejects.toThrow(/from tx to confirm mode$/);
  });
});

async function call({ client, open }: Rig) {
  const caller = await open();
  const replies = await caller.consume(DIRECT_REPLY_TO, { noAck: true });
  await client.queue('q');
  await caller.send('q', 'request', { replyTo: DIRECT_REPLY_TO });
  return { caller, replies, address: (await client.take('q')).properties.replyTo! };
}

conformance('direct reply-to', (it) => {
  it.versioned('replies to the rewritten address reach the calling channel in order', async (rig) => {
    const { replies, address } = await call(rig);
    expect(address).toMatch(/^amq\.rabbitmq\.reply-to\../);
    expect(await rig.client.fill(address, 'ab', { correlationId: '7' })).toEqual([true, true]);
    expect(await replies.received(2)).toMatchObject([
      { tag: 1, exchange: '', routingKey: address, content: Buffer.from('a'), properties: { correlationId: '7' } },
      { tag: rig.old ? 1 : 2, content: Buffer.from('b') },
    ]);
  });

  for (const [leaves, leave] of Object.entries({
    'closes its channel': ({ caller }) => caller.channel.close(),
    cancels: ({ caller, replies }) => caller.channel.cancel(replies.tag),
  })) {
    it(`a passive declare finds the caller until it ${leaves}, and later replies vanish`, async (rig) => {
      const rpc = await call(rig);
      expect(await rig.client.channel.checkQueue(rpc.address)).toEqual({
        name: rpc.address,
        messages: 0,
        consumers: 1,
      });
      await leave(rpc);
      expect(await rig.refusal((other) => other.count(rpc.address))).toMatch(
        /^404 NOT_FOUND - no queue 'amq\.rabbitmq\./,
      );
      expect([await rig.client.send(rpc.address, 'late'), rpc.replies.deliveries]).toEqual([true, []]);
    });
  }

  it.versioned('3.10 returns a mandatory reply even when it arrives, and 4.3 never does', async (rig) => {
    const { caller, replies, address } = await call(rig);
    await rig.client.send(address, 'a', { mandatory: true });
    await replies.received(1);
    await caller.channel.close();
    await rig.client.send(address, 'b', { mandatory: true });
    expect(bodies(rig.client.returned)).toEqual(rig.old ? ['a', 'b'] : []);
  });

  it('the bare pseudo-queue always exists', async ({ client }) => {
    expect(await client.channel.checkQueue(DIRECT_REPLY_TO)).toEqual({
      name: DIRECT_REPLY_TO,
      messages: 0,
      consumers: 1,
    });
  });

  it('it takes one no-ack consumer, on the channel that publishes', async ({ refusal }) => {
    const consume = (other: Client) => other.consume(DIRECT_REPLY_TO, { noAck: true });
    expect([
      await refusal((other) => other.consume(DIRECT_REPLY_TO)),
      await refusal((other) => consume(other).then(() => consume(other))),
      await refusal((other) => other.send('q', 'm', { replyTo: DIRECT_REPLY_TO })),
    ]).toEqual([
      '406 PRECONDITION_FAILED - reply consumer cannot acknowledge',
      '406 PRECONDITION_FAILED - reply consumer already set',
      '406 PRECONDITION_FAILED - fast reply consumer does not exist',
    ]);
  });
});
