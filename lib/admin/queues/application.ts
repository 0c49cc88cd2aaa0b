import type { DeadLetterTarget } from '../../forwarding/parking.js';
import type { GeneratedNames } from '../../message/stored-format.js';
import type { Topology } from '../../topology/plan/topology.js';

/** What inspection needs to know of one connection of an application. Its runtime has all of it, running or not. */
export interface Application {
  services: { topology: { plan: Topology; names: GeneratedNames } };
  consumers: {
    queues: string[];
    plans: { queue: string; handlers: { name: string }[]; stream?: { stream: string } }[];
    deadLetterQueueOf(source: string): string;
    parkingFor(queue: string): { target: DeadLetterTarget };
  };
}

/** The application's queues, but for those that come and go with an instance. */
export const lastingQueuesOf = ({ services: { topology } }: Application): string[] =>
  topology.plan.queues
    .filter(({ name, exclusive }) => !exclusive && !topology.names.isInstanceQueue(name))
    .map(({ name }) => name);
