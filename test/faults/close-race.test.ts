import { once } from 'node:events';
import { connect, createServer, type AddressInfo } from 'node:net';
import { expect, test } from '@jest/globals';
import { QueueConsumer } from 'nestjs-warren';
import { controllerWith, recorder } from '../support/handlers.js';
import { newest } from '../support/rabbit/suites.js';
import { describeOnBrokers } from '../support/world.js';

const CONNECTION_OPEN_OK = 0x000a0029;
const CHANNEL_OPEN_OK = 0x0014000b;
/** A connection.close frame with the reply code 320 and no text. */
const FORCED_CLOSE = Buffer.from('010000 0000000b 000a0032 0140 00 00000000 ce'.replaceAll(' ', ''), 'hex');

/** Forwards to the node. After `arm`, the nth frame of a method comes with a forced close in the same write. */
async function startClosingProxy(port: number) {
  let trap: { method: number; left: number } | undefined;
  const server = createServer((client) => {
    const node = connect(port, '127.0.0.1');
    for (const socket of [client, node])
      socket
        .setNoDelay()
        .on('error', () => undefined)
        .on('close', () => (client.destroy(), node.destroy()));
    client.pipe(node);
    node.on('data', (chunk) => {
      const springs = trap && chunk.length > 11 && chunk.readUInt32BE(7) === trap.method && --trap.left === 0;
      client.write(springs ? Buffer.concat([chunk, FORCED_CLOSE]) : chunk);
    });
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return {
    server,
    port: (server.address() as AddressInfo).port,
    arm: (method: number, left: number) => (trap = { method, left }),
  };
}

describeOnBrokers(
  'a close that arrives in the same read as an open-ok',
  (world) => {
    test.each([
      ['the publishing connection', CONNECTION_OPEN_OK, 2],
      ["the topology's channel", CHANNEL_OPEN_OK, 1],
      ["the consumer's channel", CHANNEL_OPEN_OK, 2],
    ])('of %s is recovered from', async (_name, method, nth) => {
      const proxy = await startClosingProxy(world.proxy.port);
      world.onClose(() => proxy.server.close());
      const handle = recorder();
      const url = String(world.connection.url).replace(`:${world.proxy.port}`, `:${proxy.port}`);
      const { client } = await world.start({
        controllers: [controllerWith(QueueConsumer('q'), handle)],
        options: { url },
      });
      await client.stats('q');

      const trap = proxy.arm(method, nth);
      world.dropConnections();
      await world.until(() => trap.left <= 0);

      await client.publish('q', 1, { timeout: '10s' });
      await world.until(() => expect(handle.payloads()).toContain(1));
    });
  },
  { only: (world) => world.node && newest(world.version) },
);
