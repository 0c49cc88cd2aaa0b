import { types } from 'node:util';
import type { StreamStart } from '../consuming/stream/probe.js';
import { checkUse, type Contract, type EventContract, type PayloadOf } from '../contracts/contract.js';
import { aQueue, BINDING_CHECKS, optionsOf, type BindingOptions, type QueueOptions } from '../topology/plan/options.js';
import { aName, anInteger, aRecord, aTime, isRecord, options, refuse, type Check } from '../util/checks.js';
import { toMilliseconds } from '../util/duration.js';
import { describeValue } from '../util/errors.js';
import { routedOptions } from './contract-options.js';
import { HANDLING_CHECKS, type ConnectionChoice, type HandlingOptions } from './handler-options.js';
import type { HandlerSpec } from './planned-handler.js';

/** The options of `@StreamConsumer`. */
export interface StreamConsumerOptions<Payload = unknown>
  extends
    Pick<HandlingOptions<Payload>, 'orderBy' | 'batch' | 'raw' | 'timeout'>,
    Partial<BindingOptions>,
    ConnectionChoice {
  /** The options to declare it with, or a name. A reader that neither describes nor binds its stream waits for it. */
  stream: string | QueueOptions;
  /** A group's position is stored, and one instance reads for it at a time. Without one, every instance reads on its own. */
  group?: string;
  /**
   * Where to begin without a stored position: `'first'` (a group's default), `'next'` (the default without a group), a
   * `Date`, a duration ago such as `'1h'`, or an offset.
   */
  from?: 'first' | 'next' | Date | (string & {}) | { offset: number };
  /** The most handlers that run at once; 1 by default. */
  concurrency?: number;
}

/** The options of `@StreamConsumer` beside a contract. */
export type ContractStreamConsumerOptions<C extends EventContract> = Partial<
  Omit<StreamConsumerOptions<PayloadOf<C>>, keyof BindingOptions | 'raw'>
>;

function startOf(from: NonNullable<StreamConsumerOptions['from']>): StreamStart {
  if (types.isDate(from)) return { time: from.getTime() };
  if (typeof from === 'object') return { offset: from.offset };
  return from === 'first' || from === 'next' ? from : { ago: toMilliseconds(from, 'from') };
}

/** A bare number could be an offset, a time or a duration. */
const aStart: Check = (value, what) => {
  if (types.isDate(value)) return aTime(value, what);
  if (isRecord(value)) return options({ offset: anInteger(0) }, 'offset')(value, what);
  if (typeof value !== 'string' || !/^(first|next|\s*[\d.]+\s*(ms|s|m|h|d)\s*)$/.test(value))
    refuse(
      `${what} must be 'first', 'next', a Date, a duration such as '1h', or { offset }; got ${describeValue(value)}.`,
    );
  startOf(value);
};

const aStream: Check = (value, what) => {
  aQueue(value, what);
  const { name, type = 'stream' } = optionsOf(value as StreamConsumerOptions['stream']);
  if (name === undefined) refuse(`${what}.name is required.`);
  if (type !== 'stream') refuse(`${what}.type must be 'stream'. For a ${type} queue, use @QueueConsumer.`);
};

const { concurrency, orderBy, batch, raw, timeout } = HANDLING_CHECKS;

export const checkStreamConsumer = options<StreamConsumerOptions>(
  {
    ...{ stream: aStream, group: aName, from: aStart, ...BINDING_CHECKS },
    ...{ concurrency, orderBy, batch, raw, timeout, connection: aName },
  },
  'stream',
);

/** A contract with no exchange names the stream by its key, and takes only what was sent to that name. */
export function routedStreamOptions(contract: Contract, given: unknown): object {
  aRecord(given, 'The options');
  const { stream, ...others } = given as Partial<StreamConsumerOptions>;
  checkUse(contract, 'event', others);
  const { queue, ...routed }: { queue?: unknown } = routedOptions(contract, 'event', { ...others, queue: stream });
  return { ...routed, stream: queue, routingKey: contract.routingKey };
}

/** A group goes by the name of its own queue. Any other reader gets a name as a queue per instance does. */
export function streamSpec({
  stream,
  group,
  from,
  ...rest
}: StreamConsumerOptions): Pick<HandlerSpec, 'options' | 'stream'> {
  return {
    options: { ...rest, queue: group ?? { exclusive: true } },
    stream: {
      queue: { name: '', ...optionsOf(stream), type: 'stream' },
      isNameOnly: typeof stream === 'string',
      group,
      from: from && startOf(from),
    },
  };
}
