import { expect } from '@jest/globals';
import { AT_LEAST_ONCE, bodies, deadLetterTo, headersOf, QUORUM, until, type Client } from './client.js';
import { conformance, type Rig } from './suite.js';

const STREAM = { 'x-queue-type': 'stream' };
const SEGMENT = 'x-stream-max-segment-size-bytes';
const S = "queue 's' in vhost '/'";

const read = (client: Client, offset?: any, prefetch = 100) =>
  client.consume('s', { prefetch, arguments: { 'x-stream-offset': offset } });
const offsets = (deliveries) => deliveries.map((delivery) => headersOf(delivery)['x-stream-offset']);
const at = (seconds: number) => ({ '!': 'timestamp', value: Math.floor(seconds) });

/** Does something on a connection of its own, and resolves to the reason for which the broker closes that. */
async function fatal({ connect, open, events }: Rig, action: (client: Client) => Promise<unknown>) {
  void action(await open({ connection: await connect() })).catch(() => undefined);
  await until(() => events.length > 0);
  return events.pop();
}

conformance('a stream', (it) => {
  it('refuses the arguments and flags that it cannot have', async ({ refusal }) => {
    const declare = (args, flags = {}, name = 's') =>
      refusal((client) => client.queue(name, { ...STREAM, ...args }, flags));
    const foreign = { 'x-max-length': 1, 'x-message-ttl': 1, 'x-single-active-consumer': true, 'x-expires': 1000 };
    for (const [name, value] of Object.entries({ ...foreign, 'x-dead-letter-exchange': '' }))
      expect(await declare({ [name]: value })).toContain(`arg '${name}' for ${S} of queue type rabbit_stream_queue`);
    expect(await declare({ 'x-max-age': '1d' })).toContain(`'x-max-age' for ${S}: invalid_max_age`);
    expect(await declare({ 'x-max-age': '0s' })).toContain('invalid_max_age');
    expect(await declare({ 'x-max-age': 5 })).toContain('{unacceptable_type,byte}');
    expect(await declare({ [SEGMENT]: -1 })).toContain('{value_negative,-1}');
    expect(await declare({ ...QUORUM, 'x-max-age': '1h' })).toContain('of queue type rabbit_quorum_queue');
    expect(await declare({}, { autoDelete: true })).toContain("invalid property 'auto-delete'");
    expect(await declare({}, { durable: false })).toContain("invalid property 'non-durable'");
    expect(await declare({}, {}, '')).toContain('server-named queue for type rabbit_stream_queue');
  });

  it.versioned('is declared again only with the same type and retention', async ({ client, refusal, old }) => {
    const args = { ...STREAM, 'x-max-age': '1h', 'x-max-length-bytes': 5000, [SEGMENT]: 500 };
    await client.queue('s', args);
    const declare = (changes) => refusal((other) => other.queue('s', { ...args, ...changes }));
    expect(await declare(QUORUM)).toContain("received 'quorum' but current is 'stream'");
    expect(await declare({ ...QUORUM, 'x-max-length-bytes': 1 })).toContain("arg 'x-max-length-bytes'");
    expect(await declare({ [SEGMENT]: 600 })).toContain("received '600' but current is '500'");
    expect(await declare({ 'x-max-age': undefined })).toContain(`current is the value '${old ? '1h' : 3600000}'`);
    if (old) expect(await declare({ 'x-max-age': '60m' })).toContain("received '60m' but current is '1h'");
    else await client.queue('s', { ...args, 'x-max-age': '60m' });
    await client.queue('q');
    expect(await refusal((other) => other.queue('q', STREAM))).toContain("inequivalent arg 'x-queue-type'");
  });

  it('gives each consumer every message from where it asks to begin', async ({ client }) => {
    await client.queue('s', STREAM);
    const early = await read(client, 'last');
    await client.fill('s', 'abc');
    const now = Date.now() / 1000;
    const starts: [unknown, string][] = [
      ['first', 'abcde'],
      ['last', 'cde'],
      ['next', 'de'],
      [undefined, 'de'],
      [1, 'bcde'],
      [-1, 'abcde'],
      [4, 'e'],
      ['1h', 'abcde'],
      [at(now - 3600), 'abcde'],
      [at(now + 3600), 'de'],
    ];
    const inboxes = [];
    for (const [start] of starts) inboxes.push(await read(client, start));
    await client.fill('s', 'de');
    await until(() => inboxes.every(({ deliveries }) => bodies(deliveries).includes('e')));
    expect(inboxes.map(({ deliveries }) => bodies(deliveries).join(''))).toEqual(starts.map(([, got]) => got));
    expect(offsets(await early.received(5))).toEqual([0, 1, 2, 3, 4]);
    expect((await client.channel.checkQueue('s')).consumers).toBe(0);
  });

  it('an ack gives credit and removes nothing, and nothing is redelivered', async ({ client, open }) => {
    await client.queue('s', STREAM);
    await client.fill('s', 'abcdef');
    const other = await open();
    const inbox = await read(other, 'first', 2);
    await inbox.received(2);
    other.channel.ack(2, true);
    await inbox.received(4);
    await other.count('s');
    expect(bodies(inbox.deliveries)).toEqual([...'abcd']);
    await other.channel.close();
    const again = await (await read(client, 'first')).received(6);
    expect(again.map(({ content, redelivered }) => `${content}${redelivered ? '!' : ''}`)).toEqual([...'abcdef']);
  });

  it.versioned('needs a prefetch, and takes no argument of other queues', async ({ client, refusal, old }) => {
    await client.queue('s', STREAM);
    await client.queue('q', QUORUM);
    expect(await refusal((other) => read(other, 'first', 0))).toBe(
      `406 PRECONDITION_FAILED - consumer prefetch count is not set for ${old ? `'${S}'` : `stream ${S}`}`,
    );
    const consume = (queue, args) => refusal((other) => other.consume(queue, { prefetch: 1, arguments: args }));
    expect(await consume('s', { 'x-priority': 1 })).toContain('of queue type rabbit_stream_queue');
    expect(await consume('q', { 'x-stream-offset': 0 })).toContain('of queue type rabbit_quorum_queue');
    if (!old) expect(await consume('s', { 'x-stream-offset': 'soon' })).toContain('invalid_stream_offset_arg');
  });

  it('get, purge, no-ack, a fractional offset and a decimal header close the connection', async (rig) => {
    await rig.client.queue('s', STREAM);
    const unsupported = (what) => `540 NOT_IMPLEMENTED - ${what} not supported by stream queues ${S}`;
    expect(await fatal(rig, ({ channel }) => channel.get('s'))).toBe(unsupported('basic.get'));
    expect(await fatal(rig, ({ channel }) => channel.purgeQueue('s'))).toBe(unsupported('queue.purge'));
    expect(await fatal(rig, (client) => client.consume('s', { prefetch: 1, noAck: true }))).toMatch(
      /^540 NOT_IMPLEMENTED - automatic acknowledgement not supported by stream/,
    );
    expect(await fatal(rig, (client) => read(client, 1.5))).toBe('541 INTERNAL_ERROR');
    const headers = { price: { '!': 'decimal', value: { places: 1, digits: 15 } } };
    expect(await fatal(rig, (client) => client.send('s', 'a', { headers }))).toBe('541 INTERNAL_ERROR');
  });

  it('a nack closes the connection on 3.10, and later counts as an ack', async (rig) => {
    await rig.client.queue('s', STREAM);
    await rig.client.fill('s', 'ab');
    const nack = async (client: Client) => {
      const inbox = await read(client, 'first', 1);
      await inbox.received(1);
      client.channel.nack(1, false, true);
      return inbox;
    };
    if (rig.old) expect(await fatal(rig, nack)).toContain('540 NOT_IMPLEMENTED - basic.nack and basic.reject');
    else expect(bodies(await (await nack(rig.client)).received(2))).toEqual(['a', 'b']);
  });

  it.versioned('keeps properties and scalar headers, and drops or changes the others', async ({ client, old }) => {
    await client.queue('s', STREAM);
    await client.bind('amq.direct', 's', 'k');
    const scalars = { text: 'é', big: 2 ** 40, half: 0.5, yes: true, none: null, when: at(17), 'x-text': '' };
    const nested = { list: [1, 'a'], table: { a: [null] } };
    const bytes = Buffer.from([255, 97]);
    const others = { ...nested, 'x-nested': { ...nested, bytes }, bytes, CC: ['c'], BCC: ['b'] };
    const reserved = { 'x-exchange': 'e', 'x-routing-key': 'r', 'x-basic-type': 't' };
    const properties = { messageId: 'm', priority: 3, expiration: '1', timestamp: 17, type: 'kind', deliveryMode: 2 };
    const headers = { ...scalars, ...others, ...reserved, 'x-stream-offset': 9 };
    await client.send('k', 'a', { exchange: 'amq.direct', ...properties, headers });
    await client.send('s', 'b');

    const [full, bare] = await (await read(client, 'first')).received(2);
    expect(full).toMatchObject({ exchange: 'amq.direct', routingKey: 'k', properties });
    expect(headersOf(full)).toEqual({
      ...scalars,
      'x-stream-offset': 0,
      ...(old ? { bytes, ...reserved } : { bytes: '\ufffda', 'x-nested': { ...nested, bytes: '\ufffda' }, CC: ['c'] }),
    });
    expect(bare.properties.deliveryMode).toBe(old ? undefined : 1);
  });

  it('takes commits and dead letters, but 3.10 drops those sent at most once', async ({ client, open, old }) => {
    await client.queue('s', STREAM);
    await client.queue('q', { ...deadLetterTo('s'), 'x-message-ttl': 0 });
    await client.queue('safe', { ...AT_LEAST_ONCE, ...deadLetterTo('s'), 'x-message-ttl': 0 });
    const { channel } = await open({ confirms: false });
    await channel.enableTransactions();
    channel.publish({ exchange: '', routingKey: 's', content: Buffer.from('a'), properties: {} }, true);
    await channel.commit();
    await client.send('q', 'b');
    await client.holds('q', 0);
    const inbox = await read(client, 'first');
    await inbox.received(old ? 1 : 2);
    await client.send('safe', 'c');
    const deliveries = await inbox.received(old ? 2 : 3);
    expect(bodies(deliveries).join('')).toBe(old ? 'ac' : 'abc');
    expect(headersOf(deliveries.at(-1))['x-first-death-queue']).toBe('safe');
  });

  it('leaves a hole between segments, and deletes whole ones in silence', async ({ client, open }) => {
    await client.queue('s', { ...STREAM, [SEGMENT]: 1500, 'x-max-length-bytes': 6500 });
    const send = async (count) => {
      for (let sent = 0; sent < count; sent++) await client.send('s', Buffer.alloc(1000));
    };
    await send(3);
    expect(offsets(await (await read(client, 'first')).received(3))).toEqual([0, 1, 3]);
    await send(6);
    let kept;
    await until(async () => {
      const other = await open();
      const inbox = await read(other, 0);
      await until(() => offsets(inbox.deliveries).includes(12));
      await other.channel.close();
      return (kept = offsets(inbox.deliveries))[0] >= 6;
    });
    expect(kept).toEqual([6, 7, 9, 10, 12]);
  });

  it('deleting it cancels its consumers, and a new one counts from 0', async ({ client, open }) => {
    await client.queue('s', STREAM);
    await client.fill('s', 'ab');
    const reader = await open();
    const inbox = await read(reader, 'first');
    await inbox.received(2);
    await client.channel.deleteQueue('s');
    await until(() => reader.cancelled.includes(inbox.tag));
    const next = await open();
    await next.queue('s', STREAM);
    await next.send('s', 'c');
    expect(offsets(await (await read(next, 'first')).received(1))).toEqual([0]);
  });
});
