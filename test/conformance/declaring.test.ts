import { expect } from '@jest/globals';
import { AT_LEAST_ONCE, QUEUE_TYPES, QUORUM, until, type Client } from './client.js';
import { conformance, type Rig } from './suite.js';

const inequivalent = (name: string, received: string, current: string, kind = 'queue') =>
  `406 PRECONDITION_FAILED - inequivalent arg '${name}' for ${kind} 'n' in vhost '/': received ${received} but current is ${current}`;

async function isGone({ open }: Rig, queue: string): Promise<boolean> {
  const other = await open();
  const gone = await other.count(queue).then(
    () => false,
    (error) => error.replyCode === 404,
  );
  await other.channel.close();
  return gone;
}

conformance('declaring', (it) => {
  it('declaring again changes nothing, and reports ready messages and consumers', async ({ client }) => {
    await client.queue('q', { 'x-message-ttl': 60_000 });
    await client.fill('q', 'abc');
    await (await client.consume('q', { prefetch: 1 })).received(1);
    const same = { 'x-message-ttl': { '!': 'long', value: 60_000 }, 'x-queue-type': 'classic' };
    expect(await client.queue('q', same)).toEqual({ name: 'q', messages: 2, consumers: 1 });
  });

  it('a queue declared otherwise is refused with the argument and both values', async ({ client, refusal }) => {
    const args = { ...AT_LEAST_ONCE, 'x-delivery-limit': 5 };
    await client.queue('n', args);
    const redeclare = (changes: object, flags = {}) =>
      refusal((other) => other.queue('n', { ...args, ...changes }, flags));
    expect([
      await redeclare({ 'x-delivery-limit': 2_147_483_647 }),
      await redeclare({ 'x-delivery-limit': undefined }),
      await redeclare({ 'x-message-ttl': 1000 }),
      await redeclare({ 'x-dead-letter-exchange': '', 'x-message-ttl': 1000 }),
      await redeclare({ 'x-overflow': 'drop-head' }),
      await redeclare({ 'x-single-active-consumer': false }),
      await redeclare({ 'x-queue-type': 'classic' }),
      await redeclare({}, { durable: false }),
      await redeclare({}, { autoDelete: true }),
    ]).toEqual([
      inequivalent('x-delivery-limit', "'2147483647'", "'5'"),
      inequivalent('x-delivery-limit', 'none', "the value '5' of type 'byte'"),
      inequivalent('x-message-ttl', "the value '1000' of type 'short'", 'none'),
      inequivalent('x-dead-letter-exchange', "the value '' of type 'longstr'", 'none'),
      inequivalent('x-overflow', "'drop-head'", "'reject-publish'"),
      inequivalent('x-single-active-consumer', "the value 'false' of type 'bool'", 'none'),
      inequivalent('x-queue-type', "'classic'", "'quorum'"),
      inequivalent('durable', "'false'", "'true'"),
      inequivalent('auto_delete', "'true'", "'false'"),
    ]);
  });

  it.versioned('an omitted queue type is none on 3.10, and classic on 4.3', async ({ client, old, refusal }) => {
    await client.queue('n');
    expect(await refusal((other) => other.queue('n', QUORUM))).toBe(
      old
        ? inequivalent('x-queue-type', "the value 'quorum' of type 'longstr'", 'none')
        : inequivalent('x-queue-type', "'quorum'", "'classic'"),
    );
  });

  it('an exchange declared otherwise is refused with the property and both values', async ({ client, refusal }) => {
    await client.exchange('n', 'topic');
    expect([
      await refusal((other) => other.exchange('n', 'direct')),
      await refusal((other) => other.exchange('n', 'topic', {}, { durable: false })),
      await refusal((other) => other.exchange('n', 'topic', {}, { internal: true })),
      await refusal((other) => other.exchange('n', 'topic', { 'alternate-exchange': 'y' })),
    ]).toEqual([
      inequivalent('type', "'direct'", "'topic'", 'exchange'),
      inequivalent('durable', "'false'", "'true'", 'exchange'),
      inequivalent('internal', "'true'", "'false'", 'exchange'),
      inequivalent('alternate-exchange', "the value 'y' of type 'longstr'", 'none', 'exchange'),
    ]);
  });

  it('a reply text is cut at 255 bytes', async ({ refusal }) => {
    const reason = await refusal((other) => other.count('q'.repeat(250)));
    expect(reason).toBe(`404 ${`NOT_FOUND - no queue '${'q'.repeat(250)}`.slice(0, 252)}...`);
  });

  it('wrong arguments are refused by name', async ({ refusal }) => {
    const wrong: [object, string][] = [
      [{ 'x-message-ttl': -1 }, ': {value_negative,-1}'],
      [{ 'x-message-ttl': 315_360_000_001 }, ': {value_too_large,315360000001}'],
      [{ 'x-message-ttl': '5' }, ': "expected integer, got longstr"'],
      [{ 'x-max-length': 1.5 }, ': "expected integer, got double"'],
      [{ 'x-expires': 0 }, ': {value_zero,0}'],
      [{ 'x-max-priority': 256 }, ': {max_value_exceeded,256}'],
      [{ 'x-overflow': 'spill' }, ': invalid_overflow'],
      [{ 'x-single-active-consumer': 1 }, ': {unacceptable_type,byte}'],

      [{ 'x-dead-letter-routing-key': 'k' }, ': routing_key_but_no_dlx_defined'],
      [{ 'x-delivery-limit': 1 }, ' of queue type rabbit_classic_queue'],
      [{ 'x-max-priority': 1, ...QUORUM }, ' of queue type rabbit_quorum_queue'],
    ];
    for (const [args, complaint] of wrong) {
      const reason = await refusal((other) => other.queue('q', { ...args }));
      const [name] = Object.keys(args);
      expect(reason).toBe(`406 PRECONDITION_FAILED - invalid arg '${name}' for queue 'q' in vhost '/'${complaint}`);
    }
  });

  it('a quorum queue must be named, durable and shared', async ({ refusal }) => {
    const declare = (flags: object) => refusal((other) => other.queue('q', QUORUM, flags));
    expect(await declare({ autoDelete: true })).toMatch(/^406 .* invalid property 'auto-delete' for queue 'q'/);
    expect(await declare({ exclusive: true })).toMatch(/^406 .* invalid property 'exclusive-owner' for queue 'q'/);
    expect(await declare({ durable: false })).toMatch(/^406 .* invalid property 'non-durable' for queue 'q'/);
    expect(await declare({ name: '' })).toMatch(/^406 .* server-named queue for type rabbit_quorum_queue$/);
  });

  it('the default exchange and the amq. names are reserved', async ({ client, refusal }) => {
    await Promise.all([client.queue('q'), client.exchange('amq.topic', 'topic')]);
    expect([
      await refusal((other) => other.queue('amq.q')),
      await refusal((other) => other.exchange('amq.x', 'topic')),
      await refusal(({ channel }) => channel.deleteExchange('amq.topic')),
      await refusal(({ channel }) => channel.checkExchange('')),
      await refusal((other) => other.bind('', 'q')),
    ]).toEqual([
      "403 ACCESS_REFUSED - queue name 'amq.q' contains reserved prefix 'amq.*'",
      "403 ACCESS_REFUSED - exchange name 'amq.x' contains reserved prefix 'amq.*'",
      "403 ACCESS_REFUSED - deletion of system exchange 'amq.topic' in vhost '/' not allowed",
      '403 ACCESS_REFUSED - operation not permitted on the default exchange',
      '403 ACCESS_REFUSED - operation not permitted on the default exchange',
    ]);
  });

  it('what is missing is 404, except to delete', async ({ client, refusal }) => {
    const uses: ((other: Client) => unknown)[] = [
      (other) => other.count('q'),
      (other) => other.consume('q'),
      (other) => other.bind('amq.topic', 'q'),
      ({ channel }) => channel.get('q'),
      ({ channel }) => channel.purgeQueue('q'),
    ];
    for (const use of uses) expect(await refusal(use)).toBe("404 NOT_FOUND - no queue 'q' in vhost '/'");
    expect(await refusal((other) => other.bind('x', 'q'))).toBe("404 NOT_FOUND - no exchange 'x' in vhost '/'");
    expect([await client.channel.deleteQueue('q'), await client.channel.deleteExchange('x')]).toEqual([0, undefined]);
  });

  it('an empty name asks for a new one, and then stands for it', async ({ client }) => {
    const { name } = await client.queue('', {}, { exclusive: true });
    expect(name).toMatch(/^amq\.gen-[\w-]{22}$/);
    await client.bind('amq.direct', '');
    await client.send(name, 'm', { exchange: 'amq.direct' });
    expect(await client.read('')).toBe('m');
  });

  it('line breaks are dropped from names', async ({ client }) => {
    expect(await client.queue('a\r\nb')).toMatchObject({ name: 'ab' });
  });

  for (const [type, args] of QUEUE_TYPES) {
    it(`purging and deleting a ${type} queue count only ready messages`, async ({ client }) => {
      await client.queue('q', args);
      await client.fill('q', 'abc');
      await client.take('q');
      expect(await client.channel.purgeQueue('q')).toBe(2);
      await client.fill('q', 'd');
      expect(await client.channel.deleteQueue('q')).toBe(1);
    });
  }
});

conformance('the life of a queue', (it) => {
  it('an exclusive queue is locked to its connection, and goes with it', async (rig) => {
    const connection = await rig.connect();
    await (await rig.open({ connection })).queue('q', {}, { exclusive: true });
    for (const use of [(other) => other.count('q'), (other) => other.consume('q'), (other) => other.queue('q')]) {
      expect(await rig.refusal(use)).toMatch(
        /^405 RESOURCE_LOCKED - cannot obtain exclusive access to locked queue 'q'/,
      );
    }
    await rig.client.send('q', 'm');
    expect(await (await rig.open({ connection })).read('q')).toBe('m');
    connection.destroy();
    await until(() => isGone(rig, 'q'));
  });

  it("another connection cannot change an exclusive queue's bindings, but may remove one it lacks", async (rig) => {
    const owner = await rig.open({ connection: await rig.connect() });
    await owner.queue('q', {}, { exclusive: true });
    await owner.bind('amq.fanout', 'q');
    await rig.client.bind('amq.topic', 'q', '', {}, 'unbind');
    expect(await rig.refusal((other) => other.bind('amq.fanout', 'q', '', {}, 'unbind'))).toMatch(/^405 /);
    expect(await rig.refusal((other) => other.bind('amq.fanout', 'q'))).toMatch(/^405 /);
  });

  it('an auto-delete queue goes with its last consumer, and not before it has had one', async (rig) => {
    const [first, second] = [await rig.open(), await rig.open()];
    await first.queue('q', {}, { autoDelete: true });
    await first.send('q', 'm');
    await first.take('q');
    await first.channel.close();
    const [a, b] = [await second.consume('q'), await second.consume('q')];
    await second.channel.cancel(a.tag);
    expect(await isGone(rig, 'q')).toBe(false);
    await second.channel.cancel(b.tag);
    await until(() => isGone(rig, 'q'));
  });

  it('x-expires deletes an unused queue of either type without dead-lettering, and spares one in use', async (rig) => {
    const { client } = rig;
    const expiring = { 'x-expires': 1500, 'x-dead-letter-exchange': '', 'x-dead-letter-routing-key': 'dead' };
    await client.queue('dead');
    await client.queue('used', expiring);
    await client.consume('used');
    for (const [type, args] of QUEUE_TYPES) await client.queue(type, { ...args, ...expiring });
    await client.send('quorum', 'm');
    // A passive declare puts off a classic queue's expiry, and publishing does not.
    await until(async () => {
      void client.send('classic', 'm', { mandatory: true });
      await client.count('dead');
      return client.returned.length > 0;
    });
    await until(() => isGone(rig, 'quorum'));
    expect([await client.count('dead'), await isGone(rig, 'used')]).toEqual([0, false]);
  });
});

conformance('closing', (it) => {
  it('a refusal rejects its call with the reply code, and ends the calls behind it', async ({ client, open }) => {
    const other = await open();
    const [refused, behind] = await Promise.allSettled([other.count('missing'), other.queue('q')]);
    expect(refused).toMatchObject({ reason: { name: 'BrokerError', replyCode: 404 } });
    expect(behind).toMatchObject({ reason: { message: 'Channel ended, no reply will be forthcoming' } });
    expect([other.channel.isOpen, client.channel.isOpen]).toEqual([false, true]);
  });

  it('a closed channel rejects calls, throws on publish and ignores settlements', async ({ client }) => {
    await client.channel.close();
    expect(await client.closed).toBeUndefined();
    await expect(client.queue('q')).rejects.toThrow('Channel closed');
    expect(() => client.send('q', 'm')).toThrow('Channel closed');
    client.channel.ack(1, false);
    await client.channel.close();
  });

  it('closing a channel sends what was published first', async ({ client, open }) => {
    const other = await open();
    await client.queue('q');
    void other.send('q', 'm');
    await other.channel.close();
    expect(await client.read('q', 1)).toBe('m');
  });

  it('a reused consumer tag closes the whole connection', async ({ client, open, events, connection }) => {
    const other = await open();
    await client.queue('q');
    await client.consume('q', { consumerTag: 't' });
    await expect(client.consume('q', { consumerTag: 't' })).rejects.toThrow();
    expect([await client.closed, await other.closed]).toEqual([undefined, undefined]);
    expect(events).toEqual(["530 NOT_ALLOWED - attempt to reuse consumer tag 't'"]);
    await expect(connection.openChannel()).rejects.toThrow();
  });
});
