import { expect, test } from '@jest/globals';
import { Worker } from './fixtures/on-call.js';
import { describeOnNodes, MODULE, onCall } from './on-call.js';
import { HOSTILE, UNSAFE } from './warren.js';

describeOnNodes('warren status', (world) => {
  const { start, run, json, managed } = onCall(world);

  test('takes neither counted crashes nor a rate limit for a backlog', async () => {
    for (const queue of ['warren.v2.crashes', 'warren.v2.rate.5-per-1000ms.mail', 'warren.v1.rate.5.mail']) {
      await world.declareQueue(queue);
      await world.send(queue, '');
    }

    expect(await json('status', ...managed())).toMatchObject({ code: 0, queues: [], namespaces: [{ due: 0 }] });
  });

  test('passes a running application, and shows what is left when it has stopped', async () => {
    const { client, close } = await world.start({ controllers: [Worker] });
    await client.publish('mail', 1, { delay: '1h' });
    expect(await json('status', MODULE)).toMatchObject({
      code: 0,
      ok: true,
      queues: ['ledger', 'mail', 'payments'].map((name) => ({ name, ready: 0, consumers: 1, deadLetters: 0 })),
      namespaces: [{ namespace: 'warren', waiting: 1, due: 0, relays: 1, parked: 0 }],
    });

    await client.publish('order.made', 1, { exchange: 'shop' });
    await world.expectDepth('failed', 1);
    await close();
    for (const queue of ['mail', 'ledger.v1.part.0-of-2', 'ledger.v1.part.1-of-2', 'warren.v2.due', 'warren.parked'])
      await world.send(queue, '1');
    await world.raw((channel) => channel.deleteQueue('payments'));
    await world.declareExchange('warren.v1.due', 'headers');
    for (const queue of ['warren.v1.due', 'warren.v1.delay.70ms']) await world.declareQueue(queue);
    await world.send('warren.v1.delay.70ms', '1');

    const [planned, both] = await Promise.all([json('status', MODULE), json('status', MODULE, ...managed())]);
    for (const status of [planned, both]) {
      expect(status).toMatchObject({
        code: 7,
        queues: [
          { name: 'ledger', ready: 2, consumers: 0 },
          { name: 'mail', ready: 1, deadLetterQueue: 'mail.dlq' },
          { name: 'payments', missing: true, deadLetters: 1, deadLetterQueue: 'failed' },
        ],
        namespaces: [{ waiting: 2, due: 1, relays: 0, parked: 1 }],
        problems: [
          '"ledger" holds 2 messages and has no consumer.',
          '"mail" holds 1 message and has no consumer.',
          '"payments" does not exist.',
          '"failed" holds 1 dead letter.',
          'Nobody relays 1 due message of "warren".',
          '"warren.parked" holds 1 message.',
          expect.stringContaining('has delay queues of release 0.1.0, which no application reads. Run: warren migrate'),
        ],
      });
    }
    await world.expectDepth('warren.v2.due', 1);
  });

  test('says so when an empty queue has lost every consumer', async () => {
    const { close } = await world.start({ controllers: [Worker] });
    await world.declareQueue('pulled');
    await close();

    const problems = ['ledger', 'mail', 'payments'].map((name) => `"${name}" has no consumer.`);
    for (const status of await Promise.all([json('status', MODULE), json('status', ...managed())]))
      expect(status).toMatchObject({ code: 7, ok: false, problems });
  });

  test('finds the queues through the management API, whose names stay text', async () => {
    const hostile = HOSTILE.replace('\r\n', '');
    for (const queue of ['work', 'work.dlq', 'gone.dlq', hostile, 'other.parked']) await world.declareQueue(queue);
    for (const queue of ['work.dlq', 'work.dlq', 'gone.dlq']) await world.send(queue, '1');
    const { server } = await world.start();
    await server.subscribe({ queue: { name: 'own', exclusive: true } }, () => {});

    const [plain, tolerant] = await Promise.all([
      run('status', ...managed()),
      run('status', ...managed(), '--max-dead', '2'),
    ]);

    expect([plain.code, tolerant.code]).toEqual([7, 0]);
    expect(plain.stdout).toMatch(/^QUEUE +READY +UNACKED +CONSUMERS +DEAD LETTERS\n/);
    for (const line of [
      /^work +0 +0 +0 +2$/m,
      /^gone\.dlq +- +- +- +1$/m,
      /^own /m,
      /^other +0 +0 +0 +0$/m,
      /\\u001b\[2J/,
    ])
      expect(plain.stdout).toMatch(line);
    expect(plain.stdout).not.toMatch(UNSAFE);
  });

  test('does not claim that a queue with a dead-letter exchange of its own has no dead letters', async () => {
    await world.declareQueue('legacy', { 'x-dead-letter-exchange': 'dlx' });
    expect((await json('status', ...managed())).queues).toMatchObject([{ name: 'legacy', deadLetters: null }]);
  });

  test('--watch stays current through a lost connection, and ends with its reader', async () => {
    await world.declareQueue('work');
    const argv = ['status', ...managed(), '--watch', '--interval', '10ms', '--json', '--max-ready', '1'];
    const { child, output, ended } = start(argv, world.connection.url as string);
    world.onClose(() => child.kill());
    const latest = () => JSON.parse(output.stdout.split('\n').at(-2)!);
    await world.until(() => expect(latest()).toMatchObject({ ok: true, queues: [{ ready: 0 }] }));

    for (const ready of [1, 2]) {
      world.dropConnections();
      await world.send('work', '1');
      await world.until(() => expect(latest()).toMatchObject({ ok: false, queues: [{ ready }] }));
    }
    expect(latest().problems).toContain('"work" holds 2 messages, more than 1.');

    child.stdout.destroy();
    expect(await ended).toMatchObject({ code: 0, stderr: '' });
  });

  test('a wrong login or virtual host is named, and no password is', async () => {
    const [refused, malformed, missing] = await Promise.all([
      run('status', ...managed('guest:s3cret@')),
      run('status', ...managed('guest:12/s3cret@')),
      start(['status', ...managed(), '--vhost', 'nowhere'], '').ended,
    ]);

    expect(refused).toMatchObject({ code: 3, stderr: expect.stringContaining('Check the login') });
    expect(malformed).toMatchObject({ code: 2, stderr: expect.stringContaining('percent-encoded') });
    expect(missing).toMatchObject({ code: 4, stderr: expect.stringContaining('"nowhere"') });
    expect(refused.stderr + malformed.stderr).not.toContain('s3cret');
  });
});
