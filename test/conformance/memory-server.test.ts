// What only the memory broker has, or what would take minutes on RabbitMQ.
import { afterEach, beforeEach, describe, expect, jest, test } from '@jest/globals';
import fc from 'fast-check';
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { runInThisContext } from 'node:vm';
import { MemoryClock } from '../../lib/broker/memory/memory-clock.js';
import { MemoryServer } from '../../lib/broker/memory/memory-server.js';
import { AT_LEAST_ONCE, bodies, deadLetterTo, QUORUM, until } from './client.js';
import { Rig } from './suite.js';

const MINUTE = 60_000;
const DAY = 24 * 60 * MINUTE;

describe('the memory server', () => {
  let server: MemoryServer;
  let rig: Rig;
  let published: string[];
  const waiting = (queue: string) => bodies(server.peek(queue)!).join('');
  const quiet = async () => {
    while (server.hasTraffic) await nextTurn();
  };

  beforeEach(async () => {
    published = [];
    server = new MemoryServer({ onPublish: ({ content }) => published.push(content.toString()) });
    rig = await new Rig(server, '4.3').start();
  });
  afterEach(() => server.stop());

  test('refuses by name what it does not model', async () => {
    await rig.client.queue('q');
    const unmodelled: [string, (client) => unknown][] = [
      ["arg 'x-delayed-retry-min'", (client) => client.queue('n', { ...QUORUM, 'x-delayed-retry-min': 1 })],
      ["arg 'x-mesage-ttl'", (client) => client.queue('q', { 'x-mesage-ttl': 1 })],
      ["arg 'x-queue-type' with 'jms'", (client) => client.queue('n', { 'x-queue-type': 'jms' })],
      [
        "arg 'x-delivery-limit' of type 'longstr'",
        (client) => client.queue('n', { ...QUORUM, 'x-delivery-limit': '1' }),
      ],
      ["exchange type 'x-consistent-hash'", (client) => client.exchange('n', 'x-consistent-hash')],
      ["arg 'hash-header'", (client) => client.exchange('n', 'topic', { 'hash-header': 'h' })],
      ["arg 'x-stream-filter'", (client) => client.consume('q', { arguments: { 'x-stream-filter': 'a' } })],
    ];
    for (const [name, use] of unmodelled) {
      expect(await rig.refusal(use)).toContain(`406 PRECONDITION_FAILED - the memory broker does not model ${name}`);
    }
    expect(() => new MemoryServer({ version: '3.8' as any })).toThrow(`must be '3.10', '4.0' or '4.3', not "3.8"`);
  });

  test('peek shows copies in delivery order, and takes nothing', async () => {
    await rig.client.queue('q', { 'x-max-priority': 1 });
    await rig.client.fill('q', 'ab');
    await rig.client.send('q', 'c', { priority: 1 });
    server.peek('q')![0]!.content.fill(0);
    expect([waiting('q'), server.peek('other'), server.queueNames()]).toEqual(['cab', undefined, ['q']]);
  });

  test('onPublish sees unroutable and committed messages, and neither rolled-back ones nor dead letters', async () => {
    await rig.client.queue('q', { 'x-message-ttl': 0, ...deadLetterTo('nowhere') });
    await rig.client.send('nowhere', 'a');
    const tx = await rig.open({ confirms: false });
    await tx.channel.enableTransactions();
    void tx.send('q', 'b');
    await tx.channel.rollback();
    void tx.send('q', 'c');
    await tx.channel.commit();
    expect(published).toEqual(['a', 'c']);
  });

  test('what a block holds is no traffic', async () => {
    await rig.client.queue('q');
    server.block();
    const sent = rig.client.send('q', 'm');
    expect(server.hasTraffic).toBe(true);
    await quiet();
    expect(waiting('q')).toBe('');
    server.unblock();
    expect([server.hasTraffic, await sent]).toEqual([true, true]);
  });

  test('dropping connections loses what was not read, and charges a held message once', async () => {
    await rig.client.queue('q', QUORUM);
    const other = await rig.open({ connection: await rig.connect() });
    const inbox = await rig.client.consume('q');
    await other.consume('q');
    await rig.client.send('q', 'a');
    await inbox.received(1);
    void rig.client.send('q', 'unread');
    server.dropConnections();
    await quiet();
    expect(rig.events).toEqual(Array(2).fill(expect.stringContaining('ECONNRESET')));
    expect(server.peek('q')).toMatchObject([{ properties: { headers: { 'x-delivery-count': 1 } } }]);
  });

  test('deleteQueue cancels the consumers', async () => {
    await rig.client.queue('q');
    const { tag } = await rig.client.consume('q');
    server.deleteQueue('q');
    await quiet();
    expect([rig.client.cancelled, server.queueNames()]).toEqual([[tag], []]);
  });

  test('an aborted attempt opens no connection', async () => {
    const attempt = new AbortController();
    const events = { closed() {}, blocked() {}, unblocked() {} };
    const connecting = server.connect({ address: 0, name: 'n', signal: attempt.signal }, events);
    attempt.abort(new Error('too late'));
    await expect(connecting).rejects.toThrow('too late');
  });

  test('a held dead letter needs no timer until its route appears, and then goes on the next 3-minute beat', async () => {
    await rig.client.queue('q', { ...AT_LEAST_ONCE, 'x-message-ttl': 0, ...deadLetterTo('late') });
    await rig.client.send('q', 'm');
    expect(server.clock.nextDeadline()).toBeUndefined();
    server.clock.jump(30 * DAY + MINUTE);
    await rig.client.queue('late');
    server.clock.jump(MINUTE);
    expect(waiting('late')).toBe('');
    server.clock.jump(MINUTE);
    expect([waiting('late'), server.clock.nextDeadline()]).toEqual(['m', undefined]);
  });

  test('a dead letter that a full queue refused is tried again once there is room, and only there', async () => {
    const { client } = rig;
    await client.queue('q', { ...AT_LEAST_ONCE, 'x-message-ttl': 0, 'x-dead-letter-exchange': 'amq.fanout' });
    await client.queue('small', { 'x-max-length': 1, 'x-overflow': 'reject-publish' });
    await client.queue('large');
    for (const name of ['small', 'large']) await client.bind('amq.fanout', name);
    await client.fill('q', 'ab');
    expect([server.clock.nextDeadline(), await client.read('small')]).toEqual([undefined, 'a']);
    server.clock.jump(3 * MINUTE);
    expect([waiting('small'), waiting('large')]).toEqual(['b', 'ab']);
  });

  test('an endless exchange of messages leaves turns for real timers', async () => {
    await rig.client.queue('q');
    let rounds = 0;
    await rig.client.channel.consume('q', { noAck: true }, () => void rig.client.send('q', String(rounds++)));
    await rig.client.send('q', 'm');
    await sleep(1);
    const before = rounds;
    await until(() => rounds > before);
    expect(rounds).toBeGreaterThan(before);
  });

  test('a dead letter that goes round for ever, as on 3.10, shows as traffic and freezes nothing', async () => {
    server.stop();
    server = new MemoryServer({ version: '3.10' });
    const { client } = await new Rig(server, '3.10').start();
    await client.queue('start', deadLetterTo('a'));
    await client.queue('a', { 'x-message-ttl': 0, ...deadLetterTo('b') });
    await client.queue('b', { 'x-message-ttl': 0, ...deadLetterTo('a') });
    await client.send('start', 'm');
    client.channel.reject((await client.take('start')).tag, false);
    for (let turn = 0; turn < 20; turn++) await nextTurn();
    expect(server.hasTraffic).toBe(true);
    server.deleteQueue('a');
    await quiet();
  });

  test('it delivers and expires under fake timers', async () => {
    jest.useFakeTimers();
    try {
      await rig.client.queue('due');
      await rig.client.queue('q', { 'x-message-ttl': 5, ...deadLetterTo('due') });
      await rig.client.send('q', 'm');
      const delivery: any = await new Promise((resolve) => void rig.client.channel.consume('due', {}, resolve));
      expect([bodies([delivery]), jest.getTimerCount()]).toEqual([['m'], 0]);
    } finally {
      jest.useRealTimers();
    }
  });

  test('it keeps the process alive while a connection is open, and only then', async () => {
    const holdsProcess = () => (server.clock as any).alarm?.hasRef() ?? false;
    await rig.client.queue('q', { 'x-message-ttl': DAY });
    await rig.client.send('q', 'm');
    expect(holdsProcess()).toBe(true);
    await rig.disconnect();
    expect([holdsProcess(), server.clock.nextDeadline()]).toEqual([false, expect.any(Number)]);
  });
});

describe('the memory clock', () => {
  test('a jump fires exactly the live timers that are due, in order', () => {
    const timers = fc.array(fc.record({ days: fc.nat(9), cancelled: fc.boolean() }), { maxLength: 40, size: 'max' });
    const property = fc.property(timers, fc.nat(9), (wanted, days) => {
      const clock = new MemoryClock();
      const fired: number[] = [];
      const set = wanted.map((timer, index) => ({
        ...timer,
        index,
        handle: clock.setTimer(timer.days * DAY, () => fired.push(index)),
      }));
      for (const { cancelled, handle } of set) if (cancelled) handle.cancel();
      clock.jump(days * DAY);
      const due = set.filter((timer) => !timer.cancelled && timer.days <= days).sort((a, b) => a.days - b.days);
      expect(fired).toEqual(due.map(({ index }) => index));
      for (const { handle } of set) handle.cancel();
      expect(clock.nextDeadline()).toBeUndefined();
    });
    fc.assert(property, { seed: 1 });
  });

  test('time flows by itself, and no timer fires early', async () => {
    const clock = new MemoryClock();
    const lateness: number[] = [];
    for (let delay = 0; delay < 30; delay++) {
      const start = performance.now();
      clock.setTimer(delay, () => lateness.push(performance.now() - start - delay));
    }
    await until(() => lateness.length === 30);
    expect(Math.min(...lateness)).toBeGreaterThanOrEqual(0);
  });

  test('time flows while the real process.hrtime is faked, as vitest fakes it', async () => {
    // Jest gives tests a copy of `process`, so its own fake timers never reach this one.
    const real = runInThisContext('process');
    const { hrtime } = real;
    const frozen = hrtime();
    real.hrtime = Object.assign(() => frozen, hrtime);
    try {
      const clock = new MemoryClock();
      const before = clock.now();
      await sleep(5);
      expect(clock.now()).toBeGreaterThan(before);
    } finally {
      real.hrtime = hrtime;
    }
  });

  test('a deferred task is counted until it has run', async () => {
    const clock = new MemoryClock();
    const ran = new Promise<void>((resolve) => clock.defer(resolve, DAY));
    expect(clock.hasDeferred).toBe(true);
    await ran;
    expect(clock.hasDeferred).toBe(false);
  });
});
