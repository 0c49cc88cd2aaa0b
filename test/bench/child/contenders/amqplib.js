// The limit: amqplib's public API, with its writes batched as ours are and its acks too, sending the same properties.
// It has no timeouts, recovery or failure handling.
import { connect } from 'amqplib';
import { eventProperties, QUEUE } from '../messages.js';

const fromLibrary = (path) => import(new URL(`../modules/${path}`, import.meta.resolve('nestjs-warren')));
const { CONNECTING } = await fromLibrary('util/tuning/connection.js');
const { WriteBatcher } = await fromLibrary('broker/amqp/write-batcher.js');
const { MessageIds } = await fromLibrary('message/message-ids.js');

/** One object for all: with none, amqplib builds a slow kind for each message. */
const headers = {};
const REPLY_TO = 'amq.rabbitmq.reply-to';
const TIMEOUT = 10_000;

const encode = (payload) => Buffer.from(JSON.stringify(payload));
const decode = ({ content }) => JSON.parse(content.toString());

/** Sends one `multiple` ack in each turn of the event loop. The benchmark's handlers finish in delivery order. */
function coalescedAcks(channel) {
  let last;
  let finished = 0;
  const flush = () => {
    if (last) channel.ack(last, true);
    last = undefined;
  };
  const ack = (message) => {
    if (message.fields.deliveryTag !== ++finished) throw new Error('A handler finished out of order.');
    if (!last) setImmediate(flush);
    last = message;
  };
  return { ack, flush };
}

function inBatches(size, onEvent, ack) {
  let messages = [];
  let timer;
  const run = () => {
    clearTimeout(timer);
    onEvent(messages.map(decode));
    messages.forEach(ack);
    messages = [];
  };
  return (message) => {
    if (messages.push(message) === 1) timer = setTimeout(run, 10);
    if (messages.length === size) run();
  };
}

export async function start(job, { onEvent, onRequest }) {
  const connections = await Promise.all(
    [1, 2].map(() => connect(job.url, { noDelay: true, highWaterMark: CONNECTING.socketBuffer })),
  );
  const ids = new MessageIds();
  const server = await connections[0].createChannel();
  const client = await (onRequest ? connections[1].createChannel() : connections[1].createConfirmChannel());
  const [serverWrites, clientWrites] = [server, client].map(
    (channel, index) => new WriteBatcher(connections[index], channel),
  );
  const { ack, flush } = coalescedAcks(server);
  const calls = new Map();
  let nextId = 0;

  const handleEvent = (message) => {
    const running = onEvent(decode(message));
    if (running) running.then(() => ack(message));
    else ack(message);
  };
  const handleRequest = (message) => {
    const { replyTo, correlationId } = message.properties;
    const content = encode(onRequest(decode(message)));
    server.publish('', replyTo, content, {
      contentType: 'application/json',
      correlationId,
      headers,
    });
    serverWrites.written(content.length);
    ack(message);
  };
  const handleReply = (message) => {
    const { correlationId } = message.properties;
    calls.get(correlationId)(decode(message));
    calls.delete(correlationId);
  };

  await server.prefetch(job.prefetch);
  const consumerTag = 'bench';
  if (onEvent)
    await server.consume(QUEUE, job.batch ? inBatches(job.batch, onEvent, ack) : handleEvent, { consumerTag });
  if (onRequest) {
    await server.consume(QUEUE, handleRequest, { consumerTag });
    await client.consume(REPLY_TO, handleReply, { noAck: true });
  }

  return {
    publish: (payload) =>
      new Promise((resolve, reject) => {
        const properties = eventProperties(ids.next(), headers);
        const content = encode(payload);
        client.publish('', QUEUE, content, properties, (error) => (error ? reject(error) : resolve()));
        clientWrites.written(content.length);
      }),
    request: (payload) =>
      new Promise((resolve) => {
        const correlationId = `twelve-chars${nextId++}@${Date.now() + TIMEOUT}`;
        calls.set(correlationId, resolve);
        const content = encode(payload);
        client.publish('', QUEUE, content, {
          contentType: 'application/json',
          mandatory: true,
          correlationId,
          replyTo: REPLY_TO,
          expiration: TIMEOUT,
          headers,
        });
        clientWrites.written(content.length);
      }),
    async close() {
      flush();
      await server.cancel(consumerTag);
      await Promise.all([server.close(), client.close()]);
      await Promise.all(connections.map((connection) => connection.close()));
    },
  };
}
