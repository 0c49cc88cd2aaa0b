import { aName, aShortString, isRecord, options, refuse, satisfies, within, type Check } from '../util/checks.js';
import { quote } from '../util/errors.js';
import type { Schema, SchemaInput, SchemaOutput } from './schema.js';

interface Route {
  /** Empty for the default exchange. */
  readonly exchange: string;
  /** With no exchange, a queue's name. */
  readonly routingKey: string;
  /** For the AsyncAPI document. */
  readonly description?: string;
}

/** An event's route and payload, from `defineEvent`. */
export interface EventContract<Payload extends Schema = Schema> extends Route {
  /** Distinguishes it from an `RpcContract`. */
  readonly kind: 'event';
  /** The schema of the payload. */
  readonly schema: Payload;
}

/** A call's route, request and reply, from `defineRpc`. */
export interface RpcContract<Request extends Schema = Schema, Response extends Schema = Schema> extends Route {
  /** Distinguishes it from an `EventContract`. */
  readonly kind: 'rpc';
  /** The schema of the payload. */
  readonly request: Request;
  /** The schema of the reply, or of each item of a streamed reply. */
  readonly response: Response;
}

/** Either kind of contract. */
export type Contract = EventContract | RpcContract;

type PayloadSchema<C extends Contract> = C extends EventContract
  ? C['schema']
  : C extends RpcContract
    ? C['request']
    : never;

/** What the sender gives. */
export type InputOf<C extends Contract> = SchemaInput<PayloadSchema<C>>;
/** What the handler gets. */
export type PayloadOf<C extends Contract> = SchemaOutput<PayloadSchema<C>>;
/** What an RPC handler returns. */
export type ReplyInputOf<C extends RpcContract> = SchemaInput<C['response']>;
/** What the caller gets. */
export type ReplyOf<C extends RpcContract> = SchemaOutput<C['response']>;

type Definition<C extends Contract> = Omit<C, 'kind' | 'exchange'> & { readonly exchange?: string };

// An arktype schema is a function.
const aSchema = satisfies(
  'a Standard Schema, such as one of zod, valibot or arktype',
  (value) => typeof (Object(value) as Partial<Schema>)['~standard']?.validate === 'function',
);
const ROUTE_CHECKS = {
  exchange: aShortString,
  routingKey: aName,
  description: satisfies('a string', (value) => typeof value === 'string'),
};
const checkEvent = options({ ...ROUTE_CHECKS, schema: aSchema }, 'routingKey', 'schema');
const checkRpc = options({ ...ROUTE_CHECKS, request: aSchema, response: aSchema }, 'routingKey', 'request', 'response');
const DEFINERS = { event: 'defineEvent', rpc: 'defineRpc' };

function define<C extends Contract>(kind: C['kind'], definition: Definition<C>, check: Check): C {
  within(DEFINERS[kind], () => {
    check(definition, '');
    if (definition.exchange && /(^|\.)[*#](\.|$)/.test(definition.routingKey))
      refuse(`${quote(definition.routingKey)} is a pattern, and a contract has one key. Define one for each key.`);
  });
  return Object.freeze({ ...definition, kind, exchange: definition.exchange ?? '' }) as unknown as C;
}

/** Says where an event goes and what it holds, for its senders and handlers alike. */
export function defineEvent<Payload extends Schema>(
  definition: Definition<EventContract<Payload>>,
): EventContract<Payload> {
  return define<EventContract<Payload>>('event', definition, checkEvent);
}

/** Says where a request goes, what it holds and what comes back, for its callers and its handler alike. */
export function defineRpc<Request extends Schema, Response extends Schema>(
  definition: Definition<RpcContract<Request, Response>>,
): RpcContract<Request, Response> {
  return define<RpcContract<Request, Response>>('rpc', definition, checkRpc);
}

/** Recognises a contract by its shape, because a shared package may bring its own copy of this library. */
export const isContract = (value: unknown): value is Contract =>
  isRecord(value) && (value.kind === 'event' || value.kind === 'rpc');

export const aContract = satisfies('a contract from defineEvent or defineRpc', isContract);

export const payloadSchemaOf = (contract: Contract): Schema =>
  contract.kind === 'event' ? contract.schema : contract.request;

/** Throws for a contract of the wrong kind, and for any option that conflicts with the contract. */
export function checkUse(contract: Contract, kind: Contract['kind'], given: object | undefined): void {
  if (contract.kind !== kind)
    refuse(
      `${quote(contract.routingKey)} comes from ${DEFINERS[contract.kind]}, and this needs a contract from ${DEFINERS[kind]}.`,
    );
  const { exchange, routingKey } = (given ?? {}) as Partial<Route>;
  if (exchange !== undefined || routingKey !== undefined)
    refuse(
      `The contract of ${quote(contract.routingKey)} states the route. Remove exchange and routingKey from the options.`,
    );
}
