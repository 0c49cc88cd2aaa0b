// One reader of a stream, in a process of its own. It checks that every message comes once and in order.
import assert from 'node:assert/strict';
import { createRequire } from 'node:module';
import { NestFactory } from '@nestjs/core';
import { connect } from 'amqplib';
import { RabbitModule, rabbitTransport, StreamConsumer } from 'nestjs-warren';

const { contender, url, streamPort, peers, stream, group, warmUp, count, samplesMemory } = JSON.parse(process.argv[2]);

function megabytesInUse() {
  globalThis.gc();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return Math.round((heapUsed + arrayBuffers) / 1e6);
}

let seen = 0;
let startedAt;
const memory = [];
function handle({ number }) {
  // With no count it only says when it has begun, for a takeover.
  if (!count) return void (seen++ === 0 && process.send({ firstAt: Date.now() }));
  if (number !== seen) assert.equal(number, seen);
  if (++seen === warmUp) startedAt = performance.now();
  if (samplesMemory && seen % (count / 10) === 0) memory.push(megabytesInUse());
  if (seen === count) process.send({ rate: ((count - warmUp) * 1000) / (performance.now() - startedAt), memory });
}

const CONTENDERS = {
  async warren() {
    class Reader {
      read(payload) {
        handle(payload);
      }
    }
    StreamConsumer({ stream, group })(
      Reader.prototype,
      'read',
      Object.getOwnPropertyDescriptor(Reader.prototype, 'read'),
    );
    const module = { module: class {}, imports: [RabbitModule.forRoot({ url })], providers: [Reader] };
    await (await NestFactory.createMicroservice(module, { ...rabbitTransport(), logger: ['warn', 'error'] })).listen();
  },

  async amqplib() {
    const channel = await (await connect(url, { noDelay: true })).createChannel();
    await channel.prefetch(2000);
    const onMessage = (message) => {
      handle(JSON.parse(message.content));
      if (message.fields.deliveryTag % 50 === 0) channel.ack(message, true);
    };
    await channel.consume(stream, onMessage, { arguments: { 'x-stream-offset': 'first' } });
  },

  async streamClient() {
    const rabbit = createRequire(`${peers}/`)('rabbitmq-stream-js-client');
    const login = { username: 'guest', password: 'guest', vhost: '/' };
    const client = await rabbit.connect({ hostname: '127.0.0.1', port: streamPort, ...login });
    await client.declareConsumer({ stream, offset: rabbit.Offset.first() }, ({ content }) =>
      handle(JSON.parse(content)),
    );
  },
};

process.on('disconnect', () => process.exit());
await CONTENDERS[contender]();
if (!count) process.send({ isReady: true });
