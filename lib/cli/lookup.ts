// Asks the broker for a queue or exchange by name, and says plainly which one is missing.
import type { Services } from '../runtime/services.js';
import { isMissing } from '../topology/reconcile/declarer.js';
import { quote, TopologyError } from '../util/errors.js';

/** Whether the library failed because the broker lacks a queue or exchange. */
export const isForMissing = (error: unknown): boolean => error instanceof TopologyError && isMissing(error.cause);

/** Resolves to nothing if the queue or exchange is missing. */
export const ifFound = <T>(asking: Promise<T>): Promise<T | undefined> =>
  asking.catch((error: unknown) => {
    if (!isMissing(error)) throw error;
    return undefined;
  });

export const noSuch = (kind: 'queue' | 'exchange', name: string): TopologyError =>
  new TopologyError(`There is no ${kind} ${quote(name)}.`);

export type Connected = Pick<Services, 'connector'>;

const depthOf = ({ connector }: Connected, queue: string): Promise<number | undefined> =>
  connector.withChannel(
    `look at ${quote(queue)}`,
    async (channel) => (await ifFound(channel.checkQueue(queue)))?.messages,
  );

export const hasQueue = async (services: Connected, queue: string): Promise<boolean> =>
  (await depthOf(services, queue)) !== undefined;

export const hasExchange = ({ connector }: Connected, name: string): Promise<boolean> =>
  connector.withChannel(
    `look at ${quote(name)}`,
    async (channel) => (await ifFound(channel.checkExchange(name).then(() => true))) ?? false,
  );

/** Resolves to how many messages are ready in it. */
export async function requireQueue(services: Services, queue: string): Promise<number> {
  const depth = await depthOf(services, queue);
  if (depth === undefined) throw noSuch('queue', queue);
  return depth;
}
