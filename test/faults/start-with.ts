import { Test } from '@nestjs/testing';
import type * as Library from 'nestjs-warren';
import type { World } from '../support/world.js';

/** As `world.start`, with either the present code or a release. */
export async function startWith(world: World, library: typeof Library, controllers, options = {}) {
  const moduleRef = await Test.createTestingModule({
    imports: [library.RabbitModule.forRoot({ ...world.connection, drainTimeout: '2s', ...options })],
    controllers,
  })
    .setLogger(world.logger)
    .compile();
  const app = moduleRef.createNestMicroservice({ ...library.rabbitTransport(), logger: world.logger });
  let closing: Promise<void> | undefined;
  const close = () => (closing ??= app.close());
  world.onClose(close);
  await app.listen();
  return { client: app.get(library.RabbitClient), close };
}
