// Several declarations may each state part of a queue or exchange, provided that they agree.
import { inspect } from 'node:util';
import { refuse, within } from '../../util/checks.js';
import { quote } from '../../util/errors.js';
import { aQueue, optionsOf, type ExchangeOptions, type QueueOptions } from './options.js';
import { liftArguments, onTheWire, type QueueUse } from './plan-queue.js';
import { exchangeId, queueId, type Topology } from './topology.js';

export type NamedQueue = QueueOptions & { name: string };
export type StatedQueue = NamedQueue & QueueUse;
export type StatedExchange = ExchangeOptions & { isBoundByHeaders?: true };

/** What one declaration asks for. `origin` names it in errors. */
export interface TopologyNeed {
  origin: string;
  exchanges?: readonly (string | ExchangeOptions)[];
  queues?: readonly StatedQueue[];
  generated?: Partial<Topology>;
}

/** What one declaration says of one queue or exchange. */
export interface Statement {
  /** The id of that queue or exchange. */
  subject: string;
  /** Equal for statements that say the same. */
  text: string;
  options: StatedQueue | StatedExchange;
  origin: string;
}

/** The library adds these itself, so they do not make a declaration the origin in an error. */
const INFERRED = ['role', 'isSharedWithNest', 'isOnlyRead', 'isBoundByHeaders'];
const FULL_INSPECTION = { sorted: true, depth: null, maxArrayLength: null, maxStringLength: null };

/** Its own queues and exchanges, and the exchanges that those refer to. */
export function statementsOf({ origin, exchanges = [], queues = [] }: TopologyNeed): Statement[] {
  const statements: Statement[] = [];
  const state = (subject: string, options: Statement['options']): void => {
    statements.push({ subject, text: inspect(options, FULL_INSPECTION), options, origin });
    for (const { exchange, headers } of options.bindings ?? [])
      stateExchange({ ...optionsOf(exchange), isBoundByHeaders: headers && true });
  };
  const stateExchange = (options: StatedExchange): void => {
    state(exchangeId(options.name), options);
    if (options.alternateExchange) stateExchange({ name: options.alternateExchange });
  };
  within(origin, () => {
    for (const exchange of exchanges) stateExchange(optionsOf(exchange));
    for (const { role, isSharedWithNest, isOnlyRead, ...given } of queues) {
      const options = liftArguments(given) as NamedQueue;
      aQueue(options, 'queue');
      if (options.deadLetterExchange) stateExchange({ name: options.deadLetterExchange });
      state(queueId(options.name), { ...options, role, isSharedWithNest, isOnlyRead });
    }
  });
  return statements;
}

const comparable = (option: string, value: unknown): string => inspect(onTheWire(option, value), FULL_INSPECTION);

/**
 * Merges the options of all statements about one queue or exchange, except for the bindings. `origin` is the last
 * declaration that added an option.
 */
export function merge<Options extends Statement['options']>(
  statements: readonly Statement[],
): { options: Options; origin: string } {
  const merged: Record<string, unknown> = {};
  let { origin } = statements[0]!;
  for (const statement of statements) {
    for (const [option, value] of Object.entries(statement.options)) {
      if (value === undefined || option === 'bindings') continue;
      if (merged[option] === undefined) {
        merged[option] = value;
        if (!INFERRED.includes(option)) origin = statement.origin;
      } else if (merged[option] !== value && comparable(option, merged[option]) !== comparable(option, value)) {
        refuse(
          `${statement.origin}: ${quote(statement.options.name)} has ${option} ${inspect(value)} here and ${inspect(merged[option])} in ${origin}. Make them agree.`,
        );
      }
    }
  }
  return { options: merged as unknown as Options, origin };
}
