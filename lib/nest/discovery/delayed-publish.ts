import { Inject } from '@nestjs/common';
import { concatMap, isObservable } from 'rxjs';
import { isAsyncIterable } from '../../consuming/pipeline/observe-result.js';
import { jobOf } from '../../consuming/context.js';
import type { EventContract, InputOf } from '../../contracts/contract.js';
import type { ContractDelayedPublishOptions, Yielding } from '../../runtime/contract-options.js';
import { refuse } from '../../util/checks.js';
import {
  argumentsOf,
  declarationsByKey,
  declare,
  DISCOVERY,
  type Declaration,
  type DecoratorOf,
  type Given,
  type OptionsFactory,
} from './declarations.js';
import { Discovery } from './discovery.js';
import type { DelayedPublishOptions } from '../../runtime/handler-options.js';
import { isAsyncGenerator, copyMethodMetadata, type Method } from './wrap-method.js';

async function* publishEach(
  values: AsyncIterable<unknown>,
  publish: (value: unknown) => Promise<unknown>,
): AsyncGenerator<unknown> {
  for await (const value of values) yield await publish(value);
}

/** Publishes what the method returns, after a delay, by a contract that its result must fit. */
export function DelayedPublish<C extends EventContract>(
  contract: C,
  options: Given<ContractDelayedPublishOptions<C>>,
): DecoratorOf<(...parameters: never[]) => Yielding<InputOf<C> | undefined>>;
/**
 * Publishes what the method returns, after a delay; `undefined` publishes nothing. The method settles, and a handler's
 * message is acked, only after the broker's confirm. An Observable or async iterable publishes each of its values.
 */
export function DelayedPublish<Result = unknown>(
  options: DelayedPublishOptions<Result> | OptionsFactory<DelayedPublishOptions<Result>>,
): MethodDecorator;
export function DelayedPublish(first: unknown, second?: unknown): unknown {
  return (prototype: object, key: string | symbol, descriptor: PropertyDescriptor) => {
    const declaration: Declaration = { decorator: 'DelayedPublish', ...argumentsOf(first, second) };
    const name = `${prototype.constructor.name}.${String(key)}`;
    const original = descriptor.value as Method;
    let hasInbox: boolean | undefined;

    const call: Method = async function (...args) {
      const discovery =
        (this as { [DISCOVERY]?: Discovery })[DISCOVERY] ??
        refuse(
          `${name}: @DelayedPublish needs an instance that Nest built from its class, not one from new, useValue or useFactory.`,
        );
      hasInbox ??= declarationsByKey(prototype).some(([on, { decorator }]) => on === key && decorator === 'Inbox');
      // Take the transaction from the arguments, because an interceptor may call the method in another handler's async
      // context.
      const job = hasInbox ? jobOf(args.findLast(jobOf)) : undefined;
      const publish = await discovery.delayedPublisher(declaration, name, job);
      const result = await original.apply(this, args);
      if (isObservable(result)) return result.pipe(concatMap(publish));
      return isAsyncIterable(result) ? publishEach(result, publish) : publish(result);
    };
    // An async generator is wrapped in an async generator, so that callers can iterate it as before.
    const generate: Method = async function* (...args) {
      yield* (await call.apply(this, args)) as AsyncIterable<unknown>;
    };
    const wrapper = isAsyncGenerator(original) ? generate : call;

    descriptor.value = copyMethodMetadata(original, wrapper);
    declare(wrapper, declaration);
    // Property injection works in any scope, and keeps two applications in one process apart.
    Inject(Discovery)(prototype, DISCOVERY);
  };
}
