import type { ContextJob } from '../consuming/context.js';
import type { Contract } from '../contracts/contract.js';
import { draftOf } from '../contracts/draft.js';
import { refuse } from '../util/checks.js';
import type { DelayedPublishOptions } from './handler-options.js';
import type { Services } from './services.js';

/** A method that has `@DelayedPublish`. */
interface PublishingMethod {
  name: string;
  options: DelayedPublishOptions;
  contract?: Contract;
}

/** Resolves to the result itself, once it is published. `undefined` publishes nothing. */
export async function publishResult(
  { outbound, codecs }: Services,
  { name, options, contract }: PublishingMethod,
  result: unknown,
  job?: ContextJob,
): Promise<unknown> {
  if (result === undefined) return result;
  const { routingKey, delay, connection: _connection, ...others } = options;
  const chosen =
    typeof delay === 'function'
      ? (delay(result) ?? refuse(`${name}: the delay function of @DelayedPublish returned nothing.`))
      : delay;
  const key = typeof routingKey === 'function' ? routingKey(result) : routingKey;
  const [to, given] = [contract ?? key, { ...others, delay: chosen }];
  if (job) await outbound.publishFor(job, to, result, given);
  else await outbound.publish(draftOf('event', to, result, given, codecs));
  return result;
}
