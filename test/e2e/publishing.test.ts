import { expect, test } from '@jest/globals';
import { PublishError, TopologyError, UnroutableError } from 'nestjs-warren';
import { fail, range } from '../support/handlers.js';
import { failureOf } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const queues = [{ name: 'q', type: 'classic' as const, bindings: [{ exchange: 'e', routingKey: 'good' }] }];

describeOnBrokers('publishing', (world) => {
  const start = async (options = {}) =>
    (await world.start({ transport: false, options: { queues, ...options } })).client;
  const goAway = async (client) => {
    const lost = new Promise((resolve) => client.on('disconnect', resolve));
    world.goAway();
    await lost;
  };

  test('the body is the bare payload, persistent, with an id and a time', async () => {
    await (await start()).publish('q', { id: 7 });
    const [{ content, properties }] = await world.take('q');
    expect(content.toString()).toBe('{"id":7}');
    expect(properties).toMatchObject({
      deliveryMode: 2,
      contentType: 'application/json',
      messageId: expect.stringMatching(/^[\da-f]{20}-1$/),
    });
    expect(Math.abs(properties.timestamp! - Date.now() / 1000)).toBeLessThan(60);
    expect(properties.headers ?? {}).toEqual({});
  });

  test("every AMQP property travels, over the module's defaults", async () => {
    const client = await start({
      appId: 'shop',
      defaults: { publish: { type: 'default', priority: 1, headers: { tenant: 'a', kept: true } } },
    });
    const same = {
      contentType: 'text/plain',
      contentEncoding: 'utf-8',
      correlationId: 'c',
      replyTo: 'r',
      messageId: 'm',
      type: 't',
      userId: 'guest',
    };
    const headers = {
      tenant: 'b',
      at: new Date(1500),
      big: 2n ** 63n - 1n,
      bytes: new Uint8Array([1]),
      nested: { list: [1.5, null] },
    };

    await client.publish('q', 'text', {
      ...same,
      headers,
      ttl: '1m',
      persistent: false,
      timestamp: new Date(5000),
      priority: undefined,
    });

    const [{ content, properties }] = await world.take('q');
    expect(content.toString()).toBe('text');
    expect(properties).toMatchObject({
      ...same,
      appId: 'shop',
      priority: 1,
      expiration: '60000',
      deliveryMode: 1,
      timestamp: 5,
    });
    expect(properties.headers).toEqual({
      ...headers,
      'warren-stream-headers': '{"bytes":{"bytes":"AQ=="},"nested":{"table":{"list":[1.5,null]}}}',
      kept: true,
      at: '1970-01-01T00:00:01.500Z',
      big: '9223372036854775807',
      bytes: Buffer.from([1]),
    });
  });

  test('among thousands in flight with one message id, exactly the unroutable ones reject', async () => {
    const client = await start();
    const isBad = (index: number) => index % 7 === 3;

    const results = await Promise.allSettled(
      range(3000).map((index) =>
        client.publish(isBad(index) ? 'bad' : 'good', 0, { exchange: 'e', messageId: 'same' }),
      ),
    );

    expect(results.map((result) => result.status === 'rejected' && result.reason instanceof UnroutableError)).toEqual(
      range(3000).map(isBad),
    );
    await world.expectDepth('q', range(3000).filter((index) => !isBad(index)).length);
    await client.publish('bad', 0, { exchange: 'e', mandatory: false });
  });

  test('returns are told apart by headers alone, and by nothing that UTF-8 keeps', async () => {
    const client = await start({
      queues: [{ name: 'q', type: 'classic', bindings: [{ exchange: 'h', headers: { to: 'q' } }] }],
    });
    const publish = (to: string, messageId = 'same') =>
      client.publish('', 0, { exchange: 'h', messageId, headers: { to } });
    const results = await Promise.allSettled([publish('q'), publish('x'), publish('q')]);
    expect(results.map(({ status }) => status)).toEqual(['fulfilled', 'rejected', 'fulfilled']);
    await expect(publish('x', '\ud800')).rejects.toThrow(UnroutableError);
  });

  test.each([
    ['a missing exchange', { exchange: 'misspelt' }, TopologyError, /Exchange "misspelt" does not exist/],
    ["another login's user id", { userId: 'someone' }, PublishError, /user_id/],
    ['an unencodable header', { headers: { cache: new Map() } }, PublishError, /Header "cache".*Map/],
    ['a badly typed header', { headers: { n: { '!': 'int8', value: 4000 } } }, PublishError, /was not sent/],
    ['a CC that is no list', { headers: { CC: 'q' } }, PublishError, /CC header must be a list/],
    ['a reserved header', { headers: { 'warren-attempt': 3 } }, PublishError, /reserved/],
    ['headers past the limit', { headers: { big: 'x'.repeat(40_000) } }, PublishError, /limits.headerSize/],
    ['an unknown option', { expiration: 5 }, PublishError, /expiration is not an option/],
  ])('a publish with %s fails alone, and names its cause', async (_name, options, type, cause) => {
    const client = await start();
    const before = range(100).map((index) => client.publish('q', index));
    const bad = failureOf(client.publish('q', 'bad', options));
    await Promise.all([...before, ...range(100).map((index) => client.publish('q', 100 + index))]);

    expect(await bad).toBeInstanceOf(type);
    expect((await bad).message).toMatch(cause);
    expect(await world.depth('q')).toBe(200);
  });

  test('a body past the limit, or one that JSON cannot hold, is not sent', async () => {
    const client = await start({ limits: { bodySize: 100 } });
    expect(await failureOf(client.publish('q', Buffer.alloc(101)))).toMatchObject({
      outcome: 'not-sent',
      message: expect.stringContaining('limits.bodySize'),
    });
    expect(await failureOf(client.publish('q', { id: 1n }))).toMatchObject({
      outcome: 'not-sent',
      message: expect.stringContaining('BigInt'),
    });
    expect(await world.depth('q')).toBe(0);
  });

  test('an exchange of the plan that is deleted comes back', async () => {
    const client = await start();
    await world.raw((channel) => channel.deleteExchange('e'));
    await client.publish('good', 1, { exchange: 'e' });
    await world.expectDepth('q', 1);
  });

  test('more exchanges than there are open channels all work', async () => {
    const exchanges = range(80).map((index) => `e${index}`);
    const client = await start({
      queues: [{ name: 'q', type: 'classic', bindings: exchanges.map((exchange) => ({ exchange })) }],
    });
    for (const exchange of [...exchanges, 'e0']) await client.publish('k', 0, { exchange });
    await world.expectDepth('q', 81);
  });

  test('while the broker is away publishes wait in order; one that timed out or was aborted is never sent', async () => {
    const client = await start();
    await goAway(client);
    const controller = new AbortController();
    const waiting = [client.publish('q', 'a'), client.publish('q', 'b')];
    const timedOut = failureOf(client.publish('q', 'timed out', { timeout: 50 }));
    const aborted = range(20).map(() => failureOf(client.publish('q', 'aborted', { signal: controller.signal })));
    controller.abort();

    expect(await timedOut).toMatchObject({
      outcome: 'not-sent',
      message: expect.stringMatching(/timed out after 50ms.*(was lost|Cannot connect)/),
    });
    for (const error of await Promise.all(aborted)) expect(error.outcome).toBe('not-sent');
    world.comeBack();
    await Promise.all([...waiting, client.publish('q', 'c')]);
    expect(await world.depth('q')).toBe(3);
    expect((await world.take('q', 3)).map(({ json }) => json)).toEqual(['a', 'b', 'c']);
  });

  test.each([{ bufferedMessages: 3 }, { bufferedBytes: 3 }])(
    'past a buffer of %j a publish is refused at once',
    async (limits) => {
      const client = await start({ limits });
      await goAway(client);
      const waiting = range(3).map((index) => client.publish('q', index));

      expect(await failureOf(client.publish('q', 3))).toMatchObject({
        outcome: 'not-sent',
        message: expect.stringContaining('buffer is full'),
      });
      world.comeBack();
      await Promise.all(waiting);
      await client.publish('q', 4);
      await world.expectDepth('q', 4);
    },
  );

  test('what a lost connection left unconfirmed is sent again with the same id', async () => {
    const client = await start();
    await client.publish('q', -1);
    const publishes = range(300).map((index) => client.publish('q', index));
    world.dropConnections();
    await Promise.all(publishes);

    const taken = await world.take('q', await world.depth('q'));
    expect(new Set(taken.map(({ json }) => json)).size).toBe(301);
    expect(new Set(taken.map(({ properties }) => properties.messageId)).size).toBe(301);
  });

  test('a transaction delivers everything at its commit, delays included, and nothing before', async () => {
    const client = await start();
    const result = await client.transaction(async (transaction) => {
      transaction.publish('q', 1);
      transaction.publish('good', 2, { exchange: 'e' });
      transaction.publish('q', 3, { delay: 100 });
      expect(await world.depth('q')).toBe(0);
      return 'done';
    });
    expect(result).toBe('done');
    await world.pass(100);
    expect((await world.take('q', 3)).map(({ json }) => json)).toEqual([1, 2, 3]);
  });

  test('a transaction that throws, or names a missing exchange, delivers nothing', async () => {
    const client = await start();
    let leaked;
    await expect(client.transaction((transaction) => ((leaked = transaction).publish('q', 1), fail()))).rejects.toThrow(
      'boom',
    );
    expect(() => leaked.publish('q', 2)).toThrow(/its transaction is over/);
    const withMissing = client.transaction((transaction) =>
      ['', 'missing'].forEach((exchange) => transaction.publish('q', 3, { exchange })),
    );
    await expect(withMissing).rejects.toThrow(/no exchange 'missing'/);
    expect(await world.depth('q')).toBe(0);
  });

  test('more transactions at once than a connection has channels all commit', async () => {
    const client = await start(world.node && { url: `${world.connection.url}?channelMax=30` });
    await Promise.all(
      range(100).map((number) => client.transaction((transaction) => transaction.publish('q', number))),
    );
    await world.expectDepth('q', 100);
  });

  test('a transaction reports its unroutable messages', async () => {
    const client = await start();
    const error = await failureOf(
      client.transaction((transaction) => ['q', 'nowhere'].forEach((key) => transaction.publish(key, 1))),
    );
    expect(error).toBeInstanceOf(UnroutableError);
    expect(error.message).toMatch(/committed, but no queue took 1 of its 2 messages: queue "nowhere"/);
    await world.expectDepth('q', 1);
  });

  test('a transaction that timed out unsent is not committed later', async () => {
    const client = await start();
    await goAway(client);
    const error = await failureOf(
      client.transaction((transaction) => transaction.publish('q', 'late'), { timeout: 50 }),
    );
    expect(error.outcome).toBe('not-sent');
    world.comeBack();
    await client.transaction((transaction) => transaction.publish('q', 'next'));
    expect(await world.depth('q')).toBe(1);
  });

  test('a deliverAt in seconds is refused, not sent at once', async () => {
    const client = await start();
    const deliverAt = Math.floor(Date.now() / 1000) + 3600;

    await expect(client.publish('q', 1, { deliverAt })).rejects.toThrow('deliverAt looks like seconds');
  });

  test('a Buffer may be reused as soon as the call returns', async () => {
    const client = await start();
    const buffer = Buffer.alloc(1);
    await Promise.all([1, 2].map((byte) => client.publish('q', buffer.fill(byte))));
    await client.transaction((transaction) => [3, 4].forEach((byte) => transaction.publish('q', buffer.fill(byte))));

    expect((await world.take('q', 4)).map(({ content }) => content[0])).toEqual([1, 2, 3, 4]);
  });
});

describeOnBrokers(
  'a long outage',
  (world) => {
    test('a transaction waits for the broker as long as its timeout says', async () => {
      const { client } = await world.start({ transport: false, options: { queues } });
      world.goAway();
      await world.pass(1);
      const committed = client.transaction((transaction) => transaction.publish('q', 1), { timeout: '2m' });
      await world.pass(60_000);
      world.comeBack();

      await committed;
      expect(await world.depth('q')).toBe(1);
    });
  },
  { only: ({ node }) => !node },
);
