// The two ends of a conversation in Nest's wire format, each on Nest's own transport or on ours.
import { ClientProxyFactory, Transport, type ClientProxy, type RmqOptions } from '@nestjs/microservices';
import { Test } from '@nestjs/testing';
import { RabbitModule } from 'nestjs-warren';
import type { Observable } from 'rxjs';
import type { World } from '../support/world.js';

export const onRabbit = { only: (world: World) => world.node !== undefined };

const rmq = (world: World, queue: string, options: object): RmqOptions => ({
  transport: Transport.RMQ,
  options: { urls: [world.vhost.url], queue, socketOptions: { connectionOptions: { noDelay: true } }, ...options },
});

export const servers = {
  async nest(world: World, queue: string, controllers, options = {}) {
    const moduleRef = await Test.createTestingModule({ controllers }).setLogger(world.logger).compile();
    const app = moduleRef.createNestMicroservice({ ...rmq(world, queue, options), logger: world.logger });
    let closing: Promise<void> | undefined;
    const close = () => (closing ??= app.close());
    world.onClose(close);
    await app.listen();
    return { close };
  },

  ours(world: World, queue, controllers, patterns = {}) {
    return world.start({ controllers, options: { patterns: { queue, ...patterns } } });
  },
};

export const clients = {
  async nest(world: World, queue: string, options = {}): Promise<ClientProxy> {
    const client = ClientProxyFactory.create(rmq(world, queue, options));
    world.onClose(() => client.close());
    await client.connect();
    return client;
  },

  ours(world: World, queue, options = {}): Promise<ClientProxy> {
    return proxyOf(world, { queue, envelope: 'nest', ...options });
  },
};

export async function proxyOf(world: World, options = {}): Promise<ClientProxy> {
  const imports = [RabbitModule.registerClient({ name: 'PROXY', ...options })];
  return (await world.start({ imports, transport: false })).app.get('PROXY');
}

/** All that a subscriber sees. */
export function outcomeOf(replies: Observable<unknown>): Promise<{ values: unknown[]; error?: any }> {
  const values: unknown[] = [];
  return new Promise((resolve) =>
    replies.subscribe({
      next: (value) => values.push(value),
      error: (error) => resolve({ values, error }),
      complete: () => resolve({ values }),
    }),
  );
}
