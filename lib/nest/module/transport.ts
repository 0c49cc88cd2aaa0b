import type { AsyncMicroserviceOptions } from '@nestjs/microservices';
import { tokenOf } from '../../runtime/tokens.js';
import { onMicroserviceCreated } from '../handler-internals.js';
import type { RabbitServer } from './server.js';

/** The options for `createMicroservice`, `connectMicroservice` and `createNestMicroservice`. `name` picks a named connection. */
export function rabbitTransport(name?: string): AsyncMicroserviceOptions & { instrument?: never } {
  return {
    inject: [tokenOf('Server', name)],
    useFactory: (server: RabbitServer) => {
      onMicroserviceCreated((microservice) => server.attach(microservice));
      return { strategy: server };
    },
  };
}
