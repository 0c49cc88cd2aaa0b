import { crc32 } from 'node:zlib';
import { expect, jest, test } from '@jest/globals';
import { DeadLettersBusyError, QueueConsumer } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { causeOf, maskVariables } from '../../lib/admin/dead-letters/groups.js';
import { DeadLetterIndex } from '../../lib/admin/dead-letters/letter-index.js';
import { BROWSING } from '../../lib/admin/dead-letters/limits.js';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

test.each([
  ['GET https://a.test/orders/7?x=y failed', 'GET * failed'],
  ['order 3f2b8c1e-aaaa-4bbb-8ccc-0123456789ab is missing', 'order * is missing'],
  ['connect ECONNREFUSED 10.0.0.1:5432', 'connect ECONNREFUSED *'],
  ['no user ann@example.test, or VxStGXRaZjdHimyTbQwe', 'no user *, or *'],
  ['items 1, 2, 3 are gone', 'items * are gone'],
  ['getCustomerAccountDetails is not a function', 'getCustomerAccountDetails is not a function'],
])('the cause of %j is %j', (message, masked) => expect(maskVariables(message)).toBe(masked));

test("a cause has the application's first frame, but not its folder or line", () => {
  const idOf = (frame: string) => {
    const stack = `Error: no\n    at get (/app/node_modules/a/b.js:1:1)\n    at ${frame}`;
    return causeOf({ error: { name: 'Error', message: 'no', stack } } as never).id;
  };
  expect(idOf('Shop.pay (/v1/shop.js:1:2)')).toBe(idOf('async Shop.pay (/v2/shop.js:30:4)'));
  expect(idOf('Shop.pay (/v1/shop.js:1:2)')).not.toBe(idOf('Shop.ship (/v1/shop.js:1:2)'));
});

describeOnBrokers('browsing dead letters', (world) => {
  const payloadsOf = (letters) => letters.map(({ payload }) => payload);
  const idsOf = (letters) => letters.map(({ id }) => id);

  function shrink(limits: Partial<typeof BROWSING>) {
    for (const [name, value] of Object.entries(limits)) {
      const replaced = jest.replaceProperty(BROWSING, name as keyof typeof BROWSING, value);
      world.onClose(() => replaced.restore());
    }
  }

  /** Dead letters as 0.2.0 stored them, in this order. Each number is the payload and the millisecond of the death. */
  async function withStored(numbers: number[], added = {}) {
    const { client } = await world.start({ options: { queues: ['q'] } });
    await world.raw(async (channel) => {
      for (const number of numbers) {
        const headers = {
          'warren-dead-reason': 'rejected',
          'warren-dead-queue': 'q',
          'warren-dead-routing-key': `key.${number}`,
          'warren-dead-time': new Date(number).toISOString(),
          'warren-dead-error-name': 'Error',
          'warren-dead-error-message': number % 3 ? `GET https://a.test/${number} failed` : 'declined',
          'warren-dead-error-stack': 'Error\n    at pay (/app/shop.js:1:1)',
          tenant: `t=${number}\n`,
          ...added,
        };
        const content = Buffer.from(`${number}`);
        channel.publish({ exchange: '', routingKey: 'q.dlq', content, properties: { headers } }, false);
      }
      await world.expectDepth('q.dlq', numbers.length);
    });
    return client.deadLetters<number>('q');
  }

  test('results and replays follow the order of deaths, also where few letters fit in memory', async () => {
    shrink({ sortBytes: 20_000, heldPerChannel: 8, readAhead: 2 });
    const letters = await withStored([...range(40).slice(25), ...range(25).reverse()], { 'warren-scan': 'earlier' });

    expect(payloadsOf(await letters.peek(3))).toEqual([0, 1, 2]);
    expect(await letters.replay({ filter: ({ payload }) => payload !== 5, limit: 35 })).toBe(35);
    expect(payloadsOf(await letters.peek())).toEqual([5, 36, 37, 38, 39]);
    const replayed = range(36).filter((number) => number !== 5);
    expect((await world.take('q', 35)).map(({ json }) => json)).toEqual(replayed);
  });

  test('letters of one second keep their order, although more arrive while they are browsed', async () => {
    shrink({ sortBytes: 10_000 });
    const { client } = await world.start({ options: { queues: ['q'] } });
    const death = { queue: 'q', reason: 'expired', count: 1, time: { '!': 'timestamp', value: 1000 } };
    const add = (number) => world.send('q.dlq', `${number}`, { headers: { 'x-death': [death] } });
    const letters = client.deadLetters<number>('q');
    for (const number of range(10)) await add(number);

    let next = 10;
    await letters.purge({ filter: () => add(next++).then(() => false) });
    expect(payloadsOf(await letters.peek(100))).toEqual(range(20));
  });

  if (world.version >= '4.3')
    test('peek reads only the front of the queue, and makes no copies', async () => {
      shrink({ readAhead: 5 });
      const letters = await withStored(range(100));
      expect(payloadsOf(await letters.peek(10))).toEqual(range(10));
      expect(payloadsOf(await letters.peek(2))).toEqual([0, 1]);

      const left = await world.take('q.dlq', 100);
      expect(left.filter(({ redelivered }) => redelivered).length).toBeLessThan(20);
      expect(left.map(({ json, properties }) => [json, properties.headers!['warren-scan']])).toEqual(
        range(100).map((number) => [number, undefined]),
      );
    });

  test('identical letters have ids of their own, which outlast reads and the removal of others', async () => {
    const letters = await withStored([1, 1, 1, 1]);
    const ids = idsOf(await letters.peek());
    const other = (await world.start()).client.deadLetters('q');

    expect(new Set(ids).size).toBe(4);
    expect(JSON.parse(JSON.stringify(await other.peek()))).toMatchObject(
      ids.map((id) => ({
        id,
        payload: 1,
        routingKey: 'key.1',
        headers: { tenant: 't=1\n' },
        deadLetter: { queue: 'q' },
      })),
    );
    expect([await other.purge({ ids: [ids[1]] }), await other.purge({ ids: [ids[1]] })]).toEqual([1, 0]);
    expect(idsOf(await letters.peek())).toEqual([ids[0], ids[2], ids[3]]);
  });

  test('other applications wait for a reader, and get an error if it takes too long', async () => {
    const letters = await withStored(range(12));
    const other = (await world.start({ options: { namespace: 'other' } })).client.deadLetters('q');
    let waiting;
    const filter = async () => {
      const impatient = jest.replaceProperty(BROWSING, 'lockWait', 0);
      const refused = other.purge();
      impatient.restore();
      await expect(refused).rejects.toThrow(DeadLettersBusyError);
      waiting = Promise.all([other.count(), other.peek(100).then(payloadsOf), other.purge()]);
      await sleep(20);
      return true;
    };

    expect(await letters.purge({ limit: 1, filter })).toBe(1);
    expect(await waiting).toEqual([11, range(12).slice(1), 11]);
  });

  test('a reader that loses its connection frees the queue, and replays nothing more', async () => {
    world.reconnectAtOnce();
    const letters = await withStored(range(5));
    const filter = async ({ payload }) => {
      if (payload === 0) await world.dropConnections();
      await world.until(async () => (await world.depth('q.dlq')) === 5);
      return true;
    };
    await expect(letters.replay({ filter })).rejects.toThrow();

    const other = (await world.start()).client.deadLetters('q');
    expect([payloadsOf(await other.peek()), await world.depth('q')]).toEqual([range(5), 0]);
  });

  test('a summary has one group for each cause, which a selection can name', async () => {
    const letters = await withStored(range(9));
    const { count, groups } = await letters.summary();

    expect([count, groups]).toMatchObject([
      9,
      [
        { error: 'Error: GET * failed', count: 6, oldest: new Date(1), newest: new Date(8) },
        { error: 'Error: declined', count: 3 },
      ],
    ]);
    expect(await letters.purge({ group: groups[0].id })).toBe(6);
    expect(payloadsOf(await letters.peek())).toEqual([0, 3, 6]);
  });

  test('a transformed payload goes to its queue alone, with its keys, headers, id and compression', async () => {
    const handle = recorder(({ amount }) => amount < 0 && fail());
    const consumer = QueueConsumer({ queue: { name: 'q', partitions: 2 }, exchange: 'e', routingKey: 'paid' });
    const { client } = await world.start({ controllers: [controllerWith(consumer, handle)] });
    const sent = { exchange: 'e', partitionKey: 'ann', headers: { tenant: 'x' } };
    await client.publish('paid', { amount: -1 }, { ...sent, messageId: 'm', contentEncoding: 'gzip' });
    await world.expectDepth('q.dlq', 1);
    await world.declareQueue('subscriber', {}, { exchange: 'e' });
    const letters = client.deadLetters<{ amount: number }>('q');

    await expect(letters.replay({ transform: () => undefined })).rejects.toThrow('transform returned nothing');
    expect(await letters.replay({ transform: async ({ payload }) => ({ amount: -payload.amount }) })).toBe(1);

    await world.until(() => expect(handle.payloads()).toEqual([{ amount: -1 }, { amount: 1 }]));
    const properties = { messageId: 'm', contentEncoding: 'gzip' };
    expect(handle.calls[1].context).toMatchObject({ ...sent, routingKey: 'paid', properties });
    expect(await world.depth('subscriber')).toBe(0);
  });

  if (world.node) return;

  test.each(['3.10', '4.0'] as const)(
    'as %s, looking outlasts the delivery limit and keeps ids and order',
    async (version) => {
      const broker = new MemoryBroker({ version });
      const { client } = await world.start({ options: { broker, queues: ['q'] } });
      for (const number of range(3)) await client.publish('q.dlq', number);
      const letters = client.deadLetters<number>('q');
      const ids = idsOf(await letters.peek());

      for (let round = 0; round < 25; round++) expect(payloadsOf(await letters.peek(1))).toEqual([0]);
      expect(await letters.replay({ ids: [ids[1]] })).toBe(1);
      expect(idsOf(await letters.peek())).toEqual([ids[0], ids[2]]);
    },
  );

  test("a transformed letter goes back to its key's partition", async () => {
    const handle = recorder((payload) => payload < 0 && fail());
    const queue = { name: 'q', partitions: 6, type: 'classic' as const };
    const { client, server } = await world.start({ controllers: [controllerWith([QueueConsumer({ queue })], handle)] });
    await client.publish('q', -1, { partitionKey: 'b' });
    await world.expectDepth('q.dlq', 1);
    await server.pause('q');

    expect(await client.deadLetters('q').replay({ transform: () => 1 })).toBe(1);
    const partition = `q.v1.part.${crc32('b') % 6}-of-6`;
    expect(await world.take(partition, 1)).toMatchObject([{ json: 1 }]);
  });

  test('a transformed letter of the shared parking queue goes to the queue that it left', async () => {
    const { client } = await world.start({ options: { queues: ['q', 'warren.parked'] } });
    const headers = { 'warren-dead-reason': 'rejected', 'warren-dead-queue': 'q', 'warren-dead-routing-key': 'q' };
    await world.send('warren.parked', '1', { headers });
    await world.expectDepth('warren.parked', 1);

    expect(await client.deadLetters<number>('warren.parked').replay({ transform: ({ payload }) => payload + 1 })).toBe(
      1,
    );
    expect(await world.take('q', 1)).toMatchObject([{ json: 2 }]);
  });

  test('an index keeps the oldest up to its cap, searches them, and follows its own actions', async () => {
    const index = await DeadLetterIndex.build(await withStored(range(30).reverse()), { cap: 20 });
    const found = (query) => index.search(query).letters.map(({ preview }) => Number(preview));

    expect(index.status).toMatchObject({ total: 30, indexed: 20, isCapped: true });
    expect(index.search({}, { offset: 18, limit: 5 })).toMatchObject({
      total: 20,
      letters: [{ preview: '18' }, { preview: '19' }],
    });
    const queries = [
      { error: 'TEST/11' },
      { body: '9' },
      { header: 'tenant=t=7' },
      { key: 'key.4' },
      { text: 'key.5' },
    ];
    expect(queries.map(found)).toEqual([[11], [9, 19], [7], [4], [5]]);
    const [id] = index.ids({ from: new Date(2), to: new Date(2) });
    expect(index.letter(id)).toMatchObject({
      headers: { tenant: 't=2\n' },
      deadLetter: { error: { message: 'GET https://a.test/2 failed', stack: 'Error\n    at pay (/app/shop.js:1:1)' } },
      body: { format: 'json', text: '2' },
    });

    await expect(index.replay([id], { body: '{' })).rejects.toThrow('not valid JSON');
    expect(await index.replay([id], { body: '12345678901234567890' })).toBe(1);
    expect((await world.take('q'))[0].content.toString()).toBe('12345678901234567890');
    expect(await index.discard(index.ids({ group: index.groups()[0].id }))).toBe(12);
    expect([index.status.total, found({})]).toEqual([17, [0, 3, 6, 9, 12, 15, 18]]);
    expect([await index.discard('all'), index.status.total]).toEqual([17, 0]);
  });

  test('an index holds only what redact lets through, and replays the originals', async () => {
    const redact = (letter) => {
      if (letter.payload === 2) throw new Error('secret');
      if (letter.payload === 1) letter.headers.tenant = letter.deadLetter.error.message = letter.payload = 'gone';
      return letter;
    };
    const index = await DeadLetterIndex.build(await withStored([1, 2, 3]), { redact });
    const letters = index.ids().map((id) => index.letter(id)!);

    expect(letters.map(({ isEditable }) => isEditable)).toEqual([false, false, true]);
    expect(JSON.stringify([letters, index.groups()])).not.toMatch(/t=[12]|a\.test|secret/);
    await expect(index.replay([letters[0].id], { body: '5' })).rejects.toThrow('cannot be edited');
    expect(await index.replay('all')).toBe(3);
    expect((await world.take('q', 3)).map(({ json }) => json)).toEqual([1, 2, 3]);
  });

  test('an index cuts large bodies and says so, and shows binary ones as hexadecimal', async () => {
    const { client } = await world.start({ options: { queues: ['q'] } });
    await client.publish('q.dlq', { text: `${'x'.repeat(100_000)}needle` });
    await client.publish('q.dlq', Buffer.alloc(2 ** 20, 255));
    const index = await DeadLetterIndex.build(client.deadLetters('q'));
    const [large, binary] = index.ids();

    expect(index.search({ body: 'needle' })).toMatchObject({ total: 0, searchedBodyBytes: 65_536 });
    expect(await index.load(large)).toMatchObject({
      isEditable: true,
      body: { text: expect.stringContaining('needle') },
    });
    expect(index.letter(binary)!.body).toEqual({ format: 'binary', text: 'f'.repeat(65_536), isTruncated: true });
  });
});
