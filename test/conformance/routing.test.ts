import { expect } from '@jest/globals';
import { bodies, headersOf, type Client } from './client.js';
import { conformance } from './suite.js';

/** Binds one queue with each binding, sends each message, and tells which messages each queue got. */
async function routes(client: Client, type: string, bindings: [string, object?][], messages: [string, object?][]) {
  await client.exchange('x', type);
  for (const [index, [key, args]] of bindings.entries()) {
    await client.queue(`q${index}`);
    await client.bind('x', `q${index}`, key, { ...args });
  }
  for (const [index, [key, headers]] of messages.entries()) {
    await client.send(key, String(index), { exchange: 'x', headers: { ...headers } });
  }
  return Promise.all(bindings.map((_, index) => client.read(`q${index}`)));
}

conformance('routing', (it) => {
  it('a direct exchange matches the whole key', async ({ client }) => {
    expect(await routes(client, 'direct', [['a'], ['a'], ['*'], ['']], [['a'], ['b'], ['']])).toEqual([
      '0',
      '0',
      '',
      '2',
    ]);
  });

  it('a fanout exchange ignores keys', async ({ client }) => {
    expect(await routes(client, 'fanout', [['a'], ['']], [['a'], ['b']])).toEqual(['01', '01']);
  });

  it('a topic exchange matches * to one word and # to any number', async ({ client }) => {
    const keys = ['', 'a', 'a.b', 'a..c', 'a.b.c', 'ab', 'a.*'].map((key): [string] => [key]);
    const patterns = ['#', '*', 'a.*', 'a.#', 'a.*.c', '#.b.#', 'a*', ''].map((key): [string] => [key]);
    expect(await routes(client, 'topic', patterns, keys)).toEqual([
      '0123456',
      '15',
      '26',
      '12346',
      '34',
      '24',
      '',
      '0',
    ]);
  });

  it.versioned('a topic binding may hold three # only on 3.10', async ({ client, old, refusal }) => {
    await client.queue('q');
    const bind = (other: Client) => other.bind('amq.topic', 'q', '#.a.#.b.#');
    if (old) await expect(bind(client)).resolves.toBeUndefined();
    else expect(await refusal(bind)).toMatch(/^406 .* key '#.a.#.b.#' uses 3 '#' wildcards, at most 2 are allowed$/);
  });

  it('a headers exchange matches all or any, by value or presence, and skips x- unless asked', async ({ client }) => {
    const criteria = [
      { a: 1, b: 'v' },
      { 'x-match': 'any', a: 1, b: 'v' },
      { a: null },
      { 'x-t': 'v' },
      { 'x-match': 'all-with-x', 'x-t': 'v' },
      { 'x-match': 'any' },
      { a: [1, 'v'] },
    ];
    const headers = [{ a: 1, b: 'v' }, { a: '1' }, { b: 'v', 'x-t': 'v' }, {}, { a: [1, 'v'] }];
    const keyless = (tables: object[]) => tables.map((table): [string, object] => ['', table]);
    const got = await routes(client, 'headers', keyless(criteria), keyless(headers));
    expect(got).toEqual(['0', '02', '014', '01234', '2', '', '4']);
  });

  it('an unknown x-match is refused', async ({ client, refusal }) => {
    await client.queue('q');
    expect(await refusal((other) => other.bind('amq.headers', 'q', '', { 'x-match': 'most' }))).toBe(
      '406 PRECONDITION_FAILED - Invalid x-match field value <<"most">>; expected all, any, all-with-x, or any-with-x',
    );
  });

  it('a queue gets one copy however many routes and loops lead to it', async ({ client }) => {
    await Promise.all([client.exchange('x', 'topic'), client.exchange('y', 'fanout'), client.queue('q')]);
    for (const route of ['xy', 'yx', 'xq', 'yq']) await client.bind(route[0]!, route[1]!, '#');
    await client.bind('x', 'q', 'k');
    await client.send('k', 'm', { exchange: 'x' });
    expect(await client.drain('q')).toMatchObject([{ exchange: 'x', routingKey: 'k' }]);
  });

  it('unbinding takes the same key and arguments, and forgives a binding that is not there', async ({ client }) => {
    await client.queue('q');
    await client.bind('amq.direct', 'q', 'k', { a: 1, b: 2 });
    await client.bind('amq.direct', 'q', 'k', {}, 'unbind');
    await client.bind('missing', 'nowhere', 'k', {}, 'unbind');
    await client.send('k', 'a', { exchange: 'amq.direct' });
    await client.bind('amq.direct', 'q', 'k', { b: 2, a: 1 }, 'unbind');
    await client.send('k', 'b', { exchange: 'amq.direct' });
    expect(await client.read('q')).toBe('a');
  });

  it('alternate exchanges chain, and what they route is not returned', async ({ client }) => {
    await client.exchange('x', 'direct', { 'alternate-exchange': 'y' });
    await client.exchange('y', 'direct', { 'alternate-exchange': 'z' });
    await Promise.all([client.exchange('z', 'fanout'), client.queue('q')]);
    await client.bind('z', 'q');
    await client.send('k', 'm', { exchange: 'x', mandatory: true });
    expect(await client.drain('q')).toMatchObject([{ exchange: 'x' }]);
    expect(client.returned).toEqual([]);
  });

  it('a matching binding that leads nowhere keeps the alternate exchange out', async ({ client }) => {
    await client.exchange('x', 'direct', { 'alternate-exchange': 'amq.fanout' });
    await Promise.all([client.exchange('empty', 'fanout'), client.queue('q')]);
    await Promise.all([client.bind('x', 'empty', 'k'), client.bind('amq.fanout', 'q')]);
    await client.send('k', 'm', { exchange: 'x', mandatory: true });
    expect([bodies(client.returned), await client.read('q')]).toEqual([['m'], '']);
  });

  it('CC and BCC add routing keys, and only CC is delivered', async ({ client }) => {
    for (const name of 'abc') await client.queue(name);
    await client.send('a', 'm', { headers: { CC: ['b', 'a'], BCC: ['c'] } });
    for (const name of 'abc') {
      const copies = await client.drain(name);
      expect(copies.map((copy) => [copy.routingKey, headersOf(copy)])).toEqual([['a', { CC: ['b', 'a'] }]]);
    }
  });

  it('a CC that is not a list is refused', async ({ refusal }) => {
    expect(await refusal((other) => other.send('q', 'm', { headers: { CC: 'b' } }))).toBe(
      '406 PRECONDITION_FAILED - invalid message: {unacceptable_type_in_header,"CC",longstr}',
    );
  });

  it('an internal exchange takes messages from exchanges only', async ({ client, refusal }) => {
    await Promise.all([client.exchange('x', 'fanout', {}, { internal: true }), client.queue('q')]);
    await Promise.all([client.bind('amq.fanout', 'x'), client.bind('x', 'q')]);
    await client.send('', 'm', { exchange: 'amq.fanout' });
    expect(await client.read('q')).toBe('m');
    expect(await refusal((other) => other.send('', 'm', { exchange: 'x' }))).toBe(
      "403 ACCESS_REFUSED - cannot publish to internal exchange 'x' in vhost '/'",
    );
  });

  it('deleting a queue takes its bindings, and with them each auto-delete exchange above', async ({
    client,
    refusal,
  }) => {
    for (const name of 'xy') await client.exchange(name, 'fanout', {}, { autoDelete: true });
    await client.queue('q');
    await Promise.all([client.bind('x', 'y'), client.bind('y', 'q')]);
    await client.channel.deleteQueue('q');
    for (const name of 'xy') expect(await refusal(({ channel }) => channel.checkExchange(name))).toMatch(/^404 /);
  });
});
