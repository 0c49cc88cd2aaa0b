import { layered, refuse } from '../../util/checks.js';
import type { DeadLetterOptions } from '../../consuming/outcome/options.js';
import { optionsOf } from '../../topology/plan/options.js';
import { disclose } from '../invocation/error-rules.js';
import type { NestHandlers } from '../invocation/nest-handlers.js';
import type { PatternTable } from '../compat/pattern-table.js';
import type { ResolvedMethod } from './discovery.js';
import type { QueueConsumerOptions, RpcHandlerOptions } from '../../runtime/handler-options.js';
import { tickConsumerOptions } from '../../runtime/cron-options.js';
import type { RabbitModuleOptions } from '../../runtime/module-options.js';
import type { HandlerSpec } from '../../runtime/planned-handler.js';
import { streamSpec } from '../../runtime/stream-options.js';

/** With no exchange, a request's routing key is the name of its queue. */
function rpcOptions(name: string, options: RpcHandlerOptions): QueueConsumerOptions {
  const { routingKey, exchange } = options;
  const queue =
    options.queue ??
    (typeof routingKey === 'string'
      ? routingKey
      : refuse(`${name}: @RpcHandler needs a queue, or one routingKey to name it after.`));
  const isKeyOfQueue = exchange === undefined && routingKey === optionsOf(queue).name;
  return { ...options, queue, routingKey: isKeyOfQueue ? undefined : routingKey };
}

function specsOf(method: ResolvedMethod, connection?: string, patterns?: PatternTable): Omit<HandlerSpec, 'invoke'>[] {
  const deadLetter = layered<DeadLetterOptions>(method.classDeadLetter, method.deadLetter);
  const base = { name: method.name, disclose, inbox: method.inbox };
  if (patterns && method.patterns.length > 0)
    return [{ ...base, kind: 'patterns', options: patterns.optionsFor(method), deadLetter }];

  return method.resolved.flatMap(({ decorator, options, contract }): Omit<HandlerSpec, 'invoke'>[] => {
    if (decorator === 'DelayedPublish' || options.connection !== connection) return [];
    if (decorator === 'RpcHandler')
      return [{ ...base, kind: 'requests', options: rpcOptions(method.name, options), contract }];
    if (decorator === 'StreamConsumer')
      return [{ ...base, kind: 'streams', ...streamSpec(options), deadLetter, contract }];
    if (decorator === 'CronConsumer')
      return [{ ...base, kind: 'ticks', options: tickConsumerOptions(options), deadLetter, cron: options.rule }];
    // The class's `@DeadLetter` options are meant for the source queue's handlers. They may name the queue that this
    // handler reads.
    if (decorator === 'DeadLetterConsumer')
      return [{ ...base, kind: 'dead-letters', options, deadLetter: method.deadLetter }];
    return [{ ...base, kind: 'events', options, deadLetter, contract }];
  });
}

/** The handlers of one connection. */
export function handlerSpecs(
  methods: readonly ResolvedMethod[],
  module: RabbitModuleOptions,
  nest: NestHandlers,
  patterns?: PatternTable,
): HandlerSpec[] {
  const specs = methods.flatMap((method) =>
    specsOf(method, module.name, patterns).map((spec) => ({
      ...spec,
      invoke: nest.invokerOf(method),
    })),
  );
  if (module.patterns && !specs.some(({ kind }) => kind === 'patterns')) {
    refuse(
      'RabbitModule: patterns is set, but no controller has a @MessagePattern or @EventPattern method. Remove it, or list the controllers.',
    );
  }
  return specs;
}
