import { ANY_EXCHANGE } from '../consuming/pipeline/router.js';
import type { PlannedHandler } from '../runtime/planned-handler.js';
import type { QueuePlan } from '../runtime/queue-plan.js';
import type { Plan } from '../topology/plan/plan-topology.js';
import type { Runtime } from '../runtime/runtime.js';
import { AsyncApiDocument, type Operation } from './asyncapi-document.js';
import { defineCommand } from './command.js';
import { MODULE_FLAGS, withApplication } from './load-application.js';

/** The routes of a handler that has no contract: its own bindings, or else those of its queue. */
function routesOf(
  plan: QueuePlan,
  handler: PlannedHandler,
  topology: Plan,
): { exchange: string; routingKey: string }[] {
  const bound = topology.bindingsTo(plan.boundQueue);
  const claimed = plan.claimOf(handler, topology);
  return (claimed.length > 0 ? claimed : bound).flatMap(({ source, routingKey }) => {
    const exchanges = source === ANY_EXCHANGE ? [...new Set(bound.map((binding) => binding.source))] : [source];
    return exchanges.map((exchange) => ({ exchange, routingKey }));
  });
}

function handled({ consumers, services: { topology } }: Runtime): Operation[] {
  return consumers.plans.flatMap((plan) =>
    plan.handlers.flatMap((handler) => {
      const { name, contract } = handler;
      // A generated name would differ in every document.
      const queue = topology.names.isInstanceQueue(plan.boundQueue) ? undefined : plan.boundQueue;
      const routes = contract ? [contract] : routesOf(plan, handler, topology.planned);
      return (routes.length > 0 ? routes : [{ exchange: '', routingKey: queue ?? '' }]).map(
        ({ exchange, routingKey }): Operation => ({
          name,
          action: 'receive',
          exchange,
          routingKey,
          queue,
          stream: plan.stream,
          contract,
          cron: plan.cron,
          expectsReply: plan.kind.servesRequests === true,
        }),
      );
    }),
  );
}

function sent({ contracts }: Runtime): Operation[] {
  return Array.from(contracts.sent.values(), (contract) => {
    const { exchange, routingKey, kind } = contract;
    return { name: `send.${routingKey}`, action: 'send', exchange, routingKey, expectsReply: kind === 'rpc', contract };
  });
}

export const asyncapi = defineCommand({
  name: 'asyncapi',
  operands: ['<module>'],
  summary: 'Print an AsyncAPI document of what a compiled Nest module handles and sends.',
  flags: {
    title: { value: 'text', help: "the document's title; the module's appId by default" },
    'api-version': { value: 'text', help: "the document's version; 1.0.0 by default" },
    ...MODULE_FLAGS,
  },
  run: (invocation) =>
    withApplication(invocation, (runtime) => {
      const { flags, terminal } = invocation;
      const info = {
        title: flags.title ?? runtime.options.appId ?? 'Messages',
        version: flags['api-version'] ?? '1.0.0',
      };
      const document = new AsyncApiDocument(info, runtime.services.topology.plan, [
        ...handled(runtime),
        ...sent(runtime),
      ]);
      terminal.printJson(document);
      terminal.note(...document.problems);
    }),
});
