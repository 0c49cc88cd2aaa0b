import type { RabbitContext } from '../consuming/context.js';
import type { Invoke } from '../consuming/pipeline/job.js';
import { observePromise } from '../consuming/pipeline/observe-result.js';
import type { Contract } from '../contracts/contract.js';
import { aFunction, within } from '../util/checks.js';
import { routedOptions } from './contract-options.js';
import { checkSubscribe, type SubscribeOptions } from './handler-options.js';
import type { HandlerSpec } from './planned-handler.js';
import type { Runtime } from './runtime.js';

/** A consumer that was made at run time. */
export interface RabbitSubscription {
  /** The queue's name, which is generated for a queue per instance. */
  readonly queue: string;
  /** Stops consuming, and resolves when the running handlers have finished. */
  unsubscribe(): Promise<void>;
}

export type PlainHandler = (payload: unknown, context: RabbitContext) => unknown;

function specOf(contract: Contract | undefined, queueOrOptions: unknown, handler: PlainHandler): HandlerSpec {
  const stated = typeof queueOrOptions === 'string' ? { queue: queueOrOptions } : queueOrOptions;
  const given = contract ? routedOptions(contract, 'event', stated) : stated;
  checkSubscribe(given, '');
  aFunction(handler, 'The handler');
  const { deadLetter, ...options } = given as SubscribeOptions;
  const invoke: Invoke = (payload, context, job) =>
    void observePromise(Promise.resolve(job.enterMethod(() => handler(payload, context))), job);
  return { name: `subscribe(${handler.name || 'handler'})`, kind: 'events', options, deadLetter, invoke, contract };
}

/** Adds a consumer while the application runs. If that fails, nothing of it stays behind. */
export async function subscribe(
  runtime: Runtime,
  contract: Contract | undefined,
  queueOrOptions: unknown,
  handler: PlainHandler,
): Promise<RabbitSubscription> {
  const { consumers, contracts, services, drainTimeout } = runtime;
  const spec = within('subscribe', () => specOf(contract, queueOrOptions, handler));
  await runtime.plan();
  let queue: string;
  try {
    [queue] = consumers.add([contracts.addHandler(spec)]) as [string];
  } catch (error) {
    contracts.removeHandler(spec);
    throw error;
  }
  let ended: Promise<void> | undefined;
  const end = async (): Promise<void> => {
    await consumers.drain([queue], drainTimeout);
    await services.republisher.finish(drainTimeout, queue);
    await consumers.close([queue]);
    await consumers.remove(queue);
    contracts.removeHandler(spec);
  };
  await runtime.activate([queue]).catch(async (error: unknown) => {
    await end();
    throw error;
  });
  return { queue, unsubscribe: () => (ended ??= end()) };
}
