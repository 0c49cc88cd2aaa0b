import type { EventContract, PayloadOf, ReplyInputOf, RpcContract } from '../../contracts/contract.js';
import type { DeadLetterOptions } from '../../consuming/outcome/options.js';
import type { CronConsumerOptions } from '../../runtime/cron-options.js';
import {
  argumentsOf,
  declare,
  declareOnMethod,
  type DecoratorOf,
  type Given,
  type HandlerDecorator,
  type OptionsFactory,
} from './declarations.js';
import type {
  DeadLetterConsumerOptions,
  QueueConsumerOptions,
  RpcHandlerOptions,
} from '../../runtime/handler-options.js';
import type {
  Yielding,
  Batched,
  ContractConsumerOptions,
  ContractRpcHandlerOptions,
  Single,
} from '../../runtime/contract-options.js';
import type { ContractStreamConsumerOptions, StreamConsumerOptions } from '../../runtime/stream-options.js';

function handlerDecorator(decorator: HandlerDecorator, first: unknown, second?: unknown): MethodDecorator {
  return (prototype, key, descriptor) =>
    declareOnMethod(prototype, key, descriptor.value as object, { decorator, ...argumentsOf(first, second) });
}

/** Makes a method handle a contract's events. Its first parameter must take their payload. */
export function QueueConsumer<C extends EventContract>(
  contract: C,
  queueOrOptions?: Given<string | Single<ContractConsumerOptions<C>>>,
): DecoratorOf<(payload: PayloadOf<C>, ...rest: never[]) => unknown>;
/** Makes a method handle a contract's events in batches. Its first parameter must take their payloads. */
export function QueueConsumer<C extends EventContract>(
  contract: C,
  options: Given<Batched<ContractConsumerOptions<C>>>,
): DecoratorOf<(payloads: PayloadOf<C>[], ...rest: never[]) => unknown>;
/** Makes a method handle a queue's messages. Several methods may share a queue. */
export function QueueConsumer<Payload = unknown>(
  queueOrOptions: string | QueueConsumerOptions<Payload> | OptionsFactory<string | QueueConsumerOptions<Payload>>,
): MethodDecorator;
export function QueueConsumer(first: unknown, second?: unknown): unknown {
  return handlerDecorator('QueueConsumer', first, second);
}

/** Makes a method read a contract's events from a stream. Its first parameter must take their payload. */
export function StreamConsumer<C extends EventContract>(
  contract: C,
  streamOrOptions?: Given<string | Single<ContractStreamConsumerOptions<C>>>,
): DecoratorOf<(payload: PayloadOf<C>, ...rest: never[]) => unknown>;
/** Makes a method read a contract's events from a stream in batches. Its first parameter must take their payloads. */
export function StreamConsumer<C extends EventContract>(
  contract: C,
  options: Given<Batched<ContractStreamConsumerOptions<C>>>,
): DecoratorOf<(payloads: PayloadOf<C>[], ...rest: never[]) => unknown>;
/** Makes a method read a stream, which keeps its messages for other readers. Several methods may share a group. */
export function StreamConsumer<Payload = unknown>(
  streamOrOptions: string | StreamConsumerOptions<Payload> | OptionsFactory<string | StreamConsumerOptions<Payload>>,
): MethodDecorator;
export function StreamConsumer(first: unknown, second?: unknown): unknown {
  return handlerDecorator('StreamConsumer', first, second);
}

/** Makes a method handle the dead letters of a source queue. */
export function DeadLetterConsumer<Payload = unknown>(
  sourceQueueOrOptions:
    string | DeadLetterConsumerOptions<Payload> | OptionsFactory<string | DeadLetterConsumerOptions<Payload>>,
): MethodDecorator {
  return handlerDecorator('DeadLetterConsumer', sourceQueueOrOptions);
}

/** Makes a method run on a schedule, once over all instances. Its payload is a `CronTick`. */
export function CronConsumer(options: Given<CronConsumerOptions>): MethodDecorator {
  return handlerDecorator('CronConsumer', options);
}

/** Makes a method answer a contract's requests. Its first parameter and its result must fit the contract. */
export function RpcHandler<C extends RpcContract>(
  contract: C,
  options?: Given<ContractRpcHandlerOptions>,
): DecoratorOf<(payload: PayloadOf<C>, ...rest: never[]) => Yielding<ReplyInputOf<C>>>;
/** Makes a method answer requests, with a value, a promise, an Observable or an async iterable. */
export function RpcHandler(
  routingKeyOrOptions: string | RpcHandlerOptions | OptionsFactory<string | RpcHandlerOptions>,
): MethodDecorator;
export function RpcHandler(first: unknown, second?: unknown): unknown {
  return handlerDecorator('RpcHandler', first, second);
}

/** Sets the retries and the dead-letter queue of a consumer method, or of every one in a class. */
export function DeadLetter(
  options: DeadLetterOptions | OptionsFactory<DeadLetterOptions> = {},
): MethodDecorator & ClassDecorator {
  return (target: object, key?: string | symbol, descriptor?: PropertyDescriptor) => {
    const declaration = { decorator: 'DeadLetter', options } as const;
    if (key === undefined) declare(target, declaration);
    else declareOnMethod(target, key, descriptor!.value as object, declaration);
  };
}
