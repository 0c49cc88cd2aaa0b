// Each part of amqplib that lib/broker/amqp/internals.ts leans on, against the installed version.
import { Socket } from 'node:net';
import { expect, test } from '@jest/globals';
import { connect } from 'amqplib';
import {
  innerConnection,
  messageSender,
  methodSender,
  pendingFrames,
  translateError,
  wasRefusedAtOpen,
  withTag,
} from '../../lib/broker/amqp/internals.js';
import { NO_CHANNELS_LEFT } from '../../lib/broker/broker-error.js';
import { range } from '../support/handlers.js';
import { failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

test('an amqplib without a part that a guarantee needs is refused by name', () => {
  const connection = { frameMax: 8192, expectSocketClose: false, stream: new Socket() };
  for (const part of Object.keys(connection)) {
    const model = { connection: { ...connection, [part]: undefined } };
    expect(() => innerConnection(model as never)).toThrow(`amqplib has no connection.${part}`);
  }
  expect(() => methodSender({} as never)).toThrow('amqplib has no channel.rpc');
  expect(() => messageSender({} as never)).toThrow('amqplib has no channel.sendMessage');
  expect(() => pendingFrames({ connection } as never, {} as never)).toThrow('amqplib has no connection.channels');
});

describeOnBrokers(
  'amqplib',
  (world) => {
    async function open(query = '', options = {}) {
      const model = await connect(world.vhost.url + query, options);
      world.onClose(() => model.close().catch(() => undefined));
      const channel = await model.on('error', () => undefined).createChannel();
      return { model, channel: channel.on('error', () => undefined) };
    }

    test('shows the frame size, the socket with its options, and that it has closed', async () => {
      const abort = new AbortController();
      const { model } = await open('?frameMax=16384', { highWaterMark: 12_345, signal: abort.signal });
      const inner = innerConnection(model);
      expect([inner.frameMax, inner.expectSocketClose, inner.stream.writableHighWaterMark]).toEqual([
        16_384,
        false,
        12_345,
      ]);
      abort.abort();
      await world.until(() => inner.expectSocketClose);
    });

    test('sends the methods of transactions, and settles by tag alone', async () => {
      const { channel } = await open();
      const send = methodSender(channel);
      await world.declareQueue('q');
      await send('tx.select');
      for (const method of ['tx.rollback', 'tx.commit'] as const) {
        channel.publish('', 'q', Buffer.from(method));
        await send(method);
      }
      const message = (await channel.get('q')) || undefined;
      expect(String(message?.content)).toBe('tx.commit');
      channel.ack(withTag(message!.fields.deliveryTag));
      await send('tx.commit');
      await channel.close();
      expect(await world.depth('q')).toBe(0);
    });

    test('sends through sendMessage just what publish would', async () => {
      const { channel } = await open();
      const properties = {
        contentType: 'text/plain',
        contentEncoding: 'identity',
        headers: { CC: ['other'], nested: { list: [1, 'two'] } },
        deliveryMode: 2,
        priority: 3,
        correlationId: 'c',
        replyTo: 'r',
        expiration: '60000',
        messageId: 'm',
        timestamp: 1_700_000_000,
        type: 't',
        appId: 'a',
      };
      const returned = [];
      channel.on('return', ({ fields, properties, content }) => returned.push({ fields, properties, content }));
      channel.publish('', 'nowhere', Buffer.from('body'), { ...properties, mandatory: true });
      const frames = { ...properties, exchange: '', routingKey: 'nowhere', mandatory: true };
      expect(messageSender(channel)(frames, Buffer.from('body'))).toBe(true);
      await world.until(() => returned.length === 2);

      expect(returned[1]).toEqual(returned[0]);
      expect(returned[1].properties).toMatchObject(properties);
      await channel.close();
      expect(() => messageSender(channel)(frames, Buffer.alloc(0))).toThrow('Channel closed');
    });

    test("keeps a channel's frames until the next turn, and lets another write them", async () => {
      const { model, channel } = await open();
      await world.declareQueue('q');
      const frames = pendingFrames(model, channel);
      channel.publish('', 'q', Buffer.from('1'));
      channel.publish('', 'q', Buffer.from('2'));
      expect(frames.readableLength).toBe(2);
      innerConnection(model).stream.write(frames.read());

      expect((await world.take('q', 2)).map(({ json }) => json)).toEqual([1, 2]);
    });

    test.each(['', '?frame_max=8192'])(
      'and our own writes keep every frame in order when the socket is full%s',
      async (query) => {
        await world.declareQueue('q');
        const options = { url: world.connection.url + query };
        const { client } = await world.start({ transport: false, options });
        const sizes = range(4000).map((index) =>
          index === 3000 ? 12e6 : index % 100 === 0 ? 300_000 : (index % 7) * 500,
        );
        await client.publish('q', Buffer.alloc(12e6));
        world.proxy.freeze();
        const sent = sizes.map((size, index) => client.publish('q', Buffer.alloc(size, index)));
        await sleep(20);
        world.proxy.thaw();
        await Promise.all(sent);

        const arrived: Buffer[] = [];
        await world.raw(async (channel) => {
          await channel.consume('q', { noAck: true }, ({ content }) => arrived.push(content));
          await world.until(() => arrived.length > sizes.length, 25_000);
        });
        expect(sizes.findIndex((size, index) => !arrived[index + 1]!.equals(Buffer.alloc(size, index)))).toBe(-1);
      },
    );

    test('reports confirms on a plain channel', async () => {
      const { channel } = await open();
      await methodSender(channel)('confirm.select');
      channel.publish('', 'nowhere', Buffer.alloc(0));
      expect(await new Promise((resolve) => channel.on('ack', resolve))).toMatchObject({ deliveryTag: 1 });
    });

    test('words its errors as expected', async () => {
      const { model, channel } = await open('?channelMax=1');
      await expect(model.createChannel()).rejects.toThrow(NO_CHANNELS_LEFT);
      expect(translateError(await failureOf(channel.checkQueue('missing')))).toMatchObject({
        replyCode: 404,
        message: expect.stringMatching(/^NOT_FOUND - no queue 'missing'/),
      });
      expect(wasRefusedAtOpen(await failureOf(connect(`${world.vhost.url}-missing`)))).toBe(true);
    });
  },
  { only: (world) => world.node !== undefined },
);
