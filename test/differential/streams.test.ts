// A stream's counts lag on RabbitMQ, so its sequences are compared by what their consumers get.
import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { AmqpBroker } from '../../lib/broker/amqp/amqp-broker.js';
import { MemoryServer } from '../../lib/broker/memory/memory-server.js';
import { bodies, until, type Inbox } from '../conformance/client.js';
import { MODELLED, Rig } from '../conformance/suite.js';
import { createVhost } from '../support/rabbit/management.js';
import { describeOnSharedNodes } from '../support/rabbit/suites.js';

const pick = fc.constantFrom;
const value = pick<any>('é', 1, 0.5, true, null, Buffer.from([255, 97]), [1, 'a'], { a: [Buffer.from('b')] });
const publish = fc.record({
  headers: fc.dictionary(pick('h', 'i', 'x-h', 'x-stream-offset'), value, { noNullPrototype: true }),
  deliveryMode: pick(undefined, 1, 2),
  priority: pick(undefined, 0, 9),
});
const consume = fc.record({ from: pick<any>('first', 'last', 'next', '1h', 0, 1, 2), prefetch: pick(1, 2, 9) });
const sequences = fc.array(fc.oneof(publish, publish, consume), { minLength: 6, maxLength: 14 });

async function play(rig: Rig, steps: any[]) {
  const { client } = await rig.start();
  await client.queue('s', { 'x-queue-type': 'stream' });
  await client.fill('s', 'ab');
  const inboxes: Pick<Inbox, 'deliveries'>[] = [];
  for (const [index, step] of steps.entries()) {
    if (!step.prefetch) {
      await client.send('s', String(index), step);
      continue;
    }
    const { channel } = await rig.open();
    const deliveries = [];
    inboxes.push({ deliveries });
    await channel.setPrefetch(step.prefetch);
    await channel.consume('s', { arguments: { 'x-stream-offset': step.from } }, (delivery) => {
      deliveries.push(delivery);
      channel.ack(delivery.tag, false);
    });
  }
  await client.send('s', 'end');
  await until(() => inboxes.every(({ deliveries }) => bodies(deliveries).includes('end')));
  await rig.cleanUp();
  return JSON.parse(JSON.stringify(inboxes));
}

describeOnSharedNodes('random sequences on a stream', (node) => {
  (MODELLED.includes(node.version) ? test : test.skip)('deliver the same as on the memory broker', async () => {
    const vhost = await createVhost(node, crypto.randomUUID().slice(0, 6));
    const property = fc.asyncProperty(sequences, async (steps) => {
      const memory = await play(new Rig(new MemoryServer({ version: node.version }), node.version), steps);
      expect(memory).toEqual(await play(new Rig(new AmqpBroker([vhost.url]), node.version), steps));
    });
    await fc.assert(property, { seed: 1, numRuns: 12, endOnFailure: true }).finally(() => vhost.delete());
  });
});
