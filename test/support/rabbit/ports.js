import { randomInt } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:net';

export const LOOPBACK = '127.0.0.1';

// Below the ephemeral range, so that no outgoing connection takes the port of a server that is down for a moment.
const FIRST_PORT = 10_000;
const BLOCK_SIZE = 5;
const BLOCKS = 1_000;
const ATTEMPTS = 50;

export async function listen(server, port) {
  await once(server.listen(port, LOOPBACK), 'listening');
  return server;
}

export function close(server) {
  return new Promise((resolve) => server.close(() => resolve()));
}

/**
 * Reserves four free ports until `release()`. They follow a fifth, which this process keeps bound:
 * that is the lock against other test processes, and it dies with its holder.
 */
export async function reservePorts() {
  for (let attempt = 1; ; attempt++) {
    const first = FIRST_PORT + randomInt(BLOCKS) * BLOCK_SIZE;
    const ports = Array.from({ length: BLOCK_SIZE - 1 }, (_, index) => first + 1 + index);
    const lock = createServer((socket) => socket.destroy()).unref();
    try {
      await listen(lock, first);
      for (const port of ports) await close(await listen(createServer(), port));
      return { ports, release: () => close(lock) };
    } catch (error) {
      await close(lock);
      if (error.code !== 'EADDRINUSE' || attempt === ATTEMPTS) throw error;
    }
  }
}
