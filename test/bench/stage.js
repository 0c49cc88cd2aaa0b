// The broker's side of a trial: the same fresh queue for every contender, and a check of what it left there.
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from 'amqplib';
import { ctl, startNode } from '../support/rabbit/node.js';
import {
  Arrivals,
  backlogOf,
  eventProperties,
  EXCHANGE,
  payloads,
  QUEUE,
  queueNames,
  routingKeys,
} from './child/messages.js';

const DEAD_LETTERS = `${QUEUE}.dlq`;

/** A quorum queue takes a closed channel's messages back a moment later. */
const REQUEUE_TIME = 100;

/** The queues that nestjs-warren would make by default. */
const RPC_QUEUE = { 'x-queue-type': 'classic' };
const eventQueue = (name) => ({
  'x-queue-type': 'quorum',
  'x-dead-letter-exchange': '',
  'x-dead-letter-routing-key': `${name}.dlq`,
  'x-dead-letter-strategy': 'at-least-once',
  'x-overflow': 'reject-publish',
  'x-delivery-limit': 20,
});

export const MEMORY_STAGE = { placeOf: () => ({ url: 'memory://', set() {}, check() {} }), close() {} };

function put(channel, job, exchange, key, payload, pattern = key) {
  const body = job.module === 'nest' ? { pattern, data: payload } : payload;
  return channel.publish(exchange, key, Buffer.from(JSON.stringify(body)), eventProperties());
}

async function fill(channel, job) {
  const payloadOf = payloads(job);
  const keys = routingKeys(job);
  for (let id = 0; id < backlogOf(job); id++) {
    if (!put(channel, job, job.handlers ? EXCHANGE : '', keys[id % keys.length], payloadOf(id)))
      await once(channel, 'drain');
    if (id % 50_000 === 49_999) await channel.waitForConfirms();
  }
  await channel.waitForConfirms();
}

/** A boot is a redeploy: the queues are there, each with a message waiting. The first trial makes the dead-letter queues. */
async function leaveOneInEach(channel, job) {
  for (const [id, name] of queueNames(job).entries()) {
    await channel.assertQueue(name, { arguments: eventQueue(name) });
    put(channel, job, '', name, payloads(job)(id), QUEUE);
  }
  await channel.waitForConfirms();
}

async function readBack(channel, count) {
  const arrivals = new Arrivals(count);
  const idOf = ({ content }) => Number(/"id":(\d+)/.exec(content.toString('latin1', 0, 80))[1]);
  const { consumerTag } = await channel.consume(QUEUE, (message) => arrivals.add(idOf(message)), { noAck: true });
  await arrivals.reach(count);
  await channel.cancel(consumerTag);
}

/** A virtual host, since contenders that take turns are connected at the same time. */
async function openPlace(node, name) {
  await ctl(node, 'add_vhost', name);
  await ctl(node, 'set_permissions', '-p', name, 'guest', '.*', '.*', '.*');
  const url = `${node.url}/${name}`;
  const connection = await connect(url, { noDelay: true });
  const channel = await connection.createConfirmChannel();
  await channel.assertExchange(EXCHANGE, 'topic');
  await channel.assertQueue(DEAD_LETTERS, { arguments: { 'x-queue-type': 'quorum' } });

  return {
    url,

    async set(job) {
      await channel.deleteQueue(QUEUE);
      await channel.purgeQueue(DEAD_LETTERS);
      await channel.assertQueue(QUEUE, { arguments: job.scenario === 'rpc' ? RPC_QUEUE : eventQueue(QUEUE) });
      if (job.handlers) await channel.bindQueue(QUEUE, EXCHANGE, 'event.*');
      if (job.scenario === 'consume' || job.scenario === 'backlog') await fill(channel, job);
      if (job.scenario === 'boot') await leaveOneInEach(channel, job);
    },

    /** The contender has exited, so what it did not ack is back in the queue. */
    async check(job, { queued = 0 }) {
      await sleep(REQUEUE_TIME);
      for (const [queue, expected] of [
        ...queueNames(job).map((name) => [name, queued]),
        [DEAD_LETTERS, 0],
        ...(job.waitsIn ? [[job.waitsIn, job.count]] : []),
      ]) {
        const { messageCount } = await channel.checkQueue(queue);
        if (messageCount !== expected) throw new Error(`${queue} holds ${messageCount} messages, not ${expected}.`);
      }
      if (job.scenario === 'publish') await readBack(channel, queued);
    },

    close: () => connection.close(),
  };
}

export async function openStage(version) {
  const node = await startNode({ version });
  const places = [];
  return {
    fullVersion: node.fullVersion,
    placeOf: async (index) => (places[index] ??= await openPlace(node, `contender${index}`)),
    async close() {
      await Promise.all(places.map((place) => place.close()));
      await node.dispose();
    },
  };
}
