import type { BindingDefinition } from '../broker/port.js';
import { refuse } from '../util/checks.js';
import { destinationOf } from '../message/compose.js';
import { quote } from '../util/errors.js';
import { routingTypeOf, takesKey } from '../topology/plan/plan-exchange.js';
import type { Plan } from '../topology/plan/plan-topology.js';
import type { QueuePlan } from './queue-plan.js';

function describeClaim(queue: string, binding?: BindingDefinition): string {
  if (!binding) return `every message of queue ${quote(queue)}`;
  const { source, routingKey, arguments: args } = binding;
  const selection = 'x-match' in args ? `the headers ${JSON.stringify(args)}` : `the key ${quote(routingKey)}`;
  return source === '' ? selection : `${selection} of exchange ${quote(source)}`;
}

/** Only one method can get a message, and only one queue may answer a request. */
function refuseDuplicates(plans: readonly QueuePlan[], topology: Plan): void {
  const owners = new Map<string, string>();
  for (const plan of plans.filter(({ kind }) => !kind.routesByPattern)) {
    for (const handler of plan.handlers) {
      const bindings = plan.claimOf(handler, topology);
      const claims = handler.source
        ? [`the dead letters of ${quote(handler.source)}`]
        : (bindings.length > 0 ? bindings : [undefined]).map((binding) => describeClaim(plan.queue, binding));
      for (const claim of new Set(claims)) {
        const isRequest = plan.kind.servesRequests;
        const key = isRequest && bindings[0]?.source ? claim : `${plan.queue}\n${claim}`;
        const owner = owners.get(key);
        const fix = isRequest
          ? 'A request has one answer: give one of them another key.'
          : 'A message goes to one method: give each its own queue or key.';
        if (owner !== undefined) refuse(`${handler.name} and ${owner} both take ${claim}. ${fix}`);
        owners.set(key, handler.name);
      }
    }
  }
}

function refuseDeadLetterLoop(plan: QueuePlan, topology: Plan): void {
  const { exchange, routingKey } = plan.target(topology);
  const type = routingTypeOf(topology.exchange(exchange));
  const comesBack = topology
    .bindingsTo(plan.boundQueue)
    .some(
      (binding) =>
        binding.source === exchange && (routingKey === undefined || takesKey(type, binding.routingKey, routingKey)),
    );
  if (comesBack) {
    const target = destinationOf({ exchange, routingKey: routingKey ?? 'its own' });
    refuse(
      `${plan.handlers[0].name}: dead letters sent to ${target} would come back to ${quote(plan.queue)} for ever. Use another exchange or routingKey.`,
    );
  }
}

/** The checks that need all queues and exchanges to be known. */
export function checkPlans(
  plans: readonly QueuePlan[],
  running: (queue: string) => QueuePlan | undefined,
  topology: Plan,
): void {
  const readers = new Map<string, QueuePlan>();
  for (const plan of plans) {
    const other = running(plan.queue) ?? readers.get(plan.queue);
    if (other)
      refuse(
        `${plan.handlers[0].name}: ${quote(plan.queue)} already has a consumer here, ${other.handlers[0].name}. Use another queue.`,
      );
    readers.set(plan.queue, plan);
    refuseDeadLetterLoop(plan, topology);
  }
  refuseDuplicates(plans, topology);
}
