import type { ReceivedMessage } from '../receiving/received-message.js';
import { Router } from '../consuming/pipeline/router.js';
import { destinationOf } from '../message/compose.js';
import { NATIVE_PROTOCOL, type RpcProtocol } from '../rpc/protocol.js';
import type { Reconciler } from '../topology/reconcile/reconciler.js';
import { ContractError } from '../contracts/contract-error.js';
import { messageOf, quote, UnroutableError } from '../util/errors.js';
import type { PlannedHandler } from './planned-handler.js';
import type { QueuePlan } from './queue-plan.js';

export interface Match {
  /** Absent when no method here takes the message. */
  handler?: PlannedHandler;
  /** A caller waits for a reply. */
  isRequest: boolean;
  /** The payload, if the body had to be read to find the handler. */
  body?: object;
}

/** How one queue's messages name their handler, and how their callers are answered. */
export interface Routing {
  readonly protocol: RpcProtocol;
  /** Throws for a body that it must read and cannot. */
  match(message: ReceivedMessage): Match;
  /** Says what a message that matched no handler asked for. */
  unmatched(message: ReceivedMessage): Error;
  /** What a caller is told of a request that cannot be read. */
  detailsOf(error: unknown): unknown;
}

function finderOf(plan: QueuePlan, topology: Reconciler): (message: ReceivedMessage) => PlannedHandler | undefined {
  const { handlers } = plan;
  if (plan.kind.routesBySource) {
    return ({ death }) =>
      handlers.length === 1 ? handlers[0] : handlers.find(({ source }) => source === death?.queue);
  }
  const routes = handlers.map((target) => ({ target, bindings: plan.claimOf(target, topology.planned) }));
  // Made at the first delivery, when the types of exchanges that already existed are known.
  let router: Router<PlannedHandler> | undefined;
  // A stream holds messages that are meant for other readers, so nothing is guessed.
  if (plan.stream) return (message) => (router ??= new Router(plan.boundQueue, routes, topology)).match(message);
  // A lone method is the only one that the queue's own bindings can be meant for.
  if (handlers.length === 1 && handlers[0].options.exchange) routes[0]!.bindings = topology.bindingsTo(plan.queue);
  return (message) => (router ??= new Router(plan.queue, routes, topology)).find(message);
}

/** By the address that a message was published to. */
export function routingByAddress(plan: QueuePlan, topology: Reconciler): Routing {
  const find = finderOf(plan, topology);
  const { servesRequests } = plan.kind;
  return {
    protocol: NATIVE_PROTOCOL,
    // What is published to an RPC queue has no caller to tell, so it is treated as an event.
    match: (message) => ({
      handler: find(message),
      isRequest: !!servesRequests && !!message.delivery.properties.replyTo,
    }),
    unmatched: (message) =>
      new UnroutableError(
        message.exchange,
        message.routingKey,
        `No method on ${quote(message.queue)} matches ${destinationOf(message)}. The binding may be left from an earlier version, ` +
          'or belong to another service that uses the same queue name.',
      ),
    detailsOf: (error) => (error instanceof ContractError ? error : messageOf(error)),
  };
}
