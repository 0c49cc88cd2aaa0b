import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { beforeEach, expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { Ctx, Payload, RpcException } from '@nestjs/microservices';
import { DeadLetter, QueueConsumer, RabbitContext, RpcHandler } from 'nestjs-warren';
import { lastValueFrom, of } from 'rxjs';
import { describeOnBrokers, type World } from '../support/world.js';
import { onRabbit, proxyOf } from './nest-sides.js';

const PYTHON = '/usr/bin/python3';
const PEER = fileURLToPath(new URL('pika_peer.py', import.meta.url));
const hasPika = spawnSync(PYTHON, ['-c', 'import pika']).status === 0;

/** Returns a function that runs one of the peer's commands. */
function startPeer(world: World) {
  const child = spawn(PYTHON, [PEER, world.vhost.url], { env: { ...process.env, PYTHONUTF8: '1' } });
  const closed = once(child, 'close');
  const answers = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  let traceback = '';
  child.stderr.on('data', (text) => (traceback += text));
  world.onClose(() => {
    child.kill();
    return closed;
  });
  return async (command: string, args: object) => {
    child.stdin.write(`${JSON.stringify([command, args])}\n`);
    const { done, value } = await answers.next();
    if (!done) return JSON.parse(value);
    await closed;
    throw new Error(`Python failed in ${command}: ${traceback}`);
  };
}

function suite(world: World) {
  let python: ReturnType<typeof startPeer>;
  beforeEach(() => void (python = startPeer(world)));

  test('its messages reach our consumers by routing key, decoded as their properties say', async () => {
    const payloads: unknown[] = [];

    @Controller()
    class Orders {
      @QueueConsumer({ queue: 'orders', exchange: 'shop', routingKey: 'order.*', concurrency: 1 })
      take(@Payload() payload) {
        payloads.push(payload);
      }
    }

    const order = { name: 'Zoë €', data: { pattern: 'not an envelope' } };
    const text = JSON.stringify(order);
    const json = (more = {}) => ({ content_type: 'application/json', ...more });
    const cases: [object, unknown][] = [
      [{ text }, order],
      [{ text, properties: { content_type: 'Application/CloudEvents+JSON; charset=UTF-8' } }, order],
      [{ text, properties: json({ content_encoding: 'utf-8' }) }, order],
      [{ text, charset: 'utf-8-sig', properties: json() }, order],
      [{ text, charset: 'utf-16', properties: json() }, order],
      [{ text, charset: 'cp1252', properties: json({ content_encoding: 'cp1252' }) }, order],
      [{ text, compress: 'gzip', properties: json({ content_encoding: 'gzip' }) }, order],
      [{ text, compress: 'deflate', properties: json({ content_encoding: 'deflate' }) }, order],
      [{ text: 'Zoë', charset: 'latin-1', properties: { content_type: 'text/plain; charset=latin-1' } }, 'Zoë'],
      [{ text: '注文', charset: 'shift_jis', properties: { content_type: 'text/plain; charset=shift_jis' } }, '注文'],
      [{ text: '\0ÿ', charset: 'latin-1', properties: { content_type: 'image/png' } }, Buffer.from([0, 255])],
      [{ text: 'null' }, null],
      [{ text: '' }, undefined],
    ];
    await world.start({ controllers: [Orders] });
    for (const [message] of cases) await python('publish', { exchange: 'shop', key: 'order.created', ...message });
    await world.until(() => expect(payloads).toEqual(cases.map(([, payload]) => payload)));
    expect(world.logger.problems).toEqual([]);
  });

  test('it reads back what we could not decode, with its bytes and the reason', async () => {
    @Controller()
    class Orders {
      @QueueConsumer('orders')
      take() {}
    }

    await world.start({ controllers: [Orders] });
    await python('publish', { key: 'orders', text: '"ë"', charset: 'latin-1' });
    const [letter] = await python('read', { queue: 'orders.dlq', count: 1 });
    expect(letter.body).toBe('22eb22');
    expect(letter.properties.headers['warren-dead-error-message']).toMatch(/cannot be decoded.*utf-8/);
  });

  test('its typed headers are the same after a retry and the dead-letter queue', async () => {
    const attempts: number[] = [];

    @Controller()
    class Orders {
      @QueueConsumer('orders')
      @DeadLetter({ retry: [10] })
      take(@Ctx() { attempt }: RabbitContext) {
        attempts.push(attempt);
        throw new Error('declined');
      }
    }

    await world.start({ controllers: [Orders] });
    await python('bind', { queue: 'untouched', exchange: '', key: '' });
    for (const key of ['untouched', 'orders']) await python('publish_typed_headers', { key });
    const [original] = await python('read', { queue: 'untouched', count: 1 });
    const [letter] = await python('read', { queue: 'orders.dlq', count: 1 });
    expect(attempts).toEqual([1, 2]);
    expect(Object.keys(original.properties.headers)).toHaveLength(8);
    expect(letter.properties.headers).toMatchObject(original.properties.headers);
  });

  test('it reads our publishes, delayed ones too, as plain messages with their key and properties', async () => {
    const { client } = await world.start({ options: { exchanges: ['shop'], appId: 'checkout' } });
    await python('bind', { queue: 'reports', exchange: 'shop', key: 'order.*' });
    const options = { exchange: 'shop', headers: { tenant: 'żółw', tries: 2 }, correlationId: 'c', ttl: '1m' };
    await client.publish('order.created', { id: 1 }, options);
    await client.publish('order.zipped', { id: 2 }, { exchange: 'shop', contentEncoding: 'gzip' });
    await client.publish('order.scan', Buffer.from([0, 255]), { exchange: 'shop' });
    await client.publish('order.expired', { id: 3 }, { ...options, delay: 120 });

    const properties = {
      content_type: 'application/json',
      delivery_mode: 2,
      headers: options.headers,
      correlation_id: 'c',
      expiration: '60000',
      app_id: 'checkout',
      message_id: expect.any(String),
      timestamp: expect.any(Number),
    };
    expect(await python('read', { queue: 'reports', count: 4 })).toEqual([
      { exchange: 'shop', routing_key: 'order.created', properties, body: { id: 1 } },
      expect.objectContaining({ routing_key: 'order.zipped', body: { id: 2 } }),
      expect.objectContaining({ routing_key: 'order.scan', body: '00ff' }),
      { exchange: 'shop', routing_key: 'order.expired', properties, body: { id: 3 } },
    ]);
  });

  test('it calls our handlers through a reply queue of its own', async () => {
    @Controller()
    class Stock {
      @RpcHandler('stock')
      reserve(@Payload() { sku }) {
        if (sku === 'gone') throw new RpcException('Out of stock');
        if (sku === 'crash') throw new Error('secret');
        return sku === 'stream' ? of(1, 2, 3) : { reserved: sku };
      }
    }

    await world.start({ controllers: [Stock] });
    const call = async (text: string) => {
      const { body, properties } = await python('call', { key: 'stock', text });
      return [body, properties.headers?.['warren-rpc-error']];
    };
    expect(await call('{"sku":"ë"}')).toEqual([{ reserved: 'ë' }, undefined]);
    expect(await call('{"sku":"stream"}')).toEqual([3, undefined]);
    expect(await call('{"sku":"gone"}')).toEqual([{ message: 'Out of stock', details: 'Out of stock' }, 'failed']);
    expect(await call('{"sku":"crash"}')).toEqual([{ message: 'Internal server error' }, 'failed']);
    expect(await call('{')).toEqual([expect.objectContaining({ message: expect.stringMatching(/JSON/) }), 'failed']);
  });

  test('it serves request, stream and send with a bare reply', async () => {
    const { client } = await world.start();
    const proxy = await proxyOf(world);
    await python('bind', { queue: 'sum', exchange: '', key: '' });
    const stream = async () => {
      const items: unknown[] = [];
      for await (const item of client.stream('sum', [3, 4])) items.push(item);
      return items;
    };
    const [, ...answers] = await Promise.all([
      python('serve', { queue: 'sum', count: 3 }),
      client.request('sum', [1, 2]),
      stream(),
      lastValueFrom(proxy.send('sum', [5, 6])),
    ]);
    expect(answers).toEqual([{ sum: 3 }, [{ sum: 7 }], { sum: 11 }]);
  });
}

if (hasPika) describeOnBrokers('a Python service on pika', suite, onRabbit);
else if (process.env.CI) throw new Error(`CI needs pika for ${PYTHON}. Run apt-get install python3-pika.`);
else test.skip('a Python service on pika (python3-pika is not installed)', () => {});
